"""A run with shuffling, random augmentation, loader workers and dropout: `long_run.py DIR STEPS`.

It prints each step, and at the end its fingerprint.
"""

import random
import sys

import numpy as np
import torch
from torch import nn

import lockstep


class Noisy:
    def __len__(self):
        return 103

    def __getitem__(self, index):
        noise = torch.randn(8) + np.random.rand() + random.random()
        return torch.arange(8.0).mul(index).sin() + noise / 10


def main(folder, steps, report=lambda line: print(line, flush=True)):
    ctx = lockstep.init(timeout=20)
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(8, 128), nn.Dropout(0.2), nn.Linear(128, 8))
    model = lockstep.DDP(layers.to(ctx.device, torch.bfloat16), reproducible=True)
    opt = lockstep.optim.DistributedFusedAdam(model.parameters(), lr=0.01, max_grad_norm=1.0)
    schedule = torch.optim.lr_scheduler.ExponentialLR(opt, 0.999)
    loader = lockstep.ElasticLoader(Noisy(), 3, 5, num_workers=1, multiprocessing_context="fork")

    @lockstep.capture
    def forward_backward(batch):
        (model(batch) - batch).float().square().sum().backward()

    state = {"model": model, "opt": opt, "schedule": schedule, "data": loader}
    with lockstep.Checkpointer(folder, state, every=4, keep=2) as run:
        step = run.resume()
        while step < steps:
            for microbatches in loader:
                for batch in model.accumulate(microbatches, count=len):
                    forward_backward(batch.to(ctx.device, torch.bfloat16))
                opt.step()
                opt.zero_grad()
                schedule.step()
                step += 1
                if ctx.rank == 0:
                    report(f"step {step}")
                run.step(step)
                if step == steps:
                    break
    report(f"fingerprint {lockstep.fingerprint(model)}")


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
