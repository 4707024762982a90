"""The comparison of weights that only some ranks hold copies of."""

import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from lockstep.comm.channel import Channel, checksum
from lockstep.errors import DivergenceError, OutOfStepError
from lockstep.guard.compare import first_mismatch
from lockstep.guard.replicas import ReplicaGuard

SUBJECT = "the copies of a shard of the weights"
HINT = (
    "FSDP2 copies nothing between replicas, and nor does the wrapper: seed every rank alike before "
    "building or initializing the model, or load a checkpoint. "
)
_SCHEDULED = ("lr", "betas", "momentum", "weight_decay", "eps")


class StepOptions:
    """What the shards were stepped with. One that has no copies would not show a difference."""

    def __init__(self, policy: str) -> None:
        self._policy = policy
        self._used: dict[str, str] = {}

    def add(self, group: Mapping[str, Any], name: str) -> None:
        """An optimizer is about to step `group`, which has the parameter `name`."""
        if self._policy == "off":
            return
        for key in _SCHEDULED:
            value: Any = group.get(key)
            values = value if isinstance(value, (list, tuple)) else [value]
            known = map(float, filter(_is_a_number_on_the_host, values))
            self._used[f"{key} of {name}"] = " and ".join(map(str, known)) or "not set"

    def take(self) -> list[tuple[str, str]]:
        """Those since the last call."""
        used, self._used = self._used, {}
        return list(used.items())

    def report(self, channel: Channel, used: list[tuple[str, str]], step: int) -> None:
        """The ranks have used different ones. A collective."""
        _, sentence, ranks = first_mismatch(channel, used)
        message = (
            f"the ranks have stepped their shards differently: {sentence}. Every rank must run the "
            "same steps and schedule. Give a scheduler that reads the loss its mean over the ranks."
        )
        if self._policy == "raise":
            raise DivergenceError(message, step, (), ranks)
        self._policy = "off"  # They would differ at every step from now on.
        warnings.warn(f"lockstep: {message}", RuntimeWarning, stacklevel=2)


def _is_a_number_on_the_host(value: Any) -> bool:
    """Reading one from a GPU would stall it."""
    if isinstance(value, Tensor):
        return value.is_cpu and value.numel() == 1
    return isinstance(value, numbers.Real)


class Copies(NamedTuple):
    """Shards that the same ranks hold."""

    channel: Channel
    guard: ReplicaGuard
    weights: Mapping[str, Tensor]


def check(
    channel: Channel,
    everything: Iterable[Copies],
    names: Iterable[str],
    reductions: Sequence[Sequence[str]],
    options: StepOptions,
    step: int,
    what: str,
    wait: bool,
) -> None:
    """Compare each with its copies, and raise on all ranks of `channel` if any differ.

    `reductions` are FSDP2's since the last check, each as those of `names` that had a gradient. It
    matches them between ranks by order alone, so ranks that differ have mixed up their gradients.
    """
    found = None
    for copies in everything:
        try:
            copies.guard.check(copies.channel, copies.weights, step, what, wait)
        except DivergenceError as error:
            found = found or (str(error), error.step, error.tensors, error.ranks)
    used = options.take()
    consensus = channel.control_all_reduce(
        what, [checksum(reductions), checksum(used)], bool(found)
    )
    if not consensus.agreed[1]:
        options.report(channel, used, step)
    if consensus.flags:
        reports = [report for report in channel.all_gather(found) if report]
        tensors = dict.fromkeys(name for report in reports for name in report[2])
        ranks = sorted({rank for report in reports for rank in report[3]})
        raise DivergenceError(reports[0][0], reports[0][1], tensors, ranks)
    if not consensus.agreed[0]:
        places: dict[str, list[str]] = {name: [] for name in names}
        for place, reduction in enumerate(reductions, 1):
            for name in reduction:
                places[name].append(str(place))
        listing = [
            (name, f"in reduction {' and '.join(each)}" if each else "unused")
            for name, each in places.items()
        ]
        _, sentence, ranks = first_mismatch(channel, listing)
        raise OutOfStepError(
            f"in {what}, {sentence}. FSDP2 needs every rank to use the same parameters, in the "
            "same order: add 0 * p.sum() to the output for one that a rank leaves out.",
            ranks,
        )
