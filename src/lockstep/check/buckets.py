"""Large gradients, new at every step, come through the smallest buckets exactly."""

import time

from lockstep.check.probe import Probe, draw, exactness, expect_mean
from lockstep.check.trial import SMALLEST_BUCKET_MB, Trial

# Odd sizes leave a ragged end however they are split.
SIZES = (1, 2**21 + 1, 7, 2**20, 1021, 3, 2**19 - 1, 65_537)
STEPS = 6
LAG_SECONDS = 0.02


def run(trial: Trial) -> str:
    trial.need_peers()
    probe = Probe(SIZES).to(trial.device)
    model = trial.wrap(probe, bucket_cap_mb=SMALLEST_BUCKET_MB)
    for step in trial.steps(STEPS):
        local, mean = draw(trial, SIZES, step)
        loss = model(local)
        if step % trial.world_size == trial.rank:
            time.sleep(LAG_SECONDS)  # A peer that does not wait for this rank now reads too soon.
        loss.backward()
        expect_mean(trial, f"step {step}", probe.snapshot(), mean)
        probe.zero_grad(set_to_none=step % 2 == 0)
    return f"{STEPS} steps of {sum(SIZES):,} elements, smallest buckets: {exactness(trial)}"
