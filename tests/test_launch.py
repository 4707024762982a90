"""`lockstep run`. Most scripts here do not import torch, which would cost seconds a rank."""

import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from lockstep import LockstepError, cli
from lockstep.launch import failures, options

PRELUDE = """
import json, os, signal, subprocess, sys, time
from pathlib import Path
rank = int(os.environ["RANK"])
def publish(value):
    Path(f"{rank}.part").write_text(json.dumps(value))
    os.replace(f"{rank}.part", f"{rank}.out")
def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""
LOST_PEER = "RuntimeError('[gloo/transport/tcp/pair.cc:547] Connection closed by peer')"


def command_line(arguments, folder, log, environ):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environ)
    with open(log, "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    sys.argv = ["lockstep", *arguments]
    cli.main()


class Launcher:
    """The real command, forked from a process that has imported torch already."""

    def __init__(self, folder, arguments, name):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["lockstep.testing.worker", "torch._dynamo", "pytest"])
        self.folder, self.log = folder, folder / f"{name}.log"
        environ = {key: value for key, value in os.environ.items() if "SOCKET_IFNAME" not in key}
        self.process = context.Process(
            target=command_line, args=(["run", *arguments], folder, self.log, environ)
        )
        self.process.start()

    def published(self, rank):
        file = self.folder / f"{rank}.out"
        eventually(lambda: file.exists() or not self.process.is_alive())
        assert file.exists(), self.log.read_text()
        return json.loads(file.read_text())

    def finish(self):
        self.process.join(90)
        return self.process.exitcode, self.log.read_text().splitlines()


@pytest.fixture
def launch(tmp_path):
    started = []

    def start(*arguments, script=None):
        if script is not None:
            (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(script))
        started.append(Launcher(tmp_path, arguments, len(started)))
        return started[-1]

    yield start
    for launcher in started:
        launcher.process.terminate()
        launcher.process.join()


def eventually(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


ALL_REDUCE = """
import torch, torch.distributed as dist
import lockstep
ctx = lockstep.init()
total = torch.tensor([1.0 + ctx.rank], device=ctx.device)
dist.all_reduce(total, group=ctx.dp_pg)
publish(total.item())
"""


def test_one_host_listens_on_loopback_only_and_exits_cleanly(launch, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    launcher = launch("-n", "2", "train.py", script=ALL_REDUCE + "wait_for('looked')")
    assert [launcher.published(rank) for rank in (0, 1)] == [3, 3]
    agent = psutil.Process(launcher.process.pid)
    for process in (agent, *agent.children()):
        listening = [each for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} <= {"127.0.0.1", "::1"}
        assert listening
    (tmp_path / "looked").touch()
    assert launcher.finish() == (0, [])


@pytest.mark.parametrize("gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_scripts_also_run_under_torchrun(tmp_path, gpu):
    (tmp_path / "train.py").write_text(PRELUDE + ALL_REDUCE)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-port", free_port()]
    result = subprocess.run(
        [*torchrun, "--nproc-per-node", "2", "train.py"],
        cwd=tmp_path,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "0" if gpu else ""},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert result.returncode == 0, result.stderr
    assert [(tmp_path / f"{rank}.out").read_text() for rank in (0, 1)] == ["3.0", "3.0"]
    assert result.stderr.count("2 ranks share 1 GPU") == gpu
    assert "destroy_process_group" not in result.stderr


def test_two_launchers_form_one_world(launch):
    shared = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", free_port()]
    script = "publish([os.environ['WORLD_SIZE'], os.environ.get('GLOO_SOCKET_IFNAME')])"
    first = launch(*shared, "-n", "2", "--node-rank", "0", "train.py", script=script)
    second = launch(*shared, "-n", "1", "--node-rank", "1", "train.py")
    assert (first.finish()[0], second.finish()[0]) == (0, 0)
    assert [first.published(rank) for rank in range(3)] == [["3", None]] * 3


@pytest.mark.parametrize("target", [["train.py"], ["-m", "train"]])
def test_the_script_sees_what_python_would_show_it(launch, tmp_path, target):
    theirs = ["-n", "5", "--help", "--n", "--", "-m", "--local-rank-arg", "", "a b", "$$ $x"]
    script = "publish([sys.argv[1:], __name__, __file__, sys.path[0], 'torch' in sys.modules])"
    launcher = launch("--nproc-per", "2", "--local-rank-arg", *target, *theirs, script=script)
    assert launcher.finish() == (0, [])
    place = [str(tmp_path / "train.py"), str(tmp_path)]
    assert launcher.published(1) == [["--local_rank=1", *theirs], "__main__", *place, False]


def test_the_first_cause_comes_last_even_when_its_echo_exits_first(launch):
    script = f"""
    if rank == 0:
        wait_for("1.out")
        raise {LOST_PEER}
    if rank == 1:
        try:
            raise KeyError("the real cause")
        finally:
            publish("closing my connections")
            time.sleep(0.5)
    time.sleep(600)
    """
    status, lines = launch("-n", "3", "train.py", script=script).finish()
    assert status == 1
    assert lines[-1] == "KeyError: 'the real cause'"
    summary = lines[lines.index("lockstep: rank 1 failed first:") :]
    assert "train.py" in summary[2]


@pytest.mark.parametrize(
    ("ending", "status", "last_line"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", 137, "rank 1 failed first: it was killed by SIGK"),
        ("os._exit(7)", 7, "rank 1 failed first: it exited with code 7."),
        ("sys.exit(3)", 3, "rank 1 failed first: it exited with code 3."),
        ("sys.exit('no such data')", 1, "rank 1: no such data"),
    ],
)
def test_a_rank_that_ends_without_a_traceback_is_named(launch, ending, status, last_line):
    script = f"""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(9))
    publish("ready")
    if rank == 1:
        wait_for("0.out")
        {ending}
    time.sleep(600)
    """
    result, [line] = launch("-n", "2", "train.py", script=script).finish()
    assert result == status
    assert line.startswith(f"lockstep: {last_line}")


def test_a_peer_that_left_early_is_mentioned():
    echo = failures.Failure(0, 1.0, "Traceback\nlockstep.errors.OutOfStepError: rank 1 is gone")
    ordered = failures.in_order_of_blame({0: echo}, {0: 1}, ended={0, 1}, now=2.0)
    assert "rank 1 had already exited" in failures.report(ordered, {1}, single_host=True)
    assert "on another host" in failures.report(ordered, (), single_host=False)


WITH_CHILDREN = """
stubborn = ["sh", "-c", "trap '' INT TERM; echo; exec sleep 600"]
children = [
    subprocess.Popen(stubborn, stdout=subprocess.PIPE, start_new_session=detached)
    for detached in ([False, True] if rank == 0 else [False])
]
for child in children:
    child.stdout.readline()
