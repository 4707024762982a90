"""What a check is given: the class under test, and comparisons that do not rely on it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lockstep.ddp.wrapper import DDP

ROUNDOFF = 2.0**-24  # The largest relative error of one rounding to fp32.
SMALLEST_BUCKET_MB = 1e-5  # Ten bytes, which leaves each tensor alone in its bucket.


class Skip(Exception):
    """A check cannot run here. Every rank must raise it alike."""


@dataclass
class Trial:
    """One run of one check on one rank.

    A wrong value is recorded, not raised, so that the rank stays in step with its peers.

    Attributes:
        implementation: The class under test.
        device: Where this rank computes.
        heartbeat: Tells the supervisor that this rank is not stuck.
        finding: The first thing found wrong on this rank.
    """

    implementation: Callable[..., Any]
    device: torch.device
    heartbeat: Callable[[], None] = lambda: None
    rank: int = field(default_factory=dist.get_rank)
    world_size: int = field(default_factory=dist.get_world_size)
    finding: str | None = None

    @property
    def is_lockstep(self) -> bool:
        """Whether the class is lockstep's own. A subclass is not."""
        return self.implementation is DDP

    def need_peers(self) -> None:
        """Skip a check that a lone rank would pass whatever the class did."""
        if self.world_size == 1:
            raise Skip("one rank cannot show sync")

    def wrap(self, module: nn.Module, **options: Any) -> Any:
        """`module` in the class under test. `options` are arguments of torch's DDP."""
        if self.device.type == "cuda":
            options["device_ids"] = [self.device.index]
        self.heartbeat()
        return self.implementation(module, **options)

    def steps(self, count: int) -> Iterator[int]:
        """1 to `count`. The time limit starts again at each."""
        for step in range(1, count + 1):
            self.heartbeat()
            yield step

    def fail(self, finding: str) -> None:
        """Record a fault. Later ones are dropped, being mostly its consequences."""
        self.finding = self.finding or finding

    def expect_between(self, what: str, seen: Tensor, low: Tensor, high: Tensor) -> None:
        """Every element of `seen` must lie within its bounds, which no NaN does."""
        if (seen.shape, seen.dtype) != (low.shape, low.dtype):
            self.fail(
                f"{what} is {seen.dtype} {list(seen.shape)}, not {low.dtype} {list(low.shape)}"
            )
            return
        seen, low, high = (each.detach().cpu().flatten() for each in (seen, low, high))
        wrong = ~((seen >= low) & (seen <= high))
        if wrong.any():
            first = int(wrong.byte().argmax())
            bounds = dict.fromkeys(f"{bound[first].item():.9g}" for bound in (low, high))
            self.fail(
                f"{what} is wrong in {int(wrong.sum()):,} of {seen.numel():,} elements: "
                f"element {first} is {seen[first].item():.9g}, expected {' to '.join(bounds)}"
            )

    def expect_gradients(
        self, when: str, seen: Iterable[Tensor | None], wanted: Iterable[Tensor], slack: float = 0
    ) -> None:
        """Each gradient must be the wanted one, exactly or within a relative `slack`."""
        for index, (grad, value) in enumerate(zip(seen, wanted, strict=True)):
            what = f"{when}, gradient {index}"
            if grad is None:
                self.fail(f"{what} is None")
            elif slack:
                margin = value.abs() * slack
                self.expect_between(what, grad, value - margin, value + margin)
            else:
                self.expect_between(what, grad, value, value)

    def expect_same_bits(self, what: str, tensors: Iterable[Tensor | None]) -> None:
        """The tensors must hold the bytes that they do on rank 0. A collective."""
        parts = [
            t.detach().contiguous().view(-1).view(torch.uint8) for t in tensors if t is not None
        ]
        ours = torch.cat([torch.empty(0, dtype=torch.uint8, device=self.device), *parts])
        size = torch.tensor([ours.numel()], device=self.device)
        dist.broadcast(size, 0)
        theirs = ours.clone() if self.rank == 0 else ours.new_empty(int(size))
        if theirs.numel():
            dist.broadcast(theirs, 0)
        if ours.shape != theirs.shape:
            self.fail(f"{what} take {ours.numel():,} bytes here and {int(size):,} on rank 0")
        elif differing := int((ours != theirs).sum()):
            self.fail(f"{what} differ from rank 0's in {differing:,} of {ours.numel():,} bytes")
