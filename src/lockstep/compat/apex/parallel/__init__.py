"""`apex.parallel`. As in apex, `LARC` and `multiproc` are modules, imported by name."""

from torch.distributed import ReduceOp

from lockstep.compat.apex.parallel.distributed import DistributedDataParallel, Reducer
from lockstep.compat.apex.parallel.sync_batchnorm import (
    SyncBatchNorm,
    convert_syncbn_model,
    create_syncbn_process_group,
)

__all__ = [
    "DistributedDataParallel",
    "ReduceOp",
    "Reducer",
    "SyncBatchNorm",
    "convert_syncbn_model",
    "create_syncbn_process_group",
]
