"""All that capturing needs of CUDA: one GPU's streams, and the memory that its graphs share.

The tests put a class that works on CPUs in the place of `Pool`.
"""

import contextlib
import gc
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch

from lockstep import _torch

_HOST_READ = "called a synchronizing CUDA operation"  # torch's warning.


class Pool:
    """The graphs of all captured functions share one, so only one may run at a time.

    Attributes:
        graphs: What has been captured into it. Each has a `drop()`.
        gradients: The `GradientBuffer`s of those.
    """

    DEVICE_TYPE = "cuda"
    _open: ClassVar[weakref.WeakValueDictionary[Any, "Pool"]] = weakref.WeakValueDictionary()

    @staticmethod
    def is_usable() -> bool:
        """Whether this process uses a GPU, and is not capturing a graph already."""
        return torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing()

    @classmethod
    def of(cls, device: torch.device) -> "Pool":
        return cls._open.get(device) or cls._open.setdefault(device, cls(device))

    @classmethod
    def make_room(cls) -> bool:
        """Before an eager call: drop all graphs if what they hold may be needed. True if so."""
        full = [pool for pool in cls._open.values() if pool.graphs and pool._is_in_the_way()]
        for pool in full:
            pool.close()
        return bool(full)

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.graphs: weakref.WeakSet[Any] = weakref.WeakSet()
        self.gradients: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()
        self._reserved = 0
        self._set_up()

    def close(self) -> None:
        """Drop the graphs, so that the memory can go to eager calls."""
        for graph in list(self.graphs):
            graph.drop()
        self._retire()

    def can_replay(self) -> bool:
        """False after a capture that CUDA has voided."""
        return self._open.get(self.device) is self

    def _retire(self) -> None:
        if self._open.get(self.device) is self:
            del self._open[self.device]

    def _set_up(self) -> None:
        self._id = torch.cuda.graph_pool_handle()
        # Nothing eager may run on this stream: cuBLAS would then keep its workspace outside the
        # pool, and torch frees that when any graph of the stream goes.
        self._stream = torch.cuda.Stream(self.device)
        self._side = torch.cuda.Stream(self.device, priority=-1)
        self._last_user = torch.cuda.current_stream(self.device)
        with self.capturing() as self._anchor:  # torch closes a pool along with its last graph.
            pass

    def _is_in_the_way(self) -> bool:
        free, total = torch.cuda.mem_get_info(self.device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(self.device)
        reserved = torch.cuda.memory_reserved(self.device)
        cached = max(0, reserved - self._reserved - torch.cuda.memory_allocated(self.device))
        return min(free, allowed - reserved) + cached < self._reserved

    # Capturing

    def tidy(self) -> None:
        """Give back what eager calls have cached, which the allocator cannot do in a capture."""
        gc.collect()
        torch.cuda.empty_cache()

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Any]:
        """Yield a graph with a `replay()`, which gets the kernels that are launched inside."""
        graph, reserved = torch.cuda.CUDAGraph(), torch.cuda.memory_reserved(self.device)
        with self._on(self._stream) as caller, _no_collection():
            # Beginning a capture resets the offset that replays draw random numbers from.
            self._stream.wait_stream(caller)
            self._stream.wait_stream(self._last_user)
            # In the global mode, a pinning data loader or a watchdog would break the capture.
            graph.capture_begin(self._id, capture_error_mode="thread_local")
            try:
                torch.empty(1, device=self.device).zero_()  # torch warns of an empty graph.
                yield graph
            except BaseException:
                with contextlib.suppress(RuntimeError):  # The first error says more.
                    self._end_capture(graph)
                raise
            finally:
                self._reserved += torch.cuda.memory_reserved(self.device) - reserved
            self._end_capture(graph)

    def _end_capture(self, graph: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            # CUDA has voided the capture, and torch has left its allocators and the generator of
            # random numbers half way. The capture that a new pool begins with resets the latter.
            _torch.abandon_capture(self.device, self._id)
            _torch.leak(graph)
            self._retire()
            Pool(self.device)
            raise

    @staticmethod
    def is_capturing() -> bool:
        """Whether the current stream is. Autograd's threads use the streams of the forward."""
        return torch.cuda.graphs.is_current_stream_capturing()

    def on_capture_stream(self) -> bool:
        return torch.cuda.current_stream(self.device) == self._stream

    def mark(self) -> Any:
        """An event that each replay records when it gets here."""
        return self._stream.record_event(torch.cuda.Event(external=True))

    @staticmethod
    @contextlib.contextmanager
    def reporting_host_reads(report: Callable[[], None]) -> Iterator[None]:
        """Call `report` from each line that waits for the GPU, in any thread."""
        with warnings.catch_warnings(), _warning_of_syncs():
            show = warnings.showwarning
            warnings.filterwarnings("always", _HOST_READ)
            warnings.showwarning = lambda message, *rest, **options: (
                report() if _HOST_READ in str(message) else show(message, *rest, **options)
            )
            yield

    # Replaying

    def take_turn(self) -> None:
        """Make the current stream wait for the last replay, if that ran on another."""
        if (stream := torch.cuda.current_stream(self.device)) != self._last_user:
            stream.wait_stream(self._last_user)
            self._last_user = stream

    @contextlib.contextmanager
    def beside(self) -> Iterator[Callable[[Any], None]]:
        """Work on a side stream. Yields what waits for a `mark`, or with None for the replay."""
        with self._on(side := self._side) as caller:
            yield lambda mark: side.wait_stream(caller) if mark is None else side.wait_event(mark)

    @contextlib.contextmanager
    def _on(self, stream: torch.cuda.Stream) -> Iterator[torch.cuda.Stream]:
        """Work on `stream`. Yields the caller's, which afterwards waits for that work."""
        caller = torch.cuda.current_stream(self.device)
        try:
            with torch.cuda.device(self.device), torch.cuda.stream(stream):
                yield caller
        finally:
            caller.wait_stream(stream)


@contextlib.contextmanager
def _warning_of_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        torch.cuda.set_sync_debug_mode(max(before, 1))
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextlib.contextmanager
def _no_collection() -> Iterator[None]:
    """Destroying another graph in the middle of a capture would void it."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()
