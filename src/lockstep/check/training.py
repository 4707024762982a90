"""A small network learns, follows one process that sees all the data, and ends bit-equal."""

import torch
from torch import Tensor, nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parameters_to_vector

from lockstep.check.trial import Trial

STEPS = 30
FEATURES, ROWS_PER_RANK = 16, 32
# As a share of the distance that the weights move. Rounding comes to about a millionth, and
# gradients that are 1% off to more than a thousandth.
TOLERANCE = 1e-4


def run(trial: Trial) -> str:
    # Each rank starts from other weights, which the constructor must replace with rank 0's.
    network = _network(trial.rank).to(trial.device)
    model = trial.wrap(network)
    alone = _network(0).double()
    start = _flat(alone)
    # SGD, because Adam takes nearly the same step from a gradient of the wrong scale.
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, 0.5) for each in (network, alone)]
    held_out = _batch(0, 256)
    first_loss = _loss(alone, held_out).item()

    for step in trial.steps(STEPS):
        batch = _batch(step, ROWS_PER_RANK * trial.world_size)
        share = batch[trial.rank :: trial.world_size].to(trial.device, torch.float32)
        _loss(model, share).backward()
        # A last-bit difference in a gradient is often rounded away before it reaches a weight.
        gradients = [weight.grad for weight in network.parameters()]
        trial.expect_same_bits(f"step {step}, the gradients", gradients)
        _loss(alone, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    trial.expect_same_bits("the final weights", network.parameters())
    gap = float((_flat(network) - _flat(alone)).norm() / (_flat(alone) - start).norm())
    if not gap <= TOLERANCE:
        trial.fail(
            f"the weights are {gap:.1e} from one process's, as a share of the distance moved; "
            f"the limit is {TOLERANCE:.0e}"
        )
    with torch.no_grad():
        last_loss = _loss(network, held_out.to(trial.device, torch.float32)).item()
    losses = f"{first_loss:.3f} to {last_loss:.3f}"
    if not last_loss < first_loss / 2:
        trial.fail(f"the loss went from {losses}, and should have halved at least")
    replicas = "; replicas bit-equal" * (trial.world_size > 1)
    return f"loss {losses}; {gap:.1e} from one process (limit {TOLERANCE:.0e}){replicas}"


def _network(seed: int) -> nn.Module:
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(FEATURES, 64), nn.Tanh(), nn.Linear(64, 4))


def _batch(seed: int, rows: int) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(rows, FEATURES, generator=generator, dtype=torch.float64)


def _loss(model: nn.Module, inputs: Tensor) -> Tensor:
    return mse_loss(model(inputs), inputs.view(len(inputs), 4, -1).sum(2).tanh())


def _flat(network: nn.Module) -> Tensor:
    return parameters_to_vector(network.parameters()).detach().cpu().double()
