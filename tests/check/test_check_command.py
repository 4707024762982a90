"""`lockstep check` as a user runs it."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from typer.testing import CliRunner

import lockstep
from lockstep.cli import app

HERE = Path(__file__).parent
SOURCE = str(Path(lockstep.__file__).parents[1])
# Unlike `python -m`, the installed command does not have the working directory on its path.
COMMAND = [
    sys.executable,
    "-c",
    "import sys; sys.path.remove(''); from lockstep.cli import main; main()",
]


def start(*args, gpu=False):
    path = os.pathsep.join(filter(None, [SOURCE, os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path}
    if not gpu:
        env["CUDA_VISIBLE_DEVICES"] = ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*COMMAND, *map(str, args)], cwd=HERE, env=env, **pipes)


def finish(process, status):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == status, out + err
    return out, err


def invoke(*args, **variables):
    """The command on CPU ranks, in this process, which has imported torch already."""
    with mock.patch("torch.cuda.is_available", return_value=False):
        return CliRunner().invoke(app, ["check", *map(str, args)], env=variables)


def read(file):
    report = json.loads(file.read_text())
    return report, {check["name"]: check for check in report["checks"]}


def statuses(checks):
    return [check["status"] for check in checks.values()]


def test_the_report_of_a_healthy_machine(tmp_path):
    file = tmp_path / "report.json"
    result = invoke("-n", 2, "--json", file)
    out = result.output
    assert result.exit_code == 0, out
    report, checks = read(file)
    assert statuses(checks) == ["skipped", *["passed"] * 5, "skipped"]
    assert (report["passed"], report["world_size"], report["backend"]) == (True, 2, "gloo")
    assert [each["rank"] for each in report["devices"]] == [0, 1]
    assert len(report["bandwidth"]) == 5
    assert all(row["gb_per_s"] > 0 for row in report["bandwidth"])
    assert out.count("5 passed, 2 skipped") == 1
    assert f"torch {report['versions']['torch']}" in out
    assert "64 MiB" in out
    shared = sys.platform == "linux" and os.environ.get("LOCKSTEP_TRANSPORT") != "gloo"
    assert ("over gloo; lockstep's own tensors over shared memory" in out) == shared


def test_a_hang_a_crash_and_an_error_each_cost_one_check(tmp_path):
    file = tmp_path / "report.json"
    out, _ = finish(start("check", "--impl=planted:Unreliable", "--timeout=4", "--json", file), 1)
    report, checks = read(file)
    assert not report["passed"]
    assert statuses(checks) == ["skipped", *["failed"] * 3, "passed", "skipped", "skipped"]
    assert "hung: no progress for 4 s, in average (planted.py" in checks["buckets"]["detail"]
    assert "rank 1: died with signal 9" in checks["accumulation"]["detail"]
    assert "ranks 0, 1: raised ValueError: no bf16 here" in out
    assert "planted.py" in checks["optimizer"]["failures"][0]["traceback"]
    assert "chatter" not in out


@pytest.mark.slow
def test_under_a_launcher_rank_0_prints_and_all_exit_alike():
    check = [sys.executable, "-m", "lockstep", "check", "--impl=planted:LastBitInBf16"]
    script = '"$@"; echo "rank $RANK exits with $?"'
    out, _ = finish(start("run", "-n", 2, "--no-python", "sh", "-c", script, "sh", *check), 0)
    assert "rank 1: step 1 in bf16, gradient 0 is wrong in 1 of" in out
    assert out.count("3 passed, 1 failed, 3 skipped") == 1
    assert "rank 0 exits with 1" in out
    assert "rank 1 exits with 1" in out


def test_one_rank_says_what_it_cannot_show(tmp_path):
    result = invoke("-n", 1, "--impl", "torch", "--json", tmp_path / "report.json")
    assert result.exit_code == 0, result.output
    assert "One rank cannot show sync" in result.output
    _, checks = read(tmp_path / "report.json")
    assert statuses(checks) == ["skipped"] * 3 + ["passed"] * 2 + ["skipped"] * 2


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["-n", 0], "Invalid value"),
        (["--timeout", 0], "Invalid value"),
        (["--impl", "apex"], "MODULE:CLASS"),
        (["--impl", "mine.py:DDP"], "my_ddp:MyDDP"),
        (["--impl", "no_such_module:DDP"], "No module named 'no_such_module'"),
        (["--impl", "math:DDP"], "has no attribute 'DDP'"),
        (["--impl", "math:pi"], "not a class"),
        (["--json", HERE], "cannot write the report"),
        (["--json", HERE / "missing" / "report.json"], "cannot write the report"),
    ],
)
def test_bad_options_are_status_2(args, words):
    result = invoke(*args)
    assert (result.exit_code, words in result.output) == (2, True), result.output
    assert "buckets" not in result.output


def test_a_bad_transport_is_status_2(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_TRANSPORT", "pigeons")
    assert "not 'pigeons'" in finish(start("check"), 2)[1]


def test_a_run_that_cannot_start_leaves_files_as_they_were(tmp_path):
    old, new = tmp_path / "old.json", tmp_path / "new.json"
    old.write_text("earlier")
    for file in (old, new):
        assert invoke("-n", 1, "--impl", "math:DDP", "--json", file).exit_code == 2
    assert (old.read_text(), new.exists()) == ("earlier", False)


def test_a_launcher_must_agree_with_the_options():
    result = invoke(WORLD_SIZE="2")
    assert (result.exit_code, "RANK" in result.output) == (2, True)
    with socket.create_server(("127.0.0.1", 0)) as ours:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(ours.getsockname()[1])}
        result = invoke("-n", 3, WORLD_SIZE="2", RANK="0", **address)
    assert (result.exit_code, "Leave -n out" in result.output) == (2, True)


@pytest.mark.gpu
def test_the_command_passes_on_a_gpu(tmp_path):
    file = tmp_path / "report.json"
    print(*finish(start("check", "-n", 2, "--json", file, gpu=True), 0))
    report, checks = read(file)
    assert report["backend"] == "nccl"
    assert set(statuses(checks)) == {"passed"}
