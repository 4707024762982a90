"""What `lockstep diff` prints."""

import json
from collections.abc import Iterator
from typing import Any

from lockstep._terminal import shown
from lockstep.errors import listed, ranks_phrase
from lockstep.record.causes import Cause, inputs_left_out, names_of
from lockstep.record.diff import Comparison, ModelComparison, steps_phrase

_MOST_HYPERPARAMETERS = 8


def as_json(comparison: Comparison) -> str:
    found = comparison.difference
    cause = found.cause if found else None
    result = {
        "step": found.step if found else None,
        "kind": cause.kind if cause else None,
        "tensors": cause.tensors if cause else [],
        "ranks": cause.ranks if cause else [],
        "model": found.name if found else None,
        "microbatches": cause.microbatches if cause else [],
        "hyperparameters": cause.hyperparameters if cause else {},
        "settings": {setting.name: [setting.a, setting.b] for setting in comparison.settings},
        "equal_steps": {model.name: model.equal for model in comparison.models},
        "notes": comparison.notes,
    }
    return json.dumps(result)


def as_text(comparison: Comparison) -> str:
    found, several = comparison.difference, len(comparison.models) > 1
    if found and found.cause:
        first, *rest = _explained(found, found.cause)
        lines = [f"{found.name}, " * several + f"step {found.step}: {first}"]
        lines += [f"  {line}" for line in rest]
    else:
        lines = [
            f"{model.name}: " * several + f"no difference in {steps_phrase(model.equal)}."
            for model in comparison.models
        ]
    if comparison.settings:
        lines.append("Settings that differ:")
    for name, a, b, ranks in comparison.settings:
        lines.append(f"  {_against(name, a, b)}" + f", on {ranks_phrase(ranks)}" * bool(ranks))
    return "\n".join(map(shown, lines + comparison.notes))


def _explained(model: ModelComparison, cause: Cause) -> Iterator[str]:
    is_some = 0 < len(cause.ranks) < len(model.b)
    where = f" on {ranks_phrase(cause.ranks)}" if is_some else ""
    follows_on = bool(model.equal) and model.equal[-1][1] == model.step - 1
    total = len(names_of(model.a[0], "weights"))
    match cause.kind:
        case "settings":
            yield (
                f"the hyperparameters{where} differ"
                + "; all else was equal until then" * follows_on
                + "."
            )
            pairs = list(cause.hyperparameters.items())
            yield from (_against(name, *values) for name, values in pairs[:_MOST_HYPERPARAMETERS])
            if rest := pairs[_MOST_HYPERPARAMETERS:]:
                yield f"and {len(rest)} more"
        case "weights" if model.is_after_the_end:
            yield "the weights differ after the last update; all else was equal."
            yield _why_weights_differ(model, follows_on)
        case "weights":
            equal = f"; weights, inputs and gradients were equal at step {model.step - 1}"
            yield f"the weights{where} differ{equal * follows_on}."
            if cause.tensors:
                yield f"{len(cause.tensors)} of {total} tensors: {listed(cause.tensors)}"
            yield _why_weights_differ(model, follows_on)
        case "inputs":
            on = (
                f" on {ranks_phrase(cause.ranks)}"
                if is_some
                else " on every rank" * (len(model.b) > 1)
            )
            yield f"the inputs{on} differ; weights were equal until then."
            if cause.tensors:
                yield f"arguments: {listed(cause.tensors)}"
            if cause.microbatches:
                yield f"micro-batches: {listed(cause.microbatches)}"
        case "gradients":
            if inputs_left_out(model.a, model.b):
                yield "the gradients differ; weights were equal."
            elif any(step.line["inputs"] for step in model.a):
                yield "the gradients differ; weights and inputs were equal."
            else:
                yield "the gradients differ; weights were equal."
                yield "No input was recorded, as the model was not called with tensors: look there."
            nearest, *others = cause.tensors
            yield f"nearest the loss: {nearest}"
            if others:
                yield f"{len(others)} more of {total} tensors: {listed(others)}"
            if cause.ranks:
                yield f"before they were averaged, they differed on {ranks_phrase(cause.ranks)}"
            yield _why_gradients_differ(model, cause)


def _why_weights_differ(model: ModelComparison, follows_on: bool) -> str:
    if model.step == 1:
        return "Look at the seed, and at any weights that were loaded."
    if not follows_on:
        return f"The cause is earlier, but step {model.step - 1} is not in both records."
    if any(ranks[0].header["first_step"] == model.step - 1 > 1 for ranks in (model.a, model.b)):
        return "That was the first step after a resume. Was the optimizer's state restored?"
    return "Look at what ran in between: clipping, the optimizer and its state, edits of weights."


def _why_gradients_differ(model: ModelComparison, cause: Cause) -> str:
    if cause.random_numbers_differ:
        return "The random generators were in different states: look at seeds, and at dropout."
    if len(model.a) != len(model.b):
        return "Sums depend on the world size, except under reproducible=True with accumulate()."
    is_seen = bool(cause.ranks) or "shards" in model.a[0].header  # FSDP2's buckets are not hashed.
    if not is_seen and model.a[0].header["hashed_on"] == "cpu":
        return "Each rank's own were equal, so look at the reduction: the transport, comm hooks."
    if not is_seen:
        return (
            "Each rank's own were equal in the first layers, so look at the kernel for that "
            "weight's gradient, and at the reduction: bucket sizes, NCCL's algorithm."
        )
    if cause.tensors[0] in names_of(model.a[0], "backward")[:2]:
        return "That is the last layer: look at the forward pass, the labels and the loss."
    return "Look for a kernel that is not deterministic, in that layer or right after it."


def _against(name: str, a: Any, b: Any) -> str:
    return f"{name}: {_value(a)} against {_value(b)}"


def _value(value: Any) -> str:
    return "none" if value is None else value if isinstance(value, str) else json.dumps(value)
