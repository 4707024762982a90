"""`diff` and `report` on records that are large, cut off, damaged, hostile or old."""

import json
import re
import subprocess
import sys
import tracemalloc
from html.parser import HTMLParser
from pathlib import Path

import made_up
import pytest
from recorded import NOWHERE, command, diff, verdict

from lockstep.record.diff import compare

VERSION_1 = Path(__file__).parent / "version-1"
FIRST = "model-1/start-1/rank-0.jsonl"


@pytest.fixture
def a(tmp_path):
    return made_up.write(tmp_path / "a", steps=5, ranks=2, tensors=4)


@pytest.fixture
def b(tmp_path):
    return made_up.write(tmp_path / "b", steps=5, ranks=2, tensors=4)


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def refusal(*arguments):
    status, output = command(*arguments)
    assert status == 2 and output.count("\n") == 1, output
    return output


def test_the_sample_of_version_1_is_read():
    """Never write it again. It is of `Run` with the sharded optimizer under `reproducible=True`.

    `resumed` ran steps 1 to 4 on 2 ranks, and 4 to 6 on 3, where micro-batch 4 of step 6 changed.
    """
    whole, resumed = VERSION_1 / "whole", VERSION_1 / "resumed"
    assert verdict(whole, resumed) == (6, "inputs", ["args[0]"], [1])
    text = command("report", resumed)[1]
    assert "steps 1 to 4 on 2 ranks; a later start goes back to step 4" in text
    assert re.search(r"skipped steps +1, at step 2\n", text)


def test_a_file_that_is_cut_anywhere_reads_up_to_the_cut(a, b):
    whole = (b / FIRST).read_bytes()
    for length in range(0, len(whole), 37):
        (b / FIRST).write_bytes(whole[:length] + b"\0" * (length % 2 * 512))
        if steps := whole[: whole.rfind(b"\n", 0, length) + 1].count(b'"type":"step"'):
            assert diff(a, b)["equal_steps"] == {"model-1": [[1, steps]]}
            assert f"steps 1 to {steps}" in command("report", b)[1]
        else:
            assert "holds no recorded step" in refusal("diff", a, b)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('{"type":"step","step":3', '{"type:step', "line 7 of .* is damaged"),
        ('{"type":"step","step":3', "[" * 100_000, "line 7 of .* is damaged"),
        ('"version": 1', '"version": 2', "version 2 .* Upgrade lockstep"),
        ("lockstep record", "other", "does not begin like"),
        ('"step":3,"time"', '"step":"3","time"', "did not write"),
        ('"size": 2', '"size": null', "did not write"),
    ],
    ids=range(6),
)
def test_damage_gets_one_line(a, b, old, new, message):
    edit(b / FIRST, old, new)
    assert re.search(message, refusal("diff", a, b))
    assert re.search(message, refusal("report", b))


def test_what_cannot_be_compared(tmp_path, a, b):
    assert "does not exist" in refusal("diff", a, tmp_path / "none")
    assert "is a file" in refusal("diff", a, b / FIRST)
    assert "holds no recorded step" in refusal("report", tmp_path)
    assert "different models" in refusal("diff", a, made_up.write(tmp_path / "c", 5, 2, tensors=5))
    assert "cannot write" in command("report", a, "--html", tmp_path / "no" / "page.html")[1]
    edit(b / FIRST, '"cuda"', '"cpu"')
    assert "cuda in the first record and on cpu" in refusal("diff", a, b)
    for file in b.rglob("*.jsonl"):
        edit(file, '"step":', '"step":1')
    assert "no step in common" in refusal("diff", a, b)
    (b / FIRST).unlink()
    assert "copy their folders into one" in refusal("diff", a, b)


def test_windows_line_ends_and_unknown_lines_and_fields_change_nothing(a, b):
    edit(b / FIRST, '{"type":"update"', '{"type":"later"}\n{"new":1,"type":"update"')
    (b / FIRST).write_bytes((b / FIRST).read_bytes().replace(b"\n", b"\r\n"))
    assert verdict(a, b) == NOWHERE


def test_memory_does_not_grow_with_the_steps(tmp_path):
    peaks = []
    for steps in (100, 2000):
        a = made_up.write(tmp_path / f"a{steps}", steps, 2)
        b = made_up.write(tmp_path / f"b{steps}", steps, 2, spoil=steps)
        tracemalloc.start()
        assert compare(a, b).difference.step == steps
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.slow
def test_many_ranks_need_few_descriptors_no_torch_and_a_small_page(tmp_path):
    folder = made_up.write(tmp_path / "record", steps=150, ranks=512, slow=300)
    program = """
import resource, sys
from lockstep import cli
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
assert not cli.app(["diff", "record", "record"], standalone_mode=False)
assert not cli.app(["report", "record", "--html", "page.html"], standalone_mode=False)
assert "torch" not in sys.modules
"""
    run = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    assert re.search(
        r"rank 300 on node37, by (39|40)\S* ms a step, between steps 61 and 90", run.stdout
    )
    assert run.stdout.count("slow rank") == 1 and len(run.stdout.splitlines()) < 12
    file = folder.parent / "page.html"
    assert file.stat().st_size < 400_000
    page = Page(file)
    assert all(link.startswith(("#", "data:")) for link in page.links) and "image" in page.tags
    assert "://" not in file.read_text()
    for title in (
        "Step time",
        "Waiting",
        "Gradient norm",
        "Loss scale",
        "Skipped steps",
        "restarts",
    ):
        assert title in page.text


def test_names_stay_text(tmp_path):
    name = "<script>alert(1)</script>$\\frac{\x1b[2J"
    a = made_up.write(tmp_path / "<b>", 150, 2, slow=1, host="<iframe>{}", module=name)
    status, output = command("report", a, "--html", tmp_path / "page.html")
    page = Page(tmp_path / "page.html")
    assert not status and "\x1b" not in output
    assert not page.tags & {"script", "iframe", "b"}
    assert "<script>alert(1)</script>" in page.text and "<iframe>0" in page.text
    b = made_up.write(tmp_path / "plain", 150, 2, spoil=7)
    for file in [*a.rglob("*.jsonl"), *b.rglob("*.jsonl")]:
        edit(file, "layers.0.weight", json.dumps(name)[1:-1])
    assert diff(a, b)["tensors"] == [name] and "\x1b" not in diff(a, b)["text"]
