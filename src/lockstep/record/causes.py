"""How one step differs between two records. Each is given as the list of its ranks."""

import collections
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lockstep.errors import listed
from lockstep.record.reader import Step
from lockstep.record.words import from_words

Ranks = Sequence[Step]

KINDS = ("settings", "weights", "inputs", "gradients")  # The earliest cause first.
# They say how a step is computed, or are notes. Any effect shows in the weights.
NOT_HYPERPARAMETERS = frozenset(
    {"class", "foreach", "fused", "capturable", "differentiable", "initial_lr", "max_lr", "min_lr"}
    | {"name", "group_name"}
)
_WRAPPERS = {"_orig_mod", "_checkpoint_wrapped_module"}  # What torch adds to names.


@dataclasses.dataclass
class Cause:
    """`ranks` are the second record's, where the two have different world sizes."""

    kind: str
    tensors: list[str]
    ranks: list[int]
    hyperparameters: dict[str, tuple[Any, Any]] = dataclasses.field(default_factory=dict)
    microbatches: list[int] = dataclasses.field(default_factory=list)
    random_numbers_differ: bool = False


def pairs(a: Ranks, b: Ranks) -> Iterator[tuple[Step, Step]]:
    """The ranks to compare: like with like, or else each with the other record's first."""
    if len(a) == len(b):
        return zip(a, b, strict=True)
    return iter([*((a[0], theirs) for theirs in b), *((ours, b[0]) for ours in a[1:])])


def names_of(step: Step, listing: str) -> list[str]:
    """A list from the step's `tensors` line, as an uncompiled model would have it."""
    if (key := f"plain {listing}") not in step.tensors:
        parts = (name.split(".") for name in step.tensors[listing])
        step.tensors[key] = [".".join(p for p in each if p not in _WRAPPERS) for each in parts]
    return step.tensors[key]


def in_settings(a: Ranks, b: Ranks) -> Cause | None:
    found: dict[str, tuple[Any, Any]] = {}
    ranks = set()
    if (scales := tuple(each[0].line.get("loss_scale", 1.0) for each in (a, b)))[0] != scales[1]:
        found["loss scale"], ranks = (scales[0], scales[1]), {step.rank for step in b}
    for ours, theirs in pairs(a, b):
        if ours.optimizers != theirs.optimizers:
            differing = optimizer_differences(ours, theirs).items()
            for name, values in (d for d in differing if d[0][1] not in NOT_HYPERPARAMETERS):
                found.setdefault("".join(name), values)
                ranks.add(theirs.rank)
    return Cause("settings", [], sorted(ranks), hyperparameters=found) if found else None


def optimizer_differences(a: Step, b: Step) -> dict[tuple[str, str, str], tuple[Any, Any]]:
    """Of what both have. A name comes in three parts: whose it is, the key, and the group."""
    found = {}
    ours, theirs = (
        {_plain(key): columns for key, columns in step.optimizers.items()} for step in (a, b)
    )
    for key in (key for key in ours if key in theirs):
        whose = f"the optimizer of {key}: " * (len(ours) > 1)
        for name in (name for name in ours[key] if ours[key][name] and theirs[key].get(name)):
            left, right = ours[key][name], theirs[key][name]
            width = max(len(left), len(right))
            left, right = (column * (width if len(column) == 1 else 1) for column in (left, right))
            if len(left) != len(right):
                found[whose, name, ""] = left, right
                continue
            for group, values in enumerate(zip(left, right, strict=True)):
                if values[0] != values[1]:
                    found[whose, name, f" of group {group}" * (width > 1)] = values
    return found


