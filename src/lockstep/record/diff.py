"""`lockstep diff`: walking two records side by side, up to their first difference."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from lockstep._terminal import Bar, shown
from lockstep.errors import LockstepError, listed
from lockstep.record import causes, reader
from lockstep.record.causes import Cause, Ranks
from lockstep.record.reader import Model, Progress


class Setting(NamedTuple):
    name: str
    a: Any
    b: Any
    ranks: list[int]  # Empty if it differs on all.


@dataclasses.dataclass
class ModelComparison:
    """Of one model in both records.

    Attributes:
        equal: The steps that were compared and found equal, as runs of first and last.
        a, b: The last step that was compared.
    """

    name: str
    equal: list[list[int]] = dataclasses.field(default_factory=list)
    cause: Cause | None = None
    a: Ranks = ()
    b: Ranks = ()
    is_after_the_end: bool = False  # Whether it is the last update that differs.
    notes: dict[str, None] = dataclasses.field(default_factory=dict)

    @property
    def step(self) -> int:
        return self.a[0].number + self.is_after_the_end


class Comparison(NamedTuple):
    models: list[ModelComparison]
    difference: ModelComparison | None  # The one that differs first.
    settings: list[Setting]
    notes: list[str]


def compare(a: Path, b: Path) -> Comparison:
    """Raises `LockstepError` if they cannot be compared."""
    with reader.as_one_error(f"{shown(a)} or {shown(b)}"):
        (ours, notes), (theirs, their_notes) = reader.open_record(a), reader.open_record(b)
        if len(ours) == len(theirs) == 1:
            theirs[0].name = ours[0].name
        left, right = ({model.name: model for model in models} for models in (ours, theirs))
        if left.keys() != right.keys():
            raise LockstepError(
                f"the first record has {listed(map(shown, left))}, but the second has "
                f"{listed(map(shown, right))}. Give the folder of one model in each."
            )
        with (bar := Bar())(sum(model.nbytes() for model in ours + theirs)):
            models = [_compare(left[name], right[name], bar.advance) for name in left]
        first = _earliest([model for model in models if model.cause])
        notes = [*notes, *their_notes, *(note for model in models for note in model.notes)]
        return Comparison(models, first, _settings(first or models[0]), list(dict.fromkeys(notes)))


def _compare(ours: Model, theirs: Model, progress: Progress) -> ModelComparison:
    result, in_gradients = ModelComparison(ours.name), causes.Gradients()
    spans: list[list[Any]] = []
    is_alike = True
    for a, b in _joined(ours.steps(progress), theirs.steps(progress)):
        if a is None or b is None:
            _extend(spans, (a or b or ())[0].number, "first" if a else "second")
            continue
        if not (is_alike := a[0].header.get("shards") == b[0].header.get("shards")):
            why = f"at step {a[0].number} the model is sharded in another way in each record"
            if not result.a:
                raise LockstepError(f"{why}, so their digests cannot be compared.")
            result.notes[f"Not compared any further: {why}."] = None
            break
        if not result.a or (a[0].header, b[0].header) != (result.a[0].header, result.b[0].header):
            _check_comparable(a, b, is_first=not result.a)
        if note := causes.inputs_left_out(a, b):
            result.notes[note] = None
        result.a, result.b = a, b
        checks = causes.in_settings, causes.in_weights, causes.in_inputs, in_gradients
        if cause := next(filter(None, (check(a, b) for check in checks)), None):
            result.cause = cause
            break
        _extend(result.equal, result.step)
    if result.a and not (result.cause or any(last > result.step for _, last, _ in spans)):
        result.cause = causes.after_the_end(result.a, result.b) if is_alike else None
        result.is_after_the_end = result.cause is not None
    only = [f"only the {who} record has {steps_phrase([span])}" for *span, who in spans]
    if not result.a:
        raise LockstepError(f"the records have no step in common: {listed(only)}.")
    if only:
        result.notes[f"Not compared: {listed(only)}."] = None
    return result


def _joined(a: Iterator[Ranks], b: Iterator[Ranks]) -> Iterator[tuple[Ranks | None, Ranks | None]]:
    """Steps of the same number side by side, with None where a record lacks one."""
    ours, theirs = next(a, None), next(b, None)
    while ours or theirs:
        number = min(ranks[0].number for ranks in (ours, theirs) if ranks)
        left, right = (r if r and r[0].number == number else None for r in (ours, theirs))
        yield left, right
        ours, theirs = next(a, None) if left else ours, next(b, None) if right else theirs


def _extend(spans: list[list[Any]], step: int, *label: str) -> None:
    if spans and spans[-1][1:] == [step - 1, *label]:
        spans[-1][1] = step
    else:
        spans.append([step, step, *label])


def steps_phrase(spans: list[list[int]]) -> str:
    """'step 3', or 'steps 1 to 5, 8 to 9'."""
    parts = [str(first) if first == last else f"{first} to {last}" for first, last in spans]
    return f"step{'s' * (len(spans) > 1 or spans[0][0] != spans[0][1])} {listed(parts)}"


def _check_comparable(a: Ranks, b: Ranks, is_first: bool) -> None:
    ours, theirs = (set(causes.names_of(ranks[0], "weights")) for ranks in (a, b))
    if is_first and ours != theirs:
        name = min(ours ^ theirs)
        which = "first" if name in ours else "second"
        raise LockstepError(
            f"these are records of different models: only the {which} has a weight {name!r}."
        )
    if (devices := [ranks[0].header["hashed_on"] for ranks in (a, b)])[0] != devices[1]:
        raise LockstepError(
            f"step {a[0].number} ran on {shown(devices[0])} in the first record and on "
            f"{shown(devices[1])} in the second. Their digests cannot be compared."
        )


def _earliest(differing: list[ModelComparison]) -> ModelComparison | None:
    """One model's groups count steps alike. Two models need not, so there the time decides."""
    by_model = itertools.groupby(differing, lambda each: each.name.partition("-group")[0])
    firsts = [min(groups, key=_step_and_kind) for _, groups in by_model]
    return min(firsts, key=lambda each: each.a[0].line["time"], default=None)


def _step_and_kind(model: ModelComparison) -> tuple[int, int]:
    assert model.cause is not None
    return model.step, causes.KINDS.index(model.cause.kind)


def _settings(model: ModelComparison) -> list[Setting]:
    """Those that differ between the starts that ran its last step."""
    found: dict[str, Setting] = {}
    pairs = list(causes.pairs(model.a, model.b))
    for a, b in pairs:
        ours, theirs = a.header["settings"], b.header["settings"]
        values = {name: (ours.get(name), theirs.get(name)) for name in ours | theirs}
        for (whose, name, group), pair in causes.optimizer_differences(a, b).items():
            if name in causes.NOT_HYPERPARAMETERS:
                values[f"{whose or 'optimizer: '}{name}{group}"] = pair
        for name in (name for name, (x, y) in values.items() if x != y):
            found.setdefault(name, Setting(name, *values[name], [])).ranks.append(b.rank)
    return [s._replace(ranks=[]) if len(s.ranks) == len(pairs) else s for s in found.values()]
