"""What the trainers' adapters share."""

import contextlib
from collections.abc import Iterable, Iterator

from torch import nn
from torch.optim import Optimizer

from lockstep.checkpoint import entries
from lockstep.checkpoint.coordinator import world_channel
from lockstep.engine import weights
from lockstep.optim.sharded import ShardedOptimizerBase


@contextlib.contextmanager
def needing(extra: str) -> Iterator[None]:
    """Say how to install a trainer that the imports inside do not find."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"lockstep.integrations.{extra} needs the module {error.name!r}. "
            f"Run: pip install 'lockstep-torch[{extra}]'",
            name=error.name,
        ) from error


def sharded(optimizers: Iterable[Optimizer]) -> list[ShardedOptimizerBase]:
    """The sharded ones among `optimizers`, out of the trainers' wrappers."""
    bare = []
    for optimizer in optimizers:
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            optimizer = inner
        bare.append(optimizer)
    return [optimizer for optimizer in bare if isinstance(optimizer, ShardedOptimizerBase)]


def on_any_rank(condition: bool, what: str) -> bool:
    """Whether `condition` holds anywhere in the job. A collective."""
    return bool(world_channel(what).control_all_reduce(what, flags=condition).flags)


def verify(what: str, models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> None:
    """Wait for the guards' verdicts, which are otherwise a step late. A collective."""
    for reducer in entries.reducers({str(i): model for i, model in enumerate(models)}):
        weights.verify(reducer, what)
    for optimizer in sharded(optimizers):
        optimizer._audit(what)
