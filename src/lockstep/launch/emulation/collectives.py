"""`torch.distributed` for emulated GPUs. Without a real one, Gloo answers to NCCL's name."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from lockstep.launch.emulation import in_flight
from lockstep.launch.emulation.machine import Machine, is_gpu
from lockstep.launch.emulation.patching import (
    Function,
    answer_scripts,
    called_by_script,
    convert,
    wrap,
)

_GROUP_MAKERS = ("init_process_group", "new_group")
_GATHERS = ("all_gather_into_tensor", "all_gather_single", "_all_gather_base")
_SCATTERS = ("reduce_scatter_tensor", "reduce_scatter_single", "_reduce_scatter_base")
_COLLECTIVES = (
    *_GATHERS,
    *_SCATTERS,
    *("all_gather", "all_reduce", "all_to_all", "all_to_all_single", "barrier", "broadcast"),
    *("all_gather_coalesced", "all_reduce_coalesced", "gather", "reduce", "reduce_scatter"),
    "scatter",
)


def install(machine: Machine) -> None:
    """Patch the functions that name a GPU or a back end."""

    def real(device: Any) -> Any:
        placed = machine.place(device)
        return placed if machine.real else None

    def real_indices(indices: list[int] | None) -> list[int] | None:
        return [real(index).index for index in indices] if indices and machine.real else None

    for name in _GROUP_MAKERS:
        convert(dist, name, device_id=real)
    convert(dist, "barrier", device_ids=real_indices)
    if not machine.real:
        _substitute_gloo()


class _NcclOptions:
    """Takes the settings of `ProcessGroupNCCL.Options`, none of which changes a result."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace()


def _substitute_gloo() -> None:
    named_gloo: set[Any] = set()  # The groups that were asked for as Gloo.

    def make_group(position: int) -> Function:
        def make(original: Function, *args: Any, **kwargs: Any) -> Any:
            asked = args[position] if len(args) > position else kwargs.get("backend")
            group = original(*args, **kwargs)
            inherits = asked is None and position > 0 and dist.group.WORLD in named_gloo
            if inherits or str(asked).lower() == "gloo":
                named_gloo.add(group or dist.group.WORLD)
            elif position == 0:
                named_gloo.clear()
            return group

        return make

    def get_backend(original: Function, group: Any = None) -> Any:
        backend = original(group)
        stands_in = backend == "gloo" and (group or dist.group.WORLD) not in named_gloo
        return dist.Backend.NCCL if stands_in and called_by_script() else backend

    convert(dist, "init_process_group", backend=lambda name: _gloo_for(name or "nccl"))
    convert(dist, "new_group", backend=_gloo_for)
    for name, position in zip(_GROUP_MAKERS, (0, 2), strict=True):
        convert(dist, name, pg_options=_unless_for_nccl)
        wrap(dist, name, make_group(position))
    wrap(dist, "get_backend", get_backend)
    answer_scripts(dist, "is_nccl_available", lambda: True)
    if not hasattr(dist, "ProcessGroupNCCL"):
        vars(dist)["ProcessGroupNCCL"] = type("ProcessGroupNCCL", (), {"Options": _NcclOptions})
    convert(DeviceMesh, "__init__", device_type=lambda kind: "cpu" if is_gpu(kind) else kind)

    # NCCL looks only at the number of elements, where Gloo compares shapes.
    for name in (*_GATHERS, *_SCATTERS):
        tensors = ("output", "output_tensor", "input", "input_tensor")
        convert(dist, name, **dict.fromkeys(tensors, _flat))
    wrap(dist, "all_gather", _all_gather)
    wrap(dist, "all_reduce", _all_reduce)
    wrap(dist, "all_to_all", _all_to_all)
    _behave_as_nccl(lambda group: group not in named_gloo and called_by_script())


