"""Parameters that are sharded DTensors, or that wrap quantized tensors."""

import pytest
import torch
import torch.distributed as dist
from oracle import WIDTH, Layers, Trial, data, seeded, simple
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.utils import _pytree

import lockstep
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks


def fsdp(mesh):
    return fully_shard(seeded(Layers), mesh=mesh)


def one_sharded_weight(mesh):
    layers = seeded(Layers)
    placements = [Replicate()] * (mesh.ndim - 1) + [Shard(0)]
    layers.c.weight = nn.Parameter(distribute_tensor(layers.c.weight.data, mesh, placements))
    return layers


@on_ranks(4)
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
@pytest.mark.parametrize("build", [fsdp, one_sharded_weight])
def test_shards_with_no_wrapper_are_refused_untouched(ctx, shape, build):
    model = build(dist.init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)]))
    before = lockstep.fingerprint(model)
    with pytest.raises(ValueError, match=r"'.*' is sharded over the data-parallel ranks"):
        DistributedFusedAdam(model.parameters())
    lockstep.assert_synced(model)
    model.double().float()  # FSDP2 refuses this if anything refers to a parameter weakly.
    optimizer = DistributedFusedAdam(nn.Linear(1, 1).parameters())
    with pytest.raises(ValueError, match="is sharded over"):
        optimizer.add_param_group({"params": model.parameters()})
    assert len(optimizer.param_groups) == 1
    assert lockstep.fingerprint(model) == before


@on_ranks(2)
def test_sharding_after_wrapping_is_refused_at_the_next_backward(ctx):
    model = lockstep.DDP(Layers())
    mesh = dist.init_device_mesh("cpu", (2,))
    model.module.extra = nn.Parameter(distribute_tensor(torch.ones(4), mesh, [Shard(0)]))
    with pytest.raises(ValueError, match="'extra' is sharded over"):
        simple(model, ctx.rank, 0)


@on_ranks(4)
def test_assert_synced_compares_each_shard_with_its_copies(ctx):
    model = fsdp(dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard")))
    optimizer = torch.optim.Adam(model.parameters())
    simple(model, ctx.rank, 0)
    optimizer.step()
    lockstep.assert_synced([model, optimizer])
    model.b.bias.detach().to_local().add_(ctx.rank == 3)
    with pytest.raises(lockstep.DivergenceError) as caught:
        lockstep.assert_synced(model)
    assert (caught.value.tensors, caught.value.ranks) == (["b.bias"], [1, 3])


class Int8(torch.Tensor):
    """Sixteenths in a byte, times a factor. It has no memory of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, numerators, factor):
        return cls._make_wrapper_subclass(cls, numerators.shape, device=numerators.device)

    def __init__(self, numerators, factor):
        self.numerators, self.factor = numerators, factor

    def __tensor_flatten__(self):
        return ["numerators", "factor"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Int8(**inner)

    def dequantized(self):
        return self.numerators / 16 * self.factor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Int8(args[0].numerators, args[0].factor)
        if func is torch.ops.aten.copy_.default:
            args[0].numerators.copy_(args[1].numerators)
            args[0].factor.copy_(args[1].factor)
            return args[0]
        assert not func._schema.is_mutable, func
        return func(*_pytree.tree_map_only(Int8, Int8.dequantized, args), **(kwargs or {}))


def quantized(device):
    layers = Layers().to(device)
    numerators = torch.randint(-16, 16, (WIDTH, WIDTH), dtype=torch.int8)
    weight = Int8(numerators.to(device), torch.rand(()).to(device))
    layers.b.weight = nn.Parameter(weight, requires_grad=False)
    return layers


@on_ranks(2, device=["cpu", "cuda"])
@pytest.mark.parametrize("setup", ["ddp", "sharded"])
def test_a_quantized_frozen_weight_is_shared_guarded_and_saved(ctx, setup, tmp_path):
    trial = Trial(ctx, setup, lambda: quantized(ctx.device))
    trial.train()
    lockstep.save(tmp_path, {"model": trial.model, "optimizer": trial.optimizer})
    other = seeded(lambda: quantized(ctx.device), 7)
    assert lockstep.fingerprint(other.b.weight) != lockstep.fingerprint(trial.plain.module.b.weight)
    lockstep.load(tmp_path, {"model": other})
    x = data(other, 0)
    assert isinstance(other.b.weight, Int8) and torch.equal(other(x), trial.model(x))

    trial.model.module.b.weight.numerators[1, 2] += ctx.rank
    with pytest.raises(lockstep.DivergenceError, match="1 of 25 elements") as caught:
        for step in range(2):
            simple(trial.model, ctx.rank, step)
    assert caught.value.tensors == ["b.weight.numerators"]


@on_ranks(2)
def test_amp_leaves_a_quantized_weight_quantized(ctx):
    model = lockstep.DDP(quantized(ctx.device))
    before = lockstep.fingerprint(model.module.b.weight)
    optimizer = torch.optim.AdamW(model.parameters())
    lockstep.amp.initialize(model, optimizer, opt_level="O2", dtype=torch.bfloat16)
    assert lockstep.fingerprint(model.module.b.weight) == before
    assert model.module.b.weight.dtype == torch.float32
    assert model.module.a.weight.dtype == torch.bfloat16
