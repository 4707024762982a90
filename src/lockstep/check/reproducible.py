"""With `reproducible=True`, all the ranks together end with the bits that one rank alone does."""

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.utils import parameters_to_vector

from lockstep.check.trial import Skip, Trial
from lockstep.optim import DistributedFusedAdam

STEPS = 4


def run(trial: Trial) -> str:
    if not trial.is_lockstep:
        raise Skip("only lockstep promises the same bits on any number of ranks")
    trial.need_peers()
    count = 2 * trial.world_size + 1  # So that the ranks' shares are uneven.
    together = _train(trial, None, count)
    first_rank = dist.new_group([0])
    if trial.rank == 0:
        alone = _train(trial, first_rank, count)
        trial.expect_between("the vector of weights", together, alone, alone)
    trial.expect_same_bits("the final weights", [together])
    return (
        f"{trial.world_size} ranks equal one, bit for bit, after {STEPS} steps of {count} "
        "micro-batches with dropout and clipping"
    )


def _train(trial: Trial, group: dist.ProcessGroup | None, count: int) -> Tensor:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(16, 200), nn.Dropout(), nn.Tanh(), nn.Linear(200, 4))
    model = trial.wrap(network.to(trial.device), process_group=group, reproducible=True)
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.01, max_grad_norm=0.1)
    for _ in trial.steps(STEPS):
        for batch in model.accumulate(torch.randn(count, 8, 16)):
            model(batch.to(trial.device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return parameters_to_vector(network.parameters()).detach()
