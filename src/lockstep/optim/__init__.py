"""Fused Adam optimizers."""

from lockstep.optim.fused_adam import FusedAdam

__all__ = ["FusedAdam"]
