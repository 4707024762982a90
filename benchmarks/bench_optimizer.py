"""The optimizer step alone. torch steps fp32 weights throughout, since it keeps no masters."""

import math
from collections.abc import Callable, Iterator

import torch
from harness import Table, gpt_shapes, interleave

from lockstep import amp, kernels
from lockstep.optim import FusedAdam

SETTINGS = {"lr": 1e-4, "weight_decay": 0.1}
Step = Callable[[], object]


def parameters(device: torch.device, dtype: torch.dtype = torch.float32) -> list[torch.Tensor]:
    params = []
    for shape in gpt_shapes(device):
        param = torch.nn.Parameter(torch.randn(shape, device=device, dtype=dtype) * 0.02)
        param.grad = torch.randn_like(param) * 0.01
        params.append(param)
    return params


def plain(device: torch.device) -> dict[str, Step]:
    return {
        "lockstep": FusedAdam(parameters(device), **SETTINGS).step,
        "torch fused": torch.optim.AdamW(parameters(device), fused=True, **SETTINGS).step,
        "torch foreach": torch.optim.AdamW(parameters(device), foreach=True, **SETTINGS).step,
    }


def clipped(device: torch.device) -> dict[str, Step]:
    params = parameters(device)
    adamw = torch.optim.AdamW(params, fused=True, **SETTINGS)

    def clip_and_step() -> None:
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        adamw.step()

    ours = {
        f"lockstep, {name}": FusedAdam(
            parameters(device, dtype), max_grad_norm=1.0, **SETTINGS
        ).step
        for name, dtype in [("bf16", torch.bfloat16), ("fp32", torch.float32)]
    }
    return ours | {"torch clip_grad_norm_ + fused": clip_and_step}


def scaled(device: torch.device) -> dict[str, Step]:
    model = torch.nn.ParameterList(parameters(device))
    model.zero_grad()
    ours = FusedAdam(model.parameters(), max_grad_norm=1.0, **SETTINGS)
    amp.initialize(model, ours, opt_level="O2", verbosity=0)
    loss = sum((param * torch.randn_like(param)).float().sum() for param in model)
    with amp.scale_loss(0.01 * loss, ours) as scaled_loss:
        scaled_loss.backward()
    ours.step()
    assert ours.last_grad_norm.isfinite(), "a skipped step would be timed"
    params = parameters(device)
    adamw = torch.optim.AdamW(params, fused=True, **SETTINGS)
    # A scale of 1 costs the same, and unscaling again and again leaves the gradients as they are.
    scaler = torch.amp.GradScaler(device.type, init_scale=1.0)
    scaler.scale(torch.ones((), device=device))

    def unscale_clip_and_step() -> None:
        scaler.unscale_(adamw)
        torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        scaler.step(adamw)
        scaler.update()

    return {
        "lockstep, fp16": lambda: ours.step(),
        "torch GradScaler + clip + fused": unscale_clip_and_step,
    }


def adam_kernel(device: torch.device, dtype: torch.dtype, checksummed: bool = False) -> Step:
    params = parameters(device, dtype)
    pieces = kernels.make_pieces([kernels.flat(p) for p in params], [0] * len(params), checksummed)
    kernels.reset_checksums(pieces)
    plan, grads = kernels.AdamPlan(pieces), [p.grad for p in params]
    groups = [kernels.Hyper(1e-4, 0.9, 0.999, 1e-8, 0.1)]
    return lambda: plan.run(grads, kernels.StepInputs(groups))


def bandwidth(device: torch.device) -> Table:
    count = sum(map(math.prod, gpt_shapes(device)))
    source, target = torch.randn(2, 2 * count, device=device)
    grads = [p.grad for p in parameters(device, torch.bfloat16)]
    # Bytes read and written for each parameter, and the call.
    work = {
        "copy": (16, lambda: target.copy_(source)),
        "Adam, fp32": (28, adam_kernel(device, torch.float32)),
        "Adam, bf16": (26, adam_kernel(device, torch.bfloat16)),
        "Adam, fp16": (26, adam_kernel(device, torch.float16)),
        "Adam, bf16, hashing its state": (
            26,
            adam_kernel(device, torch.bfloat16, checksummed=True),
        ),
        "norm, bf16": (2, lambda: kernels.squared_norms(grads)),
        "reproducible norm, bf16": (2, lambda: kernels.binned_squares(grads)),
    }
    times = interleave({name: call for name, (_, call) in work.items()}, device)
    rates = {name: size * count / times[name].total / 1e9 for name, (size, _) in work.items()}
    rows = [[name, times[name].total, rate, rate / rates["copy"]] for name, rate in rates.items()]
    return Table("Kernels against a plain copy", ["", "ms", "TB/s", "share of copy"], rows)


def compare(title: str, contenders: dict[str, Step], device: torch.device) -> Table:
    times = interleave(contenders, device)
    first = next(iter(times.values())).total
    rows = [[name, t.total, t.host, t.total / first] for name, t in times.items()]
    return Table(title, ["", "ms", "ms on the host", "time over the first row's"], rows)


def run(device: torch.device) -> Iterator[Table]:
    cases = {"AdamW step, fp32": plain, "Clip + step": clipped, "Unscale + clip + step": scaled}
    for title, contenders in cases.items():
        yield compare(title, contenders(device), device)
    if device.type == "cuda":
        yield bandwidth(device)
