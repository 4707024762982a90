"""A model whose gradients are dictated, and gradients whose mean is known without communicating."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lockstep import _torch
from lockstep.check.trial import ROUNDOFF, Trial

MOST_ACCUMULATED = 4  # Sums of this many draws are still exact.


class Dictate(torch.autograd.Function):
    """A loss whose gradient for `weight` is `gradient`, written `delay` GPU cycles late."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, gradient: Tensor, delay: int) -> Tensor:
        ctx.gradient, ctx.delay = gradient, delay
        return weight.new_zeros(())

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, None, None]:
        if ctx.delay:
            _torch.stall_stream(ctx.delay)
        return ctx.gradient * scale, None, None


class Probe(nn.Module):
    """`probe(gradients).backward()` gives each weight its entry of `gradients`."""

    def __init__(self, sizes: Sequence[int]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(nn.Parameter(torch.zeros(size)) for size in sizes)

    def forward(self, gradients: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.weights, gradients, strict=True)
        return torch.stack([Dictate.apply(weight, grad, 0) for weight, grad in pairs]).sum()

    def snapshot(self) -> list[Tensor | None]:
        """The gradients as the caller's stream sees them now, without waiting for anything."""
        return [None if each.grad is None else each.grad.clone() for each in self.weights]


class Draw(NamedTuple):
    """This rank's gradients, on its device, and their mean over the ranks, on the host."""

    local: list[Tensor]
    mean: list[Tensor]


def draw(trial: Trial, sizes: Sequence[int], seed: int) -> Draw:
    """Random fp32 gradients that average without rounding. All ranks must pass the same seed.

    Every rank holds N x a, and one, chosen anew for each element, holds N x b more. The mean is
    N x a + b. These are integers of one sign, scaled by a power of two, and their total fits in 24
    bits. So neither the order of the sum nor the moment of the division matters, and yet they have
    too many bits to survive a trip through half precision.
    """
    n, total = trial.world_size, sum(sizes)
    generator = torch.Generator().manual_seed(seed)
    top = max(_largest_term(n), 1)
    a, b = torch.randint(1, top + 1, (2, total), generator=generator, dtype=torch.float32)
    holder = torch.randint(n, (total,), generator=generator, dtype=torch.int32)
    scale = torch.full((total,), 2.0 ** -top.bit_length())
    scale[::3] *= -1  # The same in every draw: cancellation would break a relative bound.
    local = n * (a + b * (holder == trial.rank)) * scale
    mean = (n * a + b) * scale
    return Draw(list(local.to(trial.device).split(list(sizes))), list(mean.split(list(sizes))))


def slack(n: int) -> float:
    """The relative error that a right mean of `draw` may have on `n` ranks; mostly none.

    torch and NCCL multiply by 1/N instead of dividing. That rounds to the exact quotient only if
    fp32 holds 1/N to half a roundoff: for 2 to 6 ranks and powers of two, but not for 7.
    """
    reciprocal = torch.tensor(1 / n, dtype=torch.float32).item()
    if abs(reciprocal * n - 1) <= ROUNDOFF / 2 and _largest_term(n) >= 1:
        return 0
    return (n + MOST_ACCUMULATED + 2) * ROUNDOFF


def expect_mean(
    trial: Trial, when: str, seen: Sequence[Tensor | None], mean: Sequence[Tensor]
) -> None:
    """`seen` must be the mean of some draws, with the same bits on every rank. A collective."""
    allowed = slack(trial.world_size)
    trial.expect_gradients(when, seen, mean, allowed)
    if allowed:
        trial.expect_same_bits(f"{when}, the gradients", seen)


def exactness(trial: Trial) -> str:
    """What `expect_mean` has shown, in words."""
    allowed = slack(trial.world_size)
    return f"within {allowed:.1e} and bit-equal across ranks" if allowed else "exact"


def _largest_term(n: int) -> int:
    return 2**24 // (MOST_ACCUMULATED * n * (n + 1))
