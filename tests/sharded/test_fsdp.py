"""A wrapper around a model that FSDP2 has sharded, against the same model in one process."""

import contextlib
import gc
import math
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from capture.stand_in import graphs_on
from oracle import notices
from record.recorded import command, diff, lines, recording, verdict
from safetensors.torch import load_file
from shards import (
    DEVICES,
    WIDTH,
    Net,
    Oracle,
    batch,
    check_training,
    gradients,
    mesh_of,
    optimizer_for,
    shard,
    train,
    weights,
    wrapped,
)
from torch.distributed.algorithms.join import Join
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import lockstep
from lockstep.kernels import muon
from lockstep.testing import on_ranks

assert_close = torch.testing.assert_close
EXACT = {"rtol": 0, "atol": 0}
pytestmark = pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")


@pytest.mark.parametrize("kind", ["stock", "fused", "sharded", "muon"])
@pytest.mark.parametrize("shape", [(4,), (2, 2), (4, 1)], ids=str)
@on_ranks(4, device=DEVICES)
def test_it_trains_like_one_process(ctx, shape, kind):
    optimizer, _ = check_training(ctx, model := wrapped(ctx, shape), kind)
    lockstep.assert_synced([model, optimizer])


def with_checkpointing(reentrant):
    def build(net, mesh):
        for block in net.blocks:
            block.reentrant = reentrant
        return shard(net, mesh)

    return build


def only_the_blocks(net, mesh):
    for block in net.blocks:
        fully_shard(block, mesh=mesh)
    return net


def compiled(net, mesh):
    for block in net.blocks:
        block.compile(backend="aot_eager")
    return shard(net, mesh)


def showing_whole_weights(net, mesh):
    shard(net, mesh).unshard()
    return net


BUILDS = {
    "no reshard": lambda net, mesh: shard(net, mesh, reshard_after_forward=False),
    "reshard": lambda net, mesh: shard(net, mesh, reshard_after_forward=True),
    "root only": lambda net, mesh: fully_shard(net, mesh=mesh),
    "blocks only": only_the_blocks,
    "ignored": lambda net, mesh: shard(net, mesh, ignored_params=set(net.gate.parameters())),
    "checkpointing": with_checkpointing(False),
    "reentrant": with_checkpointing(True),
    "compiled": compiled,
    "unsharded": showing_whole_weights,
}


@pytest.mark.parametrize("build", BUILDS)
@on_ranks(2, device=DEVICES)
def test_ways_to_shard(ctx, build):
    model = lockstep.DDP(BUILDS[build](Net().to(ctx.device), mesh_of(ctx)))
    if build == "unsharded":
        model.reshard()
    check_training(ctx, model, "muon")
    assert model._engine.step == 3


def with_tensor_parallelism(ctx, mesh):
    net = Net().to(ctx.device)
    for block in net.blocks:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return shard(net, mesh["dp"])


@pytest.mark.parametrize("kind", ["fused", "muon"])
@on_ranks(dp=2, tp=2, device=DEVICES)
def test_tensor_parallelism_inside(ctx, kind):
    model = lockstep.DDP(with_tensor_parallelism(ctx, ctx.mesh))
    check_training(ctx, model, kind, dp=(ctx.dp_pg.rank(), 2))
    model.module.gate.bias.detach().to_local().add_(ctx.rank == 1)
    with pytest.raises(lockstep.DivergenceError) if ctx.rank < 2 else contextlib.nullcontext():
        lockstep.engine.weights.verify(model._engine, "a test")


