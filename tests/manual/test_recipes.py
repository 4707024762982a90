"""The recipes run as they stand, and give what plain torch gives."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pages import ROOT, blocks, sections
from torch import nn
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

import lockstep
from lockstep.testing import on_ranks

RECIPES = sections("recipes.md")
DEVICES = ["cpu", "cuda"]


def code(name):
    (block,) = blocks(RECIPES[name], "python")
    return block


def run(source, **names):
    exec(compile(source, "recipe", "exec"), names)
    return SimpleNamespace(**names)


class Plain(nn.Module):
    """A wrapper under which each rank runs all micro-batches, and gradients stay local."""

    local_weights = contextlib.nullcontext

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)

    def accumulate(self, microbatches, count=lambda _: 1):
        yield from microbatches
        for param in self.parameters():
            if param.grad is not None:
                param.grad /= sum(map(count, microbatches))


def run_in_plain_torch(source):
    def average(optimizer, *_):
        for param in optimizer.param_groups[0]["params"]:
            dist.all_reduce(param.grad.div_(dist.get_world_size()))

    source = source.replace("lockstep.DDP", "Plain")
    source = source.replace("lockstep.optim.DistributedFusedAdam", "torch.optim.Adam")
    with register_optimizer_step_pre_hook(average):
        return run(source, Plain=Plain)


def assert_same_weights(found, expected, atol=1e-6):
    pairs = zip(found.parameters(), expected.parameters(), strict=True)
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.data, theirs.data, rtol=0, atol=atol)


@pytest.fixture(autouse=True)
def in_a_new_folder_and_offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")


def test_every_recipe_has_a_test():
    tests = Path(__file__).read_text()
    assert [name for name in RECIPES if f'"{name}"' not in tests] == []


@on_ranks(2, device=DEVICES, fresh=True)
def test_muon_learns(ctx):
    found = run(code("Pre-training with Muon"))
    assert found.loss < 0.2 and found.opt.skipped_steps == 0  # Guessing costs 3.9.
    assert ctx.device.type == "cpu" or found.forward_backward.replays > 70


@pytest.mark.parametrize(
    ("name", "models"),
    [("Token-weighted loss", ["model"]), ("A GAN", ["generator", "critic"]), ("SAM", ["model"])],
)
@on_ranks(2, device=DEVICES)
def test_a_loop_gives_the_weights_of_plain_torch(ctx, name, models):
    found, expected = run(code(name)), run_in_plain_torch(code(name))
    for model in models:
        assert_same_weights(getattr(found, model), getattr(expected, model))


def write_a_tiny_model(folder):
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Tokenizer, LlamaConfig, LlamaForCausalLM

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    GPT2Tokenizer(vocab={t: i for i, t in enumerate(tokens)}, merges=[]).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokens), num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


@on_ranks(2, device=DEVICES, fresh=True, timeout=300)
def test_fine_tuning_gives_the_adapters_of_plain_torch(ctx):
    """They share one test, as importing their libraries takes longer than running them."""
    for library in ("bitsandbytes", "peft", "trl"):
        pytest.importorskip(library)
    # accelerate's barrier takes this for the number of the GPU, which the ranks may share.
    os.environ["LOCAL_RANK"] = str(ctx.device.index or 0)
    if ctx.rank == 0:
        write_a_tiny_model("HuggingFaceTB/SmolLM2-135M")  # A folder goes before the Hub.
    dist.barrier()
    for name in ("LoRA", "QLoRA"):
        assert_same_weights(run(code(name)).model, run_in_plain_torch(code(name)).model)

    sft = "import torch; torch.manual_seed(0)\n" + code("TRL")
    found, expected = run(sft).trainer, run(sft.replace("(Trainer, ", "(")).trainer
    assert isinstance(found.model_wrapped, lockstep.DDP)
    assert not isinstance(expected.model_wrapped, lockstep.DDP)
    assert_same_weights(found.model, expected.model)
    assert all(p.any() for name, p in found.model.named_parameters() if "lora_B" in name)


@on_ranks(2, device=DEVICES, fresh=True)
def test_the_average_keeps_what_bf16_would_lose(ctx):
    torch.manual_seed(0)
    expected = nn.Linear(16, 1).bias.detach().double().to(ctx.device)

    def follow(optimizer, *_):
        expected.lerp_(optimizer.param_groups[0]["params"][1].detach().double(), 0.001)

    with register_optimizer_step_post_hook(follow):
        found = run(code("An EMA in fp32"))
    torch.testing.assert_close(found.ema.bias, expected.float(), rtol=1e-6, atol=0)


@on_ranks([2, 5], device=DEVICES)
def test_evaluation_counts_each_sample_once(ctx):
    found = run(code("Evaluation on uneven data"))
    x, y = (tensor.to(ctx.device) for tensor in found.dataset.tensors)
    assert found.correct == (found.model.module(x).argmax(1) == y).sum()


@on_ranks(2, device=DEVICES)
def test_the_sharded_model_learns_and_loads_whole(ctx):
    run(code("FSDP2"))
    torch.manual_seed(0)
    net = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), nn.Tanh()) for _ in range(3)))
    before = net(x := torch.randn(256, 16)).square().mean()
    lockstep.load("sharded", {"model": net})
    assert net(x).square().mean() < before / 4


@on_ranks(2, device=DEVICES)
def test_the_experts_follow_one_process_that_holds_them_all(ctx):
    found = run(code("Experts")).net
    torch.manual_seed(0)
    net = nn.ModuleList([nn.Linear(8, 2), nn.Linear(8, 8), nn.Linear(8, 8)]).to(ctx.device)
    router, *experts = net
    opt = torch.optim.Adam(net.parameters(), lr=1e-2)
    for _ in range(10):
        for x in torch.randn(2, 16, 8).to(ctx.device):
            out = x.clone()
            for expert, scores in zip(experts, router(x).softmax(-1).T, strict=True):
                gates, chosen = scores.topk(4)
                out[chosen] += gates[:, None] * expert(x[chosen])
            (out.square().mean() / 2).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
    assert_same_weights(found, nn.ModuleList([router, experts[ctx.rank]]))


# One task, which is warned once it has begun to train.
SRUN = """#!/bin/bash
"$@" > >(while read line; do
    echo "$line"
    [[ $line = step* && ! -e warned ]] && touch warned && kill -USR1 $(cat pid)
done) &
echo $! > pid
wait $!
"""


def test_the_batch_script_saves_and_requeues_at_the_time_limit(tmp_path):
    scontrol = '#!/bin/sh\necho "$@" >> asked\necho 127.0.0.1\n'
    (script,) = blocks(RECIPES["Slurm with pre-emption"], "sh")
    for name, text in {"srun": SRUN, "scontrol": scontrol, "job": script}.items():
        Path(name).write_text(text)
        Path(name).chmod(0o755)
    Path("examples").symlink_to(ROOT / "examples")
    path = os.pathsep.join([str(tmp_path), str(Path(sys.executable).parent), os.environ["PATH"]])
    with mock.patch.dict(os.environ, PATH=path, SLURM_JOB_ID="7", CUDA_VISIBLE_DEVICES=""):
        job = subprocess.run(["./job", "--width", "32", "--layers", "1"], timeout=200)
    assert job.returncode == 138
    assert Path("asked").read_text().splitlines()[-1] == "requeue 7"
    assert list(Path("runs/gpt").glob("step-*/lockstep.json"))
