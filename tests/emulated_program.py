"""What scripts for two GPUs do. test_emulation.py runs each case on two ranks of emulated GPUs.

Every case also holds on real GPUs, which is what makes it a fair test of the CPU's imitation.
"""

import copy
import io
import itertools
import os
import pickle
import sys
import threading
import time
import traceback
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

CASES = {}
RANK = int(os.environ.get("RANK", 0))


def case(function):
    CASES[function.__name__] = function
    return function


@case
def devices():
    assert torch.cuda.is_available() and torch.accelerator.is_available()
    assert torch.cuda.device_count() == torch.accelerator.device_count() == 2
    assert torch.cuda.current_device() == torch.accelerator.current_device_index() == RANK
    with torch.cuda.device(1 - RANK):
        assert torch.cuda.current_device() == 1 - RANK
    assert torch.cuda.current_device() == RANK
    assert torch.device(1) == torch.device("cuda:1") == pickle.loads(pickle.dumps(torch.device(1)))
    assert torch.accelerator.current_accelerator().type == "cuda"
    properties = torch.cuda.get_device_properties(1)
    assert properties.name == torch.cuda.get_device_name("cuda:1") and properties.total_memory > 0
    assert torch.cuda.get_device_capability(1) == (properties.major, properties.minor)
    with pytest.raises(RuntimeError, match="invalid device ordinal"):
        torch.ones(1, device="cuda:2")


@case
def visible_devices():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "1")
        assert torch.cuda.device_count() == 1


@case
def placement():
    host = torch.ones(2)
    for device in (1, "cuda", "cuda:1", torch.device("cuda", 1)):
        made = [
            host.to(device),
            host.to(device=device, dtype=torch.float32, non_blocking=True),
            host.cuda(device),
            torch.ones(2, device=device),
            torch.tensor([1.0, 1.0], device=device),
            torch.as_tensor(host, device=device),
            torch.ones_like(host, device=device),
            host.new_ones(2, device=device),
            torch.normal(1.0, 0.0, (2,), device=device),
            nn.LayerNorm(2, device=device).weight,
            nn.LayerNorm(2).to(device).weight,
            nn.LayerNorm(2).cuda(device).weight,
        ]
        assert [each.is_cuda for each in made] == [True] * len(made)
        assert torch.stack(made).sum().item() == 2 * len(made)
    with torch.device("cuda:1"):
        assert torch.ones(1).is_cuda
    with torch.device("meta"):
        assert torch.ones(1).is_meta and nn.Linear(1, 1).weight.is_meta
    assert not host.is_cuda and not host.cuda().cpu().is_cuda
    assert torch.ones(1).to(host.cuda().device).is_cuda


@case
def moves_copy_as_they_do_between_memories():
    host = torch.zeros(2)
    gpu = host.cuda()
    assert gpu.cuda() is gpu and host.cpu() is host
    before, also_before = gpu.cpu(), gpu.to("cpu")
    gpu += 1
    assert host.sum() == before.sum() == also_before.sum() == 0


@case
def a_snapshot_on_the_host_does_not_follow_training():
    model, cpu = nn.LayerNorm(2).cuda(), torch.device("cpu")
    weight = model.weight.detach()
    snapshots = [
        weight.to(cpu),
        weight.type(torch.FloatTensor),
        torch.as_tensor(weight, device=cpu),
    ]
    assert weight.is_cuda
    for move in (model.cpu, lambda: model.to("cpu"), lambda: model.to(device=cpu)):
        model.weight.data.fill_(1)
        snapshots.append(move().state_dict()["weight"])
        model.cuda().weight.data.add_(1)
    weight.add_(1)
    host = torch.ones(2, device=cpu)
    host.to(weight.device).add_(1)
    for each in (*snapshots, host):
        assert not each.is_cuda and each.tolist() == [1, 1]
    assert copy.deepcopy(nn.Linear(1, 1)).share_memory().to(cpu).weight.is_shared()