publish([os.getpid(), *(child.pid for child in children)])
wait_for("fail" if rank == 1 else "never")
raise ValueError
"""


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, None])
def test_no_process_is_left_behind(launch, tmp_path, ending):
    launcher = launch("-n", "2", "train.py", script=WITH_CHILDREN)
    pids = launcher.published(0) + launcher.published(1)
    assert not any(map(gone, pids))
    if ending is None:
        (tmp_path / "fail").touch()
    else:
        os.kill(launcher.process.pid, ending)
    assert launcher.finish()[0] == (1 if ending is None else 128 + ending)
    eventually(lambda: all(map(gone, pids)), seconds=5)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_ranks_do_not_outlive_a_killed_launcher(launch):
    launcher = launch("train.py", script="publish(os.getpid()); time.sleep(60)")
    pid = launcher.published(0)
    launcher.process.kill()
    eventually(lambda: gone(pid), seconds=5)


def test_a_second_ctrl_c_kills_ranks_that_ignore_the_first(launch):
    script = "signal.signal(signal.SIGINT, signal.SIG_IGN); publish(os.getpid()); time.sleep(600)"
    launcher = launch("train.py", script=script)
    pid = launcher.published(0)
    os.kill(launcher.process.pid, signal.SIGINT)
    eventually(lambda: "Ctrl-C again" in launcher.log.read_text())
    os.kill(launcher.process.pid, signal.SIGINT)
    eventually(lambda: gone(pid), seconds=10)
    assert launcher.finish()[0] == 130


def test_each_restart_gets_an_empty_store(launch, tmp_path):
    import torch.distributed as dist

    script = """
    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    Path(f"started{attempt}").touch()
    wait_for(f"looked{attempt}")
    assert attempt == "1", "first attempt"
    """
    port = free_port()
    launcher = launch("--max-restarts=1", "--master-port", port, "train.py", script=script)
    for attempt in range(2):
        eventually((tmp_path / f"started{attempt}").exists)
        assert dist.TCPStore("127.0.0.1", int(port)).add("visits", 1) == 1
        (tmp_path / f"looked{attempt}").touch()
    status, lines = launcher.finish()
    assert status == 0
    assert lines[-2].startswith("AssertionError: first attempt")
    assert "restarting" in lines[-1]


def test_a_taken_port_is_a_one_line_error(launch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        status, [line] = launch("--master-port", port, "train.py", script="").finish()
    assert status == 2
    assert f"cannot listen on port {port}" in line


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("-n 0 train.py", "-n 0 would start no rank. Give 1 or more"),
        ("-n -1 train.py", "-n -1 would start no rank"),
        ("-n two train.py", "give a number of ranks"),
        ("-n 2", "no script was given"),
        ("-n 2 trian.py", "'trian.py' does not exist"),
        ("-n 2 python3 train.py", "leave out 'python3'"),
        ("--steps 5 train.py", "no option --steps; the script's own options go after its name"),
        ("--nnodes 3:2 train.py", "--nnodes 3:2 is no number of hosts"),
        ("--nnodes 2 --node-rank 2 train.py", "numbered from 0"),
        ("--max-restarts many train.py", "invalid int value"),
        ("--no-python train.py", "not an executable"),
    ],
)
def test_bad_command_lines_name_the_cause(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    with pytest.raises(LockstepError, match=message):
        options.parse(arguments.split())


@pytest.mark.parametrize(
    "flags",
    [
        "--max-restarts=-1",
        "--monitor-interval 0",
        "--monitor-interval nan",
        "--log-dir train.py",
        "--log-dir train.py/logs",
        "--master-port 70000",
        "--redirects 7",
        "--tee 0:9",
        "--local-ranks-filter a",
        "--signals-to-handle SIGNOTHING",
        "--logs-specs nothing",
        "--start-method nothing",
        "--event-log-handler nothing",
        "--rdzv-conf timeout",
        "--nnodes 2 --rdzv-conf timeout=soon",
        "--nnodes 2 --rdzv-endpoint 127.0.0.1:port",
        "--nnodes 2 --rdzv-backend nothing",
        "--nnodes 2 --rdzv-endpoint 127.0.0.1",
        "--nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost --rdzv-conf store_type=nothing",
    ],
)
def test_a_bad_flag_gets_one_line_and_starts_nothing(launch, tmp_path, flags):
    status, [line] = launch(*flags.split(), "train.py", script="publish(1)").finish()
    assert status == 2
    assert line.startswith("lockstep run: ")
    assert not list(tmp_path.glob("*.out"))


def test_a_host_that_never_comes_is_no_traceback(launch):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = f"--nnodes 2 --master-port {probe.getsockname()[1]} --rdzv-conf timeout=1"
    status, lines = launch(*flags.split(), "train.py", script="").finish()
    assert status == 1
    assert "no contact with the other hosts" in lines[-1] and "Traceback" not in "".join(lines)


def test_help(launch):
    status, lines = launch("--help").finish()
    assert status == 0
    assert any("--local-rank-arg" in line for line in lines)
    overview = subprocess.check_output([sys.executable, "-m", "lockstep", "--help"], text=True)
    assert "Run a script on several ranks" in overview