def _behave_as_nccl(is_nccl: Callable[[Any], bool]) -> None:
    """Remove the differences that would change a script's results without an error."""

    def patch(name: str) -> None:
        signature = inspect.signature(getattr(dist, name))

        def call(original: Function, *args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            given = bound.arguments
            group = given.get("group") or dist.group.WORLD
            if not (isinstance(group, dist.ProcessGroup) and is_nccl(group)):
                return original(*args, **kwargs)
            output = given.get("gather_list") or next(iter(given.values()), None)
            if name not in _COLLECTIVES:
                return in_flight.follow(original(*args, **kwargs), output)
            in_flight.finish(group)
            given.update({key: _without_autograd(value) for key, value in given.items()})
            if name in ("all_reduce", "broadcast", "reduce"):
                _require_dense(given["tensor"])
            is_root = given.get("dst") == dist.get_rank() or given.get("group_dst") == group.rank()
            if name == "reduce" and not is_root:  # Gloo would leave partial sums in it.
                given["tensor"] = given["tensor"].detach().clone()
            return in_flight.follow(original(*bound.args, **bound.kwargs), output, group)

        wrap(dist, name, call)

    def batch(original: Function, p2p_op_list: list[Any]) -> list[Any]:
        works = original(p2p_op_list)
        if not is_nccl(p2p_op_list[0].group) or len(works) != len(p2p_op_list):
            return works
        return list(map(in_flight.follow, works, (op.tensor for op in p2p_op_list)))

    for name in (*_COLLECTIVES, "isend", "irecv"):
        if hasattr(dist, name):
            patch(name)
    wrap(dist, "batch_isend_irecv", batch)


def _without_autograd(value: Any) -> Any:
    """NCCL writes to memory. Gloo also runs operators, which autograd would record or refuse."""
    if type(value) in (list, tuple):
        return type(value)(map(_without_autograd, value))
    is_dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
    # Unlike `detach()`, this does not share the counter of in-place edits.
    return (
        value.data if is_dense and (value.requires_grad or type(value) is torch.Tensor) else value
    )


def _require_dense(tensor: torch.Tensor) -> None:
    """Gloo would overwrite the gaps."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return
    if torch.empty_like(tensor, device="meta").stride() != tensor.stride():
        raise ValueError("NCCL needs a non-overlapping and dense tensor. Use .contiguous().")


def _gloo_for(backend: str | None) -> str | None:
    return "gloo" if "nccl" in str(backend).lower() else backend


def _unless_for_nccl(options: Any) -> Any:
    return None if isinstance(options, dist.ProcessGroupNCCL.Options) else options


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1) if tensor.is_contiguous() else tensor


def _all_gather(
    original: Function, tensor_list: Any, tensor: Any, group: Any = None, async_op: bool = False
) -> Any:
    parts = [part.detach() for part in tensor_list]
    if len({part.numel() for part in parts}) <= 1:
        if all(part.numel() == tensor.numel() and part.is_contiguous() for part in parts):
            parts = [part.view(tensor.shape) for part in parts]
        return original(parts, tensor, group, async_op)
    # NCCL takes parts of different sizes too, and in the same way.
    mine = parts[dist.get_rank(group)]
    mine.copy_(tensor.detach().reshape(mine.shape))
    for rank, part in enumerate(parts):
        work = dist.broadcast(part, group=group, async_op=True, group_src=rank)
        work.wait()
    return work if async_op else None


def _all_to_all(
    original: Function,
    output_tensor_list: Any,
    input_tensor_list: Any,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    # Gloo takes parts of different sizes only within one tensor.
    outputs, inputs = output_tensor_list, input_tensor_list
    if dist.get_rank(group) < 0:
        return original(outputs, inputs, group, async_op)
    sizes = [[part.numel() for part in parts] for parts in (outputs, inputs)]
    sent = torch.cat([part.detach().reshape(-1) for part in inputs])
    received = sent.new_empty(sum(sizes[0]))
    work = dist.all_to_all_single(received, sent, sizes[0], sizes[1], group, async_op=True)
    work.wait()
    for output, part in zip(outputs, received.split(sizes[0]), strict=True):
        output.detach().copy_(part.view(output.shape))
    return work if async_op else None


def _all_reduce(
    original: Function,
    tensor: torch.Tensor,
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> Any:
    if tensor.dtype == torch.bool and op == dist.ReduceOp.SUM:
        op = dist.ReduceOp.MAX  # As NCCL does. Gloo would leave bytes above 1.
    if tensor.is_floating_point() or tensor.is_complex() or op != dist.ReduceOp.AVG:
        return original(tensor, op, group, async_op)
    work = original(tensor, dist.ReduceOp.SUM, group, True)  # Gloo has no mean of integers.
    work.wait()
    tensor.div_(dist.get_world_size(group), rounding_mode="trunc")
    return work if async_op else None
