"""Whether an optimizer class can step its tensors apart: a trial on tiny ones, then a watch."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.comm.channel import Channel, checksum
from lockstep.comm.streams import Readback
from lockstep.optim.base import Group
from lockstep.optim.inner import (
    Inner,
    Make,
    Member,
    holding,
    name_in,
    options_of,
    standing_for,
    tiny_like,
)

COUPLED = "what it does to one tensor depends on the others, or on random numbers"
_STEPS = 12
# The least that the trial sets these to, so that their effects are not rounded away.
_LEAST_RATE, _LEAST_DECAY = 0.01, 0.1


class _Trial(NamedTuple):
    group: int
    start: Tensor
    grads: list[Tensor | None]


def refusal(optimizer: object, reason: str) -> str:
    cure = "Use it by itself, with lockstep.DDP."
    if reason == COUPLED:
        cure += (
            " If it only clips by the global norm, switch that off and pass max_grad_norm to "
            "ShardedOptimizer."
        )
    return f"{type(optimizer).__name__} cannot be sharded: {reason}. {cure}"


def names_parameters(value: object, ids: set[int]) -> bool:
    """Whether `value` holds any of the tensors with these `ids`, or one of the ids."""
    if isinstance(value, Mapping):
        return names_parameters(list(value.items()), ids)
    if isinstance(value, (list, tuple, set, frozenset)):
        return any(names_parameters(item, ids) for item in value)
    return id(value) in ids or (type(value) is int and value in ids)


def moved_alike(channel: Channel, steps: Sequence[Readback], what: str) -> bool:
    """Whether `Inner.placeholder_steps` were the same on all ranks. A collective."""
    values = [each.get().abs().tolist() for each in steps]
    if channel.control_all_reduce(what, [checksum(values)]).agreed[0]:
        return True
    # Ranks may have chosen other kernels, which round differently.
    for theirs in zip(*channel.all_gather(values), strict=True):
        table = torch.tensor(theirs, dtype=torch.float64, device="cpu")
        if (table - table[0]).abs().max() > 1e-3 * table.max() + 1e-9:
            return False
    return True


def coupling(make: Make, groups: Sequence[Group]) -> str | None:
    """Why tensors like those of `groups`, which hold all their options, cannot be stepped apart."""
    groups = _examples(groups)
    likes = [(number, param) for number, group in enumerate(groups) for param in group["params"]]
    if not likes:
        return None
    gpus = list({param.device for _, param in likes if param.is_cuda})
    with torch.random.fork_rng(gpus), torch.no_grad():
        for missing in (1, None):  # Some classes need every gradient.
            trials = [_trial(*like, seed, seed == missing) for seed, like in enumerate(likes)]
            try:
                optimizer, together = _together(make, groups, trials)
                break
            except Exception as error:
                failure = f"it cannot step tiny tensors ({type(error).__name__}: {error})"
        else:
            return failure
        saved = optimizer.state_dict().keys() - {"state", "param_groups"}
        if saved or any(not isinstance(key, Tensor) for key in optimizer.state):
            return "it keeps state outside the entries of its tensors and groups"
        try:
            for index, trial in enumerate(trials):
                wanted = [(moves[index], numbers) for moves, numbers in together]
                found = list(_apart(make, groups, trial))
                torch.testing.assert_close(found, wanted, rtol=1e-6, atol=0, equal_nan=True)
        except Exception:
            return COUPLED
    return None


def _examples(groups: Sequence[Group]) -> list[Group]:
    """Two groups of each kind, with two tensors for each number of dimensions."""
    kinds: dict[object, list[Group]] = {}
    for group in (group for group in groups if group["params"]):
        likes = {param.dim(): Member(param, {}, name_in(group)) for param in group["params"]}
        example = holding(group, [*likes.values()] * 2)
        if isinstance(group.get("lr"), (float, int)):
            example["lr"] = max(group["lr"], _LEAST_RATE)
        if isinstance(group.get("weight_decay"), float) and group["weight_decay"]:
            example["weight_decay"] = max(group["weight_decay"], _LEAST_DECAY)
        options = options_of(example).items()
        switches = [(k, bool(v) if isinstance(v, float) else repr(v)) for k, v in options]
        kinds.setdefault((*switches, *likes), []).append(example)
    return [group for examples in kinds.values() for group in examples[:2]]


def _trial(group: int, like: Tensor, seed: int, misses_a_step: bool) -> _Trial:
    """Gradients go from small to large, and every other tensor has larger ones."""
    start, generator = tiny_like(like), torch.Generator().manual_seed(seed)

    def draw() -> Tensor:
        return torch.randn(start.shape, generator=generator, device="cpu").to(start)

    start.copy_(draw() * 0.01)
    # Adaptive step sizes grow only while gradients point the same way.
    direction = draw() * 30 ** (seed % 2)
    scales = [1e2 ** (step // 3 - 1) for step in range(_STEPS)]
    grads: list[Tensor | None] = [(direction + 0.1 * draw()) * scale for scale in scales]
    grads[4] = None if misses_a_step else grads[4]
    return _Trial(group, start, grads)


def _numbers(groups: Sequence[Group]) -> list[Group]:
    """A copy of the options that are numbers."""
    numbers = [{k: v for k, v in g.items() if isinstance(v, (float, int, Tensor))} for g in groups]
    return [{k: v.clone() if torch.is_tensor(v) else v for k, v in g.items()} for g in numbers]


def _member(groups: Sequence[Group], trial: _Trial) -> Member:
    return Member(tiny_like(trial.start).copy_(trial.start), {}, name_in(groups[trial.group]))


def _give(tensor: Tensor, grad: Tensor | None) -> None:
    tensor.grad = None if grad is None else grad.clone()


def _together(make: Make, groups: list[Group], trials: list[_Trial]) -> tuple[Any, list[Any]]:
    """The optimizer and, for each step, the tensors' moves so far and the groups' numbers."""
    pairs = [(trial, _member(groups, trial)) for trial in trials]
    own = [[member for trial, member in pairs if trial.group == i] for i in range(len(groups))]
    optimizer, history = make(list(map(holding, groups, own))), []
    getattr(optimizer, "train", lambda: None)()
    for step in range(_STEPS):
        for trial, member in pairs:
            _give(member.tensor, trial.grads[step])
        optimizer.step()
        moves = [member.tensor - trial.start for trial, member in pairs]
        history.append((moves, _numbers(optimizer.param_groups)))
    return optimizer, history


def _apart(make: Make, groups: list[Group], trial: _Trial) -> Iterator[tuple[Tensor, list[Group]]]:
    """Likewise, as a rank would that has only this tensor."""
    inner, groups, member = Inner(make), list(map(dict, groups)), _member(groups, trial)
    inner.add_groups(groups)
    member.state.update(inner.first_state(groups[trial.group], member))
    for step, grad in enumerate(trial.grads):
        # A new stand-in each time: nothing that the class keeps outside its state can move ranks.
        member = member._replace(tensor=standing_for(member.tensor, member.tensor))
        own = [[member] * (index == trial.group) for index in range(len(groups))]
        with inner.serving(groups, own) as optimizer:
            if not step:
                getattr(optimizer, "train", lambda: None)()
            _give(member.tensor, grad)
            inner.step([True] * len(groups))
        yield member.tensor - trial.start, _numbers(groups)
