"""Whether an optimizer class can step its tensors apart, found by a trial on tiny ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.optim.base import Group
from lockstep.optim.inner import Inner, Make, options_of, tiny_like

_STEPS = 12


class _Trial(NamedTuple):
    group: int
    start: Tensor
    grads: list[Tensor | None]


def coupling(make: Make, groups: Sequence[Group]) -> str | None:
    """Why tensors like those of `groups`, which hold all their options, cannot be stepped apart."""
    groups = _examples(groups)
    likes = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
    if not likes:
        return None
    gpus = list({param.device for _, param in likes if param.is_cuda})
    with torch.random.fork_rng(gpus), torch.no_grad():
        trials = [_trial(number, param, seed) for seed, (number, param) in enumerate(likes)]
        try:
            optimizer, together = _together(make, groups, trials)
        except Exception as error:
            return f"it cannot step tiny tensors ({type(error).__name__}: {error})"
        if any(not isinstance(key, Tensor) for key in optimizer.state):
            return "it keeps state that belongs to no one tensor"
        try:
            for trial, tensor in zip(trials, together, strict=True):
                wanted = tensor - trial.start, _numbers(optimizer.param_groups)
                found = _apart(make, groups, trial)
                torch.testing.assert_close(found, wanted, rtol=1e-6, atol=0, equal_nan=True)
        except Exception:
            return "what it does to one tensor depends on the others, or on random numbers"
    return None


def _examples(groups: Sequence[Group]) -> list[Group]:
    """Two groups of each kind, with two tensors for each number of dimensions."""
    kinds: dict[object, list[Group]] = {}
    for group in (group for group in groups if group["params"]):
        options, likes = options_of(group), {param.dim(): param for param in group["params"]}
        # At the start of a warm-up, nothing would move.
        options |= {"lr": 0.01} if options.get("lr") == 0 else {}
        switches = [(k, bool(v) if isinstance(v, float) else repr(v)) for k, v in options.items()]
        examples = kinds.setdefault((*switches, *likes), [])
        examples.append(options | {"params": [*likes.values()] * 2})
    return [group for examples in kinds.values() for group in examples[:2]]


def _trial(group: int, like: Tensor, seed: int) -> _Trial:
    """Gradients go from small to large. Some tensors have larger ones, and one misses a step."""
    start, generator = tiny_like(like), torch.Generator().manual_seed(seed)

    def draw() -> Tensor:
        return torch.randn(start.shape, generator=generator, device="cpu").to(start)

    start.copy_(draw() * 0.01)
    # Adaptive step sizes grow only while gradients point the same way.
    direction = draw() * 30 ** (seed % 2)
    scales = [1e2 ** (step // 3 - 1) for step in range(_STEPS)]
    grads: list[Tensor | None] = [(direction + 0.1 * draw()) * scale for scale in scales]
    grads[4] = None if seed == 1 else grads[4]
    return _Trial(group, start, grads)


def _numbers(groups: Sequence[Group]) -> list[Group]:
    return [{k: v for k, v in g.items() if isinstance(v, (float, int, Tensor))} for g in groups]


def _copy(trial: _Trial) -> Tensor:
    return tiny_like(trial.start).copy_(trial.start)


def _give(tensor: Tensor, grad: Tensor | None) -> None:
    tensor.grad = None if grad is None else grad.clone()


def _together(make: Make, groups: list[Group], trials: list[_Trial]) -> tuple[Any, list[Tensor]]:
    tensors = list(map(_copy, trials))
    own: list[Group] = [group | {"params": []} for group in groups]
    for trial, tensor in zip(trials, tensors, strict=True):
        own[trial.group]["params"].append(tensor)
    optimizer = make(own)
    getattr(optimizer, "train", lambda: None)()
    for step in range(_STEPS):
        for trial, tensor in zip(trials, tensors, strict=True):
            _give(tensor, trial.grads[step])
        optimizer.step()
    return optimizer, tensors


def _apart(make: Make, groups: list[Group], trial: _Trial) -> tuple[Tensor, list[Group]]:
    """As a rank would that has only this tensor."""
    inner, groups, tensor = Inner(make), list(map(dict, groups)), _copy(trial)
    inner.add_groups(groups)
    states: list[dict[Tensor, Any]] = [{} for _ in groups]
    states[trial.group][tensor] = inner.first_state(groups[trial.group], tensor)
    with inner.serving(groups, states) as optimizer:
        getattr(optimizer, "train", lambda: None)()
        for grad in trial.grads:
            _give(tensor, grad)
            inner.step([True] * len(groups))
    return tensor - trial.start, _numbers(groups)
