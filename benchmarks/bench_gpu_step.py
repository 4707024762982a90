"""Whole training steps as rank 0 of 8, on torch's `fake` group: the network is left out."""

import contextlib
import gc
import multiprocessing
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist
from gpt import GPT2
from harness import Table, interleave
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from torch.testing._internal.distributed.fake_pg import FakeStore

import lockstep

RANKS = 8
SETTINGS = {"lr": 1e-5, "weight_decay": 0.1}
Step = Callable[[torch.Tensor], None]


def stepper(model, optimizer, clip: bool = True, autocast: bool = False) -> Step:
    params = list(model.parameters())

    def step(batch: torch.Tensor) -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
            loss = model(batch)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), fused=True, **SETTINGS)


def tuned_ddp(model: nn.Module, gradient_as_bucket_view: bool = True) -> nn.Module:
    wrapper = TorchDDP(model, gradient_as_bucket_view=gradient_as_bucket_view)
    wrapper.register_comm_hook(None, noop_hook)  # It cannot use the fake group's all-reduce.
    return wrapper


def bare(model: nn.Module) -> Step:
    params = list(model.bfloat16().parameters())

    def step(batch: torch.Tensor) -> None:
        model(batch).backward()
        for param in params:
            param.grad = None

    return step


def ours(model: nn.Module, on_divergence: str = "raise") -> Step:
    model = lockstep.DDP(model.bfloat16(), on_divergence=on_divergence)
    sharded = lockstep.optim.DistributedFusedAdam(model.parameters(), max_grad_norm=1.0, **SETTINGS)
    return stepper(model, sharded, clip=False)


def fsdp2(model: nn.Module) -> Step:
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "reshard_after_forward": False}
    for module in (*model.blocks, model):
        fully_shard(module, **options)
    return stepper(model, adamw(model))


def zero(model: nn.Module) -> Step:
    sharded = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, fused=True, **SETTINGS)
    return stepper(tuned_ddp(model), sharded, autocast=True)


CONTENDERS: dict[str, Callable[[nn.Module], Step]] = {
    "bare bf16 forward + backward": bare,
    "lockstep": ours,
    'lockstep, on_divergence="off"': lambda model: ours(model, "off"),
    "FSDP2, bf16, no reshard": fsdp2,
    "DDP + autocast + fused AdamW": lambda m: stepper(tuned_ddp(m), adamw(m), autocast=True),
    "the same with ZeroRedundancyOptimizer": zero,
    "DDP on bf16 weights, no masters": lambda m: stepper(tuned_ddp(m.bfloat16()), adamw(m)),
}


class Chain(nn.Sequential):
    """2,000 small tensors."""

    def __init__(self) -> None:
        super().__init__(*(nn.Linear(64, 64) for _ in range(1000)))

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return super().forward(batch[:, :64].float()).square().mean()


@contextlib.contextmanager
def fake_group() -> Iterator[None]:
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


def built(kind: Callable[[], nn.Module] = GPT2) -> nn.Module:
    with torch.device("cuda"):
        return kind()


def text(rows: int) -> torch.Tensor:
    return torch.randint(50257, (rows, 1024), device="cuda")


def memory(name: str) -> tuple[float, float]:
    """In a process of its own: the peak in GiB, and bytes a parameter between steps."""
    with fake_group():
        batch = text(8)
        bare(built(lambda: GPT2(layers=1)))(batch)  # cuBLAS keeps its workspaces.
        gc.collect()
        before = torch.cuda.memory_allocated()
        model = built()
        count = sum(param.numel() for param in model.parameters())
        step = CONTENDERS[name](model)
        for _ in range(3):
            torch.cuda.reset_peak_memory_stats()
            step(batch)
        held = torch.cuda.memory_allocated() - before
        return torch.cuda.max_memory_allocated() / 2**30, held / count


def race(steps: dict[str, Step], rows: int, device: torch.device) -> dict[str, float]:
    batch = text(rows)
    calls = {name: lambda step=step: step(batch) for name, step in steps.items()}
    return {name: time.total for name, time in interleave(calls, device, 5, calls=6).items()}


def run(device: torch.device) -> Iterator[Table]:
    if device.type != "cuda":
        return
    with fake_group():
        steps = {name: make(built()) for name, make in CONTENDERS.items()}
        for rows in (8, 2):
            times = race(steps, rows, device)
            least, own = times["bare bf16 forward + backward"], times["lockstep"]
            yield Table(
                f"GPT-2 medium, {rows} x 1,024 tokens, rank 0 of {RANKS}, no network",
                ["", "ms", "over bare", "over lockstep"],
                [[name, time, time / least, time / own] for name, time in times.items()],
            )
        del steps

        torch.set_float32_matmul_precision("high")
        for title, kind in [("GPT-2 medium, 8 x 1,024 tokens", GPT2), ("2,000 tensors", Chain)]:
            models = {
                "lockstep.DDP": lockstep.DDP(built(kind)),
                'lockstep.DDP, on_divergence="off"': lockstep.DDP(built(kind), on_divergence="off"),
                "torch's DDP": tuned_ddp(built(kind), gradient_as_bucket_view=False),
                "torch's DDP, gradient_as_bucket_view": tuned_ddp(built(kind)),
            }
            times = race({name: stepper(m, adamw(m)) for name, m in models.items()}, 8, device)
            yield Table(
                f"fp32 weights, TF32 products, torch's fused AdamW, no network: {title}",
                ["", "ms", "over lockstep"],
                [[name, time, time / times["lockstep.DDP"]] for name, time in times.items()],
            )
        del models
    gc.collect()
    torch.cuda.empty_cache()

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["bench_gpu_step", "torch._dynamo"])
    figures = {}
    for name in CONTENDERS:
        with ProcessPoolExecutor(1, context) as pool:
            figures[name] = pool.submit(memory, name).result()
    yield Table(
        f"Memory at 8 x 1,024 tokens, rank 0 of {RANKS}",
        ["", "peak GiB", "bytes a parameter between steps"],
        [[name, *pair] for name, pair in figures.items()],
    )
