"""The insides of FSDP2, which has no hooks for the end of a backward or for its all-reduce."""

import contextlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn


def is_fsdp1(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FullyShardedDataParallel)


class FsdpGroup:
    """Parameters that FSDP2 all-gathers and reduce-scatters together."""

    def __init__(self, group: Any) -> None:
        self._group, self.mesh = group, group.mesh_info.mesh
        self.shards = self.mesh.size(-1)
        self.replicas = self.mesh.size() // self.shards

    def parameters(self) -> list[Tensor]:
        """The sharded ones, which optimizers step. A module may show whole ones in their place."""
        return [each.sharded_param for each in self._group.fsdp_params]

    def homes(self) -> list[list[tuple[nn.Module, str]]]:
        """For each parameter, the modules that have it, and what they call it."""
        infos = (each._module_info for each in self._group.fsdp_params)
        return [
            [(i.module, i.param_name), *zip(i.shared_modules, i.shared_param_names, strict=True)]
            for i in infos
        ]

    def process_groups(self) -> list[dist.ProcessGroup]:
        return self.mesh.get_all_groups()

    def unreduced(self) -> list[tuple[Tensor, Tensor]]:
        """The parameters that have a whole, local gradient, each with that."""
        params = self._group.fsdp_params
        return [(p.sharded_param, grad) for p in params if (grad := _whole_gradient(p)) is not None]

    def drop_unreduced(self, params: set[int]) -> None:
        """For the parameters with these ids."""
        for each in self._group.fsdp_params:
            if id(each.sharded_param) in params and _whole_gradient(each) is not None:
                each._unsharded_param.grad = None
                if each.unsharded_accumulated_grad is not None:  # In torch 2.16 that is the same.
                    each.unsharded_accumulated_grad = None

    @property
    def reduces(self) -> tuple[bool, bool]:
        """Whether backwards reduce-scatter, and whether they then all-reduce among replicas."""
        return self._group.reduce_grads, self._group.all_reduce_grads

    @reduces.setter
    def reduces(self, values: tuple[bool, bool]) -> None:
        self._group.reduce_grads, self._group.all_reduce_grads = values

    @property
    def reduce_dtype(self) -> torch.dtype | None:
        return self._group._reduce_dtype

    @property
    def awaits_all_reduce(self) -> bool:
        """Whether it holds gradients that are reduce-scattered, and not yet in `.grad`."""
        return self._group._partial_reduce_output is not None

    def divide_by(self, ranks: int) -> None:
        """In place of the size of its mesh, unless the user has chosen a divisor."""
        if self._group.gradient_divide_factor is None:
            self._group.gradient_divide_factor = float(ranks)
            self._group.force_sum_reduction_for_comms = True  # Gloo has no scaled sum.

    def reshard(self) -> None:
        self._group.reshard()

    def all_gather_in_flight(self) -> tuple[Any, int] | None:
        """For one that is yet to be waited for: any event after it, and its result's bytes."""
        if (result := self._group._all_gather_result) is None:
            return None
        event = result.all_gather_event if result.all_gather_work is None else None
        return event, result.all_gather_output.nbytes

    def reduction_event(self) -> Any:
        """The event after the last reduce-scatter and all-reduce, if there is one."""
        return self._group._post_reduce_event

    def intercept(self, method: str, around: Callable[[Callable[[], Any]], Any]) -> None:
        """Have "unshard", "wait_for_unshard", "post_backward" or "finalize_backward" go through
        `around`, which is given the call to make. It replaces any earlier one."""
        original = getattr(type(self._group), method)

        def intercepted(group: Any, *args: Any, **kwargs: Any) -> Any:
            return around(lambda: original(group, *args, **kwargs))

        uncompiled = torch._disable_dynamo(intercepted)
        setattr(self._group, method, types.MethodType(uncompiled, self._group))


def _whole_gradient(param: Any) -> Tensor | None:
    if param.unsharded_accumulated_grad is not None:
        return param.unsharded_accumulated_grad
    return param._unsharded_param.grad if hasattr(param, "_unsharded_param") else None


class Fsdp:
    """All that `fully_shard` has been applied to inside a module."""

    def __init__(self, module: nn.Module) -> None:
        fsdp = sys.modules.get("torch.distributed.fsdp")
        layers = [m for m in module.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []
        self._states = list({layer._get_fsdp_state(): None for layer in layers})
        self.groups = [FsdpGroup(group) for state in self._states for group in _groups_of(state)]

    def is_last_backward(self) -> bool:
        """If not, the user has told it not to wait for its reductions yet."""
        contexts = [state._state_ctx for state in self._roots()]
        is_manual = any(getattr(each, "manual_backward_finalization", False) for each in contexts)
        return not is_manual and all(each.is_last_backward for each in contexts)

    def has_run(self) -> bool:
        """Whether there has been a forward, which fixes its dtypes."""
        return bool(self._roots())

    def has_callback_queued(self) -> bool:
        """Whether it has yet to end the running backward."""
        return any(state._state_ctx.post_backward_final_callback_queued for state in self._roots())

    def reshard(self) -> None:
        """Drop the whole weights that a forward has kept: they would miss a change of shards."""
        for group in self.groups:
            group.reshard()

    def end_backward(self) -> None:
        """Do what it does when a backward ends: reduce all that is left, and wait."""
        for state in self._roots():
            with _as_last_backward(state._state_ctx):
                state._root_post_backward_final_callback()

    def _roots(self) -> list[Any]:
        return [state for state in self._states if state._is_root]


def _groups_of(state: Any) -> list[Any]:
    """From torch 2.12 on, a module may have several."""
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    return [] if state._fsdp_param_group is None else [state._fsdp_param_group]


@contextlib.contextmanager
def _as_last_backward(context: Any) -> Iterator[None]:
    before, context.is_last_backward = context.is_last_backward, True
    if hasattr(context, "manual_backward_finalization_active"):  # In torch 2.16.
        context.manual_backward_finalization_active = False
    try:
        yield
    finally:
        context.is_last_backward = before


def is_tensor_parallel(layer: nn.Module) -> bool:
    """Whether torch's `parallelize_module` has split the layer by rows or by columns."""
    is_distributed = getattr(layer, "_distribute_module_applied", False)
    return is_distributed and isinstance(layer, (nn.Linear, nn.Embedding))


def group_over(mesh: Any) -> dist.ProcessGroup:
    """The group of all of a mesh's ranks. If it has several dimensions, all ranks must call it."""
    return (mesh if mesh.ndim == 1 else mesh._flatten()).get_group()


def shard_box(tensor: Any, coordinate: list[int]) -> tuple[slice, ...]:
    """The part of a DTensor that the rank at `coordinate` of its mesh holds."""
    from torch.distributed.tensor._utils import _compute_local_shape_and_global_offset

    shape, origin = _compute_local_shape_and_global_offset(
        tensor.shape, tensor.device_mesh.shape, coordinate, tensor.placements
    )
    return tuple(slice(start, start + size) for start, size in zip(origin, shape, strict=True))


def forget_meshes() -> None:
    """DTensor's caches take a new mesh for an equal one whose groups have been destroyed."""
    if "torch.distributed.tensor" in sys.modules:
        from torch.distributed.tensor.debug import _clear_sharding_prop_cache

        _clear_sharding_prop_cache()
