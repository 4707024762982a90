"""What becomes of the arguments of torch's DDP. The wrapper's docstring lists them."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep import _torch
from lockstep.comm.channel import resolve_group
from lockstep.params.sharding import Sharding

_IN_ORDER = "Leave it out: buckets are launched in the order that they fill."
_REFUSED = {
    "mixed_precision": "Use lockstep.amp.initialize(model, optimizer, opt_level='O2') instead.",
    "delay_all_reduce_named_params": _IN_ORDER,
    "param_to_hook_all_reduce": _IN_ORDER,
}


def refuse(**arguments: object) -> None:
    """Raise for any of these arguments that was given."""
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"lockstep.DDP does not support `{name}`. {_REFUSED[name]}")


def refuse_steps_in_backward(module: nn.Module) -> None:
    """Such optimizers would step on local gradients. torch's DDP runs them itself, later."""
    for name, param in module.named_parameters():
        if _torch.steps_in_backward(param):
            raise ValueError(
                f"{name!r} has an optimizer that steps inside backward, before its gradient is "
                "averaged. Call step() after backward; to save memory, use DistributedFusedAdam."
            )


def group_of(process_group: dist.ProcessGroup | None, device_mesh: Any) -> dist.ProcessGroup | None:
    """The group to average over."""
    if device_mesh is None:
        return resolve_group(process_group)
    if process_group is not None:
        raise ValueError("pass either `process_group` or `device_mesh`, not both.")
    if device_mesh.ndim != 1:
        raise ValueError(
            f"`device_mesh` has {device_mesh.ndim} dimensions. Pass its data-parallel one, "
            "such as mesh['dp']."
        )
    return device_mesh.get_group()


def bucket_caps(cap_mb: float | None, cap_mb_list: Sequence[float] | None) -> tuple[int, ...]:
    """The most bytes in the first bucket, the second, and so on; the last value repeats."""
    sizes = list(cap_mb_list or ([] if cap_mb is None else [cap_mb]))
    if not all(0 <= size < float("inf") for size in sizes):
        raise ValueError(f"bucket_cap_mb must be finite and not negative, but is {sizes}.")
    return tuple(int(size * 2**20) for size in sizes)


def input_device(module: nn.Module, device_ids: Sequence[Any] | None) -> torch.device | None:
    """Where inputs are to be moved, if anywhere."""
    if not device_ids:
        return None
    if len(device_ids) > 1:
        raise ValueError(
            f"`device_ids` is {list(device_ids)}, but a process drives one device. Start one rank "
            "for each, with `lockstep run -n N`."
        )
    devices = {param.device for param in module.parameters()}
    wanted = device_ids[0]
    kinds = {device.type for device in devices} or {"cuda"}
    device = torch.device(min(kinds), wanted) if isinstance(wanted, int) else torch.device(wanted)
    if len(devices) > 1 or any(
        d.type != device.type or (None not in (d.index, device.index) and d.index != device.index)
        for d in devices
    ):
        raise ValueError(
            f"`device_ids` is {list(device_ids)}, but the module is on "
            f"{sorted(map(str, devices))}. Move the module there first, or leave `device_ids` out."
        )
    return next(iter(devices), device)


def refuse_on_shards(sharding: Sharding, reproducible: bool, dtype: torch.dtype | None) -> None:
    """What cannot work on a model that is sharded over the data-parallel ranks."""
    if reproducible:
        raise ValueError(
            f"reproducible=True cannot be used, because the model {sharding.kind}: the order of "
            "its sums depends on the number of ranks. Leave it out."
        )
    if dtype is not None and sharding.fsdp.groups:
        raise ValueError(
            "reduce_dtype cannot be used, because FSDP2 reduces this model's gradients. Pass "
            "fully_shard a MixedPrecisionPolicy(reduce_dtype=...)."
        )


def fsdp_methods(module: nn.Module) -> dict[str, Any]:
    """Those that `fully_shard` has given `module`, which a script will call on its wrapper."""
    kinds = (kind for kind in type(module).__mro__ if kind.__name__ == "FSDPModule")
    return {name: getattr(module, name) for k in kinds for name in vars(k) if name[0] != "_"}