def _plain(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def in_weights(a: Ranks, b: Ranks) -> Cause | None:
    tensors: dict[str, None] = {}
    ranks, known = set(), {}
    for ours, theirs in pairs(a, b):
        if (key := (ours.line["replica"], theirs.line["replica"]))[0] == key[1]:
            continue
        if key not in known:
            left, right = _weights(ours, a), _weights(theirs, b)
            known[key] = None if left is None or right is None else _differing(left, right)
        if known[key] != []:  # Or the two only list their tensors in another order.
            tensors |= dict.fromkeys(known[key] or ())
            ranks.add(theirs.rank)
    return Cause("weights", list(tensors), sorted(ranks)) if ranks else None


def _weights(step: Step, ranks: Ranks) -> dict[str, str] | None:
    """A rank leaves its digests out if they are another's."""
    twins = (r for r in ranks if "weights" in r.line and r.line["replica"] == step.line["replica"])
    if (twin := next(twins, None)) is None:
        return None
    names = names_of(twin if "weights" in twin.tensors else ranks[0], "weights")
    return dict(zip(names, twin.line["weights"].split(), strict=False))


def _differing(a: Mapping[str, object], b: Mapping[str, object]) -> list[str]:
    return [name for name in {**a, **b} if a.get(name) != b.get(name)]


def after_the_end(a: Ranks, b: Ranks) -> Cause | None:
    """What the last update did shows only if both runs have then taken a `state_dict()`."""
    ours, theirs = a[0].state_dicts, b[0].state_dicts
    return Cause("weights", [], []) if ours and theirs and set(ours).isdisjoint(theirs) else None


def inputs_left_out(a: Ranks, b: Ranks) -> str | None:
    """A sentence on the inputs whose digests cannot be compared, if there are any."""
    if _only_one_is_captured(a, b):
        return "The inputs were not compared: only one run used capture on a GPU."
    if not (names := _in_other_layouts(a, b)):
        return None
    what = listed(sorted(names)) if _have_the_same_arguments(a, b) else "the inputs"
    return f"Not compared, as only one run has images in channels last: {what}."


def _only_one_is_captured(a: Ranks, b: Ranks) -> bool:
    """`capture` on a GPU records its function's arguments, in place of the model's."""
    return any("captured" in s.line for s in a) != any("captured" in s.line for s in b)


def _in_other_layouts(a: Ranks, b: Ranks) -> set[str]:
    ours, theirs = ({n for s in run for n in s.line.get("channels_last", ())} for run in (a, b))
    return ours ^ theirs


def _have_the_same_arguments(a: Ranks, b: Ranks) -> bool:
    return all(x.line["inputs"].keys() == y.line["inputs"].keys() for x, y in pairs(a, b))


def _without(step: Step, names: set[str]) -> Step:
    inputs = {name: word for name, word in step.line["inputs"].items() if name not in names}
    return dataclasses.replace(step, line={"inputs": inputs})


def in_inputs(a: Ranks, b: Ranks) -> Cause | None:
    if len(a) == len(b) and all(x.line["inputs"] == y.line["inputs"] for x, y in pairs(a, b)):
        return None
    if _only_one_is_captured(a, b):
        return None
    if left_out := _in_other_layouts(a, b):
        if not _have_the_same_arguments(a, b):
            return None
        a, b = ([_without(step, left_out) for step in run] for run in (a, b))
    ours, theirs = [_total(step) for step in a], [_total(step) for step in b]
    left, right = _summed(a, "microbatches"), _summed(b, "microbatches")
    indices = sorted(map(int, _differing(left, right))) if left and right else []
    if len(a) == len(b):
        ranks = [y.rank for x, y in pairs(a, b) if _have_other_inputs(x, y)]
    elif sum(ours) % 2**32 == sum(theirs) % 2**32 or (set(ours) == set(theirs) and not left):
        ranks = []
    else:
        ranks = sorted({b[index % len(b)].rank for index in indices or range(len(b))})
    if not ranks:
        return None
    names = _differing(_summed(a, "inputs"), _summed(b, "inputs"))
    return Cause("inputs", names, ranks, microbatches=indices)


def _have_other_inputs(a: Step, b: Step) -> bool:
    ours, theirs = a.line["inputs"], b.line["inputs"]
    return ours != theirs if ours.keys() == theirs.keys() else _total(a) != _total(b)


def _total(step: Step) -> int:
    return sum(int(word, 16) for word in step.line["inputs"].values()) % 2**32


def _summed(ranks: Ranks, field: str) -> dict[str, int]:
    sums: dict[str, int] = collections.defaultdict(int)
    for step in ranks:
        for name, word in step.line.get(field, {}).items():
            sums[name] = (sums[name] + int(word, 16)) % 2**32
    return sums


class Gradients:
    """Adds up the ranks' parts of each mean gradient, and compares the sums."""

    def __init__(self) -> None:
        self._rows: dict[str, int] = {}

    def __call__(self, a: Ranks, b: Ranks) -> Cause | None:
        if len(a) == len(b) and all(map(self._have_the_same_parts, a, b)):
            return None
        parts = [[(self._rows_of(s), from_words(s.line["gradients"])) for s in r] for r in (a, b)]
        sums = np.zeros((2, len(self._rows)), np.uint32)
        for total, record in zip(sums, parts, strict=True):
            for rows, words in record:
                total[rows] += words
        if not (is_different := sums[0] != sums[1]).any():
            return None
        order = {name: place for place, name in enumerate(names_of(a[0], "backward"))}
        names = [name for name, row in self._rows.items() if is_different[row]]
        names.sort(key=lambda name: order.get(name, len(order)))
        like = list(pairs(a, b)) if len(a) == len(b) else []
        ranks = [y.rank for x, y in like if x.line["local"] != y.line["local"] or len(a) == 1]
        is_random = any(x.line.get("rng") != y.line.get("rng") for x, y in like)
        return Cause("gradients", names, ranks, random_numbers_differ=is_random)

    def _have_the_same_parts(self, a: Step, b: Step) -> bool:
        same_digests = a.line["gradients"] == b.line["gradients"]
        return same_digests and self._rows_of(a).tobytes() == self._rows_of(b).tobytes()

    def _rows_of(self, step: Step) -> np.ndarray:
        if "rows" not in step.tensors:
            rows = [self._rows.setdefault(n, len(self._rows)) for n in names_of(step, "gradients")]
            step.tensors["rows"] = np.array(rows, dtype=np.intp)
        return step.tensors["rows"]
