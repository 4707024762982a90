"""nanotron's names, against sums worked out by hand."""

import copy
import socket

import pytest
import torch
from torch import nn
from torch.multiprocessing import ProcessRaisedException

import lockstep
from lockstep.compat.nanotron import distributed as dist
from lockstep.compat.nanotron import testing
from lockstep.compat.nanotron.parallel import ParallelContext, tied_parameters
from lockstep.compat.nanotron.parallel.data_parallel.utils import (
    ddp_trigger_sync_in_bwd,
    sync_gradients_across_dp,
)
from lockstep.compat.nanotron.parallel.parameters import NanotronParameter, SlicesPair, sanity_check
from lockstep.compat.nanotron.sanity_checks import assert_tensor_synced_across_pg
from lockstep.compat.nanotron.utils import find_free_port
from lockstep.testing import on_ranks


@on_ranks(4)
def test_the_grid(ctx):
    rank = ctx.rank
    neighbours, strided = (rank & 2, rank | 1), (rank & 1, rank | 2)
    context = ParallelContext(
        tensor_parallel_size=2, pipeline_parallel_size=1, data_parallel_size=2
    )
    assert dist.get_global_ranks(context.tp_pg) == neighbours
    assert dist.get_global_ranks(context.dp_pg) == strided
    assert context.mp_pg is context.tp_pg and context.world_ranks_to_pg[strided] is context.dp_pg
    assert context.get_local_ranks(2) == {"ep": 0, "pp": 0, "dp": 1, "cp": 0, "tp": 0}
    assert context.get_global_rank(0, 0, 1, 0, 1) == 3
    assert lockstep.DDP(nn.Linear(1, 1)).process_group is context.dp_pg

    context = ParallelContext(1, 1, 2, context_parallel_size=2)
    assert dist.get_global_ranks(context.cp_pg) == neighbours
    assert dist.get_global_ranks(context.dp_pg) == strided
    assert context.dp_cp_pg is context.local_pg is context.world_pg
    with pytest.raises(RuntimeError, match="no member"):
        dist.get_rank(context.world_ranks_to_pg[(rank ^ 1,)])
    with pytest.raises(AssertionError, match="world size is 4"):
        ParallelContext(1, 1, 2)
    with pytest.raises(NotImplementedError, match="expert_parallel_size"):
        ParallelContext(1, 1, 4, expert_parallel_size=2)


@on_ranks(2)
@pytest.mark.parametrize("stock", [False, True])
def test_all_forwards_then_all_backwards(ctx, stock):
    wrapper = nn.parallel.DistributedDataParallel if stock else lockstep.DDP
    layer = nn.Linear(1, 1, bias=False)
    layer.weight = NanotronParameter(layer.weight)
    model = wrapper(layer)
    with model.no_sync():
        first, last = (model(torch.full((1,), x * (ctx.rank + 1))) for x in (1.0, 10.0))
    first.backward()
    assert layer.weight.grad.item() == ctx.rank + 1
    with testing.assert_fail_except_rank_with(AssertionError, 1, ctx.dp_pg, "apart"):
        assert_tensor_synced_across_pg(layer.weight.grad, ctx.dp_pg, lambda _: "apart", 1)
    with ddp_trigger_sync_in_bwd(model):
        last.backward()
    assert layer.weight.grad.item() == 16.5
    assert_tensor_synced_across_pg(layer.weight.grad, ctx.dp_pg)


@on_ranks(2)
def test_gradients_that_only_some_ranks_have(ctx):
    params = nn.ParameterList(torch.zeros(1) for _ in range(3))
    params[ctx.rank].grad = torch.full((1,), 2.0 + 2 * ctx.rank)
    sync_gradients_across_dp(params, ctx.dp_pg, dist.ReduceOp.AVG, None)
    assert [params[0].grad.item(), params[1].grad.item(), params[2].grad] == [1, 2, None]
    with pytest.raises(ValueError, match="reduce_scatter"):
        sync_gradients_across_dp(params, ctx.dp_pg, dist.ReduceOp.AVG, None, reduce_scatter=True)


@on_ranks(2)
def test_coalesced_collectives_with_uneven_parts(ctx):
    parts = [torch.full((size,), ctx.rank + 1.0) for size in (1, 2)]
    mine = torch.empty(ctx.rank + 1)
    dist.reduce_scatter_coalesced([mine], [parts], group=ctx.dp_pg)
    assert mine.tolist() == [3] * (ctx.rank + 1) and parts[0].item() == ctx.rank + 1
    dist.all_gather_coalesced([parts], [mine + ctx.rank], async_op=True).wait()
    assert torch.cat(parts).tolist() == [3, 4, 4]
    summed = dist.all_reduce_coalesced(parts, async_op=True).get_future().wait()
    assert torch.cat(summed).tolist() == torch.cat(parts).tolist() == [6, 8, 8]


