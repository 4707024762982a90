"""Training from CUDA graphs ends with the bits of eager training."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from lockstep.capturing.function import capture
from lockstep.capturing.history import WARM_UP
from lockstep.check.trial import SMALLEST_BUCKET_MB, Skip, Trial
from lockstep.optim import DistributedFusedAdam

STEPS = 10


def run(trial: Trial) -> str:
    if not trial.is_lockstep:
        raise Skip("only lockstep's wrapper can be captured")
    if trial.device.type != "cuda":
        raise Skip("needs a GPU: a CPU has no graphs")
    eager, _ = _train(trial, lambda function: function)
    captured, function = _train(trial, capture)
    if function.replays != STEPS - WARM_UP:
        trial.fail(f"{function.replays} calls were replayed, and not {STEPS - WARM_UP}")
    trial.expect_between("the vector of weights", captured, eager, eager)
    trial.expect_same_bits("the final weights", [captured])
    return f"{function.replays} replays with dropout and batch norm equal eager steps, bit for bit"


def _train(trial: Trial, decorate: Callable[[Any], Any]) -> tuple[Tensor, Any]:
    torch.manual_seed(trial.rank)
    layers = nn.Linear(16, 200), nn.BatchNorm1d(200), nn.Dropout(), nn.Tanh(), nn.Linear(200, 4)
    model = trial.wrap(nn.Sequential(*layers).to(trial.device), bucket_cap_mb=SMALLEST_BUCKET_MB)
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.01, max_grad_norm=0.1)
    forward_backward = decorate(lambda batch: model(batch).square().mean().backward())
    for _ in trial.steps(STEPS):
        forward_backward(torch.randn(8, 16, device=trial.device))
        optimizer.step()
        optimizer.zero_grad()
    return parameters_to_vector(model.parameters()).detach(), forward_backward
