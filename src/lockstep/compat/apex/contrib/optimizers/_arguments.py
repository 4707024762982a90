"""The two argument lists that apex's DistributedFusedAdam has had, and which values we refuse."""

from collections.abc import Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.compat.apex.optimizers._shared import refuse_amsgrad
from lockstep.params.masters import HALVES

# What follows `params, lr, bias_correction, betas, eps`, in order, with the defaults.
_CURRENT: dict[str, Any] = {
    "adam_w_mode": True,
    "weight_decay": 0.0,
    "amsgrad": False,
    "dtype": torch.float32,
    "grad_sync_dtype": None,
    "param_sync_dtype": None,
    "device": "cuda",
    "process_group": None,
    "distributed_process_group": None,
    "redundant_process_group": None,
    "average_grad_sync": True,
    "overlap_grad_sync": True,
    "overlap_param_sync": False,
    "bucket_cap_mb": 100.0,
    "pipeline_size": 2,
    "contiguous_param_buffer": False,
    "contiguous_grad_buffer": False,
    "store_params": True,
    "store_param_remainders": False,
    "with_scaled_states": False,
    "nccl_ub": False,
    "capturable": False,
}
_OF_2020: dict[str, Any] = {
    "eps_inside_sqrt": False,
    "weight_decay": 0.0,
    "max_grad_norm": 0.0,
    "amsgrad": False,
    "flat_mt": False,
    "overlap_reductions": True,
    "compute_L2_grad_norm": False,
    "dwu_group_size": 0,
    "dwu_num_blocks": 4,
    "dwu_num_chunks": 4,
    "dwu_num_rs_pg": 1,
    "dwu_num_ar_pg": 4,
    "dwu_num_ag_pg": 0,
    "predivide": True,
    "e5m2_allgather": False,
    "do_not_flatten_model": False,
    "step_supports_amp_scaling": True,
    "num_process_groups": 1,
    "current_process_group": None,
    "process_group_id": 0,
    "process_group_size": 0,
    "clip_grad_norm": True,
    "model_parallel": False,
}
_REFUSED = {
    "eps_inside_sqrt": "eps is always added outside the square root",
    "e5m2_allgather": "weights are always gathered in their own dtype",
    "with_scaled_states": "the state is always kept in fp32",
    "model_parallel": "use lockstep.mark_sharded to have norms span a split model",
}


def bind(args: Sequence[Any], kwargs: Mapping[str, Any]) -> SimpleNamespace:
    """Every option of both lists, and `of_2020`: whether the call was written for the older one."""
    of_2020 = _is_of_2020(args, kwargs)
    order = list(_OF_2020 if of_2020 else _CURRENT)
    if len(args) > len(order):
        raise TypeError(f"DistributedFusedAdam takes at most {len(order) + 5} positional arguments")
    given = dict(zip(order, args, strict=False))
    for name in kwargs:
        if name in given:
            raise TypeError(f"DistributedFusedAdam got multiple values for argument {name!r}")
        if name not in _CURRENT and name not in _OF_2020:
            raise TypeError(f"DistributedFusedAdam got an unexpected keyword argument {name!r}")
    options = _CURRENT | _OF_2020 | given | dict(kwargs)
    refuse_amsgrad(options["amsgrad"])
    for name, reason in _REFUSED.items():
        if options[name]:
            raise ValueError(f"{name}=True is not supported: {reason}. Leave it out.")
    return SimpleNamespace(**options, of_2020=of_2020)


def _is_of_2020(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    if len(args) > 3:  # `amsgrad` then, `dtype` now.
        return not isinstance(args[3], torch.dtype)
    if len(args) == 3 and not isinstance(args[2], bool):  # `max_grad_norm` then, `amsgrad` now.
        return True
    return any(name in _OF_2020 and name not in _CURRENT for name in kwargs)


def check_sizes(options: SimpleNamespace, size: int) -> None:
    """Raise if the options speak of other ranks than the `size` that gradients are reduced over."""
    if options.num_process_groups > 1 and options.current_process_group is None:
        raise ValueError("num_process_groups above 1 needs current_process_group: this rank's.")
    if 0 < options.process_group_size != size:
        raise ValueError(
            f"process_group_size is {options.process_group_size}, but gradients are reduced over "
            f"{size} ranks. Leave it out, or pass the sub-group as current_process_group."
        )
    if options.distributed_process_group is not None:
        redundant = options.redundant_process_group
        copies = 1 if redundant is None else dist.get_world_size(redundant)
        if (spanned := dist.get_world_size(options.distributed_process_group) * copies) != size:
            raise ValueError(
                f"distributed_process_group and redundant_process_group span {spanned} ranks, but "
                f"process_group has {size}. Pass a process_group of just those ranks."
            )


def check_dtypes(params: Sequence[Tensor], options: SimpleNamespace) -> None:
    """Raise for options under which apex would round weights or state other than we do."""
    for own in {param.dtype for param in params}:
        kept = torch.promote_types(own, torch.float32)
        if options.dtype not in (torch.float32, kept):
            raise ValueError(
                f"dtype={options.dtype} is not supported: the state of {own} weights is always "
                f"kept in {kept}. Leave it out."
            )
        sync = options.param_sync_dtype
        if sync is not None and not (sync.is_floating_point and _holds(sync, own)):
            raise ValueError(
                f"param_sync_dtype={sync} is not supported for {own} weights, which are always "
                "gathered as they are. Leave it out, or cast the model."
            )
        if own in HALVES and not (options.store_params or options.store_param_remainders):
            raise ValueError(
                f"store_params=False is not supported for {own} weights, which always have fp32 "
                "masters. Leave it out."
            )
    if options.grad_sync_dtype not in (None, *HALVES, torch.float32, torch.float64):
        raise ValueError(f"grad_sync_dtype must be a float dtype, not {options.grad_sync_dtype!r}.")


def _holds(wide: torch.dtype, narrow: torch.dtype) -> bool:
    return wide == narrow or wide.itemsize > narrow.itemsize


def set_grad_dtypes(params: Sequence[Tensor], options: SimpleNamespace) -> None:
    """Have autograd give gradients in the dtype that they are to be added up in."""
    for param in params:
        dtype = options.grad_sync_dtype
        if dtype is None and not options.of_2020 and param.dtype in HALVES:
            dtype = torch.float32
        if dtype is not None:  # Even if it is the weight's own, so that it outlasts a cast.
            grad, param.grad = param.grad, None
            param.grad_dtype = dtype
            param.grad = None if grad is None else grad.to(dtype)
