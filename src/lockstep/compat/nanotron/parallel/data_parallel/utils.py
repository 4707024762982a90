"""`nanotron.parallel.data_parallel.utils`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from lockstep.ddp.wrapper import DDP


@contextmanager
def ddp_trigger_sync_in_bwd(model_ddp: nn.Module) -> Iterator[None]:
    """Sync the backward inside, though its forward ran under `no_sync()`. Takes either DDP."""
    if isinstance(model_ddp, DDP):
        with model_ddp.force_sync():
            yield
        return
    if not isinstance(model_ddp, TorchDDP):
        raise AssertionError(  # The type that nanotron's callers catch.
            f"expected a DistributedDataParallel, but got a {type(model_ddp).__name__}."
        )
    before = model_ddp.require_backward_grad_sync, model_ddp.require_forward_param_sync
    model_ddp.require_backward_grad_sync = model_ddp.require_forward_param_sync = True
    try:
        model_ddp.reducer.prepare_for_backward([])
        yield
    finally:
        model_ddp.require_backward_grad_sync, model_ddp.require_forward_param_sync = before


def sync_gradients_across_dp(
    module: nn.Module,
    dp_pg: dist.ProcessGroup,
    reduce_op: Any,
    grad_accumulator: Any,
    **sync_options: Any,
) -> None:
    """Reduce the gradients of an unwrapped module in place, or have `grad_accumulator` do it.

    A gradient that only some ranks have counts as zero on the others.
    """
    if grad_accumulator is not None:
        grad_accumulator.sync_gradients_across_dp(dp_pg=dp_pg, reduce_op=reduce_op, **sync_options)
        return
    if asked := [name for name, value in sync_options.items() if value]:
        raise ValueError(f"{', '.join(asked)} can only be honoured by a grad_accumulator.")
    params = [param for param in module.parameters() if param.requires_grad]
    if not params:
        return
    # Ranks that each skipped their own missing gradients would pair up the wrong tensors.
    flags = [param.grad is not None for param in params]
    used = torch.tensor(flags, dtype=torch.uint8, device=params[0].device)
    dist.all_reduce(used, dist.ReduceOp.MAX, dp_pg)
    for param, is_used in zip(params, used.tolist(), strict=True):
        if is_used:
            grad = param.grad = torch.zeros_like(param) if param.grad is None else param.grad
            dist.all_reduce(grad, reduce_op, dp_pg)
