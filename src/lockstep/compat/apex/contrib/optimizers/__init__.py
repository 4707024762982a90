"""`apex.contrib.optimizers`."""

from lockstep.compat.apex.contrib.optimizers.distributed_fused_adam import DistributedFusedAdam

__all__ = ["DistributedFusedAdam"]
