"""What the ranks of a sharded optimizer check with each other at each step.

All-gathered weights are equal on all ranks whatever went wrong in a shard, so comparing them shows
nothing. These checks look at what goes into a shard's update instead.
"""

import itertools
import warnings
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep import kernels
from lockstep.comm.channel import Channel, checksum, minority
from lockstep.comm.streams import Readback
from lockstep.errors import DivergenceError, listed, ranks_phrase
from lockstep.guard.compare import first_mismatch
from lockstep.params import registry

Listing = list[tuple[str, str]]


def settings_of(
    max_grad_norm: float | None, skip_grad_norm: float | None, groups: Sequence[Any]
) -> Listing:
    """Hyperparameters by name, from named tuples or from the groups themselves."""
    return [("max_grad_norm", str(max_grad_norm)), ("skip_grad_norm", str(skip_grad_norm))] + [
        (f"param_groups[{index}].{name}", _shown(value))
        for index, group in enumerate(groups)
        for name, value in sorted((group if isinstance(group, dict) else group._asdict()).items())
        if name not in ("params", "param_names")
    ]


def _shown(value: Any) -> str:
    if isinstance(value, Tensor) and not (value.is_cpu and value.numel() == 1):
        return "a tensor"  # Reading one on a GPU would stall that.
    if isinstance(value, (list, tuple)):
        return f"({', '.join(map(_shown, value))})"
    if value is None or isinstance(value, str):
        return repr(value)
    return str(float(value)) if hasattr(value, "__float__") else f"a {type(value).__name__}"


class Treatment(NamedTuple):
    """Which group each of some parameters is in, and whose state the user has just replaced."""

    groups: list[int | None]
    replaced: list[int]  # Positions among those parameters.

    @classmethod
    def of(
        cls, groups: Sequence[Any], changed: Iterable[Tensor], params: Collection[Tensor]
    ) -> "Treatment":
        """`params` must be in an order that the ranks share."""
        replaced = set(map(id, changed))
        rows = [row for row, p in enumerate(params) if id(p) in replaced] if replaced else []
        if len(groups) == 1:
            return cls([], rows)
        index = {id(p): i for i, group in enumerate(groups) for p in group["params"]}
        return cls(list(map(index.get, map(id, params))), rows)

    def listing(self, names: Sequence[str]) -> Listing:
        """The same in words."""
        fates = dict.fromkeys(self.replaced, "loaded or cleared")
        groups = [(f"the group of {n}", str(i)) for n, i in zip(names, self.groups, strict=False)]
        states = [(f"the state of {n}", fates.get(i, "as it was")) for i, n in enumerate(names)]
        return groups + states


class OptimizerGuard:
    """Reports disputes by `policy`, and keeps the evidence that is on its way from a GPU."""

    def __init__(self) -> None:
        self.policy = "raise"
        self._reported: set[str] = set()
        self._state: tuple[int, Sequence[Tensor], Sequence[kernels.Piece], Readback] | None = None
        self._evidence: dict[Channel, list[Readback]] = {}

    def settings_differ(self, channel: Channel, listing: Listing, step: int) -> None:
        """Report the first setting that the ranks do not share. A collective."""
        name, sentence, ranks = first_mismatch(channel, listing)
        self._report(
            f"the ranks' optimizers differ at step {step}: {sentence}. Each steps a part of "
            "every weight, so they must match. Step the scheduler on every rank, with values that "
            "all share; group parameters, and load or clear state, on every rank alike.",
            step,
            [name],
            ranks,
        )

    def gradients_checksum(
        self, channel: Channel, evidence: Sequence[Readback], edits: object
    ) -> int:
        """A checksum of what the user has done to the gradients; on a GPU, partly a step late."""
        ready = [each for each in evidence if not each.lags] + self._evidence.get(channel, [])
        return checksum([each.get().tolist() for each in ready], edits)

    def keep_gradients(self, channel: Channel, evidence: Sequence[Readback]) -> None:
        """Keep late `evidence` for the next checksum, once every rank is known to have its own."""
        self._evidence[channel] = [each for each in evidence if each.lags]

    def forget_gradients(self) -> None:
        """Drop the evidence that is on its way: under `Join`, not all ranks have this step's."""
        self._evidence.clear()

    def gradients_differ(self, channel: Channel, own: int, step: int) -> None:
        """Report the ranks that edited gradients in a way of their own. A collective."""
        ranks = channel.named(minority(channel.all_gather(own)))
        self._report(
            f"by step {step}, {ranks_phrase(ranks)} had changed the averaged gradients in another "
            "way than the rest. Clip, unscale or edit `p.grad` alike on every rank; to weight a "
            "rank's share, scale its loss.",
            step,
            ["gradients"],
            ranks,
        )

    def watch_state(
        self, params: Sequence[Tensor], pieces: Sequence[kernels.Piece], step: int
    ) -> None:
        """Start fetching whether this step read the state that the last one wrote."""
        if pieces and self.policy != "off":
            self._state = step, params, pieces, Readback(kernels.checksum_mismatches(pieces))

    def state_is_damaged(self) -> bool:
        """Whether it did not."""
        return self._state is not None and any(self._state[-1].get().tolist())

    def forget_state(self) -> None:
        """The state has been replaced on purpose."""
        self._state = None

    def report_state(self, channel: Channel) -> None:
        """Report the state that changed on any rank. A collective."""
        step, params, pieces, mismatches = self._state or (0, [], [], Readback(torch.empty(0)))
        damaged, self._state = mismatches.get().tolist(), None
        kernels.reset_checksums(list(itertools.compress(pieces, damaged)))
        found = channel.all_gather((step, list(map(_name, itertools.compress(params, damaged)))))
        guilty = [rank for rank, (_, names) in enumerate(found) if names]
        step = found[guilty[0]][0]
        names = list(dict.fromkeys(name for _, each in found for name in each))
        hosts = (f"rank {channel.ranks[rank]} on {channel.hosts[rank].host}" for rank in guilty)
        self._report(
            f"the optimizer's state for {listed(names)} changed between steps {step - 1} and "
            f"{step}, on {listed(hosts)}, without the optimizer's doing. Likely causes: code that "
            "edits `optimizer.state` on some ranks only, a kernel that writes out of "
            f"bounds, or faulty memory. Resume from a checkpoint older than step {step}.",
            step,
            names,
            channel.named(guilty),
        )

    def _report(self, message: str, step: int, names: list[str], ranks: list[int]) -> None:
        if self.policy == "raise":
            raise DivergenceError(message, step, names, ranks)
        if self.policy == "warn" and not self._reported.issuperset(names):
            self._reported.update(names)
            warnings.warn(f"lockstep: {message}", RuntimeWarning, stacklevel=2)


def _name(param: Tensor) -> str:
    return registry.info(param).name or registry.describe(param)