@on_ranks(2)
@pytest.mark.parametrize("reduce_op", ["SUM", None])
def test_tied_weights(ctx, reduce_op):
    context = ParallelContext(1, 2, 1)
    names = ["embed", "again"] if ctx.rank == 0 else ["head"]
    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in names})
    ties = [("embed.weight", (0,)), ("again.weight", (0,)), ("head.weight", (1,))]
    operation = reduce_op and getattr(dist.ReduceOp, reduce_op)
    tied_parameters.tie_parameters(model, ties, context, operation)
    tied_parameters.create_pg_for_tied_weights(model, context)
    (weight,) = model.parameters()
    outer = nn.Sequential(model)
    assert list(tied_parameters.get_tied_id_to_param([weight], outer)) == [
        ("0.embed.weight", (0, 1))
    ]
    sum(layer(torch.ones(1)) for layer in model.values()).backward()
    tied_parameters.sync_tied_weights_gradients(model, context, None)
    assert weight.grad.item() == (3 if reduce_op else len(names))
    with pytest.raises(AssertionError, match="several data-parallel replicas"):
        tied_parameters.tie_parameters(model, ties, ParallelContext(1, 1, 2), operation)


@on_ranks(2)
def test_every_part_of_a_sharded_parameter_counts_in_the_norm(ctx):
    context = ParallelContext(2, 1, 1)
    param = NanotronParameter(torch.full((1,), float(ctx.rank)))
    pair = SlicesPair((slice(None),), (slice(ctx.rank, ctx.rank + 1),))
    param.mark_as_sharded((0, 1), (pair,), (2,))
    assert param.get_sharded_info().is_tp_sharded(context)
    optimizer = lockstep.optim.DistributedFusedAdam([param], lr=0.1, max_grad_norm=1.0)
    (param * (3 + ctx.rank)).sum().backward()
    optimizer.step()
    assert float(optimizer.last_grad_norm) == pytest.approx(5)


def test_parameters():
    layer = nn.Linear(1, 1, bias=False)
    with pytest.raises(ValueError, match="weight is a plain parameter"):
        sanity_check(layer)
    plain, layer.weight = layer.weight, NanotronParameter(layer.weight)
    sanity_check(layer)
    assert layer.weight.data_ptr() == plain.data_ptr()
    twin = NanotronParameter(layer.weight)
    layer.weight.mark_as_tied("weight", (0,), None, layer)
    assert layer.weight.is_tied and not twin.is_tied and not layer.weight.is_sharded
    with pytest.raises(ValueError, match="tied already"):
        layer.weight.mark_as_tied("weight", (0,), None, layer)
    clone = copy.deepcopy(layer)
    assert clone.weight.get_tied_info().get_full_name_from_model(clone) == "weight"
    assert clone.weight.data_ptr() != plain.data_ptr()
    pairs = (SlicesPair((slice(None), slice(0, 4, 2)), (slice(1, 2), slice(4, 8))),) * 2
    assert SlicesPair.tuple_from_str(SlicesPair.tuple_to_str(pairs)) == pairs


def test_a_port_in_use_is_not_free():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        with pytest.raises(lockstep.LockstepError, match="is free"):
            find_free_port(port, port)
    assert find_free_port(port, port) == port


@pytest.mark.parametrize(("message", "tries"), [("Address already in use", 3), ("other", 1)])
def test_only_a_busy_address_is_retried(message, tries):
    calls = []

    @testing.rerun_if_address_is_in_use(max_try=3)
    def fail():
        calls.append(None)
        raise ProcessRaisedException(message, 0, 0)

    with pytest.raises(ProcessRaisedException):
        fail()
    assert len(calls) == tries


@pytest.mark.parametrize("error", [None, KeyError("no"), ValueError("other words")])
def test_the_wrong_failure_fails(error):
    with (
        pytest.raises(AssertionError, match="expected"),
        testing.assert_fail_with(ValueError, "no"),
    ):
        if error is not None:
            raise error


def leave_a_file(context, folder):
    (folder / str(dist.get_rank(context.pp_pg))).touch()
    context.destroy()


def test_init_distributed(tmp_path):
    testing.init_distributed(tp=1, dp=1, pp=2)(leave_a_file)(folder=tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == ["0", "1"]
