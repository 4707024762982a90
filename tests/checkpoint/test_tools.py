"""`lockstep inspect` and `lockstep export`."""

import copy
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from typer.testing import CliRunner

import lockstep
from checkpoint.common import assert_equal, build, data_files, snapshot, train
from checkpoint.test_faults import DAMAGE
from lockstep import cli
from lockstep.testing import on_ranks, run_ranks


def command(*words):
    return CliRunner().invoke(cli.app, list(map(str, words)), catch_exceptions=False)


def exported(path, *options):
    result = command("export", path, file := path.with_name("out.safetensors"), *options)
    assert result.exit_code == 0, result.output
    return load_file(file)


def save_a_run(ctx, path):
    state = build("sharded", dtype=torch.bfloat16, last=True)
    train(state, range(2))
    state["model"].module.conv.bias.data[0] = 7
    lockstep.save(path, state | {"step": 12, "[red]\x1b[2J": "x" * 999})
    names = [name for name, _ in state["model"].module.named_parameters()]
    found = snapshot(state)
    return found["model"], {names[i]: entry["master"] for i, entry in found["state"].items()}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("tools") / "run"
    return path, *run_ranks(save_a_run, 2, path)[0].value


def test_inspect_lists_and_verifies(run):
    result = command("inspect", run[0])
    lines = [" ".join(line.split()) for line in result.output.splitlines()]
    assert result.exit_code == 0 and "dp=2" in lines[0] and lines[-1] == "All checksums match."
    assert {"model: module", "conv.weight bfloat16 [17, 3, 3, 3], 918 bytes", "value 12"} <= {
        *lines
    }
    assert (
        "\x1b" not in result.output and "[red]" in result.output and max(map(len, lines[1:])) < 100
    )


def test_export_gives_the_weights_or_their_masters(run):
    path, weights, masters = run
    assert_equal(exported(path), weights)
    wide = {name: t.float() if t.is_floating_point() else t for name, t in weights.items()}
    wide |= masters | {"twin.weight": masters["module.weight"]}
    assert not torch.equal(wide["conv.weight"], weights["conv.weight"].float())
    assert_equal(found := exported(path, "--dtype", "float32"), wide)
    assert found["conv.bias"][0] == 7
    assert_equal(exported(path, "--dtype", "float16")["gain"], masters["gain"].half())


def test_an_average_does_not_get_the_masters_of_the_model(tmp_path):
    state = build("fused", dtype=torch.bfloat16, wrap=False)
    train(state, range(1))
    average = copy.deepcopy(state["model"])
    average.conv.weight.data[0] += 1
    lockstep.save(path := tmp_path / "run", state | {"average": average})
    found = exported(path, "--entry", "average", "--dtype", "float32")
    assert_equal(found["conv.weight"], average.conv.weight.detach().float())
    found = exported(path, "--entry", "model", "--dtype", "float32")
    assert_equal(found["conv.weight"], snapshot(state)["state"][2]["master"])


@on_ranks(1)
def test_a_transformers_model_with_tied_weights_gives_the_same_logits(ctx, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=61, n_positions=16, n_embd=16, n_layer=1, n_head=2)
    model, text = GPT2LMHeadModel(config).eval(), torch.arange(8)[None]
    lockstep.save(tmp_path / "run", {"model": lockstep.DDP(model)})
    config.save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    assert command("export", tmp_path / "run", file).exit_code == 0
    by_hand = GPT2LMHeadModel(config).eval()
    by_hand.load_state_dict(load_file(file))
    for other in (by_hand, GPT2LMHeadModel.from_pretrained(tmp_path)):
        assert other.lm_head.weight is other.transformer.wte.weight
        assert torch.equal(other(text).logits, model(text).logits)


PEAK = """
import re, sys, pathlib
from lockstep.checkpoint import tools
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
before = peak()
tools.export(*map(pathlib.Path, sys.argv[1:]), None, None)
print(peak() - before)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_export_holds_one_tensor_at_a_time(tmp_path):
    lockstep.save(tmp_path / "run", {"model": nn.ParameterList([*torch.ones(40, 1 << 21)])})
    arguments = sys.executable, "-c", PEAK, tmp_path / "run", tmp_path / "out"
    assert int(subprocess.check_output(arguments)) < (tmp_path / "out").stat().st_size / 3


def refusal(*words):
    result = command(*words)
    (line,) = result.stderr.splitlines()
    assert result.exit_code == 1 and line.startswith(f"lockstep {words[0]}: ")
    return line


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_gets_one_line_and_no_file(tmp_path, damage):
    for file in ("lockstep.json", "data"):
        lockstep.save(path := tmp_path / file, build("torch", wrap=False))
        damage(file := data_files(path)[0] if file == "data" else path / file)
        assert file.name in refusal("inspect", path)
        assert file.name in refusal("export", path, tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["data", "lockstep.json"]


def test_other_mistakes_get_one_line_too(tmp_path):
    (large := nn.Linear(1, 1)).weight.data.fill_(1e6)
    lockstep.Checkpointer(tmp_path, {"a": large, "b": nn.Linear(1, 1)}).save(5)
    path, out = tmp_path / "step-00000005", tmp_path / "out"
    out.write_text("kept")
    assert "no checkpoint at" in refusal("inspect", tmp_path / "nothing")
    assert "not a directory" in refusal("inspect", out)
    assert "is a URL" in refusal("inspect", "s3://bucket/run")
    assert f"such as {path}" in refusal("inspect", tmp_path)
    assert "Choose one of 'a', 'b' with --entry" in refusal("export", path, out)
    assert "no module 'c'" in refusal("export", path, out, "--entry", "c")
    assert "not 'int8'" in refusal("export", path, out, "--entry", "a", "--dtype", "int8")
    assert "too large" in refusal("export", path, out, "--entry", "a", "--dtype", "float16")
    assert "cannot write" in refusal("export", path, tmp_path / "no" / "out", "--entry", "a")
    assert "cannot write" in refusal("export", path, path, "--entry", "a")
    assert out.read_text() == "kept" and len(os.listdir(tmp_path)) == 2


def test_both_read_version_1(tmp_path):
    sample = Path(__file__).parent / "version-1" / "checkpoint"
    assert command("inspect", sample).exit_code == 0
    assert command("export", sample, tmp_path / "out", "--entry", "model").exit_code == 0
