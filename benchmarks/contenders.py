"""Ways to train a workload, as rank 0 of torch's `fake` group. Each returns its step."""

import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as TorchDDP
from workloads import Instance

import lockstep
from lockstep.capturing.pool import Pool

SETTINGS = {"lr": 1e-5, "weight_decay": 0.1}
Step = Callable[[], None]


class Contender(NamedTuple):
    title: str
    prepare: Callable[[Instance], Step]


def stepper(model, batch, optimizer=None, clip: bool = True, autocast: bool = False) -> Step:
    params, device_type = list(model.parameters()), batch[0].device.type
    optimizer = optimizer or torch.optim.AdamW(params, fused=True, **SETTINGS)

    def step() -> None:
        with torch.autocast(device_type, torch.bfloat16, enabled=autocast):
            loss = model(*batch)
        loss.backward()
        if clip:
            nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def torch_ddp(model: nn.Module, bucket_views: bool = True) -> nn.Module:
    wrapper = TorchDDP(model, gradient_as_bucket_view=bucket_views)
    wrapper.register_comm_hook(None, noop_hook)  # It cannot use the fake group's all-reduce.
    return wrapper


def our_ddp(model: nn.Module, **options) -> nn.Module:
    """In a group of its own, as wrappers that share one hold on to more buckets."""
    return lockstep.DDP(model, process_group=dist.new_group(), **options)


def bare(work: Instance) -> Step:
    params = list(work.model.bfloat16().parameters())

    def step() -> None:
        work.model(*work.batch).backward()
        for param in params:
            param.grad = None

    return step


def sharded_adam(model: nn.Module) -> torch.optim.Optimizer:
    return lockstep.optim.DistributedFusedAdam(model.parameters(), max_grad_norm=1.0, **SETTINGS)


def split_for_muon(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The linear layers' matrices, and the rest."""
    layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
    matrices = dict.fromkeys(layer.weight for layer in layers)
    return list(matrices), [param for param in model.parameters() if param not in matrices]


def sharded_muon(model: nn.Module) -> torch.optim.Optimizer:
    matrices, rest = split_for_muon(model)
    groups = [{"params": matrices}, {"params": rest, "algorithm": "adamw"}]
    return lockstep.optim.DistributedMuon(groups, max_grad_norm=1.0, **SETTINGS)


def ours(work: Instance, on_divergence: str = "raise", make=sharded_adam) -> Step:
    model = our_ddp(work.model.bfloat16(), on_divergence=on_divergence)
    return stepper(model, work.batch, make(model), clip=False)


def ddp_bf16(work: Instance) -> Step:
    return stepper(torch_ddp(work.model.bfloat16()), work.batch)


def ddp_autocast(work: Instance) -> Step:
    return stepper(torch_ddp(work.model), work.batch, autocast=True)


def zero(work: Instance) -> Step:
    params = work.model.parameters()
    sharded = ZeroRedundancyOptimizer(params, torch.optim.AdamW, fused=True, **SETTINGS)
    return stepper(torch_ddp(work.model), work.batch, sharded, autocast=True)


def fsdp2(work: Instance) -> Step:
    # It refuses weights that are channels last, and leaves buffers such as batch norm's uncast.
    work.model.bfloat16()
    for param in work.model.parameters():
        param.data = param.data.float().contiguous()
    options = {"mp_policy": MixedPrecisionPolicy(torch.bfloat16), "reshard_after_forward": False}
    for module in (*work.blocks, work.model):
        fully_shard(module, **options)
    return stepper(work.model, work.batch)


def captured(work: Instance, make=sharded_adam) -> Step:
    model = our_ddp(work.model.bfloat16())
    sharded = make(model)
    forward_backward = lockstep.capture(lambda *batch: model(*batch).backward())

    def step() -> None:
        forward_backward(*work.batch)
        sharded.step()
        sharded.zero_grad()

    for _ in range(8):
        step()
    if work.batch[0].is_cuda and not forward_backward.replays:
        raise RuntimeError("lockstep.capture did not replay")
    return step


def by_hand(prepare: Callable[[Instance], Step], warm_up: int) -> Callable[[Instance], Step]:
    """The whole step in one graph, as torch's manual has it."""

    def prepare_graph(work: Instance) -> Step:
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step = prepare(work)
            for _ in range(warm_up):
                step()
        # Told of a capture, transformers takes slower kernels. lockstep avoids that where it can.
        told = mock.patch.object(torch.cuda, "is_current_stream_capturing", answer(work))
        with torch.cuda.graph(graph, stream=stream), told:
            step()
        return lambda keep=step: graph.replay()

    return prepare_graph


def answer(work: Instance) -> Callable[[], bool]:
    def is_capturing() -> bool:
        asker = sys._getframe(1).f_globals["__name__"]
        return work.reads_unless_capturing or not asker.startswith("transformers")

    return is_capturing


def capturable_ddp(work: Instance, autocast: bool = False) -> Step:
    model = torch_ddp(work.model if autocast else work.model.bfloat16())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True, capturable=True, **SETTINGS)
    return stepper(model, work.batch, optimizer, autocast=autocast)


