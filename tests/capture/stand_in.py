"""A CUDA graph's rules on a CPU: a capture changes no tensor, and a replay runs no Python.

A replay repeats the recorded operations on the same memory, with the same numbers.
"""

import contextlib
import functools
import gc
import weakref
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from lockstep import _torch
from lockstep.capturing import function, source

aten = torch.ops.aten
HOST_READS = (aten._local_scalar_dense.default, aten.nonzero.default, aten.masked_select.default)


class Graph(_torch.OperationWatcher):
    def __init__(self):
        super().__init__()
        self.steps, self.before, self.memory = [], {}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in HOST_READS:
            raise RuntimeError("operation not permitted when stream is capturing")
        if func.namespace == "profiler" or func is aten.set_.source_Storage_storage_offset:
            return func(*args, **kwargs)
        if len(self.steps) >= Pool.most_steps:
            raise torch.OutOfMemoryError("out of memory")
        # Some operations, such as batch norm, write without saying so.
        for storage in map(torch.Tensor.untyped_storage, tensors([args, kwargs])):
            if storage.data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = func(*args, **kwargs)
        self.memory += map(torch.Tensor.untyped_storage, tensors([args, kwargs, result]))
        for storage in map(torch.Tensor.untyped_storage, tensors(result)):
            if storage.data_ptr() not in self.before:  # It holds no values until a replay.
                self.before[storage.data_ptr()] = storage, storage.clone().fill_(255)
        step = (args, kwargs, result)
        self.steps.append((func, *tree_map_only(torch.Tensor, _torch.borrowed, step)))
        return result

    def undo(self):
        for storage, values in self.before.values():
            storage.copy_(values)
        self.before.clear()

    @torch.inference_mode()
    def replay(self):
        with torch.autocast("cpu", enabled=False):
            for func, args, kwargs, result in self.steps:
                for old, new in zip(tensors(result), tensors(func(*args, **kwargs)), strict=True):
                    if old.data_ptr() != new.data_ptr():
                        old.copy_(new)


def tensors(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


class Reporter(_torch.OperationWatcher):
    def __init__(self, report):
        super().__init__()
        self.report = report

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func in HOST_READS:
            self.report()
        return func(*args, **kwargs or {})


class Pool:
    DEVICE_TYPE = "cpu"
    most_steps = float("inf")  # Beyond that, a capture runs out of memory.
    is_full = False  # Whether an eager call needs the graphs' memory.
    latest = staticmethod(lambda: None)

    def __init__(self, device):
        self.device = device
        self.graphs, self.gradients = weakref.WeakSet(), weakref.WeakValueDictionary()

    @classmethod
    def of(cls, device):
        pool = cls.latest() or cls(device)
        cls.latest = weakref.ref(pool)
        return pool

    @classmethod
    def make_room(cls):
        if in_the_way := cls.is_full and (pool := cls.latest()) and len(pool.graphs):
            pool.close()
        return bool(in_the_way)

    def close(self):
        for graph in list(self.graphs):
            graph.drop()
        Pool.latest = staticmethod(lambda: None)

    @contextlib.contextmanager
    def capturing(self):
        graph, random = Graph(), torch.get_rng_state()
        try:
            with graph:
                yield graph
        finally:
            graph.undo()
            torch.set_rng_state(random)

    is_usable = can_replay = on_capture_stream = staticmethod(lambda: True)
    is_capturing = staticmethod(lambda: False)  # A CPU's backward stays in its thread.
    reporting_host_reads = Reporter
    tidy = staticmethod(gc.collect)
    mark = object

    def take_turn(self):
        pass

    def beside(self):
        return contextlib.nullcontext(lambda mark: None)


@contextlib.contextmanager
def graphs_on(device):
    """Let `capture` replay on `device`: really on a GPU, and on a CPU through the stand-in."""
    with contextlib.ExitStack() as stack:
        if device.type == "cpu":
            plumbing = functools.partial(is_plumbing, source.is_plumbing)
            stack.enter_context(mock.patch.object(function, "Pool", Pool))
            stack.enter_context(mock.patch.object(source, "is_plumbing", plumbing))
        yield


def is_plumbing(original, file):
    return file == __file__ or original(file)
