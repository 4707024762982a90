"""Hosts whose devices or compilers are not the usual ones."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep.comm import devices, kernel_choice
from lockstep.comm.hosts import Host
from lockstep.kernels import backend
from lockstep.optim import FusedAdam
from lockstep.testing import on_ranks


@pytest.mark.parametrize(("name", "kind"), [("xpu", torch.xpu), ("mps", torch.backends.mps)])
def test_a_device_that_is_left_unused_is_named(monkeypatch, name, kind):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(devices, "notice", notice := mock.Mock())
    assert devices.default_type() == "cpu" and not notice.called
    monkeypatch.setattr(kind, "is_available", lambda: True)
    assert devices.default_type() == "cpu"
    assert f"{name!r}, which lockstep does not support" in notice.call_args.args[0]


@on_ranks(1)
def test_a_group_for_another_device_is_refused(ctx):
    with (
        mock.patch.object(dist, "get_backend_config", return_value="xpu:xccl"),
        pytest.raises(lockstep.LockstepError, match="xpu:xccl"),
    ):
        devices.of_group(ctx.dp_pg)


@pytest.mark.parametrize(
    ("computers", "buses", "name", "notices"),
    [
        ("aa", (1, 2), "H100", []),
        ("ab", (1, 1), "H100", []),
        ("aa", (1, 1), "H100", ["2 ranks share 1 GPU"]),
        ("aa", (1, 1), "H100 MIG 1g.10gb", ["NVIDIA does not support", "2 ranks share 1 GPU"]),
    ],
)
def test_ranks_get_host_ids_of_their_own_only_when_they_share_a_gpu(
    computers, buses, name, notices
):
    hosts, ids = [], set()
    for rank, (computer, bus) in enumerate(zip(computers, buses, strict=True)):
        gpu = SimpleNamespace(pci_domain_id=0, pci_bus_id=bus, pci_device_id=0, uuid=rank)
        cuda = {"current_device": int, "get_device_properties": mock.Mock(return_value=gpu)}
        with mock.patch.multiple(torch.cuda, **cuda):
            hosts.append(Host(computer, rank, computer, f"box {rank}", gpu=devices.current_gpu()))
    with mock.patch.object(devices, "notice") as notice:
        for rank in range(2):
            with (
                mock.patch.dict(os.environ),
                mock.patch("torch.cuda.get_device_name", lambda: name),
            ):
                devices.allow_sharing(hosts, rank)
                ids.add(os.environ.get("NCCL_HOSTID"))
    assert len(ids) == (2 if notices else 1)
    for call, text in zip(notice.call_args_list, notices, strict=True):
        assert text in call.args[0]


def break_triton_on_rank_1(ctx, folder):
    """After `init`, which has found it working. A GPU's probe is compiled again."""
    backend._triton_runs.cache_clear()
    sys.modules.pop("lockstep.kernels.triton_hash", None)
    vars(lockstep.kernels).pop("triton_hash", None)
    if ctx.device.type == "cpu":
        os.environ["TRITON_INTERPRET"] = str(int(ctx.rank != 1))
    elif ctx.rank == 1:
        os.environ.update(CC=str(folder / "no-compiler"), TRITON_CACHE_DIR=str(folder))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(2, device=["cpu", "cuda"], fresh=True)
def test_one_host_without_triton_takes_all_to_aten(ctx, tmp_path, dtype):
    pytest.importorskip("triton")
    break_triton_on_rank_1(ctx, tmp_path)
    assert backend.uses_triton(ctx.device) == (ctx.rank == 0)
    model = torch.nn.Linear(64, 64).to(ctx.device, dtype)
    optimizer = FusedAdam(model.parameters(), lr=0.1)  # Its state is made for Triton on rank 0.
    with mock.patch.object(kernel_choice, "notice") as notice:
        model = lockstep.DDP(model)
    assert "Triton does not run on rank 1" in notice.call_args.args[0]
    assert not backend.uses_triton(ctx.device)
    for _ in range(4):
        model(torch.randn(4, 64).to(ctx.device, dtype)).square().mean().backward()
        optimizer.step()
    lockstep.assert_synced(model)


@on_ranks(2, fresh=True)
def test_init_has_them_agree_with_no_wrapper_of_ours(ctx, tmp_path):
    pytest.importorskip("triton")
    break_triton_on_rank_1(ctx, tmp_path)
    dist.barrier()
    ctx.destroy()
    lockstep.init()
    assert not backend.uses_triton(ctx.device)
