"""Adam with its state split over the ranks."""

import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep.optim import adam
from lockstep.optim.partition import Partition
from lockstep.optim.sharded import ShardedOptimizerBase


class DistributedFusedAdam(ShardedOptimizerBase):
    """The update of `FusedAdam`, with each rank keeping and stepping one part of the state.

    Gradients are averaged once, with or without a `lockstep.DDP` around the model, whichever is
    built first. Making one, `step`, `add_param_group` and `consolidate_state_dict` are collectives.

    Args:
        params, lr, betas, eps, weight_decay, adam_w_mode, max_grad_norm: As for `FusedAdam`.
        shard_grads: Keep only this rank's part of each averaged gradient. `p.grad` then supports
            zeroing, scaling, clipping, norms and tests for NaN, and raises for most else.
        process_group: The ranks to split over; by default the wrapper's, or else all replicas.
        on_divergence: As for `lockstep.DDP`, whose value counts where there is a wrapper.
        overlap_param_sync: Let the all-gather of weights run into the next forward. Until then,
            call `param_sync()` before reading weights in any other way.
        bias_correction, amsgrad, maximize, skip_grad_norm: As for `FusedAdam`.
    """

    _rule = adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
        max_grad_norm: float | None = None,
        shard_grads: bool = True,
        process_group: dist.ProcessGroup | None = None,
        *,
        on_divergence: str = "raise",
        overlap_param_sync: bool = False,
        bias_correction: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
        skip_grad_norm: float | None = None,
    ) -> None:
        group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        group |= {"amsgrad": amsgrad, "maximize": maximize}
        defaults = adam.defaults(group, adam_w_mode, bias_correction)
        partition = Partition("DistributedFusedAdam", process_group, shard_grads, on_divergence)
        super().__init__(
            params, defaults, max_grad_norm, skip_grad_norm, partition, overlap_param_sync
        )
