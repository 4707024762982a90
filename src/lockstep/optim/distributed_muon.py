"""Muon with each matrix stepped by one rank."""

import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep.optim import muon
from lockstep.optim.partition import Partition
from lockstep.optim.sharded import ShardedOptimizerBase


class DistributedMuon(ShardedOptimizerBase):
    """The update of `torch.optim.Muon`, with each matrix and its momentum on one rank.

    A group with `algorithm="adamw"` is stepped as by `DistributedFusedAdam`, with that class's
    default `betas` and `eps`. Other groups take matrices only. Half-precision weights have fp32
    masters and momentum.

    Args:
        params: Matrices, or groups of parameters.
        lr: The learning rate. An AdamW group inherits it.
        weight_decay: The rate of decoupled weight decay. An AdamW group inherits it too.
        momentum: The decay rate of the momentum.
        nesterov: Whether it is Nesterov's.
        ns_coefficients, ns_steps: The polynomial of the Newton-Schulz iteration, and its steps.
        eps: The least norm by which a matrix is divided before that iteration.
        adjust_lr_fn: How a matrix's shape scales its step. None and "original" are as in Muon's
            first version. With "match_rms_adamw", AdamW's learning rate suits Muon too.
        max_grad_norm, skip_grad_norm: As for `FusedAdam`. The norm is over all groups.
        shard_grads, process_group, on_divergence, overlap_param_sync: As for
            `DistributedFusedAdam`.
    """

    _rule = muon

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        max_grad_norm: float | None = None,
        *,
        skip_grad_norm: float | None = None,
        shard_grads: bool = True,
        process_group: dist.ProcessGroup | None = None,
        on_divergence: str = "raise",
        overlap_param_sync: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        partition = Partition("DistributedMuon", process_group, shard_grads, on_divergence)
        limits = max_grad_norm, skip_grad_norm
        super().__init__(params, defaults, *limits, partition, overlap_param_sync)
