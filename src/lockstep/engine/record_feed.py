"""Gathers from a wrapper's forwards and backwards what its record needs."""

import functools
import weakref
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node
from torch.optim import Optimizer

from lockstep import _torch
from lockstep.comm.channel import Channel
from lockstep.comm.clock import is_capturing
from lockstep.engine.plan import Plan
from lockstep.engine.reconcile import CARRIED
from lockstep.errors import notice
from lockstep.guard.compare import Sample
from lockstep.kernels.memory import densified
from lockstep.params.parameter_set import ParameterSet
from lockstep.record import inputs, loss_scale
from lockstep.record.digests import Digests
from lockstep.record.inputs import Batch, StepInputs
from lockstep.record.model_record import Gradients, ModelRecord, StepFacts
from lockstep.record.settings import Update
from lockstep.record.shards import Shards
from lockstep.record.timeline import Lap

_LOCAL_ON_A_GPU = 4  # Gradients. See `add_local`.


class ShardSource(NamedTuple):
    """Weights that the ranks of `channel` hold copies of, and the plan that reduces them."""

    weights: Mapping[str, Tensor]
    channel: Channel
    plan: Plan | None


class RecordFeed:
    """Collects a step's inputs and local gradients, and hands them over with the means."""

    def __init__(self, params: ParameterSet, record: ModelRecord) -> None:
        self._params, self.record = params, record
        self._inputs, self._local = StepInputs(), list[Digests]()
        self._shares: list[_Shares] = []
        self._names: list[str] = []  # These and the origins are those of all shares, in order.
        self._origins: tuple[int, ...] = ()
        self._shards: Shards | None = None
        self._last_sample: Sample | None = None

    def before_forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Batch | None:
        if self.record.has_stopped or not torch.is_grad_enabled():
            return None
        loss_scale.begin_forward()
        return inputs.of_forward(args, kwargs, self._params.device)

    def before_backward(self, microbatch: int | None, ranks: int) -> None:
        """Forget what went into gradients that have been cleared since."""
        # After a rank's first micro-batch, `reproducible=True` keeps the sum outside `.grad`.
        is_doubtful = (self._inputs.batches or self._local) and (microbatch or 0) < ranks
        if is_doubtful and all(param.grad is None for param in self._weights().values()):
            self._inputs, self._local = StepInputs(), []

    def add_graph(self, output: Node) -> None:
        """The first step's shows which gradients a compiled backward delivers all at once."""
        if self._last_sample is None and not self.record.has_stopped:
            self.record.unordered |= _torch.leaves_of_compiled_nodes(output)

    def add_inputs(self, batches: Sequence[Batch], microbatch: int | None) -> None:
        self._inputs.add(batches, microbatch)

    def add_local(self, gradients: Sequence[Tensor], is_last: bool) -> None:
        """A bucket's, before its reduction. They tell which rank a difference in the mean is from.

        A GPU's step has time for a few. The last ones show all that flows back through the layers.
        """
        if not gradients or not (is_last or gradients[0].is_cpu) or self.record.has_stopped:
            return
        if not is_capturing(gradients[0].device):
            gradients = gradients if gradients[0].is_cpu else gradients[-_LOCAL_ON_A_GPU:]
            with _torch.profiled("lockstep::record"), _torch.unobserved():
                self._local.append(Digests(densified(_torch.plain_list(gradients))))

    def add_update(
        self, optimizer: Optimizer, stepped: Collection[int], skip: Tensor | None
    ) -> None:
        """An optimizer is known by the name of the first weight that it steps."""
        if not (self.record.has_stopped or is_capturing(self._params.device)):
            names = (name for name, weight in self._weights().items() if id(weight) in stepped)
            self.record.add_update(next(names, ""), Update(optimizer, skip))

    def wants_the_step(self) -> bool:
        """If not, its inputs are dropped."""
        if in_a_graph := is_capturing(self._params.device):
            notice("the record lacks the steps of your own CUDA graphs. Use lockstep.capture.")
        if in_a_graph or self.record.has_stopped:
            self._inputs, self._local = StepInputs(), []
            return False
        return True

    def end_step(
        self,
        channel: Channel,
        plan: Plan,
        shards: list[ShardSource],
        sample: Sample,
        disputed: Sample | None,
        arrived: Sequence[int],
        lap: Lap | None,
    ) -> None:
        """Only after a control all-reduce. The replicas differed in the `disputed` sample."""
        step_inputs, local, self._inputs, self._local = self._inputs, self._local, StepInputs(), []
        sources = [ShardSource(self._params.owned, channel, plan), *shards]
        with _torch.profiled("lockstep::record"), _torch.unobserved():
            if not self._shares or not all(map(_Shares.serves, self._shares, sources)):
                self._shares = list(map(_Shares, sources))
                self._names = [name for own in self._shares for name in own.names]
                self._origins = tuple(origin for own in self._shares for origin in own.origins)
                copies = [source.channel for source in shards]
                self._shards = Shards(self._weights(), channel, copies) if shards else None
            gradients = Gradients(self._names, self._origins, [], [], [])
            for own in self._shares:
                own.add_to(gradients)
            if self._shards:
                sample = self._shards.sample()
            if disputed and disputed is self._last_sample:  # A GPU's verdict is a step late.
                self.record.add_replica(disputed)
            seen = sample, gradients, local, step_inputs, arrived, lap, self._shards
            self.record.add_step(channel, self._params.device, StepFacts(self._weights(), *seen))
            if disputed is sample:
                self.record.add_replica(sample)
            self._last_sample = sample

    def _weights(self) -> Mapping[str, Tensor]:
        params = self._params
        return params.owned | params.sharded if params.sharded else params.owned


class _Shares:
    """Of the mean gradients, a rank hashes its shards, and every N-th of those that are whole."""

    def __init__(self, source: ShardSource) -> None:
        weights, channel, plan = source
        self._plan, self._weights = plan and weakref.ref(plan), weights
        buckets = plan.buckets if plan else ()
        slots = [slot for bucket in buckets if bucket.shard for slot in bucket.shard.slots]
        sharded = {id(slot.param) for slot in slots}
        names = [name for name, weight in weights.items() if id(weight) not in sharded]
        names = names[channel.rank :: channel.size]
        self._whole, self._slots = [weights[n] for n in names], [s for s in slots if s.owned]
        self.names = names + [slot.name for slot in self._slots]
        self.origins = [0] * len(names) + [s.owned.start * s.piece.itemsize for s in self._slots]

    def serves(self, source: ShardSource) -> bool:
        return source.plan is (self._plan and self._plan()) and source.weights is self._weights

    def add_to(self, gradients: Gradients) -> None:
        parts, rows = gradients.parts, []
        for weight in self._whole:
            if (grad := weight.grad) is None:
                parts.append(_empty(weight.device))
            else:
                gradients.whole.append(grad := _torch.stored(grad))
                parts += densified([grad])
        for slot in self._slots:
            if slot.state == CARRIED and slot.attached:
                parts.append(slot.piece)
                if not slot.owned.start:  # The norm counts on the rank with the first element.
                    rows.append(slot.row)
            else:
                parts.append(_empty(slot.piece.device))
        if rows:
            gradients.norms.append((self._slots[0].norms.known[2], rows))


@functools.cache
def _empty(device: torch.device) -> Tensor:
    return torch.empty(0, device=device)
