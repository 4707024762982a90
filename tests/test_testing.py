"""`lockstep.testing` itself."""

import os
import signal
import subprocess
import sys
import threading
import time
import warnings
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st

import lockstep
from lockstep.testing import on_ranks, run_ranks


def gathered(ctx, value):
    values = [None] * ctx.world_size
    dist.all_gather_object(values, value)
    return values


def run_here(test, **arguments):
    """Call an `on_ranks` test as pytest would, on its first grid."""
    [grids] = [mark.args[1] for mark in test.pytestmark if mark.args[0] == "ctx"]
    test(ctx=grids[0].values[0], **arguments)


def failure_of(test, **arguments):
    with pytest.raises(pytest.fail.Exception) as caught:
        run_here(test, **arguments)
    return caught.value.msg


@pytest.fixture
def greeting(monkeypatch):
    monkeypatch.setenv("GREETING", "hello")


@pytest.mark.usefixtures("greeting")
@pytest.mark.parametrize(("double", "dtype"), [(lambda x: 2 * x, torch.float16)])
@on_ranks([1, 3])
def test_parameters_fixtures_and_environment_reach_every_rank(ctx, tmp_path, double, dtype):
    (tmp_path / str(ctx.rank)).touch()
    dist.barrier()
    assert len(list(tmp_path.iterdir())) == ctx.world_size
    assert (double(4), dtype, os.environ["GREETING"]) == (8, torch.float16, "hello")
    assert ctx.device == torch.device("cpu")
    assert len(set(gathered(ctx, torch.rand(1).item()))) == ctx.world_size


class TestInAClass:
    @on_ranks(2)
    def test_ranks_can_start_data_loader_workers(self, ctx):
        loader = torch.utils.data.DataLoader(range(3), num_workers=1)
        assert [item.item() for item in loader] == [0, 1, 2]


@on_ranks(2)
def test_hypothesis_draws_the_same_examples_on_every_rank(ctx):
    seen = []

    @settings(max_examples=20)
    @given(st.lists(st.integers()))
    def check(values):
        seen.append(values)

    check()
    assert len(seen) == 20
    assert gathered(ctx, seen) == [seen, seen]


@on_ranks(2)
@settings(max_examples=5)
@given(value=st.floats(allow_nan=False))
def test_given_can_decorate_the_test(ctx, value):
    assert gathered(ctx, value) == [value, value]


@on_ranks(2)
def two_ranks(ctx, action):
    if action == "pid":
        assert gathered(ctx, ctx.rank) == [0, 1]
        print(os.getpid())
    elif action == "break the group":
        if ctx.rank == 0:
            dist.destroy_process_group()
    elif action == "skip":
        pytest.skip("not today")
    elif action == "crash" and ctx.rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    else:
        answer = 41 + ctx.rank
        assert answer == 41
        dist.barrier()


@on_ranks(2, fresh=True)
def two_fresh_ranks(ctx):
    print(os.getpid())


@on_ranks(2, timeout=1)
def rank_1_stalls(ctx):
    if ctx.rank == 1:
        threading.Event().wait()


def test_workers_are_reused_until_one_fails(capsys):
    def pids(test=two_ranks, **arguments):
        run_here(test, **arguments)
        return {int(line.split()[-1]) for line in capsys.readouterr().out.splitlines()}

    first = pids(action="pid")
    assert len(first) == 2
    run_here(two_ranks, action="break the group")
    assert pids(action="pid") == first
    fresh = pids(two_fresh_ranks)
    assert not fresh & first
    failure_of(two_ranks, action="assert")
    assert not any(psutil.pid_exists(pid) for pid in first | fresh)
    assert len(pids(action="pid")) == 2


def test_every_traceback_is_shown_and_the_first_failure_leads():
    message = failure_of(two_ranks, action="assert")
    assert message.startswith("rank 1 raised AssertionError")
    assert "assert 42 == 41" in message
    assert "rank 0 raised RuntimeError" in message
    assert "dist.barrier()" in message


def test_a_crash_fails_the_test():
    assert "rank 1 died with exit code -9" in failure_of(two_ranks, action="crash")


@on_ranks(2)
def resets_signals(ctx):
    signal.signal(signal.SIGUSR1, signal.SIG_DFL)  # As Lightning does, after a fit.


def test_a_hang_fails_the_test_and_shows_where():
    run_here(resets_signals)
    message = failure_of(rank_1_stalls)
    assert message.startswith("rank 1 was still running after 1 s")
    assert "in rank_1_stalls" in message
    assert "rank 0" not in message


def test_a_rank_can_skip():
    with pytest.raises(pytest.skip.Exception, match="not today"):
        run_here(two_ranks, action="skip")


