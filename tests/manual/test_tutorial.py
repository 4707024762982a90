"""The tutorial's changes apply in turn, lead to its last listing, and do what it says."""

import re
import shutil
from pathlib import Path

import pytest
from pages import blocks, edited, run_script, sections

from lockstep.record import diff, diff_text
from lockstep.testing import run_ranks

STEPS = sections("tutorial.md")


def scripts():
    """The script as each section leaves it."""
    (script,) = blocks(STEPS["A plain script"], "python")
    found = {}
    for heading, text in STEPS.items():
        for change in blocks(text, "diff"):
            script = edited(script, change)
        found[heading] = script
    return found


def train(heading, ranks, device):
    """What the first rank prints. Steps are a tenth as many, and as far apart."""
    script = scripts()[heading].replace("90_000", "9_000").replace("100", "10")
    Path("train.py").write_text(script)
    outcomes = run_ranks(run_script, ranks, "train.py", device=device)
    assert all(outcome.ok for outcome in outcomes), [outcome.traceback for outcome in outcomes]
    return outcomes[0].output


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def test_the_changes_lead_to_the_whole_script():
    assert blocks(STEPS["The whole script"], "python") == [scripts()["The whole script"]]


def test_each_change_keeps_the_losses(device):
    assert losses(train("A plain script", 1, device))[-1] < 3.5
    ranks = losses(train("Train on several ranks", 2, device))
    assert len(ranks) == 3 and ranks[-1] < 3.5
    assert losses(train("Shard the optimizer", 2, device)) == pytest.approx(ranks, abs=0.011)
    half = losses(train("Switch to bf16", 2, device))
    assert half == pytest.approx(ranks, abs=0.03)
    assert losses(train("Replay from CUDA graphs", 2, device)) == half


def test_a_resumed_run_and_a_second_one_have_the_bits_of_the_first(device, monkeypatch):
    def last_line(ranks, record):
        monkeypatch.setenv("LOCKSTEP_RECORD", record)
        return re.search(r"step 35: fingerprint \w+", train("Save and resume", ranks, device))[0]

    first = last_line(2, "monday")
    assert last_line(3, "") == first
    shutil.rmtree("checkpoints")
    assert last_line(3, "tuesday") == first
    comparison = diff.compare(Path("monday"), Path("tuesday"))
    assert diff_text.as_text(comparison).startswith("no difference in steps 1 to 35.")
