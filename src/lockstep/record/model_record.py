"""One rank's record of one model: what it writes for a step, an update and a `state_dict()`."""

import collections
import functools
import os
import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from lockstep import _torch, kernels
from lockstep.comm.channel import Channel
from lockstep.comm.clock import is_capturing
from lockstep.errors import notice
from lockstep.guard.compare import Sample
from lockstep.params import registry
from lockstep.record import format, settings, starts
from lockstep.record.digests import Digests, HostCopy, by_device
from lockstep.record.inputs import StepInputs
from lockstep.record.loss_scale import LossScale
from lockstep.record.shards import Shards
from lockstep.record.timeline import Lap
from lockstep.record.words import to_number, to_word, to_words
from lockstep.record.writer import Writer

Line = dict[str, Any]

_records = WeakIdKeyDictionary()  # By module, so that one goes on if its module is wrapped again.
_counts = collections.Counter[Path]()  # Of the models so far, for each folder.


class Gradients(NamedTuple):
    """This rank's parts of the mean gradients. Those of all ranks cover each element once."""

    names: list[str]
    origins: tuple[int, ...]  # In bytes.
    parts: list[Tensor]  # Dense, and empty where there is no gradient.
    # Its share of their norm: whole gradients, and rows of the norms that sharded ones come with.
    whole: list[Tensor]
    norms: list[tuple[Tensor, list[int]]]


class StepFacts(NamedTuple):
    """What is known when a synced backward ends."""

    weights: Mapping[str, Tensor]
    sample: Sample  # Of those.
    gradients: Gradients
    local: Sequence[Digests]  # Of what this rank has put into its buckets.
    inputs: StepInputs
    arrived: Sequence[int]  # Ids of the weights, in the order of their gradients.
    lap: Lap | None
    shards: Shards | None


def is_on() -> bool:
    """Whether any model of this process is being recorded."""
    return bool(_records)


def record_of(module: nn.Module, group: Any, options: Mapping[str, Any]) -> "ModelRecord | None":
    """The record that the environment asks for, if any. `options` are the wrapper's."""
    if not (given := os.environ.get(format.VARIABLE)):
        return None
    root, record = Path(os.path.abspath(os.path.expanduser(given))), _records.get(module)
    if record is None or record.key != (root, id(group)):
        record = _records[module] = ModelRecord(root, group, options)
        # On a layer, which is reached whatever part of the model, or wrapper of it, is asked.
        layers = (m for m in module.modules() if next(m.parameters(False), None) is not None)
        if not isinstance(layer := next(layers, module), torch.jit.ScriptModule):
            layer.register_state_dict_pre_hook(_StateDictHook(record))
    return record


class _StateDictHook:
    def __init__(self, record: "ModelRecord") -> None:
        self._record = weakref.ref(record)

    def __call__(self, *_: object) -> None:
        if record := self._record():
            record.add_state_dict()

    def __reduce__(self) -> Any:
        """A copy or a pickle gets a callable that has no effect, and does not need lockstep."""
        return functools.partial, (slice,)