@on_ranks(2)
def rank_0_skips(ctx, fail):
    if ctx.rank == 0:
        pytest.skip("not today")
    time.sleep(0.2)
    int("x") if fail == "raise" else pytest.fail("a finding")


@pytest.mark.parametrize(("fail", "wording"), [("raise", "ValueError"), ("fail", "a finding")])
def test_a_skip_does_not_hide_another_ranks_failure(fail, wording):
    with pytest.raises((pytest.fail.Exception, pytest.skip.Exception), match=wording):
        run_here(rank_0_skips, fail=fail)


@on_ranks(2)
def warns(ctx):
    warnings.warn("look out", UserWarning, stacklevel=1)


def test_warnings_are_errors_only_where_a_filter_says_so():
    run_here(warns)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert "UserWarning: look out" in failure_of(warns)


@on_ranks(2)
@mock.patch("os.getcwd")
def test_a_patch_under_the_decorator(getcwd, ctx):
    assert os.getcwd() is getcwd.return_value


def test_fixtures_that_cannot_be_pickled_are_refused(monkeypatch):
    with pytest.raises(TypeError, match="'action' cannot be pickled"):
        run_here(two_ranks, action=threading.Lock())
    with pytest.raises(TypeError, match="acts on pytest's process"):
        run_here(two_ranks, action=monkeypatch)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: on_ranks(gathered), r"as in @on_ranks\(2\)"),
        (lambda: on_ranks(0), "1 or more"),
        (lambda: on_ranks(3, tp=2), "multiple of 2"),
        (lambda: on_ranks(2, dp=2), "not both"),
        (lambda: on_ranks(2, device="gpu"), "'cpu' or 'cuda'"),
        (lambda: on_ranks(2)(run_here), "must take a `ctx` argument"),
        (lambda: run_ranks(lambda ctx: 0, 2), "top level of a module"),
        (lambda: run_ranks(gathered, 2, abandon=[2]), "some of ranks 0 to 1"),
    ],
)
def test_misuse_names_the_cure(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


def four_fates(ctx, offset):
    if ctx.rank == 1:
        raise lockstep.DivergenceError("apart", step=7, ranks=[1])
    if ctx.rank == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    if ctx.rank == 3:
        threading.Event().wait()
    return torch.tensor([offset])


def test_run_ranks_reports_each_fate():
    returned, raised, killed, stalled = run_ranks(four_fates, 4, 5, abandon=[3])
    assert (returned.ok, returned.value.item(), returned.exitcode) == (True, 5, 0)
    assert (raised.ok, raised.error.step, raised.exitcode) == (False, 7, 1)
    assert "in four_fates" in raised.traceback
    assert (killed.ok, killed.error, killed.exitcode) == (False, None, -signal.SIGKILL)
    assert [each.hung for each in (returned, raised, killed, stalled)] == [False] * 3 + [True]


def rank_0_leaves(ctx, by_raising):
    if ctx.rank == 1:
        dist.all_reduce(torch.ones(1))
    elif by_raising:
        raise ValueError


@pytest.mark.parametrize(("by_raising", "times_out"), [(False, True), (True, False)])
def test_a_rank_that_returns_stays_alive_and_one_that_raises_exits(by_raising, times_out):
    _, waiter = run_ranks(rank_0_leaves, 2, by_raising, group_timeout=1 if times_out else 60)
    assert isinstance(waiter.error, RuntimeError)
    assert ("Timed out" in str(waiter.error)) == times_out


def pytest_in(folder, *options):
    command = [sys.executable, "-m", "pytest", "-p", "lockstep.testing.plugin", "-q", "-rs"]
    return subprocess.run(
        [*command, "--strict-markers", *options],
        cwd=folder,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=180,
    ).stdout


def test_the_plugin_costs_other_projects_no_torch_import(tmp_path):
    (tmp_path / "test_other.py").write_text(
        "import sys, pytest\n@pytest.mark.gpu\ndef test(): assert 'torch' not in sys.modules"
    )
    assert "1 passed" in pytest_in(tmp_path)


def test_in_a_project_that_uses_importlib_mode_and_has_no_gpu(tmp_path):
    (tmp_path / "odd-name").mkdir()
    (tmp_path / "odd-name" / "test_it.py").write_text(
        "import lockstep\n"
        "@lockstep.testing.on_ranks(2, device=['cpu', 'cuda'])\n"
        "def test(ctx): assert ctx.world_size == 2"
    )
    output = pytest_in(tmp_path, "--import-mode=importlib")
    assert "1 passed, 1 skipped" in output
    assert "needs a CUDA GPU" in output
