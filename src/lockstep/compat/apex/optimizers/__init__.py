"""`apex.optimizers`."""

from lockstep.compat.apex.optimizers.fused_adam import FusedAdam
from lockstep.compat.apex.optimizers.fused_lamb import FusedLAMB
from lockstep.compat.apex.optimizers.fused_sgd import FusedSGD

__all__ = ["FusedAdam", "FusedLAMB", "FusedSGD"]