class ModelRecord:
    """Its file is made at the first step, which shows whether the run has resumed."""

    def __init__(self, root: Path, group: Any, options: Mapping[str, Any]) -> None:
        self.key, self._root, self._options = (root, id(group)), root, options
        _counts[root] += 1
        self._number, self._seed = _counts[root], torch.initial_seed()
        self._step: int | None = None  # The last one, counted over all starts.
        self._writer: Writer | None = None
        self._weights: Mapping[str, Tensor] = {}
        self._names: tuple[object, object] = None, None  # Of the weights and the gradients.
        self._values: dict[str, settings.Values] = {}  # As last written, by optimizer.
        self._loss_scale = LossScale()
        self._device = torch.device("cpu")
        self._shards: Shards | None = None
        self._is_first_rank = False
        self.unordered: set[int] = set()  # Ids of the weights whose gradients arrive in any order.

    @property
    def has_stopped(self) -> bool:
        """Whether nothing more will be written."""
        return self._step is not None and (self._writer is None or self._writer.has_failed)

    @property
    def _writes_weights(self) -> bool:
        return self._is_first_rank or bool(self._shards and self._shards.are_first_copies)

    def _anchor(self) -> Sample | None:
        return self._shards.anchor() if self._shards and self._is_first_rank else None

    def add_step(self, channel: Channel, device: torch.device, facts: StepFacts) -> None:
        """The first call is a collective, and waits for the GPU."""
        self._device, self._weights, self._shards = device, facts.weights, facts.shards
        if self._step is None:
            self._step = self._begin(channel, facts) - 1
        self._step += 1
        if self._writer is None:
            return
        if self._names != (names := (facts.sample.names, facts.gradients.names)):
            self._names, line = names, self._tensors_line(facts)
            self._writer.put(lambda: line)
        scale = self._loss_scale.of(facts.weights.values(), facts.inputs.are_captured)
        step = _Step(self._step, facts, scale, self._anchor(), self._writes_weights)
        self._writer.put(step.line, step.has_arrived)

    def add_replica(self, sample: Sample) -> None:
        """The replicas differed in the last step, so the first rank's digests may not do."""
        if self._writer and not self._is_first_rank:
            line = {"type": "replica", "step": self._step}
            self._writer.put(lambda: line | _weights(sample), sample.has_arrived)

    def add_update(self, key: str, update: settings.Update) -> None:
        """The optimizer called `key` is using the last step's gradients."""
        if self._writer is None:
            return
        written, step = self._values, self._step

        def line() -> Line:
            before, written[key] = written.get(key, []), update.values()
            changed = settings.changes(before, written[key])
            skipped = {"skipped": True} if update.is_skipped() else {}
            return {"type": "update", "step": step, "optimizer": key, "changed": changed, **skipped}

        self._writer.put(line, update.has_arrived)

    def add_state_dict(self) -> None:
        """These weights may be saved, and a later start may begin with them."""
        if not (self._writer and self._is_first_rank) or self.has_stopped:
            return
        if torch.compiler.is_compiling() or is_capturing(self._device) or _torch.is_intercepted():
            return
        registry.wait_for_weights()
        if all(
            _torch.is_readable(t) or not t.numel()
            for t in _torch.plain_list(self._weights.values())
        ):
            sample, anchor = Sample(self._weights), self._anchor()
            line = {"type": "state_dict", "next_step": (self._step or 0) + 1}
            arrivals = [each.has_arrived for each in (sample, anchor) if each]
            self._writer.put(lambda: line | _checksums(sample, anchor), *arrivals)

    def _begin(self, channel: Channel, facts: StepFacts) -> int:
        """Open this rank's file. Returns the number of its first step."""
        self._is_first_rank, rank = not channel.rank, channel.ranks[channel.rank]
        give_up = functools.partial(_give_up, weakref.ref(channel), self._root, rank)
        claimed = None
        try:
            if self._is_first_rank:
                inputs = facts.inputs.fields(HostCopy(facts.inputs.vectors))
                first = _checksums(facts.sample, self._anchor()) | inputs
                claimed = list(starts.claim(self._root, self._number, rank, first))
        except OSError as error:
            give_up(error.strerror)
        if (claimed := channel.broadcast(claimed, 0)) is None:
            return 1
        place = starts.Place(*claimed)  # type: ignore[arg-type]
        try:
            file = starts.create(self._root / place.folder / format.rank_file(rank))
        except OSError as error:
            give_up(error.strerror)
            return 1
        header = self._header(channel, place) | (
            {"shards": facts.shards.layout} if facts.shards else {}
        )
        self._writer = Writer(file, self._device.type == "cuda", give_up)
        self._writer.put(lambda: header)
        weakref.finalize(self, self._writer.close)
        return place.first_step

    def _header(self, channel: Channel, place: starts.Place) -> Line:
        return {
            "type": "start",
            "format": format.NAME,
            "version": format.VERSION,
            "rank": channel.ranks[channel.rank],
            "index": channel.rank,
            "size": channel.size,
            "host": channel.hosts[channel.rank].host,
            "first_step": place.first_step,
            "continues": place.continues,
            "hashed_on": self._device.type,
            "settings": {"seed": self._seed, **self._options, **settings.of_process(self._device)},
        }

    def _tensors_line(self, facts: StepFacts) -> Line:
        line: Line = {"type": "tensors", "gradients": list(facts.gradients.names)}
        if self._is_first_rank:
            names = {id(weight): name for name, weight in facts.weights.items()}
            arrived = {key: None for key in facts.arrived if key in names}
            unordered = self.unordered & arrived.keys()
            as_defined = (key for key in reversed(names) if key in unordered)
            order = [next(as_defined) if key in unordered else key for key in arrived]
            line["backward"] = [names[key] for key in dict.fromkeys([*order, *reversed(names)])]
        if self._writes_weights:
            line["weights"] = facts.sample.names
        return line


