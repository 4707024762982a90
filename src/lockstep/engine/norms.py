"""The norms of sharded gradients, kept ready so that asking for one is not a collective."""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from lockstep import kernels
from lockstep.comm.channel import Channel
from lockstep.comm.transport import Transport
from lockstep.errors import LockstepError
from lockstep.kernels.backend import upload

if TYPE_CHECKING:
    from lockstep.engine.shard import ShardedSlot


class Norms:
    """One fp64 norm for each sharded slot of a reducer, the same on every rank."""

    def __init__(
        self, slots: Sequence["ShardedSlot"], channel: Channel, transport: Transport
    ) -> None:
        self._count = len(slots)
        self.exact = False  # Whether norms must not depend on where the shards' borders fall.
        # Tells the reducer to look whether its last backward has failed.
        self.notice_failure: Callable[[], None] = lambda: None
        self._channel = channel
        self._transport = transport
        for index, slot in enumerate(slots):
            slot.index, slot.norms = index, self
        here = [slot for slot in slots if slot.owned]
        self._pieces = [slot.piece for slot in here]
        self._indices = self.indices(here)
        # Edits of single elements since the backward, and digests of the tensors that they used.
        self.clamps: list[tuple[int, str]] = []
        self.operands: list[torch.Tensor] = []
        self.scaled = False  # Whether the user has scaled a gradient since the backward.
        self._known: dict[float, torch.Tensor] = {}

    def indices(self, slots: Sequence["ShardedSlot"]) -> torch.Tensor:
        """Where the norms of `slots` stand."""
        return upload([slot.index for slot in slots], torch.int64, self._transport.device)

    def measure(self) -> None:
        """Find the 2-norms. A collective, at the end of a backward."""
        self.scaled = False
        if self.exact:
            mine = kernels.binned_squares(self._pieces).to(self._transport.device)
            bins = mine.new_zeros(self._count, mine.shape[1]).index_copy_(0, self._indices, mine)
            self._transport.add(bins.view(-1)).wait()
            squares = kernels.sum_bins(bins)
        else:
            squares = self._add_up(kernels.squared_norms(self._pieces))
        self._known = {2: squares.sqrt_()}

    @property
    def clamped(self) -> bool:
        """Whether the 2-norms would have to be measured again."""
        return 2 not in self._known

    def adopt(self, norms: torch.Tensor) -> None:
        """Take another rank's 2-norms."""
        self._known = {2: norms.to(self._transport.device)}

    def of_order(self, order: float) -> torch.Tensor:
        """All the norms. A collective if they are of another order, or were changed by clamping."""
        if order not in self._known:
            if self.exact and order != 2 and not math.isinf(order):
                raise LockstepError(
                    f"with reproducible=True, sharded gradients have no {order:g}-norm: it would "
                    "depend on the number of ranks. Pass shard_grads=False."
                )
            if self._channel.announce is not None:
                raise LockstepError(
                    "under Join, sharded gradients have only the 2-norm that their backward left. "
                    "Clip by that, or pass shard_grads=False."
                )
            self._channel.meet(f"taking {order:g}-norms of sharded gradients")
            if order == 2:
                self.measure()
            else:
                self._known[order] = self._general(order)
        return self._known[order]

    def scale(self, slots: Sequence["ShardedSlot"], factor: Any) -> None:
        """The gradients of `slots` have been multiplied by `factor`."""
        index = slots[0].index if len(slots) == 1 else self.indices(slots)
        self.scaled = True
        for order, norms in list(self._known.items()):
            if order == 0:
                del self._known[order]
            else:
                norms[index] *= abs(factor)

    def count(self, slot: "ShardedSlot", here: int) -> int:
        """Add up the ranks' counts of some elements of a gradient. A collective."""
        self._channel.meet(f"counting elements of the sharded gradient of {slot.name!r}")
        return sum(self._channel.gather(here))

    def forget_edits(self) -> None:
        """A backward has ended."""
        self.clamps, self.operands = [], []

    def forget(self) -> None:
        """Some gradient has changed in a way that its norm does not follow from."""
        self._known = {}

    def _general(self, order: float) -> torch.Tensor:
        parts = [torch.linalg.vector_norm(piece, order).double() for piece in self._pieces]
        mine = torch.stack(parts) if parts else torch.empty(0)
        if math.isinf(order):
            table = self._spread(mine, self._transport.size, 0.0 if order > 0 else math.inf)
            self._transport.gather(table).wait()
            return table.amax(0) if order > 0 else table.amin(0)
        return self._add_up(mine) if order == 0 else self._add_up(mine**order) ** (1 / order)

    def _add_up(self, mine: torch.Tensor) -> torch.Tensor:
        total = self._spread(mine, 1, 0.0)[0]
        self._transport.add(total).wait()
        return total

    def _spread(self, mine: torch.Tensor, rows: int, blank: float) -> torch.Tensor:
        device = self._transport.device
        table = torch.full((rows, self._count), blank, dtype=torch.float64, device=device)
        return table.index_copy_(1, self._indices, mine.to(table).expand(rows, -1))
