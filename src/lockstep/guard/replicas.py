"""The always-on comparison of the replicas' weights."""

import array
import warnings
from collections.abc import Mapping

import torch
import xxhash

from lockstep.comm.channel import Channel
from lockstep.errors import DivergenceError
from lockstep.guard.compare import Sample, culprits, differences, measure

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
    """Turns weights into a claim for each meeting, and a disputed claim into a report.

    On a GPU the claim is about the step before, whose digests have reached the host by now.
    """

    def __init__(self, policy: str, subject: str = "the replicas' weights", hint: str = "") -> None:
        self._subject, self._hint = subject, hint
        self.policy = check_policy(policy)
        self._travelling: tuple[int, Sample] | None = None
        self._claimed: tuple[int, Mapping[str, torch.Tensor], dict[str, int]] | None = None
        self._last_good: int | None = None
        self._reported: set[str] = set()
        self.paused = False  # Inside `local_weights()`.
        self.overdue = False  # Whether a claim was skipped for that since the last comparison.

    def claim(self, weights: Mapping[str, torch.Tensor], step: int) -> int | None:
        """Sample `weights`, and return the newest digest that can be had without stalling."""
        if self.policy == "off":
            return None
        self.overdue = self.paused
        if self.paused:
            earlier, self._travelling = self._travelling, None
            return None if earlier is None else self._stake(*earlier)
        sample = Sample(weights)
        ready: tuple[int, Sample] | None = step, sample
        if sample.lags:
            ready, self._travelling = self._travelling, ready
        return None if ready is None else self._stake(*ready)

    def check(
        self,
        channel: Channel,
        weights: Mapping[str, torch.Tensor],
        step: int,
        what: str,
        wait: bool = False,
    ) -> None:
        """Compare in a meeting of its own. With `wait`, also on a GPU, the weights as they are."""
        if self.policy == "off" or channel.size == 1:
            return
        paused, self.paused = self.paused, False
        claim, self.paused = self.claim(weights, step), paused
        self.judge(channel, channel.meet(what, [claim]).agreed[0], weights)
        if wait and self._travelling is not None:
            claim, self._travelling = self._stake(*self._travelling), None
            self.judge(channel, channel.meet(what, [claim]).agreed[0], weights)

    def sample_for_later(self, weights: Mapping[str, torch.Tensor], step: int) -> None:
        """Sample `weights` for the next claim that is skipped. Local."""
        self._travelling, self.overdue = (step, Sample(weights)), False

    def forget(self) -> None:
        """Drop what was sampled: these weights are about to be replaced."""
        self._travelling = self._claimed = None

    def judge(self, channel: Channel, agreed: bool, weights: Mapping[str, torch.Tensor]) -> None:
        """Act on a meeting's verdict on the last claim. A collective if the ranks disagreed."""
        claimed, self._claimed = self._claimed, None
        if agreed:
            self._last_good = claimed[0] if claimed else self._last_good
            return
        odd = differences(channel, claimed[2] if claimed else None)
        facts = channel.gather((claimed[0], self._last_good) if claimed else None)
        step, good = next(fact for fact in facts if fact)
        when = "when its backward ended" if good == step else f"at step {good}"
        known = "no earlier step is known good" if good is None else f"they were last equal {when}"
        lines = [f"{self._subject} differ at step {step}; {known}."]
        lines += measure(channel, claimed[1] if claimed else weights, odd)
        message = "\n  ".join([*lines, self._hint + _CAUSES])
        if self.policy == "raise":
            self.forget()  # The sample on its way would only raise again after a repair.
            raise DivergenceError(message, step, odd, channel.named(culprits(odd)))
        self._reported |= odd.keys()
        warnings.warn(f"lockstep: {message}", RuntimeWarning, stacklevel=2)

    def _stake(self, step: int, sample: Sample) -> int:
        digests = sample.digests()
        for name in self._reported:
            digests.pop(name, None)
        self._claimed = step, sample.tensors, digests
        return xxhash.xxh3_64_intdigest(array.array("q", digests.values()))