class _Step:
    """A step's line. Making one queues its kernels, and keeps no gradient alive."""

    def __init__(
        self,
        step: int,
        facts: StepFacts,
        scale: Tensor | None,
        anchor: Sample | None,
        in_full: bool,
    ) -> None:
        self._step, self._time, self._anchor, self._in_full = step, time.time(), anchor, in_full
        self._sample, self._inputs, self._lap = facts.sample, facts.inputs, facts.lap
        _, origins, parts, whole, self._norms = facts.gradients
        self._gradients, self._local = Digests(parts, origins), facts.local
        self._squares = [kernels.squared_norms([whole[i] for i in own]) for own in by_device(whole)]
        self._scales = [] if scale is None else [scale]
        wanted = [*self._inputs.vectors, *self._gradients.vectors, *self._squares, *self._scales]
        wanted += [vector for digests in self._local for vector in digests.vectors]
        self._copy = HostCopy(wanted + [norms for norms, _ in self._norms])

    def has_arrived(self) -> bool:
        is_timed = self._lap is None or self._lap.end.is_known()
        is_anchored = self._anchor is None or self._anchor.has_arrived()
        return is_timed and is_anchored and self._copy.has_arrived() and self._sample.has_arrived()

    def line(self) -> Line:
        copy = self._copy
        line: Line = {"type": "step", "step": self._step, "time": round(self._time, 3)}
        if lap := self._lap:
            line["step_ms"], line["wait_ms"] = round(lap.step_ms, 3), round(lap.wait_ms, 3)
            if not lap.has_full_share:
                line["less_work"] = True
        for scale in self._scales:
            line["loss_scale"] = to_number(copy.number(scale))
        squares, local = 0.0, 0
        for vector in self._squares:
            squares += sum(copy.array(vector).tolist())
        for norms, rows in self._norms:
            squares += sum([norm * norm for norm in map(copy.array(norms).item, rows)])
        for digests in self._local:
            local += sum(digests.get(copy).tolist())
        line["grad_squares"], line["local"] = to_number(squares), to_word(local)
        line |= self._inputs.fields(copy)
        line |= _checksums(self._sample, self._anchor)
        line["gradients"] = to_words(self._gradients.get(copy))
        if self._in_full:
            line |= _weights(self._sample)
        return line


def _checksums(weights: Sample, anchor: Sample | None) -> Line:
    line = {"replica": f"{weights.checksum():016x}"}
    return line | {"anchor": f"{anchor.checksum():016x}"} if anchor else line


def _weights(sample: Sample) -> Line:
    return {"weights": to_words(sample.vector())}


def _give_up(channel: Callable[[], Channel | None], root: Path, rank: int, why: str | None) -> None:
    if (peers := channel()) is None or peers.is_first_to(f"give up the record in {root}"):
        notice(f"rank {rank} cannot write the record in {root}: {why}. Training goes on.")
