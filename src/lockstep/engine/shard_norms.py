"""The norms of sharded gradients, kept ready so that asking for one is not a collective."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from lockstep import kernels
from lockstep.comm.channel import Channel
from lockstep.comm.transport import Transport
from lockstep.errors import LockstepError
from lockstep.kernels.backend import upload


class ShardNorms:
    """One fp64 norm for each sharded gradient of a plan, the same on every rank.

    Args:
        pieces: This rank's part of each gradient. Most are empty.
        exact: Whether norms must not depend on where the shards' borders fall.

    Attributes:
        edits: What the user has done to single elements since the backward, for comparing ranks.
        operands: Digests of the tensors that those edits used.
        scaled: Whether the user has scaled a gradient since the backward.
    """

    def __init__(
        self, pieces: Sequence[torch.Tensor], channel: Channel, transport: Transport, exact: bool
    ) -> None:
        self._channel, self._transport, self._exact = channel, transport, exact
        self.rows = len(pieces)
        self._pieces = [piece for piece in pieces if piece.numel()]
        self._own_rows = self.indices([row for row, piece in enumerate(pieces) if piece.numel()])
        self.edits: list[tuple[int, str]] = []
        self.operands: list[torch.Tensor] = []
        self.scaled = False
        self.known: dict[float, torch.Tensor] = {}  # By order.

    def indices(self, rows: Sequence[int]) -> torch.Tensor:
        """`rows` as an index into the norms."""
        return upload(rows, torch.int64, self._transport.device)

    def after_backward(self) -> None:
        """Find the 2-norms of new gradients. A collective."""
        self.edits, self.operands = [], []
        self._measure()

    def of_order(self, order: float) -> torch.Tensor:
        """All the norms. A collective if they are of another order, or elements were edited."""
        if order not in self.known:
            if self._exact and order != 2 and not math.isinf(order):
                raise LockstepError(
                    f"with reproducible=True, sharded gradients have no {order:g}-norm: it would "
                    "depend on the number of ranks. Pass shard_grads=False."
                )
            if self._channel.announce is not None:
                raise LockstepError(
                    "under Join, sharded gradients have only the 2-norm that their backward left. "
                    "Clip by that, or pass shard_grads=False."
                )
            self._channel.control_all_reduce(f"taking {order:g}-norms of sharded gradients")
            if order == 2:
                self._measure()
            else:
                self.known[order] = self._general(order)
        return self.known[order]

    def scale(self, rows: Sequence[int], factor: Any) -> None:
        """The gradients in `rows` have been multiplied by `factor`."""
        index = rows[0] if len(rows) == 1 else self.indices(rows)
        self.scaled = True
        self.known.pop(0, None)
        for norms in self.known.values():
            norms[index] *= abs(factor)

    def count(self, name: str, here: int) -> int:
        """Add up the ranks' counts of some elements of a gradient. A collective."""
        self._channel.control_all_reduce(f"counting elements of the sharded gradient of {name!r}")
        return sum(self._channel.all_gather(here))

    def _measure(self) -> None:
        self.scaled = False
        if self._exact:
            squares = kernels.sum_bins(self._all_reduce(kernels.binned_squares(self._pieces)))
        else:
            squares = self._all_reduce(kernels.squared_norms(self._pieces))
        self.known = {2: squares.sqrt_()}

    def _general(self, order: float) -> torch.Tensor:
        parts = [torch.linalg.vector_norm(piece, order).double() for piece in self._pieces]
        mine = torch.stack(parts) if parts else torch.empty(0, dtype=torch.float64)
        if not math.isinf(order):
            return self._all_reduce(mine**order) ** (1 / order) if order else self._all_reduce(mine)
        table = self._spread(mine, 0.0 if order > 0 else math.inf).repeat(self._transport.size, 1)
        self._transport.all_gather(table).wait()
        return table.amax(0) if order > 0 else table.amin(0)

    def _all_reduce(self, mine: torch.Tensor) -> torch.Tensor:
        total = self._spread(mine, 0)
        self._transport.all_reduce(total.view(-1)).wait()
        return total

    def _spread(self, mine: torch.Tensor, blank: float) -> torch.Tensor:
        """A row for each gradient, given those of the pieces that are not empty."""
        mine = mine.to(self._transport.device)
        table = mine.new_full((self.rows, *mine.shape[1:]), blank)
        return table.index_copy_(0, self._own_rows, mine)