@case
def tensor_types():
    made = torch.cuda.HalfTensor(2, 3)
    assert made.shape == (2, 3) and made.type() == "torch.cuda.HalfTensor"
    assert isinstance(made, torch.cuda.HalfTensor) and not isinstance(made, torch.cuda.FloatTensor)
    for kind in (torch.cuda.LongTensor, "torch.cuda.LongTensor"):
        assert torch.ones(1).type(kind).type() == "torch.cuda.LongTensor"
    assert torch.ones(1).type() == "torch.FloatTensor"


@case
def streams_and_events():
    side, default = torch.cuda.Stream(device=RANK, priority=-1), torch.cuda.default_stream(RANK)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    side.wait_stream(default)
    with torch.cuda.stream(side):
        assert torch.cuda.current_stream() == side != default
        made = torch.ones(4).pin_memory().cuda(non_blocking=True)
    assert torch.cuda.current_stream() == default
    default.wait_event(side.record_event())
    made.record_stream(default)
    end.record()
    torch.cuda.synchronize(RANK)
    assert end.query() and start.elapsed_time(end) >= 0 and made.sum() == 4
    with torch.cuda.nvtx.range("memory"):
        assert 0 < torch.cuda.memory_allocated(RANK) <= torch.cuda.max_memory_allocated(RANK)
    torch.cuda.reset_peak_memory_stats(RANK)


@case
def random_numbers():
    def draw(**options):
        return torch.rand(4, device="cuda", **options).tolist()

    torch.cuda.manual_seed(3)
    state, first = torch.cuda.get_rng_state(RANK), draw()
    assert draw() != first
    torch.cuda.set_rng_state(state, RANK)
    with torch.random.fork_rng(devices=[RANK]):
        assert draw() == first
    torch.cuda.manual_seed_all(3)
    assert draw() == first
    generators = [torch.Generator(f"cuda:{RANK}"), torch.Generator(device="cuda")]
    assert len({tuple(draw(generator=each.manual_seed(1))) for each in generators}) == 1


@case
def map_location():
    file = io.BytesIO()
    torch.save(torch.arange(3), file)
    for where in ("cuda:1", torch.device(1), {"cpu": "cuda:1"}, lambda data, _: data.cuda(1)):
        loaded = torch.load(io.BytesIO(file.getvalue()), map_location=where)
        assert loaded.is_cuda and loaded.tolist() == [0, 1, 2]


