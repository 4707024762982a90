"""Sharded Adam on bf16 weights follows AdamW in fp32.

The gradients are dictated, so errors do not feed back and the tolerance can be derived.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.check.probe import Probe
from lockstep.check.trial import ROUNDOFF, Trial
from lockstep.optim import DistributedFusedAdam

SIZES = (40_001, 3, 16_384, 257, 30_011, 1)
STEPS = 16
# All are exact in fp32. With eps as large as the gradients, Adam no longer hides their scale.
LR, BETAS, EPS, DECAY = 2.0**-8, (7 / 8, 31 / 32), 1.0, 1 / 8


def tolerance(n: int) -> float:
    """How far a right fp32 master can be from the reference, on `n` ranks.

    Weights stay below 2, and no update exceeds LR because no gradient exceeds EPS. In one step a
    weight is rounded 3 times. Its update carries up to 6 roundoffs from each step of the moments'
    history, and 64 from the bias corrections and the division. The reference errs as much again.
    A relative error in the gradients reaches the update twice, once through each moment.
    """
    arithmetic = ROUNDOFF * (3 * 2 + LR * (6 * STEPS + 64))
    return STEPS * 2 * (arithmetic + LR * _gradient_slack(n))


def run(trial: Trial) -> str:
    generator = torch.Generator().manual_seed(0)
    start = (torch.rand(sum(SIZES), generator=generator) * 2 - 1).bfloat16()
    probe = Probe(SIZES).to(trial.device, torch.bfloat16)
    weights: list[Tensor] = list(probe.parameters())
    _copy(weights, start.split(SIZES))
    model = trial.wrap(probe)
    optimizer: DistributedFusedAdam | _ShardedMasters
    if trial.is_lockstep:
        name = "DistributedFusedAdam"
        optimizer = DistributedFusedAdam(weights, LR, BETAS, EPS, DECAY)
    else:
        name = "torch's ZeroRedundancyOptimizer(AdamW) with fp32 masters"
        optimizer = _ShardedMasters(weights)

    reference, allowed = _Reference(start.float()), tolerance(trial.world_size)
    for step in trial.steps(STEPS):
        local, mean = _draw(trial, generator)
        model(list(local.to(trial.device).split(SIZES))).backward()
        if not trial.is_lockstep:  # Each rank's step will read only its own part of them.
            wanted, slack = mean.bfloat16().split(SIZES), _gradient_slack(trial.world_size)
            trial.expect_gradients(f"step {step} in bf16", probe.snapshot(), wanted, slack)
        optimizer.step()
        probe.zero_grad()
        # Rounding keeps order, so a master within the tolerance gives a weight between these.
        master = reference.step(step, mean)
        low, high = (master - allowed).bfloat16(), (master + allowed).bfloat16()
        trial.expect_between(f"step {step} of {name}, the model", torch.cat(weights), low, high)
    trial.expect_same_bits("the final weights", weights)
    return f"{name}: {STEPS} bf16 steps within {allowed:.1e} of fp32 AdamW, before rounding"


def _draw(trial: Trial, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """This rank's gradient and the mean, a power of two of which one rank holds N times."""
    shape = (sum(SIZES),)
    sign = torch.where(torch.rand(shape, generator=generator) < 0.75, 1.0, -1.0)
    mean = sign / 2 ** torch.randint(4, shape, generator=generator)
    holder = torch.randint(trial.world_size, shape, generator=generator)
    return (mean * trial.world_size * (holder == trial.rank)).bfloat16(), mean


def _gradient_slack(n: int) -> float:
    """The relative error of a right mean: none, so long as N x 1/N is 1 in bf16."""
    count, reciprocal = torch.tensor([n, 1 / n], dtype=torch.bfloat16)
    return 0 if count.item() == n and (count * reciprocal).item() == 1 else 3 * 2.0**-8


@torch.no_grad()
def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


class _Reference:
    """AdamW as published, on the host."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.first = self.second = torch.zeros_like(weight)

    def step(self, step: int, grad: Tensor) -> Tensor:
        beta1, beta2 = BETAS
        self.first = beta1 * self.first + (1 - beta1) * grad
        self.second = beta2 * self.second + (1 - beta2) * grad * grad
        first, second = self.first / (1 - beta1**step), self.second / (1 - beta2**step)
        self.weight = self.weight * (1 - LR * DECAY) - LR * first / (second.sqrt() + EPS)
        return self.weight


class _ShardedMasters:
    """The same job from torch's parts, fed with the gradients that the class has averaged."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        from torch.distributed.optim import ZeroRedundancyOptimizer  # Slow to import.

        self.weights = weights
        self.masters = [weight.detach().float().requires_grad_() for weight in weights]
        self.optimizer = ZeroRedundancyOptimizer(
            self.masters, torch.optim.AdamW, lr=LR, betas=BETAS, eps=EPS, weight_decay=DECAY
        )

    def step(self) -> None:
        for master, weight in zip(self.masters, self.weights, strict=True):
            master.grad = None if weight.grad is None else weight.grad.float()
        self.optimizer.step()
        _copy(self.weights, self.masters)
