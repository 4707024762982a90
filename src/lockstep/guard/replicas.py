"""The always-on comparison of the replicas' weights."""

import warnings
from collections.abc import Mapping

import torch

from lockstep import _torch
from lockstep.comm.channel import Channel, checksum
from lockstep.errors import DivergenceError
from lockstep.guard.compare import Sample, Sampler, culprits, differences, measure

POLICIES = ("raise", "warn", "off")

_CAUSES = (
    "Likely causes: weights loaded, edited or added on some ranks only; a step, a learning rate or "
    "a clipping factor that depends on the rank; a step on gradients that were still local, after "
    "no_sync() or inside backward; faulty hardware, if it is one rank and a few bits. Resume from "
    "a checkpoint written no later than the last good step. If replicas differ on purpose during a "
    "backward, as in SAM, put that backward inside `with model.local_weights():`."
)


def check_policy(on_divergence: str) -> str:
    """`on_divergence`, if it is one of the known values."""
    if on_divergence not in POLICIES:
        raise ValueError(f"on_divergence must be 'raise', 'warn' or 'off', not {on_divergence!r}")
    return on_divergence


class ReplicaGuard:
    """Turns weights into a checksum for each control all-reduce, and a mismatch into a report.

    On a GPU the checksum is about the step before, whose digests have reached the host by now.
    """

    def __init__(self, policy: str, subject: str = "the replicas' weights", hint: str = "") -> None:
        self._subject, self._hint = subject, hint
        self.policy = check_policy(policy)
        self._in_flight: tuple[int, Sample] | None = None
        self._offered: tuple[int, Sample] | None = None
        self._sampler = Sampler({})
        self._last_good: int | None = None
        self._reported: set[str] = set()
        self.is_comparing = policy != "off"  # A record needs the verdicts, even if nobody is told.
        self.paused = False  # Inside `local_weights()`.
        self.overdue = False  # Whether a checksum was skipped for that since the last comparison.

    def checksum(self, weights: Mapping[str, torch.Tensor], step: int) -> int | None:
        """Sample `weights`, and return the newest digest that can be had without stalling."""
        if not self.is_comparing:
            return None
        self.overdue = self.paused
        if self.paused:
            earlier, self._in_flight = self._in_flight, None
            return None if earlier is None else self._offer(*earlier)
        sample = self._sample(weights)
        ready: tuple[int, Sample] | None = step, sample
        if sample.lags:
            ready, self._in_flight = self._in_flight, ready
        return None if ready is None else self._offer(*ready)

    def sample_of(self, weights: Mapping[str, torch.Tensor], step: int) -> Sample:
        """The one that `checksum` has just taken for `step`, or else a new one."""
        taken = (each[1] for each in (self._in_flight, self._offered) if each and each[0] == step)
        return next(taken, None) or self._sample(weights)

    @property
    def offered(self) -> Sample | None:
        """The sample that the last checksum was of, until `report`."""
        return self._offered[1] if self._offered else None

    def check(
        self,
        channel: Channel,
        weights: Mapping[str, torch.Tensor],
        step: int,
        what: str,
        wait: bool = False,
    ) -> None:
        """Compare in a control all-reduce of its own. With `wait`, not a step late on a GPU."""
        if self.policy == "off" or channel.size == 1:
            return
        paused, self.paused = self.paused, False
        checksum, self.paused = self.checksum(weights, step), paused
        self.report(channel, channel.control_all_reduce(what, [checksum]).agreed[0], weights)
        if wait and self._in_flight is not None:
            checksum, self._in_flight = self._offer(*self._in_flight), None
            self.report(channel, channel.control_all_reduce(what, [checksum]).agreed[0], weights)

    def sample_for_later(self, weights: Mapping[str, torch.Tensor], step: int) -> None:
        """Sample `weights` for the next checksum that is skipped. Local."""
        self._in_flight, self.overdue = (step, Sample(weights)), False

    def forget(self) -> None:
        """Drop what was sampled: these weights are about to be replaced."""
        self._in_flight = self._offered = None

    def report(self, channel: Channel, agreed: bool, weights: Mapping[str, torch.Tensor]) -> None:
        """Act on how the last checksum compared. A collective if the ranks disagreed."""
        offered, self._offered = self._offered, None
        if agreed or self.policy == "off":
            self._last_good = offered[0] if offered else self._last_good
            return
        odd = differences(channel, self._unreported(offered[1]) if offered else None)
        facts = channel.all_gather((offered[0], self._last_good) if offered else None)
        step, good = next(fact for fact in facts if fact)
        when = "when its backward ended" if good == step else f"at step {good}"
        known = "no earlier step is known good" if good is None else f"they were last equal {when}"
        lines = [f"{self._subject} differ at step {step}; {known}."]
        lines += measure(channel, offered[1].tensors if offered else weights, odd)
        message = "\n  ".join([*lines, self._hint + _CAUSES])
        if self.policy == "raise":
            self.forget()  # The sample on its way would only raise again after a repair.
            raise DivergenceError(message, step, odd, channel.named(culprits(odd)))
        self._reported |= odd.keys()
        warnings.warn(f"lockstep: {message}", RuntimeWarning, stacklevel=2)

    def _sample(self, weights: Mapping[str, torch.Tensor]) -> Sample:
        if not self._sampler.serves(weights):
            self._sampler = Sampler(weights)
        with _torch.profiled("lockstep::hash_weights"):
            return Sample(self._sampler)

    def _offer(self, step: int, sample: Sample) -> int:
        self._offered = step, sample
        return checksum(self._unreported(sample)) if self._reported else sample.checksum()

    def _unreported(self, sample: Sample) -> dict[str, int]:
        return {n: digest for n, digest in sample.digests().items() if n not in self._reported}
