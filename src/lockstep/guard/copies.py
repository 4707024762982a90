"""The comparison of weights that every tensor-parallel rank has its own copy of, such as norms."""

from collections.abc import Mapping

import torch
import torch.distributed as dist

from lockstep.comm import grid
from lockstep.comm.channel import channel_of, checksum
from lockstep.errors import OutOfStepError
from lockstep.guard.compare import first_mismatch
from lockstep.guard.replicas import ReplicaGuard
from lockstep.params.parameter_set import shape_of
from lockstep.params.placement import Placement

_HINT = (
    "If such a tensor is split over those ranks on purpose, pass it to lockstep.mark_sharded(). "
    "If it is a copy, it needs the same initial value and the same gradient on each of them. "
)


class CopiesGuard:
    """Compares, over the grid's tp group, the weights that are not split over it."""

    def __init__(self, policy: str) -> None:
        self._guard = ReplicaGuard(
            policy, "the tensor-parallel ranks' copies of the weights", _HINT
        )
        self._weights: object = None
        self._listing: list[tuple[str, str]] = []
        self._copies: dict[str, torch.Tensor] = {}

    def check(
        self,
        group: dist.ProcessGroup | None,
        weights: Mapping[str, torch.Tensor],
        step: int,
        what: str,
        wait: bool = False,
    ) -> None:
        """A collective over the tp group, if `group` is the data-parallel group of such a grid."""
        context = grid.current()
        if context is None or context.tp_pg.size() == 1 or self._guard.policy == "off":
            return
        ranks = dist.get_process_group_ranks
        if group is None or ranks(group) != ranks(context.dp_pg):
            return
        channel = channel_of(context.tp_pg, what)
        if weights is not self._weights:
            self._weights = weights
            self._copies = {
                name: param
                for name, param in weights.items()
                if not Placement.of(param).other_shards_among(channel.ranks)
            }
            self._listing = [(name, shape_of(param)) for name, param in self._copies.items()]
        if not channel.control_all_reduce(what, [checksum(self._listing)]).agreed[0]:
            _, sentence, odd = first_mismatch(channel, self._listing)
            raise OutOfStepError(f"among the tensor-parallel ranks, {sentence}. {_HINT}", odd)
        self._guard.check(channel, self._copies, step, what, wait)
