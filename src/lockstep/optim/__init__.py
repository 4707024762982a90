"""Fused and sharded optimizers."""

from lockstep.optim.distributed_fused_adam import DistributedFusedAdam
from lockstep.optim.distributed_muon import DistributedMuon
from lockstep.optim.fused_adam import FusedAdam
from lockstep.optim.sharded_optimizer import ShardedOptimizer

__all__ = ["DistributedFusedAdam", "DistributedMuon", "FusedAdam", "ShardedOptimizer"]