@on_ranks(4)
def test_a_scripts_own_mesh_says_which_ranks_are_data_parallel(ctx):
    mesh = mesh_of(ctx, (2, 2), ("dp", "tp"))
    model = lockstep.DDP(with_tensor_parallelism(ctx, mesh))
    check_training(ctx, model, "muon", dp=(ctx.rank // 2, 2))
    assert model.process_group.size() == 2


@on_ranks(4)
def test_each_matrix_is_orthogonalized_once_in_the_job(ctx):
    model = wrapped(ctx, (2, 2))
    with (
        mock.patch.object(muon, "orthogonalize", wraps=muon.orthogonalize) as spy,
        mock.patch("lockstep.optim.muon_shards._ROUND_ELEMENTS", 1),
    ):
        check_training(ctx, model, "muon", steps=[0])
    wide = torch.tensor(sum(x.shape[0] <= x.shape[1] for (x, _), _ in spy.call_args_list))
    assert wide >= 1
    dist.all_reduce(wide)
    assert wide == 5


@pytest.mark.parametrize("kind", ["fused", "muon"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks(4, device=DEVICES)
def test_a_bad_gradient_in_one_shard_skips_the_step_everywhere(ctx, kind, dtype):
    def run(spoiled):
        model = lockstep.DDP(shard(Net().to(ctx.device, dtype), mesh_of(ctx, (2, 2))))
        optimizer = optimizer_for(model, kind, skip_grad_norm=math.inf)
        train(ctx, model, optimizer, [0])
        if spoiled:
            model(batch(ctx, 9, ctx.rank)).mean().backward()
            model.module.blocks[1].up.weight.grad.to_local()[0, 0] += (
                math.nan if ctx.rank % 2 else 0
            )
            optimizer.step()
            optimizer.zero_grad()
        train(ctx, model, optimizer, [1, 2])
        assert optimizer.skipped_steps == spoiled
        return weights(model)

    assert_close(run(True), run(False), **EXACT)


@on_ranks(2, device=DEVICES)
def test_a_mixed_precision_policy_gives_the_bits_of_plain_fsdp(ctx):
    policy, found = MixedPrecisionPolicy(torch.bfloat16, torch.float32), []
    for wrap in (lockstep.DDP, lambda net: net):
        model = wrap(shard(Net().to(ctx.device), mesh_of(ctx), mp_policy=policy))
        optimizer = optimizer_for(model, "stock")
        for step in range(6):
            model.set_requires_gradient_sync(step % 2 == 1)
            model(batch(ctx, step, ctx.rank)).mean().backward()
            if step % 2:
                optimizer.step()
                optimizer.zero_grad()
        found.append(weights(model))
    assert_close(*found, **EXACT)


def expected(ctx, losses):
    net = Net().to(ctx.device)
    losses(net).backward()
    return gradients(net)


@pytest.mark.parametrize("build", ["reshard", "blocks only"])
@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
@on_ranks(4, device=DEVICES)
def test_no_sync(ctx, shape, build):
    model = lockstep.DDP(BUILDS[build](Net().to(ctx.device), mesh_of(ctx, shape)))

    def loss(step):
        return model(batch(ctx, step, ctx.rank)).mean()

    def check(*steps):
        total = lambda net: sum(net(batch(ctx, s, r)).mean() for s in steps for r in range(4)) / 4  # noqa: E731
        assert_close(gradients(model), expected(ctx, total))
        model.zero_grad()

    with model.no_sync(), mock.patch.object(dist, "all_reduce", side_effect=AssertionError):
        loss(0).backward()
        assert not model.module.blocks[0].up.weight.grad.to_local().any()
        early = loss(1)
    early.backward()
    assert model._engine.step == 0
    loss(2).backward()
    check(0, 1, 2)

    with model.no_sync():
        loss(3).backward()
    model.zero_grad()  # Plain FSDP2 would keep that gradient.
    loss(4).backward()
    check(4)

    first = loss(5)
    with model.no_sync():
        second = loss(6)
    (first + second).backward()
    check(5, 6)

    with model.no_sync():
        loss(7).backward()
    for tokens in model.accumulate([batch(ctx, 8, r) for r in range(4)] * 2):
        model(tokens).mean().backward()
    check(7, 8)


@on_ranks(2)
def test_what_no_sync_has_left_is_stepped_or_refused(ctx):
    model, oracle = wrapped(ctx), Oracle(Net(), "stock")
    with model.no_sync():
        model(batch(ctx, 0, ctx.rank)).mean().backward()
    (optimizer := optimizer_for(model, "stock")).step()
    (sum(oracle.net(batch(ctx, 0, rank)).mean() for rank in range(2)) / 2).backward()
    oracle.step()
    assert_close(weights(model), weights(oracle.net))
    assert model._engine.step == 1
    with model.no_sync():
        model(batch(ctx, 0, ctx.rank)).mean().backward()
    optimizer.zero_grad(set_to_none=False)
    with pytest.raises(lockstep.LockstepError, match="set_to_none=True"):
        model(batch(ctx, 0, ctx.rank)).mean().backward()


@pytest.mark.parametrize("shape", [(4,), (2, 2)], ids=str)
@on_ranks(4, device=DEVICES)
def test_accumulate_with_counts_and_with_shares_that_do_not_divide(ctx, shape):
    model, batches = wrapped(ctx, shape), [batch(ctx, 0, i, length=2 + i) for i in range(12)]
    for tokens in model.accumulate(batches, count=len):
        model(tokens).sum().backward()
    assert_close(
        gradients(model), expected(ctx, lambda net: torch.cat(list(map(net, batches))).mean())
    )
    for count in (2, 6):
        with pytest.raises(lockstep.LockstepError, match=f"{count} micro-batches do not divide"):
            model.accumulate(batches[:count])
    model.zero_grad()
    check_training(ctx, model, "fused")


@on_ranks(2)
def test_a_long_loop_over_half_precision_shards_keeps_its_precision(ctx):
    model = lockstep.DDP(shard(Net().bfloat16(), mesh_of(ctx)))
    optimizer, tokens = optimizer_for(model, "fused"), batch(ctx, 0, 0)
    found = []
    for count in (2, 96):
        for _ in model.accumulate([tokens] * count):
            model(tokens).mean().backward()
        found.append(torch.cat([grad.flatten().float() for grad in gradients(model).values()]))
        optimizer.zero_grad()
    assert (found[0] - found[1]).norm() < 0.005 * found[0].norm()


@on_ranks(2)
def test_an_evaluation_before_the_step_leaves_no_old_weights_behind(ctx):
    model = wrapped(ctx)
    optimizer = optimizer_for(model, "fused")

    def evaluate(*_):
        with torch.no_grad():
            model(batch(ctx, 0, 0))

    plain = wrapped(ctx)
    train(ctx, plain, optimizer_for(plain, "fused"), range(3))
    with mock.patch.object(optimizer, "step", lambda step=optimizer.step: (evaluate(), step())):
        train(ctx, model, optimizer, range(3))
    assert_close(weights(model), weights(plain), **EXACT)


@on_ranks(2, device=DEVICES)
def test_after_an_evaluation_the_wrapper_still_shows_the_shards(ctx, tmp_path):
    model = wrapped(ctx)
    lockstep.save(tmp_path, {"model": model})
    before = lockstep.fingerprint(model)
    model(batch(ctx, 9, ctx.rank)).mean().backward()
    with torch.no_grad():
        model.module(batch(ctx, 0, 0))
    assert not hasattr(model.module.gate.weight, "placements")
    assert before == lockstep.fingerprint(model) != lockstep.fingerprint(model.module)
    model.zero_grad()
    optimizer = optimizer_for(model, "muon")
    lockstep.load(tmp_path, {"model": model})
    check_training(ctx, model, "muon", optimizer=optimizer)


@on_ranks(2)
def test_weights_that_were_assigned_after_wrapping(ctx):
    (model := wrapped(ctx, seed=1)).load_state_dict(wrapped(ctx).state_dict(), assign=True)
    model.module.head.weight = model.module.embed.weight  # torch has untied them.
    check_training(ctx, model, "muon")


@pytest.mark.parametrize("stage_has_the_wrapper", [True, False])
@on_ranks(dp=2, pp=2, device=DEVICES)
def test_the_stages_of_a_pipeline(ctx, stage_has_the_wrapper):
    index, loss = ctx.pp_pg.rank(), torch.nn.functional.mse_loss
    oracle = Oracle(Net().blocks.to(ctx.device), "fused")
    net = fully_shard(Net().blocks[index].to(ctx.device), mesh=ctx.mesh["dp"])
    optimizer = optimizer_for(model := lockstep.DDP(net), "fused")
    module = model if stage_has_the_wrapper else net
    stage = PipelineStage(module, index, 2, ctx.device, group=ctx.pp_pg)
    schedule = Schedule1F1B(stage, 2, loss_fn=loss)
    for samples in torch.randn(3, 2, 4, WIDTH).to(ctx.device):
        own = samples[ctx.dp_pg.rank()]
        schedule.step(target=2 * own) if index else schedule.step(own)
        loss(oracle.net(samples), 2 * samples).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_close(optimizer.last_grad_norm, oracle.step())
        assert_close(weights(model), weights(oracle.net[index]))
    assert model._engine.step == 3


@on_ranks(4, device=DEVICES)
def test_the_guard_names_tensor_and_rank_on_every_rank(ctx, tmp_path):
    for policy in ("raise", "warn"):
        model = wrapped(ctx, (4, 1) if policy == "warn" else (2, 2), on_divergence=policy)
        train(ctx, model, optimizer := optimizer_for(model, "fused"), range(2))
        model.module.blocks[1].up.weight.detach().to_local()[0, 0] += ctx.rank == 3
        with pytest.raises(lockstep.DivergenceError) as caught:
            lockstep.save(tmp_path / "saved", {"model": model})
        assert caught.value.tensors == ["blocks.1.up.weight"]
        assert caught.value.ranks == ([3] if policy == "warn" else [1, 3])
        reported = (
            pytest.warns(RuntimeWarning) if policy == "warn" else pytest.raises(type(caught.value))
        )
        with reported:
            train(ctx, model, optimizer, range(2, 4))
    assert not (tmp_path / "saved" / "manifest.json").exists()


@pytest.mark.parametrize("wrapped_on_meta", [False, True])
@on_ranks(4, device=DEVICES)
def test_replicas_from_the_meta_device(ctx, wrapped_on_meta):
    def build(seed):
        with torch.device("meta"):
            net = shard(Net(), mesh_of(ctx, (2, 2)))
            net.register_buffer("table", torch.ones(3))
        model = lockstep.DDP(net) if wrapped_on_meta else None
        net.to_empty(device=ctx.device)
        torch.manual_seed(seed)
        for tensor in [net.table, *(p.detach().to_local() for p in net.parameters())]:
            tensor.normal_(std=0.1)
        model = model or lockstep.DDP(net)
        train(ctx, model, optimizer_for(model, "muon"), range(2))
        return model

    build(ctx.rank % 2).double()
    with pytest.raises(lockstep.DivergenceError, match="seed every rank alike") as caught:
        build(ctx.rank % 2 + 10 * (ctx.rank == 2))
    assert caught.value.ranks == [0, 2] and "gate.weight" in caught.value.tensors


@pytest.mark.parametrize(("fault", "kind"), [("lr", "stock"), ("lr", "fused"), ("step", "stock")])
@on_ranks(4)
def test_a_rank_that_steps_its_shards_differently_is_named(ctx, fault, kind):
    model = wrapped(ctx)
    train(ctx, model, optimizer := optimizer_for(model, kind), [0])
    if fault == "lr":
        optimizer.param_groups[0]["lr"] = torch.tensor(0.5) if ctx.rank == 2 else 0.25
        train(ctx, model, optimizer, [1])
    else:
        plain = torch.optim.SGD(model.parameters(), lr=0.25)
        model(batch(ctx, 1, ctx.rank)).mean().backward()
        if ctx.rank != 2:
            plain.step()
    with pytest.raises(lockstep.DivergenceError, match=r"'lr of .* 0\.25 on ranks") as caught:
        train(ctx, model, optimizer, [2])
    assert caught.value.ranks == [2]


@pytest.mark.parametrize("policy", ["warn", "off"])
@on_ranks(2)
def test_learning_rates_that_differ_follow_on_divergence(ctx, policy):
    model = wrapped(ctx, on_divergence=policy)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        train(ctx, model, torch.optim.SGD(model.parameters(), lr=0.1 + ctx.rank), range(3))
    assert sum("stepped their shards" in str(each.message) for each in given) == (policy == "warn")


@pytest.mark.parametrize(
    ("paths", "layers_too", "said"),
    [
        ([[0], [1]], False, "is in reduction 1 on rank 0"),
        ([[0, 1], [0, 1], [0], [1]], False, "is in reduction 1 and 2 on rank 0"),
        ([[0, 1], [1, 0]], True, "is in reduction 2 on rank 0"),
    ],
    ids=["unused", "unused in one micro-batch", "order"],
)
@on_ranks(2, device=DEVICES)
def test_ranks_that_use_different_parameters_of_one_size_are_stopped(ctx, paths, layers_too, said):
    class Chosen(torch.nn.Sequential):
        def forward(self, x, path):
            for index in path:
                x = self[index](x)
            return x.sum()

    net = Chosen(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to(ctx.device)
    for module in [*net, net] if layers_too else [net]:
        fully_shard(module, mesh=mesh_of(ctx))
    model = lockstep.DDP(net)
    with pytest.raises(lockstep.OutOfStepError, match=f"'0.weight' {said}"):
        for path in model.accumulate(paths):
            model(torch.ones(4, device=ctx.device), path).backward()


@pytest.mark.parametrize("kind", ["fused", "muon"])
@pytest.mark.parametrize("shapes", [[(4,), (2, 2), None], [None, (2, 2), (4,)]], ids=str)
@on_ranks(4, device=DEVICES)
def test_checkpoints_between_meshes_and_a_model_that_is_not_sharded(ctx, tmp_path, shapes, kind):
    oracle = None
    for step, shape in enumerate(shapes):
        model = wrapped(ctx, shape, step) if shape else lockstep.DDP(Net(step).to(ctx.device))
        state = {"model": model, "optimizer": optimizer_for(model, kind)}
        with lockstep.Checkpointer(tmp_path, state, every=1) as run:
            assert run.resume() == step
            _, oracle = check_training(ctx, model, kind, oracle, [step + 1], state["optimizer"])
            run.step(step + 1)
    file = tmp_path / f"{ctx.rank}.safetensors"
    assert command("export", tmp_path / "step-00000003", file)[0] == 0
    for name, value in load_file(file).items():
        assert_close(value, weights(model)[name].cpu(), **EXACT)


@on_ranks(4, device=DEVICES)
def test_records_and_stats(ctx, tmp_path):
    def run(name, shape=(2, 2), steps=range(4), plant=lambda model, step: None):
        with recording(tmp_path / name):
            model = wrapped(ctx, shape)
            state = {"model": model, "optimizer": optimizer_for(model, "fused")}
            if steps[0]:
                lockstep.load(tmp_path / "saved", state)
            for step in steps:
                plant(model, step)
                train(ctx, *state.values(), [step], count=8)
                norms.append(state["optimizer"].last_grad_norm.item())
            if steps[-1] == 1:
                lockstep.save(tmp_path / "saved", state)
        return model

    def change_a_weight(model, step):
        model.module.head.bias.detach().to_local().add_(step == 2 and ctx.rank % 2)

    norms, a = [], tmp_path / "a"
    stats = run("a").stats()
    assert stats["steps"] == 4 and stats["wait_ms"] > 0
    size = sum(4 * p.numel() for p in Net().parameters())
    assert 2 * 1.5 * size < stats["bytes_sent"] < 2 * 2.2 * size
    squares = [[line["grad_squares"] for line in lines(a, "step", rank)] for rank in range(4)]
    assert torch.tensor(squares).sum(0).sqrt().tolist() == pytest.approx(norms, rel=1e-5)
    assert ["weights" in lines(a, "step", rank)[0] for rank in range(4)] == [
        True,
        True,
        False,
        False,
    ]
    run("weight", plant=change_a_weight)
    assert verdict(a, tmp_path / "weight") == (3, "weights", ["head.bias"], [1, 3])
    for name, shape in [("same", (2, 2)), ("other", (4,))]:
        run(name, steps=range(2))
        run(name, shape, range(2, 4))
        assert [line["step"] for line in lines(tmp_path / name, "step", start=2)] == [3, 4]
    assert diff(a, tmp_path / "same")["equal_steps"] == {"model-1": [[1, 4]]}
    assert "at step 3 the model is sharded in another way" in diff(a, tmp_path / "other")["text"]


@on_ranks(2, device=DEVICES)
def test_capture_runs_it_eagerly_and_says_so(ctx):
    model = wrapped(ctx)
    step = lockstep.capture(lambda tokens: model(tokens).mean().backward())
    with graphs_on(ctx.device), notices() as said:
        for _ in range(5):
            step(batch(ctx, 0, ctx.rank))
    assert not step.replays and len(said) == 1 and "sharded by FSDP2" in said[0]


@on_ranks(4)
def test_what_cannot_work_is_refused_before_anything_is_touched(ctx):
    net = shard(Net(), mesh_of(ctx))
    for name, value in {"reproducible": True, "reduce_dtype": torch.float32}.items():
        with pytest.raises(ValueError, match=f"{name}.* cannot be used.*FSDP2"):
            lockstep.DDP(net, **{name: value})
    with pytest.raises(ValueError, match=r"FSDP2 averages .* over ranks ., ., but the wrapper has"):
        lockstep.DDP(shard(Net(), mesh_of(ctx, (2, 2))["shard"]))
    with pytest.raises(ValueError, match="first wrap the model"):
        optimizer_for(net, "muon")
    model = lockstep.DDP(net.double().float())
    optimizer = optimizer_for(model, "muon")
    for joinables in ([model], [optimizer]):
        with pytest.raises(lockstep.LockstepError, match=r"Join cannot be used.*FSDP2"):
            Join(joinables)
    with pytest.raises(ValueError, match="comm hook cannot be used"):
        model.register_comm_hook(None, print)
    check_training(ctx, model, "muon", optimizer=optimizer)


@on_ranks(2, fresh=True)
def test_sharding_after_wrapping_is_refused_with_the_cure(ctx):
    shard((model := lockstep.DDP(Net())).module, mesh_of(ctx))
    with pytest.raises(ValueError, match="fully_shard on the module before wrapping"):
        check_training(ctx, model, "stock")


@on_ranks(2)
def test_the_module_outlives_its_wrapper_and_can_be_wrapped_again(ctx):
    net = wrapped(ctx).module
    gc.collect()
    _, oracle = check_training(ctx, net.double().float(), "stock", steps=[0])
    first, second = lockstep.DDP(net), lockstep.DDP(net)
    check_training(ctx, second, "fused", Oracle(oracle.net, "fused"), [1])
    assert (first._engine.step, second._engine.step) == (0, 1)


@on_ranks(2)
def test_a_failed_backward_does_not_leave_gradients_unreduced_in_silence(ctx):
    model = wrapped(ctx)
    with model.module.blocks[0].up.register_full_backward_hook(lambda *_: 1 / 0):
        loss = model(batch(ctx, 0, ctx.rank)).mean()
        with pytest.raises(ZeroDivisionError):
            loss.backward()
    if hasattr(model, "reset_iter_state"):
        model.reset_iter_state()
        model.zero_grad()
        check_training(ctx, model, "fused")
        model.module.blocks[0].up.register_full_backward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(batch(ctx, 0, ctx.rank)).mean().backward()
    with pytest.raises(lockstep.LockstepError, match="FSDP2 does not recover"):
        optimizer_for(model, "fused").step()


@pytest.mark.skipif(not hasattr(FSDPModule, "finalize_backward"), reason="needs torch 2.16")
@on_ranks(2)
def test_backwards_that_are_finalized_by_hand(ctx):
    model, plain = (lockstep.DDP(BUILDS["ignored"](Net(), mesh_of(ctx))) for _ in range(2))
    train(ctx, plain, optimizer_for(plain, "stock"), range(3), count=2)
    train(ctx, model, optimizer := optimizer_for(model, "stock"), [0], count=2)
    model.set_manual_backward_finalization(True)
    model(batch(ctx, 1, ctx.rank)).mean().backward()
    model.finalize_backward()
    optimizer.step()
    optimizer.zero_grad()
    train(ctx, model, optimizer, [2], count=2)
    assert_close(weights(model), weights(plain))