@case
def mixed_precision():
    model, batch = nn.Linear(2, 2).cuda(), torch.ones(1, 2, device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        assert model(batch).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
    for scaler in (torch.amp.GradScaler("cuda"), torch.cuda.amp.GradScaler()):
        with torch.cuda.amp.autocast():
            assert torch.is_autocast_enabled()
            output = model(batch)
        assert output.dtype == torch.float16 and not torch.is_autocast_enabled()
        before = model.weight.clone()
        scaler.scale(output.float().sum()).backward()  # 65536 overflows fp16.
        scaler.step(torch.optim.SGD(model.parameters(), lr=1))
        scaler.update()
        assert scaler.get_scale() == 32768 and torch.equal(model.weight, before)


@case
def autocast_widens_what_would_overflow():
    large = torch.full((256,), 300.0, dtype=torch.float16, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        wide = [large.sum(), large**2, (large / 20).exp(), large.norm(), large.softmax(0)]
        wide += [nn.LayerNorm(256).cuda()(large), nn.functional.normalize(large * 0, dim=0)]
        assert large.sum(dtype=torch.float16).isinf() and large.long().sum().dtype == torch.long
    assert all(each.dtype == torch.float32 and each.isfinite().all() for each in wide)
    wide[1].sum().backward()
    assert large.grad.unique().item() == 600 and large.sum().isinf()


@case
def autocast_takes_mixed_dtypes():
    ones, where = torch.ones(3, device="cuda"), torch.arange(3, device="cuda")
    half, matrix = ones.half(), ones.diag()
    with torch.autocast("cuda"):
        narrow = [matrix.mv(half), torch.addmv(ones * 0, matrix, half)]
        wide = [(ones * 0).scatter_add(0, where, half), (ones * 0).index_put((where,), half)]
        wide += [ones.dot(half).expand(3) / 3, torch.tensordot(matrix, half, 1)]
        wide += [nn.functional.bilinear(half, half, matrix.diag_embed())]
    assert_close(narrow, [half] * len(narrow))
    assert_close(wide, [ones] * len(wide))


def run_recurrent(layer, batch, packed):
    """The outputs and states, and the gradients of their sum."""
    if isinstance(layer, nn.RNNCellBase):
        outputs = layer(batch[1], layer(batch[0]))
    else:
        given = nn.utils.rnn.pack_padded_sequence(batch, [3, 2]) if packed else batch
        first, state = layer(given)
        outputs = first.data if packed else first, layer(given, state)[1]
    outputs = tree_leaves(outputs)
    total = sum(each.double().sum() for each in outputs)
    return outputs, torch.autograd.grad(total, list(layer.parameters()))


@case
def recurrent_layers_under_autocast():
    torch.manual_seed(0)
    layers = [nn.LSTM(4, 4, 2, bidirectional=True), nn.LSTM(4, 4, proj_size=2), nn.GRU(4, 4)]
    layers += [nn.RNN(4, 4), nn.RNN(4, 4, nonlinearity="relu", bias=False)]
    layers += [nn.LSTMCell(4, 4), nn.GRUCell(4, 4), nn.RNNCell(4, 4, bias=False)]
    batch, halves = torch.randn(3, 2, 4).cuda(), (torch.float16, torch.bfloat16)
    for layer, dtype, packed in itertools.product(layers, halves, (False, True)):
        with torch.autocast("cuda", dtype):
            outputs, grads = run_recurrent(layer.cuda(), batch, packed)
            exact = run_recurrent(copy.deepcopy(layer).double(), batch.double(), packed)
        assert {each.dtype for each in exact[0]} == {torch.float64}
        assert {each.dtype for each in outputs} <= {dtype, torch.float16}  # cuDNN may pick fp16.
        for got, expected in zip((*outputs, *grads), tree_leaves(exact), strict=True):
            assert (got - expected).norm() <= 4 * torch.finfo(dtype).eps * expected.norm()


@case
def an_lstm_under_o1():
    from lockstep import amp
    from lockstep.amp import casts

    layer, batch = nn.LSTM(4, 4).cuda(), torch.randn(3, 2, 4).cuda()
    expected = layer(batch)[0]
    try:
        output = amp.initialize(layer, opt_level="O1", verbosity=0)(batch)[0]
        output.sum().backward()
    finally:
        casts.switch_off()
    assert_close(output.float(), expected, atol=2e-3, rtol=0)


@case
def threads_hooks_and_recomputation():
    from torch.utils.checkpoint import checkpoint

    def double(tensor):
        return tensor * torch.full((1,), 2.0, device=f"cuda:{RANK}")

    leaf, results = torch.ones(1, device=RANK, requires_grad=True), []
    thread = threading.Thread(target=lambda: results.append(double(leaf).item()))
    thread.start()
    thread.join()
    leaf.register_hook(double)
    for reentrant in (False, True):
        checkpoint(lambda x: double(x).square(), leaf * 1, use_reentrant=reentrant).backward()
    assert results == [2] and leaf.grad.item() == 32


def count_gpus(batch):
    return torch.tensor(torch.cuda.device_count())


@case
def data_loader():
    options = {"num_workers": 1, "pin_memory": True, "collate_fn": count_gpus}
    assert [each.cuda().item() for each in torch.utils.data.DataLoader([0], **options)] == [2]


def shifted(x: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cuda", torch.bfloat16):
        return x.to(torch.device("cuda")) @ torch.eye(2, device="cuda") + torch.arange(2).cuda()


def shifted_on_its_device(x: torch.Tensor) -> torch.Tensor:
    return x.to(torch.float32) + torch.arange(2, device=x.device)


@case
def compilers():
    ones = torch.ones(2, device="cuda")
    if hasattr(torch.jit, "script"):  # It is gone in torch 2.16.
        assert torch.jit.script(shifted_on_its_device)(ones).tolist() == [1, 2]
    compiled = torch.compile(shifted, backend="aot_eager", fullgraph=True)(ones)
    assert compiled.tolist() == [1, 2] and compiled.dtype == torch.bfloat16


@case
def collectives():
    assert dist.is_nccl_available() and dist.get_backend() == "nccl"
    assert dist.get_backend(dist.new_group(backend="gloo")) == "gloo"
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    group = dist.new_group(backend=dist.Backend.NCCL, pg_options=options)
    mine, stacked = torch.full((3,), float(RANK), device=RANK), torch.empty(2, 3, device=RANK)
    dist.all_gather_into_tensor(stacked, mine)
    assert stacked.tolist() == [[0] * 3, [1] * 3]
    scalars = [torch.empty(1, device=RANK) for _ in range(2)]
    dist.all_gather(scalars, mine[0])
    assert torch.cat(scalars).tolist() == [0, 1]
    dist.all_reduce(mine, dist.ReduceOp.AVG, group)
    assert mine.tolist() == [0.5] * 3
    dist.reduce_scatter_tensor(mine, stacked)
    assert mine.tolist() == [2 * RANK] * 3
    uneven = [torch.empty(size, dtype=torch.long, device=RANK) for size in (1, 2)]
    dist.all_gather(uneven, torch.full((RANK + 1,), 3 * RANK, device=RANK))
    assert torch.cat(uneven).tolist() == [0, 3, 3]
    dist.all_reduce(count := torch.tensor([3 * RANK], device=RANK), dist.ReduceOp.AVG)
    assert count.item() == 1
    dist.barrier(device_ids=[RANK])


@case
def collectives_finish_in_order_and_by_synchronize():
    def mine():
        time.sleep(0.05 * RANK)
        return torch.full((2,), RANK + 1.0, device=RANK)

    dist.all_reduce(total := mine(), async_op=True)
    torch.cuda.synchronize()
    assert total.tolist() == [3, 3]
    part, whole = torch.zeros(1, device=RANK), torch.zeros(2, device=RANK)
    first = dist.reduce_scatter_tensor(part, mine(), async_op=True)
    dist.all_gather_into_tensor(whole, part, async_op=True).wait()
    part.zero_()
    first.wait()
    assert whole.tolist() == [3, 3] and part.item() == 0
    dist.reduce_scatter_tensor(part, mine(), async_op=True).get_future().wait()
    assert part.item() == 3
    halved = dist.all_reduce(mine(), async_op=True).get_future().then(lambda f: f.value()[0] / 2)
    assert halved.wait().tolist() == [1.5, 1.5]


@case
def sends_need_no_wait():
    mine, theirs = torch.full((2,), RANK + 1.0, device=RANK), torch.zeros(2, device=RANK)
    time.sleep(0.05 * RANK)
    swap = [dist.P2POp(dist.isend, mine, 1 - RANK), dist.P2POp(dist.irecv, theirs, 1 - RANK)]
    works = dist.batch_isend_irecv(swap)
    torch.cuda.synchronize()
    assert theirs.tolist() == [2 - RANK] * 2 and all(work.wait() for work in works)
    if RANK:
        time.sleep(0.05)
        dist.recv(theirs, 0)
        assert theirs.tolist() == [7, 7]
    else:
        dist.isend(mine * 7, 1)


@case
def collectives_in_which_gloo_differs():
    dist.reduce(mine := torch.full((4,), RANK + 1.0, device=RANK), dst=0)
    assert mine.tolist() == [3 - RANK] * 4
    dist.all_reduce(flag := torch.ones(1, dtype=torch.bool, device=RANK))
    assert flag.view(torch.uint8).item() == 1
    received = [torch.zeros(RANK + 1, device=RANK) for _ in range(2)]
    dist.all_to_all(received, [mine[:1].clone(), mine[:2].clone()])
    assert [each.tolist() for each in received] == [[3] * (RANK + 1), [2] * (RANK + 1)]
    with pytest.raises(ValueError, match=r"dense|contiguous"):
        dist.all_reduce(mine[::2])


@case
def collectives_write_into_tensors_that_require_grad():
    def values(number):
        return torch.full((2,), float(number), device=RANK)

    mine, mean = nn.Parameter(values(5 + 2 * RANK)), {"op": dist.ReduceOp.AVG}
    calls = [  # With what each leaves in a tensor of ones on rank 0, and of threes on rank 1.
        (partial(dist.all_reduce, **mean), [2, 2]),
        (dist.all_reduce, [4, 4]),
        (lambda out, **options: dist.all_reduce_coalesced([out], **mean, **options), [2, 2]),
        (partial(dist.reduce, dst=0, **mean), [2 + RANK] * 2),
        (partial(dist.broadcast, src=1), [3, 3]),
        (partial(dist.reduce_scatter, input_list=[mine, mine], **mean), [6, 6]),
        (partial(dist.reduce_scatter_tensor, input=mine.repeat(2), **mean), [6, 6]),
        (partial(dist.all_gather_into_tensor, input_tensor=mine[:1]), [5, 7]),
        (partial(dist.all_to_all_single, input=mine), [5, 7]),
        (partial(dist.scatter, scatter_list=None if RANK else [mine, mine], src=0), [5, 5]),
    ]
    for (call, expected), async_op, is_leaf in itertools.product(calls, *[(False, True)] * 2):
        leaf = nn.Parameter(values(1 + 2 * RANK))
        is_leaf &= getattr(call, "func", None) is not dist.scatter  # NCCL refuses that on the root.
        work = call(out := leaf if is_leaf else leaf * 1, async_op=async_op)
        if async_op:
            work.wait()
        assert out.tolist() == expected, call


@case
def autograd_does_not_see_a_mean():
    leaf = torch.full((1,), 1.0 + 2 * RANK, device=RANK, requires_grad=True)
    dist.all_reduce(loss := leaf * 3, dist.ReduceOp.AVG)
    loss.backward()
    assert (loss.item(), leaf.grad.item()) == (6, 3)
    with torch.inference_mode():
        dist.all_reduce(metric := leaf.clone(), dist.ReduceOp.AVG)
    assert metric.item() == 2


@case
def device_mesh():
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = dist.init_device_mesh("cuda", (2,))
    sharded = distribute_tensor(torch.arange(4.0, device="cuda"), mesh, [Shard(0)])
    assert sharded.to_local().tolist() == [2 * RANK, 2 * RANK + 1]
    assert sharded.full_tensor().tolist() == [0, 1, 2, 3]


def check_against_one_process(wrapper):
    torch.manual_seed(0)
    whole = nn.Sequential(nn.Conv1d(2, 3, 1), nn.BatchNorm1d(3), nn.Tanh()).double().cuda(RANK)
    model = nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(whole))
    model = wrapper(model, device_ids=[RANK], output_device=RANK)
    batch = torch.randn(5, 2, 4, dtype=torch.float64).cuda(RANK)
    model(batch.split([2, 3])[RANK]).sum().backward()
    (whole(batch).sum() / 2).backward()
    assert_close(model.module.state_dict(), whole.state_dict())
    assert_close([p.grad for p in model.parameters()], [p.grad for p in whole.parameters()])


@case
def stock_ddp_with_sync_batch_norm():
    assert nn.parallel.DistributedDataParallel.__module__.startswith("torch.")
    check_against_one_process(nn.parallel.DistributedDataParallel)


@case
def data_parallel():
    model, batch = nn.Linear(2, 2).cuda(), torch.ones(4, 2).cuda()
    assert_close(nn.DataParallel(model, device_ids=[0, 1])(batch), model(batch))
    assert_close(nn.parallel.data_parallel(model, batch, range(2)), model(batch))


@case
def lockstep_itself():
    import lockstep

    check_against_one_process(lockstep.DDP)
    model = lockstep.DDP(nn.Linear(2, 2).to(lockstep.init().device))
    optimizer = lockstep.optim.DistributedFusedAdam(model.parameters(), lr=0.5)
    before = model.module.bias.detach().clone()
    model(torch.rand(1, 2).cuda()).sum().backward()
    optimizer.step()
    assert_close(model.module.bias, before - 0.5)
    lockstep.assert_synced(model)


def main(folder):
    torch.cuda.set_device(RANK)
    dist.init_process_group("nccl", timeout=timedelta(seconds=40), device_id=torch.device(RANK))
    for name, function in CASES.items():
        try:
            function()
            verdict = "passed"
        except Exception:
            verdict = traceback.format_exc()
            print(verdict)
        Path(folder, f"{name}.{RANK}").write_text(verdict)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
