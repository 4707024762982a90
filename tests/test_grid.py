import os
import threading
import time
from datetime import timedelta

import psutil
import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep.comm import grid
from lockstep.testing import on_ranks, run_ranks

LAUNCHER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def members(group, device="cpu"):
    """The ranks that really answer a collective on `group`."""
    found = [torch.zeros(1, dtype=torch.long, device=device) for _ in range(group.size())]
    dist.all_gather(found, torch.tensor([dist.get_rank()], device=device), group=group)
    return [rank.item() for rank in found]


def forget_launcher(ctx):
    ctx.destroy()
    for name in (*LAUNCHER, "GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.pop(name, None)


@on_ranks(4)
def test_tp_varies_fastest_then_dp_then_pp(ctx):
    alone = [ctx.rank]
    near, far = [[0, 1], [2, 3]][ctx.rank // 2], [[0, 2], [1, 3]][ctx.rank % 2]
    for tp, pp, expected in [
        (2, 1, (alone, far, near)),
        (1, 2, (far, near, alone)),
        (2, 2, (far, alone, near)),
        (4, 1, (alone, alone, [0, 1, 2, 3])),
    ]:
        made = lockstep.init(tp=tp, pp=pp)
        groups = made.pp_pg, made.dp_pg, made.tp_pg
        assert tuple(members(group) for group in groups) == expected
        for name, ranks in zip(("pp", "dp", "tp"), expected, strict=True):
            assert made.mesh[name].mesh.tolist() == ranks
            assert members(made.mesh[name].get_group()) == ranks


@on_ranks(dp=2, tp=2)
def test_mesh_carries_dtensors(ctx):
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    whole = torch.arange(8.0)
    split = distribute_tensor(whole, ctx.mesh["dp", "tp"], [Replicate(), Shard(0)])
    assert split.to_local().tolist() == whole.chunk(2)[ctx.rank % 2].tolist()
    assert torch.equal(split.full_tensor(), whole)


@on_ranks([1, 2], device=["cpu", "cuda"])
def test_a_dimension_that_spans_the_world_is_the_world(ctx):
    assert ctx.dp_pg is dist.group.WORLD
    assert dist.get_backend() == {"cpu": "gloo", "cuda": "nccl"}[ctx.device.type]
    assert members(ctx.dp_pg, ctx.device) == list(range(ctx.world_size))
    assert members(ctx.tp_pg, ctx.device) == [ctx.rank]
    assert lockstep.init() is ctx is grid.current()


@on_ranks(2)
def test_init_can_follow_destroy_many_times(ctx):
    for _ in range(4):
        ctx.destroy()
        ctx.destroy()
        assert not dist.is_initialized()
        assert grid.current() is None
        time.sleep(0.05 * ctx.rank)  # Rank 0 must not find its peer's last address.
        ctx = lockstep.init(timeout=20)
        assert members(ctx.dp_pg) == [0, 1]
    dist.destroy_process_group()
    assert grid.current() is None
    ctx.destroy()


@on_ranks(1)
def test_one_rank_without_a_launcher_stays_on_loopback(ctx):
    forget_launcher(ctx)
    ctx = lockstep.init()
    assert (ctx.rank, ctx.world_size, members(ctx.dp_pg)) == (0, 1, [0])
    sockets = psutil.Process().net_connections()
    addresses = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert addresses
    assert addresses <= {"127.0.0.1", "::1"}
    assert os.environ["GLOO_SOCKET_IFNAME"] == os.environ["NCCL_SOCKET_IFNAME"]


@on_ranks(1)
def test_a_fake_group_is_adopted_and_outlives_the_context(ctx):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    forget_launcher(ctx)
    dist.init_process_group("fake", store=FakeStore(), rank=13, world_size=24)
    ctx = lockstep.init(tp=4, pp=2, timeout=5)
    assert (ctx.rank, ctx.world_size) == (13, 24)
    assert dist.get_process_group_ranks(ctx.tp_pg) == [12, 13, 14, 15]
    assert dist.get_process_group_ranks(ctx.dp_pg) == [13, 17, 21]
    assert dist.get_process_group_ranks(ctx.pp_pg) == [1, 13]
    ctx.destroy()
    assert dist.is_initialized()
    assert grid.current() is None


def wait_alone(ctx, how):
    if how == "adopted":
        ctx.destroy()
        dist.init_process_group("gloo", timeout=timedelta(seconds=2))
    ctx = lockstep.init(tp=2, timeout=None if how == "adopted" else 2)
    if ctx.rank == 0:
        dist.all_reduce(torch.ones(1), group=ctx.tp_pg)
    if ctx.rank == 3:
        dist.all_reduce(torch.ones(1))
    threading.Event().wait()


@pytest.mark.parametrize("how", ["given", "adopted"])
def test_timeout_reaches_the_world_and_its_subgroups(how):
    outcomes = run_ranks(wait_alone, 4, how, timeout=30, abandon=[1, 2])
    for rank in (0, 3):
        assert "Timed out waiting 2000ms" in str(outcomes[rank].error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 2}, r"multiple of 2 ranks, but the world size is 1.*lockstep run -n 2"),
        ({"pp": 0}, "pp=0"),
        ({"tp": 1.0}, "tp=1.0"),
        ({"timeout": 0}, "positive number of seconds"),
        ({"timeout": "10"}, "positive number of seconds"),
        ({"timeout": timedelta(seconds=-1)}, "positive number of seconds"),
    ],
)
@on_ranks(1)
def test_bad_arguments_are_refused_before_anything_is_made(ctx, options, message):
    forget_launcher(ctx)
    with pytest.raises(ValueError, match=message):
        lockstep.init(**options)
    assert not dist.is_initialized()


@on_ranks(1)
def test_half_a_launcher_is_not_taken_for_none(ctx):
    forget_launcher(ctx)
    os.environ["WORLD_SIZE"] = "2"
    with pytest.raises(lockstep.LockstepError, match="RANK, MASTER_ADDR, MASTER_PORT not set"):
        lockstep.init()


@on_ranks(2)
def test_grids_share_their_group_of_one_rank(ctx):
    dist.barrier()
    ctx.destroy()
    dist.init_process_group("gloo")
    extra, first = dist.new_group(), lockstep.init()
    dist.destroy_process_group(extra)
    second = lockstep.init(tp=2)
    first.destroy()
    dist.all_reduce(one := torch.ones(1), group=second.dp_pg)
    assert one == 1
