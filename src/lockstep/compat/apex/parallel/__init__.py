"""`apex.parallel`. As in apex, `LARC` is a module, and `multiproc` is imported by name."""

from torch.distributed import ReduceOp

from lockstep.compat.apex.parallel import LARC, optimized_sync_batchnorm
from lockstep.compat.apex.parallel.distributed import DistributedDataParallel, Reducer
from lockstep.compat.apex.parallel.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = [
    "LARC",
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
    "optimized_sync_batchnorm",
]
