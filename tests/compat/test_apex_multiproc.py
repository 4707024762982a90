"""`python -m apex.parallel.multiproc`, on scripts that do not import torch."""

import json
import subprocess
import sys

import psutil
import pytest

from lockstep.compat.apex.parallel import multiproc
from lockstep.errors import LockstepError

SCRIPT = """
import json, os, pathlib, subprocess, sys, time

names = "RANK LOCAL_RANK WORLD_SIZE MASTER_ADDR MASTER_PORT".split()
print(json.dumps([sys.argv[1:], *(os.environ[name] for name in names)]))
if "--fail" in sys.argv:
    pids = pathlib.Path("pids")
    if os.environ["RANK"] == "0":
        child = subprocess.Popen(["sleep", "60"])
        pathlib.Path("part").write_text(f"{os.getpid()} {child.pid}")
        os.rename("part", pids)
        child.wait()
    while not pids.exists():
        time.sleep(0.01)
    sys.exit(7)
"""


def launch(folder, *arguments):
    (folder / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", multiproc.__name__, "train.py", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=50)


def test_each_rank_learns_its_place(tmp_path):
    result = launch(tmp_path, "--rank", "9", "--world-size=2", "--lr", "1")
    assert result.returncode == 0, result.stderr
    seen = [json.loads(text) for text in (result.stdout, (tmp_path / "GPU_1.log").read_text())]
    for rank, found in zip("01", seen, strict=True):
        words = ["--lr", "1", "--world-size", "2", "--rank", rank]
        assert found == [words, rank, rank, "2", "127.0.0.1", seen[0][-1]]


def test_a_failure_is_reported_and_stops_the_rest(tmp_path):
    result = launch(tmp_path, "--world-size", "2", "--fail")
    assert result.returncode == 7 and "rank 1" in result.stderr
    for pid in map(int, (tmp_path / "pids").read_text().split()):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--world-size", "2"], "no script"),
        (["missing.py", "--world-size", "2"], "does not exist"),
        ([__file__, "--world-size", "0"], "from 1 up"),
        ([__file__, "--world-size"], "from 1 up"),
    ],
)
def test_bad_command_lines(arguments, message):
    with pytest.raises(LockstepError, match=message):
        multiproc.main(arguments)
