"""The weights of a sharded optimizer, laid out like the buckets that their gradients travel in."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lockstep import _torch, kernels
from lockstep.comm.transport import Pending, as_real
from lockstep.engine.bucket import Bucket
from lockstep.engine.bucket import Slot as Place
from lockstep.optim.slots import MOMENTS, Slot
from lockstep.params import registry


class Sheet:
    """One bucket's weights in one flat tensor, of which each rank steps a part.

    The parameters are views of it, so gathering the parts is all it takes to update them.
    """

    def __init__(self, bucket: Bucket) -> None:
        self.places = bucket.slots
        self.params = [place.param for place in bucket.slots]
        self.transport = bucket.transport
        self.numel = bucket.numel
        self._complex = bucket.dtype.is_complex
        self._weights: Tensor | None = None

    @property
    def allocated(self) -> bool:
        """Whether it has held weights yet."""
        return self._weights is not None

    def strays(self) -> list[tuple[Tensor, Tensor]]:
        """The place and the weight of each parameter that lies elsewhere."""
        if self._weights is None:
            # Not the transport's memory: a forked child must get weights of its own.
            dtype, device = self.params[0].dtype, self.transport.device
            self._weights = torch.zeros(self.numel, dtype=dtype, device=device)
        pairs = [(place.view_in(self._weights), _torch.local(place.param)) for place in self.places]
        return [(view, weight) for view, weight in pairs if view.data_ptr() != weight.data_ptr()]

    def gather(self) -> Pending:
        """Start fetching the parts that other ranks have stepped."""
        assert self._weights is not None
        return self.transport.gather(self._weights)

    def whole_state(
        self, slots: Mapping[Tensor, Slot]
    ) -> Iterator[tuple[Tensor, dict[str, Tensor]]]:
        """Each parameter's state from all the ranks, shaped like it. A collective."""
        places = [place for place in self.places if place.param in slots]  # Not all frozen ones.
        if not (members := [slots[place.param] for place in places]):
            return
        readers: dict[str, Callable[[Slot], Tensor]] = {
            name: operator.attrgetter(f"piece.{name}") for name in MOMENTS
        }
        if any(slot.piece.master is not None for slot in members):  # A cast may have left a mix.
            readers["master"] = Slot.master
        planes = {
            name: self._collect(places, list(map(read, members))) for name, read in readers.items()
        }
        for index, slot in enumerate(members):
            entry = {name: slot.shaped(runs[index]) for name, runs in planes.items()}
            if slot.piece.master is None:
                entry.pop("master", None)
            yield slot.param, {"step": slot.piece.step, **entry}

    def _collect(self, places: Sequence[Place], parts: Sequence[Tensor]) -> list[Tensor]:
        dtype = parts[0].dtype.to_complex() if self._complex else parts[0].dtype
        flat = torch.zeros(self.numel, dtype=dtype, device=self.transport.device)
        runs = [flat[place.offset : place.offset + place.numel] for place in places]
        for place, run, part in zip(places, runs, parts, strict=True):
            as_real(run[place.owned.start : place.owned.stop]).copy_(part)
        self.transport.gather(flat).wait()
        return [as_real(run) for run in runs]


def capture(sheets: Sequence[Sheet]) -> None:
    """Move parameters into their sheets: at first, and after `p.data = ...`."""
    settled = [sheet for sheet in sheets if sheet.allocated]
    # One may lie in another's place, after a swap: copy all of those out before any goes in.
    for _, weight in (stray for sheet in settled for stray in sheet.strays()):
        weight.data = weight.detach().clone()
    for sheet in sheets:
        for view, weight in sheet.strays():
            # A storage for each: accelerate saves only one of the tensors that share a storage.
            own = view.untyped_storage()[view.storage_offset() * view.itemsize :][: view.nbytes]
            weight.data = view.copy_(weight).set_(own, 0, view.shape, view.stride())


def check_separate(params: Sequence[Tensor]) -> None:
    """Refuse parameters that share memory: moving them into sheets would silently untie them."""
    tensors = [(_torch.local(param), param) for param in params]
    spans = [
        (str(t.device), t.data_ptr(), t.data_ptr() + t.nbytes, index)
        for index, (t, _) in enumerate(tensors)
        if t.numel() and not _torch.is_wrapper(t) and kernels.is_dense(t)
    ]
    for (device, _, end, first), (other, start, _, second) in itertools.pairwise(sorted(spans)):
        if device == other and start < end:
            raise ValueError(
                f"{registry.describe(params[first])} and {registry.describe(params[second])} are "
                "two parameters on the same memory, which cannot be sharded. Tie them by assigning "
                "the parameter itself (`a.weight = b.weight`), or use FusedAdam. If one has "
                "replaced the other, as under weight_norm, build a new optimizer."
            )
