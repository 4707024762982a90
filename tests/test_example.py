"""examples/train_gpt.py."""

import contextlib
import importlib.util
import io
import os
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

import lockstep
from lockstep.testing import on_ranks, run_ranks

SCRIPT = Path(__file__).parents[1] / "examples" / "train_gpt.py"
TINY = ["--width", "32", "--layers", "1", "--context", "16", "--lr", "0.01"]
TEXT = "Größe, café and naïve.\nOne more line of it.\n" * 20


def example():
    spec = importlib.util.spec_from_file_location("train_gpt", SCRIPT)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def train(ctx, *arguments):
    """Run the example in this process, and return what it printed."""
    with (
        mock.patch.object(sys, "argv", [str(SCRIPT), *TINY, *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
    ):
        example().main()
    return output.getvalue()


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+) +[\d,]+ tokens/s", output)]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_learns_from_one_command_and_ends_with_identical_replicas(device):
    result = subprocess.run(
        [sys.executable, "-m", "lockstep", "run", "-n", "2", SCRIPT, *TINY, "--steps", "40"],
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else None,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert result.returncode == 0, result.stderr
    assert f"2 x {device}" in result.stdout
    first, *_, last = losses(result.stdout)
    assert first > 5 and last < 3.5  # Guessing bytes evenly costs ln(256) = 5.5.
    assert re.fullmatch(
        r"replicas identical, fingerprint [0-9a-f]+", result.stdout.splitlines()[-1]
    )


def test_three_ranks_follow_a_plain_loop_on_whole_batches():
    gpt = example()
    with mock.patch.object(sys, "argv", ["", *TINY, "--steps", "8"]):
        options = gpt.parse_options()
    text = gpt.read_text(None, options.context)
    torch.manual_seed(options.seed)
    model = gpt.GPT(options.context, options.width, options.layers)
    optimizer = torch.optim.Adam(model.parameters(), betas=(0.9, 0.95))
    expected = []
    batches = lockstep.ElasticLoader(gpt.Samples(text, options.context), 32, 1, shuffle=False)
    for step, (batch,) in zip(range(1, options.steps + 1), batches, strict=False):
        loss = model(batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = gpt.learning_rate(step, options)
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())

    outcomes = run_ranks(train, 3, "--steps", 8)  # Four micro-batches: shares of 2, 1 and 1.
    assert [outcome.traceback for outcome in outcomes] == [None] * 3
    assert losses(outcomes[0].value) == pytest.approx(expected, abs=2e-4)  # Printed to 1e-4.


def test_the_samples_are_every_window_of_the_text():
    samples = example().Samples(np.arange(20, dtype=np.uint8), 16)
    (batch,) = next(iter(lockstep.ElasticLoader(samples, 100, 1, shuffle=False)))
    assert {*map(tuple, batch.tolist())} == {tuple(range(i, i + 17)) for i in range(4)}


@pytest.mark.parametrize(
    "content",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.replace("\n", "\r").encode("cp1252"),
        b"just seventeen b.",
    ],
    ids=["utf-8 with a mark", "utf-16, crlf", "cp1252, cr", "one sample"],
)
@on_ranks(1)
def test_any_encoding_and_line_ending_works(ctx, tmp_path, content):
    file = tmp_path / "my text.txt"
    file.write_bytes(content)
    output = train(ctx, "--data", file, "--steps", 5)
    assert f"{len(content):,} bytes of text" in output
    assert losses(output)[-1] < losses(output)[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data good missing", "cannot read missing: No such file"),
        ("--data .", "cannot read .: Is a directory"),
        ("--data good --data empty", "empty is empty"),
        ("--data short", "short is too short: 16 bytes, where one sample takes 17"),
        ("--steps 0", "--steps must be a finite number, 1 or more"),
        ("--lr -1", "--lr must be"),
        ("--lr nan", "--lr must be"),
        ("--width 48", "multiple of 32"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    for name, size in {"good": 100, "short": 16, "empty": 0}.items():
        Path(name).write_bytes(b"x" * size)
    with pytest.raises(SystemExit, match=message) as caught:
        train(None, *arguments.split())
    assert "\n" not in caught.value.code


@on_ranks(2, device=["cpu", "cuda"])
def test_it_learns_with_muon(ctx):
    flags = "--steps", 30, "--log-every", 1, "--precision", "fp32"
    muon, adamw = (losses(train(ctx, "--optimizer", name, *flags)) for name in ("muon", "adamw"))
    if ctx.rank == 0:
        assert len(muon) == 30 and muon[-1] < 3.7
        assert muon[0] == adamw[0] and muon[-1] != adamw[-1]
