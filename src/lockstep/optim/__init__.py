"""Fused Adam optimizers."""

from lockstep.optim.distributed_fused_adam import DistributedFusedAdam
from lockstep.optim.fused_adam import FusedAdam

__all__ = ["DistributedFusedAdam", "FusedAdam"]
