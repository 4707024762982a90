"""`nanotron.sanity_checks`."""

from collections.abc import Callable

import torch
import torch.distributed as dist

from lockstep.compat.nanotron.distributed import get_global_rank


def assert_tensor_synced_across_pg(
    tensor: torch.Tensor,
    pg: dist.ProcessGroup,
    msg: Callable[[str], str] | None = None,
    reference_rank: int = 0,
) -> None:
    """Raise `AssertionError` on the ranks whose `tensor` is not close to the reference rank's.

    As in nanotron, close means within `assert_close`'s tolerances, and the reference rank raises
    only for a NaN. `lockstep.assert_synced` compares bits, and raises on every rank.
    """
    mine = tensor.detach()
    reference = mine.clone(memory_format=torch.contiguous_format)
    dist.broadcast(reference, get_global_rank(pg, reference_rank), pg)
    torch.testing.assert_close(mine, reference, msg=msg)
