"""Gradients stay local under `no_sync()` and add up to the mean afterwards, with a hook too."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lockstep.check.probe import MOST_ACCUMULATED, Probe, draw, exactness, expect_mean, slack
from lockstep.check.trial import Skip, Trial

SIZES = (5, 300_001, 1024, 33)
MICROBATCHES = (MOST_ACCUMULATED, 1, 2, 3)  # In each step.
HOOK_FACTOR = 2  # A hook that only averaged would look the same as one that was ignored.


def run(trial: Trial) -> str:
    trial.need_peers()
    probe = Probe(SIZES).to(trial.device)
    model = trial.wrap(probe)
    _require(model, "no_sync", "nothing was checked")
    _accumulate(trial, model, probe, None)

    _require(model, "register_comm_hook", "only accumulation without a hook was checked")
    probe = Probe(SIZES).to(trial.device)
    model = trial.wrap(probe)
    calls: list[None] = []
    model.register_comm_hook(calls, _scaled_mean)
    _accumulate(trial, model, probe, calls)
    return f"local under no_sync, then {exactness(trial)}, with and without a comm hook"


def _require(model: Any, method: str, consequence: str) -> None:
    if not hasattr(model, method):
        raise Skip(f"the class has no {method}(), so {consequence}")


def _scaled_mean(calls: list[None], bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    calls.append(None)
    work: Any = dist.all_reduce(bucket.buffer().div_(dist.get_world_size()), async_op=True)
    return work.get_future().then(lambda done: done.value()[0] * HOOK_FACTOR)


def _accumulate(trial: Trial, model: Any, probe: Probe, calls: list[None] | None) -> None:
    """`calls` is the list that the model's hook appends to, if it has one."""
    hooked = calls is not None
    for step in trial.steps(len(MICROBATCHES)):
        when = f"step {step}{' with a comm hook' * hooked}"
        seeds = range(step * MOST_ACCUMULATED, step * MOST_ACCUMULATED + MICROBATCHES[step - 1])
        draws = [draw(trial, SIZES, seed) for seed in seeds]
        for count, drawn in enumerate(draws[:-1], 1):
            with model.no_sync():
                model(drawn.local).backward()
            local = _total([each.local for each in draws[:count]])
            label = f"{when}, under no_sync, where it should be this rank's own"
            trial.expect_gradients(label, probe.snapshot(), local, slack(trial.world_size))
        if calls:
            trial.fail(f"step {step}, the comm hook was called under no_sync")
        model(draws[-1].local).backward()
        seen = probe.snapshot()
        if calls is not None:
            if not calls:
                trial.fail(f"step {step}, the comm hook was not called")
            calls.clear()
        factor = HOOK_FACTOR if hooked else 1
        mean = [factor * each for each in _total([each.mean for each in draws])]
        expect_mean(trial, f"{when}, after the synced backward", seen, mean)
        probe.zero_grad(set_to_none=step % 2 == 0)


def _total(microbatches: list[list[Tensor]]) -> list[Tensor]:
    return [torch.stack(parts).sum(0) for parts in zip(*microbatches, strict=True)]
