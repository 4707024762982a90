"""The shared-memory transport's switch, its failures, and the memory that it holds."""

import contextlib
import copy
import gc
import os
import pickle
import resource
import shutil
import signal
import stat
import subprocess
import sys
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist
from oracle import Layers, simple

import lockstep
from lockstep.comm import connect
from lockstep.comm.channel import channel_of
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks, run_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")

MB = 1 << 20


@pytest.fixture(autouse=True)
def no_switch(monkeypatch):
    monkeypatch.delenv(connect.SWITCH, raising=False)


def opened(ctx, switch=""):
    with mock.patch.dict(os.environ, {connect.SWITCH: switch}):
        return connect.open_transport(channel_of(ctx.dp_pg, "the test"), ctx.device)


def shared_files():
    """The status of each of lockstep's files that this process has open."""
    files = []
    for name in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"/proc/self/fd/{name}").startswith("/memfd:lockstep"):
                files.append(os.fstat(int(name)))
    return files


def shared_bytes():
    dist.barrier()
    total = sum(512 * file.st_blocks for file in shared_files())
    dist.barrier()
    return total


def mappings():
    with open("/proc/self/maps") as lines:
        return sum("/memfd:lockstep" in line for line in lines)


def trained(ctx, steps=2):
    model = lockstep.DDP(Layers(width=5))
    optimizer = DistributedFusedAdam(model.parameters(), lr=0.1)

    def step():
        simple(model, ctx.rank, 0)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(steps):
        step()
    return model, step


@on_ranks(3)
def test_the_switch(ctx):
    with mock.patch.object(connect, "notice") as notice:
        kinds = [type(opened(ctx, switch)).__name__ for switch in ("", "shm", "gloo")]
    assert kinds == ["ShmTransport", "ShmTransport", "GlooTransport"]
    assert not notice.called
    with pytest.raises(ValueError, match="'gloo', 'shm' or unset, not 'nccl'"):
        opened(ctx, "nccl")
    with pytest.raises(
        lockstep.OutOfStepError, match="unset on ranks 0, 2 and 'gloo' on rank 1"
    ) as e:
        opened(ctx, "gloo" if ctx.rank == 1 else "")
    assert e.value.ranks == [1]


@on_ranks(2)
@pytest.mark.parametrize("call", ["lockstep.comm.shm_memory._new_file", "os.ftruncate", "os.open"])
def test_one_rank_without_shared_memory_takes_all_to_gloo(ctx, call):
    channel_of(ctx.dp_pg, "the test")
    refusal = mock.patch(call, side_effect=PermissionError(1, "Operation not permitted"))
    with refusal if ctx.rank else contextlib.nullcontext():
        with mock.patch.object(connect, "notice") as notice:
            transport = opened(ctx)
        with pytest.raises(lockstep.LockstepError, match=r"is 'shm', but rank 1 .*not permitted"):
            opened(ctx, "shm")
    assert "rank 1 cannot share memory" in notice.call_args.args[0]
    transport.all_reduce(total := torch.ones(1)).wait()
    assert total == 2


@on_ranks(2)
def test_ranks_on_several_machines_use_gloo(ctx):
    hosts = channel_of(ctx.dp_pg, "the test").hosts
    hosts[1].machine = "another container"
    with mock.patch.object(connect, "notice") as notice:
        assert type(opened(ctx)).__name__ == "GlooTransport"
        assert "several containers" in notice.call_args.args[0]
        hosts[1].host = "another host"
        assert type(opened(ctx)).__name__ == "GlooTransport"
        assert notice.call_count == 1
    with pytest.raises(lockstep.LockstepError, match="several hosts"):
        opened(ctx, "shm")


@on_ranks(3)
def test_ranks_that_send_different_things_are_told(ctx):
    transport = opened(ctx)
    with pytest.raises(lockstep.OutOfStepError, match="rank 2 sent a tensor of another size"):
        transport.all_reduce(torch.ones(4 + (ctx.rank == 2))).wait()


def lose_rank_1(ctx, how):
    transport = opened(ctx)
    flat = torch.ones(100_000)
    if ctx.rank == 1:
        if how == "stalls":
            time.sleep(60)
        if how == "dies at work":
            with mock.patch("lockstep.comm.shm.add_up", side_effect=ZeroDivisionError):
                with pytest.raises(ZeroDivisionError):
                    transport.all_reduce(flat).wait()
                with pytest.raises(lockstep.LockstepError, match="broke off"):
                    transport.all_reduce(flat)
        dist.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
    pending = transport.all_reduce(flat)
    if how != "stalls":
        dist.barrier()
    began = time.monotonic()
    with pytest.raises(lockstep.OutOfStepError) as caught:
        pending.wait()
    return caught.value.ranks, str(caught.value), time.monotonic() - began


