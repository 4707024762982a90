"""What the ranks of a sharded optimizer check with each other at each step.

Gathered weights are equal on all ranks whatever went wrong in a shard, so comparing them shows
nothing. These checks look at what goes into a shard's update instead.
"""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep import kernels
from lockstep.comm.channel import Channel, checksum, minority
from lockstep.comm.streams import Readback
from lockstep.errors import DivergenceError, listed, ranks_phrase
from lockstep.guard.compare import first_mismatch
from lockstep.optim import formats
from lockstep.optim.slots import Slot
from lockstep.params import registry

Listing = list[tuple[str, str]]


def settings_of(optimizer: Any) -> Listing:
    """The hyperparameters, by name. Those on a GPU are left out: reading them would stall it."""
    listing = [("max_grad_norm", str(optimizer.max_grad_norm))]
    for index, group in enumerate(optimizer.param_groups):
        for name, value in formats.hyper(group)._asdict().items():
            on_gpu = isinstance(value, Tensor) and not value.is_cpu
            listing.append(
                (f"param_groups[{index}].{name}", "a tensor" if on_gpu else str(float(value)))
            )
    return listing


class Treatment(NamedTuple):
    """Which group each of some parameters is in, and whose state the user has just replaced."""

    groups: list[int | None]
    replaced: list[int]  # Positions among those parameters.

    @classmethod
    def of(cls, optimizer: Any, params: Sequence[Tensor]) -> "Treatment":
        """`params` must be in an order that the ranks share."""
        groups, replaced = optimizer.param_groups, set(map(id, optimizer._replaced))
        rows = [row for row, p in enumerate(params) if id(p) in replaced] if replaced else []
        if len(groups) == 1:
            return cls([], rows)
        index = {id(p): i for i, group in enumerate(groups) for p in group["params"]}
        return cls(list(map(index.get, map(id, params))), rows)

    def listing(self, names: Sequence[str]) -> Listing:
        """The same in words."""
        replaced = set(self.replaced)
        groups = [(f"the group of {n}", str(i)) for n, i in zip(names, self.groups, strict=False)]
        return groups + [
            (
                f"the state of {name}",
                "loaded or cleared" if row in replaced else "as it was",
            )
            for row, name in enumerate(names)
        ]


class Agreement:
    """Reports disputes by `policy`, and keeps the evidence that is on its way from a GPU."""

    def __init__(self) -> None:
        self.policy = "raise"
        self._reported: set[str] = set()
        self._seals: tuple[int, list[Slot], Readback] | None = None
        self._marks: dict[Channel, list[Readback]] = {}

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

    def gradients_claim(self, channel: Channel, marks: Sequence[Readback], clamps: object) -> int:
        """A claim for what the user has done to the gradients; on a GPU, partly a step late."""
        ready = [mark for mark in marks if not mark.lags] + self._marks.get(channel, [])
        return checksum([mark.get().tolist() for mark in ready], clamps)

    def keep_gradients(self, channel: Channel, marks: Sequence[Readback]) -> None:
        """Keep late `marks` for the next claim. Only once every rank is known to have its own."""
        self._marks[channel] = [mark for mark in marks if mark.lags]

    def forget_gradients(self) -> None:
        """Drop the marks that are on their way: under `Join`, not all ranks have this step's."""
        self._marks.clear()

    def gradients_differ(self, channel: Channel, claim: int, step: int) -> None:
        """Report the ranks that edited gradients in a way of their own. A collective."""
        ranks = channel.named(minority(channel.gather(claim)))
        self._report(
            f"by step {step}, {ranks_phrase(ranks)} had changed the averaged gradients in another "
            "way than the rest. Clip, unscale or edit `p.grad` alike on every rank; to weight a "
            "rank's share, scale its loss.",
            step,
            ["gradients"],
            ranks,
        )

    def watch_seals(self, slots: Sequence[Slot], step: int) -> None:
        """Start fetching whether this step read the state that the last one wrote."""
        # Most of a rank's pieces are empty, and hold nothing but a step count.
        sealed = [slot for slot in slots if slot.span and slot.piece.seal is not None]
        if sealed and self.policy != "off":
            self._seals = step, sealed, Readback(kernels.broken_seals([s.piece for s in sealed]))

    def seals_broken(self) -> bool:
        """Whether it did not."""
        return self._seals is not None and any(self._seals[2].get().tolist())

    def forget_seals(self) -> None:
        """The state has been replaced on purpose."""
        self._seals = None

    def report_seals(self, channel: Channel) -> None:
        """Report the state that changed on any rank. A collective."""
        step, slots, flags = self._seals or (0, [], Readback(torch.empty(0)))
        broken = [slot for slot, flag in zip(slots, flags.get().tolist(), strict=True) if flag]
        self._seals = None
        kernels.reseal([slot.piece for slot in broken])
        found = channel.gather((step, [_name(slot.param) for slot in broken]))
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
