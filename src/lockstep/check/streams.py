"""Gradients are right on the caller's stream when backward returns, whichever streams are late.

In each step one stream of one rank is held up just before it writes a gradient. A collective that
does not wait for that stream sends old memory. The other ranks get ahead of the collective, so
there a caller that does not wait for it reads old memory.
"""

import itertools
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from lockstep.check.probe import Dictate, Draw, Probe, draw, exactness, expect_mean
from lockstep.check.trial import SMALLEST_BUCKET_MB, Skip, Trial

SIZES = (1 << 18,) * 3
STEPS = 6
DELAY_CYCLES = 100_000_000  # About 50 ms: longer than a slow collective and the host's work.

# Whether a side stream is used to build the wrapper, to call it, and for each branch of the model.
LAYOUTS = {
    "on the default stream": (False, False, False),
    "on a side stream": (True, True, False),
    "built on the default stream and run on another": (False, True, False),
    "with a stream for each branch": (False, False, True),
}


class Branches(Probe):
    """A probe with a stream for each weight's gradient, one of which may be late."""

    def __init__(self, streams: Sequence[torch.cuda.Stream]) -> None:
        super().__init__(SIZES)
        self.streams = streams
        self.late: int | None = None

    def forward(self, gradients: Sequence[Tensor]) -> Tensor:
        caller, losses = torch.cuda.current_stream(), []
        for index, stream in enumerate(self.streams):
            delay = DELAY_CYCLES if index == self.late else 0
            stream.wait_stream(caller)
            with torch.cuda.stream(stream):
                losses.append(Dictate.apply(self.weights[index], gradients[index], delay))
            caller.wait_stream(stream)
        return torch.stack(losses).sum()


def run(trial: Trial) -> str:
    if trial.device.type != "cuda" or not torch.backends.cuda.is_built():
        raise Skip("needs a GPU: a CPU has no streams")
    trial.need_peers()
    with warnings.catch_warnings():
        # torch's DDP accumulates on the stream that it was built on, and autograd remarks on it.
        warnings.filterwarnings("ignore", message=".*AccumulateGrad node's stream")
        for case, (layout, cap) in enumerate(itertools.product(LAYOUTS, (25, SMALLEST_BUCKET_MB))):
            draws = [draw(trial, SIZES, case * STEPS + step) for step in range(STEPS)]
            snapshots = _race(trial, layout, cap, draws)
            for step, (seen, drawn) in enumerate(zip(snapshots, draws, strict=True), 1):
                when = f"{layout}, bucket_cap_mb={cap:g}, step {step}"
                expect_mean(trial, when, seen, drawn.mean)
    return f"{len(LAYOUTS)} layouts of streams under injected delays: {exactness(trial)}"


def _race(trial: Trial, layout: str, cap: float, draws: list[Draw]) -> list[list[Tensor | None]]:
    """Each step's gradients. Nothing between steps waits for the GPU, which would hide a race."""
    default, side = torch.cuda.default_stream(), torch.cuda.Stream()
    build_aside, call_aside, branch = LAYOUTS[layout]
    caller = side if call_aside else default
    probe = Branches([torch.cuda.Stream() if branch else caller for _ in SIZES]).to(trial.device)
    torch.cuda.synchronize()
    with torch.cuda.stream(side if build_aside else default):
        model = trial.wrap(probe, bucket_cap_mb=cap)
    torch.cuda.synchronize()
    snapshots = []
    with torch.cuda.stream(caller):
        for step in trial.steps(STEPS):
            probe.late = step % len(SIZES) if step % trial.world_size == trial.rank else None
            model(draws[step - 1].local).backward()
            snapshots.append(probe.snapshot())
            probe.zero_grad()
    torch.cuda.synchronize()
    return snapshots