def compiled(prepare: Callable[[Instance], Step], **options) -> Callable[[Instance], Step]:
    """With each block compiled, which takes a fraction of the time that the whole model would."""

    def prepare_compiled(work: Instance) -> Step:
        for block in work.blocks:
            block.compile(**options)
        step = prepare(work)

        def marked() -> None:
            torch.compiler.cudagraph_mark_step_begin()
            step()

        return marked if options else step

    return prepare_compiled


def our_wrapper(work: Instance, on_divergence: str = "raise") -> Step:
    return stepper(our_ddp(work.model, on_divergence=on_divergence), work.batch)


def torch_wrapper(work: Instance, bucket_views: bool = False) -> Step:
    return stepper(torch_ddp(work.model, bucket_views), work.batch)


def as_if_alone(prepare: Callable[[Instance], Step]) -> Callable[[Instance], Step]:
    """Otherwise a later graph copies its gradients."""

    def prepare_alone(work: Instance) -> Step:
        own = Pool._open = weakref.WeakValueDictionary()
        inner = prepare(work)

        def step() -> None:
            Pool._open = own
            inner()

        return step

    return prepare_alone


IN_BF16 = {
    "bare": Contender("bare bf16 forward + backward", bare),
    "lockstep": Contender("lockstep", ours),
    "guard-off": Contender('lockstep, on_divergence="off"', partial(ours, on_divergence="off")),
    "ddp-bf16": Contender("DDP on bf16 weights, no masters", ddp_bf16),
    "ddp-autocast": Contender("DDP + autocast + fused AdamW", ddp_autocast),
    "zero": Contender("DDP + autocast + ZeroRedundancyOptimizer", zero),
    "fsdp2": Contender("FSDP2, bf16, no reshard", fsdp2),
}
IN_GRAPHS = {
    "bare": Contender("bare bf16 forward + backward, from a graph", by_hand(bare, 3)),
    "lockstep": Contender("lockstep.capture", captured),
    "eager": Contender("lockstep, eager", ours),
    "ddp-bf16": Contender("DDP on bf16 weights, captured by hand", by_hand(capturable_ddp, 11)),
    "ddp-autocast": Contender(
        "DDP + autocast, captured by hand", by_hand(partial(capturable_ddp, autocast=True), 11)
    ),
}
WITH_MUON = {
    "lockstep": Contender("lockstep, AdamW", ours),
    "muon": Contender("lockstep, Muon", partial(ours, make=sharded_muon)),
    "captured": Contender("lockstep.capture, AdamW", as_if_alone(captured)),
    "captured-muon": Contender(
        "lockstep.capture, Muon", as_if_alone(partial(captured, make=sharded_muon))
    ),
}
RECORDED = {
    "eager": Contender("eager", ours),
    "captured": Contender("captured", as_if_alone(captured)),
}
COMPILED = {
    "ddp-bf16": Contender("DDP on bf16 weights, compiled", compiled(ddp_bf16)),
    "reduce-overhead": Contender(
        'The same, mode="reduce-overhead"', compiled(ddp_bf16, mode="reduce-overhead")
    ),
    "eager": Contender("lockstep, compiled", compiled(ours)),
    "lockstep": Contender("lockstep.capture, compiled", compiled(captured)),
}
# The wrappers alone: all have fp32 weights and torch's AdamW.
IN_FP32 = {
    "lockstep": Contender("lockstep.DDP", our_wrapper),
    "guard-off": Contender(
        'lockstep.DDP, on_divergence="off"', partial(our_wrapper, on_divergence="off")
    ),
    "ddp": Contender("torch's DDP", torch_wrapper),
    "ddp-views": Contender(
        "torch's DDP, gradient_as_bucket_view", partial(torch_wrapper, bucket_views=True)
    ),
}