@pytest.mark.parametrize("how", ["dies", "dies at work"])
def test_a_killed_rank_is_named_long_before_the_time_out(how):
    first, victim, last = run_ranks(lose_rank_1, 3, how, group_timeout=100)
    assert victim.exitcode == -signal.SIGKILL, victim.traceback
    for ranks, message, seconds in (first.value, last.value):
        assert ranks == [1]
        assert "it died" in message
        assert seconds < 30


def test_a_stalled_rank_is_named_with_its_line():
    waiter, _ = run_ranks(lose_rank_1, 2, "stalls", group_timeout=4, abandon=[1])
    ranks, message, _ = waiter.value
    assert ranks == [1]
    assert "time.sleep(60)" in message


@on_ranks(2)
def test_a_rank_may_drop_everything_before_its_peer_has_read(ctx):
    transport = opened(ctx)
    flat = transport.buffer(2 * MB, torch.float32).fill_(ctx.rank + 1)
    pending = [
        transport.all_gather(table := torch.full((2,), ctx.rank + 1)),
        transport.all_reduce(flat),
    ]
    if ctx.rank == 1:
        del transport, pending, flat
        gc.collect()
    dist.barrier()
    if ctx.rank == 0:
        for each in pending:
            each.wait()
        assert table.tolist() == [1, 2]
        assert flat.unique().tolist() == [3]


@on_ranks(2)
def test_memory_is_used_again_and_given_back(ctx):
    gc.collect()
    before, held = (len(shared_files()), mappings()), shared_bytes()
    transport, small, plain = opened(ctx), torch.ones(1), torch.ones(MB // 4)
    slow = transport.all_reduce(torch.ones(1))
    if ctx.rank == 0:  # What one rank leaves open does not hold up what comes after.
        slow.wait()
    for _ in range(100):
        transport.all_gather(plain).wait()
        transport.broadcast(plain, 0).wait()
    assert MB < shared_bytes() - held < 10 * MB

    transport.broadcast(torch.ones(10 * MB), 0).wait()
    bucket = transport.buffer(5 * MB, torch.float32).zero_()
    assert shared_bytes() - held > 40 * MB
    del bucket
    transport.all_reduce(small).wait()
    assert shared_bytes() - held < 10 * MB

    assert all(stat.S_IMODE(file.st_mode) == 0o600 and not file.st_nlink for file in shared_files())
    del transport, slow
    assert (len(shared_files()), mappings()) == before


@on_ranks(2)
def test_a_limit_on_memory_gives_a_clear_error(ctx):
    transport = opened(ctx)
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**30, limits[1]))
    try:
        with pytest.raises(lockstep.LockstepError, match="LOCKSTEP_TRANSPORT=gloo"):
            transport.buffer(2**31, torch.float32)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@on_ranks(2)
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_weights_are_private_to_a_rank_and_to_its_forked_child(ctx):
    model, step = trained(ctx)
    bits = lockstep.fingerprint(model.module)
    copies = copy.deepcopy(model.module), pickle.loads(pickle.dumps(model.module))
    reading, writing = os.pipe()
    if not (child := os.fork()):
        code = 1
        try:
            os.read(reading, 1)
            assert lockstep.fingerprint(model.module) == bits
            model.module.a.weight.data.zero_()
            with pytest.raises(lockstep.LockstepError, match="forked process"):
                model._engine.transports[ctx.device].all_reduce(torch.ones(1))
            code = 0
        finally:
            os._exit(code)
    step()
    stepped = lockstep.fingerprint(model.module)
    os.write(writing, b"!")
    assert os.waitpid(child, 0)[1] == 0
    assert lockstep.fingerprint(model.module) == stepped != bits
    assert [lockstep.fingerprint(each) for each in copies] == [bits, bits]
    if ctx.rank == 0:
        for param in model.parameters():
            param.data.zero_()
    dist.barrier()
    assert (lockstep.fingerprint(model.module) == stepped) == (ctx.rank == 1)
    os.close(reading)
    os.close(writing)


SCRIPT = """
import os, torch, lockstep
ctx = lockstep.init()
model = lockstep.DDP(torch.nn.Linear(1024, 1024, bias=False))
model(torch.full((1024,), float(ctx.rank))).sum().backward()
assert model.module.weight.grad.unique().tolist() == [0.5] and not os.listdir("/dev/shm")
"""


@pytest.mark.slow
def test_a_small_dev_shm_is_no_limit(tmp_path):
    private = ["unshare", "--mount", "sh", "-c"]
    mount = "mount -t tmpfs -o size=64k tmpfs /dev/shm"
    if not shutil.which("unshare") or subprocess.run([*private, mount]).returncode:
        pytest.skip("a private /dev/shm needs unshare and root")
    (script := tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "lockstep", "run", "-n", "2", str(script)]
    env = os.environ | {connect.SWITCH: "shm", "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([*private, f'{mount} && exec "$@"', "sh", *command], env=env, check=True)
