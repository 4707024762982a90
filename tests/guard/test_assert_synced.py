"""`fingerprint` and `assert_synced`."""

import numpy as np
import pytest
import torch
from oracle import Layers, seeded, simple
from torch import nn

import lockstep
from lockstep import DivergenceError, assert_synced, fingerprint
from lockstep.testing import on_ranks


def test_a_fingerprint_tells_apart_what_sums_and_xors_do_not():
    ramp = torch.arange(768.0)
    different = [
        torch.zeros(768),
        -torch.zeros(768),
        torch.ones(768),
        torch.zeros(2, 384),
        torch.zeros(768, dtype=torch.int32),
        ramp,
        ramp.flip(0),
        [ramp, ramp + 1],
        [ramp + 1, ramp],
        ramp.to_sparse(),
        torch.tensor(True),
        torch.empty(0),
    ]
    assert len(set(map(fingerprint, different))) == len(different)
    assert int(fingerprint(ramp), 16) >= 0


def test_a_fingerprint_ignores_layout_and_wrappers():
    image = torch.randn(2, 3, 4, 5)
    assert fingerprint(image) == fingerprint(image.to(memory_format=torch.channels_last))
    assert fingerprint(image[0, 0, :1, 0]) == fingerprint(image[0, 0, :1, 0].clone())
    assert fingerprint(seeded(Layers)) == fingerprint(lockstep.DDP(seeded(Layers)))
    with pytest.raises(TypeError, match="cannot read the bits of x, a object"):
        fingerprint({"x": object()})


@pytest.mark.gpu
def test_a_fingerprint_ignores_the_device():
    assert fingerprint(seeded(Layers)) == fingerprint(seeded(Layers).cuda())


@pytest.mark.parametrize(
    "kind", [torch.optim.Adam, lockstep.optim.FusedAdam, lockstep.optim.DistributedFusedAdam]
)
def test_an_optimizers_fingerprint_covers_its_state_and_settings(kind):
    model = Layers()
    optimizer = kind(model.parameters())
    simple(model, 0, 0)
    optimizer.step()
    seen = {fingerprint(optimizer)}
    optimizer.state[model.b.bias]["exp_avg"][0] += 1
    seen.add(fingerprint(optimizer))
    optimizer.param_groups[0]["lr"] = 0.5
    assert len(seen | {fingerprint(optimizer)}) == 3


@on_ranks(3, device=["cpu", "cuda"])
def test_assert_synced_names_the_tensor_and_the_minority(ctx):
    model = seeded(lambda: nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))).to(ctx.device)
    nest = {"model": model, "nan": [torch.tensor(torch.nan)], "step": 3}
    assert_synced(nest)
    model[1].running_var[1:3] += 0.25 * (ctx.rank == 0)
    with pytest.raises(DivergenceError, match=r"2 of 4 elements, by up to 0\.25") as caught:
        assert_synced(nest)
    assert (caught.value.tensors, caught.value.ranks) == (["model.1.running_var"], [0])
    with pytest.raises(DivergenceError) as caught:
        assert_synced(torch.tensor(ctx.rank))
    assert caught.value.ranks == [0, 1, 2]
    with pytest.raises(DivergenceError, match=r"\(2,\) on cpu on rank 2"):
        assert_synced(torch.ones(1 + ctx.rank // 2))


@on_ranks(2)
def test_no_entry_hides_another_of_the_same_name(ctx):
    with pytest.raises(DivergenceError):
        assert_synced({"a.b": torch.tensor(ctx.rank), "a": {"b": torch.tensor(0)}})


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize(
    "make",
    [
        np.float32,
        lambda n: np.arange(n)[::-1],
        lambda n: torch.zeros(n).to_sparse(),
        lambda n: torch.quantize_per_tensor(torch.ones(3) * n, 0.1, 0, torch.qint8),
    ],
)
def test_a_fingerprint_of_less_common_values(make):
    assert fingerprint(make(2)) == fingerprint(make(2)) != fingerprint(make(3))


@on_ranks(3)
def test_a_nest_is_compared_as_the_wrapper_in_it_would_be(ctx):
    group, _ = torch.distributed.new_subgroups_by_enumeration([[0, 1], [2]])
    layers = Layers()
    layers._ddp_params_and_buffers_to_ignore = ["a.bias"]
    model = lockstep.DDP(layers, process_group=group)
    optimizer = torch.optim.SGD(model.parameters())
    nests = [[model, optimizer], optimizer, nn.Sequential(model)]
    for nest in nests:
        assert_synced(nest)
    layers.b.bias.data += ctx.rank
    for nest in nests if ctx.rank < 2 else ():
        with pytest.raises(DivergenceError, match=r"b\.bias"):
            assert_synced(nest)
