"""apex had two implementations of `SyncBatchNorm`. One serves both names."""

from lockstep.compat.apex.parallel.sync_batchnorm import SyncBatchNorm

__all__ = ["SyncBatchNorm"]
