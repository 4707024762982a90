"""What a record holds, against values that the test works out itself, and what it leaves alone."""

import copy
import io
import json
import math
import os
import resource
import signal
import sys
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from capture.stand_in import graphs_on
from oracle import notices
from recorded import (
    DEVICES,
    MICROBATCHES,
    NOWHERE,
    OPTIMIZERS,
    STEPS,
    Net,
    Run,
    command,
    diff,
    lines,
    record,
    recording,
    sample,
    verdict,
)
from torch import nn
from torch.distributed.algorithms.join import Join

import lockstep
from lockstep import amp
from lockstep.record import report, writer
from lockstep.record.settings import changes
from lockstep.testing import on_ranks, run_ranks


def summary(folder):
    return report.read(folder).sections[0].summary


@pytest.mark.parametrize("optimizer", ["stock", "sharded", "any"])
@on_ranks(2, device=DEVICES)
def test_it_changes_no_bit_and_has_the_gradient_norms(ctx, tmp_path, optimizer):
    plain = Run(ctx, optimizer, dropout=0.5).train().module.state_dict(), torch.get_rng_state()
    with recording(tmp_path / "dropout"):
        kept = Run(ctx, optimizer, dropout=0.5).train().module.state_dict(), torch.get_rng_state()
    torch.testing.assert_close(kept, plain, rtol=0, atol=0)

    expected = []

    def in_one_process(run):
        twin = copy.deepcopy(run.module)
        (sum(map(twin, run.samples)) / MICROBATCHES).backward()
        expected.append(torch.nn.utils.get_total_norm([p.grad for p in twin.parameters()]).item())

    norms = summary(record(ctx, tmp_path / "norms", in_one_process, optimizer=optimizer)).grad_norm
    assert norms.tolist() == pytest.approx(expected, rel=1e-5)


def with_grad_scaler(run):
    scaler = torch.amp.GradScaler(run.ctx.device.type, 1024.0)
    run.forward_backward = lambda x: scaler.scale(run.model(x)).backward()
    run.update = lambda: (scaler.step(run.optimizer), scaler.update())


def with_amp(run):
    amp.initialize(run.model, run.optimizer, opt_level="O1", max_loss_scale=1024.0, verbosity=0)

    def forward_backward(x):
        with amp.scale_loss(run.model(x), run.optimizer) as scaled:
            scaled.backward()

    run.forward_backward = forward_backward


def overflow(run):
    if run.step == 3:
        run.samples[1][0, 0] = math.nan


@pytest.mark.parametrize("scaling", [with_grad_scaler, with_amp])
@pytest.mark.parametrize("optimizer", ["stock", "sharded"])
@on_ranks(2, device=DEVICES, fresh=True)
def test_loss_scales_and_their_skips(ctx, tmp_path, optimizer, scaling):
    unscaled = summary(record(ctx, tmp_path / "plain", optimizer=optimizer))
    with recording(tmp_path / "scaled") as folder:
        scaling(run := Run(ctx, optimizer))
        run.train(plant=overflow)
    found = summary(folder)
    assert found.steps.loss_scale.tolist() == [1024] * 3 + [512] * 3
    assert found.steps.step[found.skipped].tolist() == [3]
    assert found.grad_norm[0] == pytest.approx(unscaled.grad_norm[0], rel=1e-2)
    assert not unscaled.skipped.any()
    assert diff(tmp_path / "plain", folder)["hyperparameters"] == {"loss scale": [1.0, 1024.0]}


@on_ranks(2, device=DEVICES)
def test_skip_grad_norm_and_a_rate_in_a_tensor(ctx, tmp_path):
    def plant(run):
        run.optimizer.skip_grad_norm = 1e-9 if run.step in (2, 5) else math.inf

    assert (
        "skipped steps  2, at steps 2, 5"
        in command("report", record(ctx, tmp_path / "a", plant, optimizer="sharded"))[1]
    )
    with recording(tmp_path / "b") as folder:
        run, rate = Run(ctx), torch.tensor(0.5, device=ctx.device)
        run.optimizer = torch.optim.SGD(run.module.parameters(), rate, fused=True)
        run.train(3, lambda run: rate.div_(2))
    assert [line["changed"]["lr"] for line in lines(folder, "update")] == [
        [0.25],
        [0.125],
        [0.0625],
    ]


@pytest.mark.parametrize("optimizer", ["stock", "sharded"])
@on_ranks(2, device=DEVICES)
def test_replays_are_recorded_like_eager_calls(ctx, tmp_path, optimizer):
    def train(name, plant=None):
        with graphs_on(ctx.device), recording(tmp_path / name):
            run = Run(ctx, optimizer)
            model = run.model
            run.forward_backward = lockstep.capture(lambda x: model(x).backward())
            run.train(plant=plant)
            assert run.forward_backward.replays > STEPS
        return tmp_path / name

    a, eager = train("a"), record(ctx, tmp_path / "eager", optimizer=optimizer)
    b = train("b", lambda run: run.samples[5][0].add_(run.step == STEPS))
    assert verdict(a, b) == (STEPS, "inputs", ["args[0]"], [1])
    assert verdict(a, eager) == NOWHERE and "not compared" in diff(a, eager)["text"]


@pytest.mark.parametrize("optimizer", ["stock", "sharded"])
@on_ranks(2)
def test_under_join(ctx, tmp_path, optimizer):
    for name in "ab":
        with recording(tmp_path / name):
            run = Run(ctx, optimizer)
            with Join([run.model, run.optimizer] if optimizer == "sharded" else [run.model]):
                for step in range(2 + 3 * ctx.rank):
                    run.forward_backward(sample(step, ctx.rank))
                    run.optimizer.step()
                    run.optimizer.zero_grad()
    assert "no difference in steps 1 to 5" in diff(tmp_path / "a", tmp_path / "b")["text"]


@on_ranks([1, 2])
def test_odd_parameters_and_a_model_that_grows_and_is_wrapped_again(ctx, tmp_path):
    def train(name, row):
        with recording(tmp_path / name):
            torch.manual_seed(0)
            module = nn.Sequential(
                nn.Embedding(9, 4, sparse=True), nn.Linear(4, 3), nn.Linear(3, 3)
            )
            module[1].bias.requires_grad_(False)
            module.unused = nn.Parameter(torch.ones(5, dtype=torch.complex64))
            module.empty = nn.Parameter(torch.ones(0))
            for step in range(1, 5):
                if step in (1, 4):
                    model = lockstep.DDP(module)
                if step == 3:
                    module.append(nn.Linear(3, 1))
                model.zero_grad()
                weight = torch.tensor(1.0 + row * (step == 4))
                (model(torch.tensor([1, 5 + ctx.rank])).sum() * weight).backward()
        return tmp_path / name

    step, kind, tensors, _ = verdict(train("a", 0), train("b", 1))
    assert (step, kind) == (4, "gradients")
    assert [name[0] for name in tensors] == list("332210")


@on_ranks(dp=2, tp=2)
def test_each_data_parallel_group_has_a_folder(ctx, tmp_path):
    def plant(run):
        if ctx.rank == 3 and run.step == STEPS:
            run.samples[1] += 1

    found = diff(record(ctx, tmp_path / "a"), record(ctx, tmp_path / "b", plant))
    assert (found["model"], found["step"], found["ranks"]) == ("model-1-group1", STEPS, [3])


@pytest.mark.parametrize("optimizer", ["stock", "sharded"])
@on_ranks(4)
def test_a_step_of_300_tensors_takes_under_10_kb(ctx, tmp_path, optimizer):
    with recording(tmp_path):
        run = Run(ctx)
        run.module = nn.Sequential(*(nn.Linear(24, 24) for _ in range(150)))
        model = run.model = lockstep.DDP(run.module)
        run.optimizer = OPTIMIZERS[optimizer](list(run.module.parameters()))
        run.forward_backward = lambda x: model(x).sum().backward()
        run.train(10, lambda run: run.optimizer.param_groups[0].update(lr=0.01 / run.step))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*.jsonl")) < 10 * 10_000


@on_ranks(2)
def test_it_has_settings_but_no_secrets_and_is_strict_json(ctx, tmp_path):
    a = record(ctx, tmp_path / "a")
    secrets = {"HF_TOKEN": "hunter2", "NCCL_SECRET": "hunter2", "CUBLAS_WORKSPACE_CONFIG": ":16:8"}
    with (
        mock.patch.dict(os.environ, secrets),
        torch.backends.cudnn.flags(deterministic=bool(ctx.rank)),
    ):
        torch.backends.cuda.matmul.allow_tf32 = True
        try:
            b = record(ctx, tmp_path / "b", overflow)
        finally:
            torch.backends.cuda.matmul.allow_tf32 = False
    found = diff(a, b)
    assert found["settings"]["CUBLAS_WORKSPACE_CONFIG"] == [None, ":16:8"]
    assert found["settings"]["TF32 matmul"] == [False, True]
    assert "cudnn.deterministic: false against true, on rank 1" in found["text"]
    for file in b.rglob("*.jsonl"):
        assert "hunter2" not in (text := file.read_text())
        assert all(json.loads(line, parse_constant=pytest.fail) for line in text.splitlines())


@on_ranks(1)
def test_a_recorded_module_is_pickled_without_lockstep(ctx, tmp_path):
    with recording(tmp_path):
        torch.save(Run(ctx).train().module, file := io.BytesIO())
    assert b"lockstep" not in file.getvalue()
    assert len(torch.load(io.BytesIO(file.getvalue()), weights_only=False).state_dict()) == 6


@on_ranks(2)
def test_all_ranks_must_record_or_none(ctx, tmp_path):
    refusal = pytest.raises(lockstep.LockstepError, match="LOCKSTEP_RECORD is not set on rank 1")
    with recording(tmp_path if ctx.rank == 0 else ""), refusal:
        lockstep.DDP(Net())


@on_ranks(2)
def test_a_folder_that_cannot_be_made_gets_one_notice(ctx, tmp_path):
    (tmp_path / "file").touch()
    with notices() as said:
        record(ctx, tmp_path / "file" / "record")
    assert ["cannot write the record" in text for text in said] == [True] * (ctx.rank == 0)


def fill_the_disk(ctx, folder):
    os.environ["LOCKSTEP_RECORD"] = str(folder)
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    sys.dont_write_bytecode = True  # The limit would leave a broken file in __pycache__.
    with notices() as said:
        run = Run(ctx, "sharded").train(1)
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))
        run.train(60)
        while not run.model._engine.feed.record.has_stopped:
            time.sleep(0.01)
        time.sleep(0.2)
        run.train(62)
    return said, lockstep.assert_synced(run.model)


def record_unbroken(ctx, folder):
    return record(ctx, folder, steps=62, optimizer="sharded")


def test_a_full_disk_gives_one_notice_and_training_goes_on(tmp_path):
    outcomes = run_ranks(fill_the_disk, 2, tmp_path / "full")
    assert all(outcome.ok for outcome in outcomes), outcomes[0].traceback
    (said,) = [text for outcome in outcomes for text in outcome.value[0]]
    assert "File too large. Training goes on." in said
    run_ranks(record_unbroken, 2, tmp_path / "whole")
    found = diff(tmp_path / "whole", tmp_path / "full")
    assert found["step"] is None and 3 < found["equal_steps"]["model-1"][0][1] < 62
    assert "only the first record has steps" in found["text"]


def test_the_writer_keeps_the_order_and_never_blocks_training(tmp_path):
    arrived, errors = [], []
    lines_ = writer.Writer((tmp_path / "file").open("xb", buffering=0), False, errors.append)
    lines_.put(lambda: {"n": 1})
    lines_.put(lambda: {"n": 2}, lambda: bool(arrived))
    lines_.put(lambda: {"n": 3})
    while not (tmp_path / "file").read_text():
        time.sleep(0.01)
    assert (tmp_path / "file").read_text() == '{"n":1}\n'
    arrived.append(True)
    while (tmp_path / "file").read_text().count("\n") < 3:
        time.sleep(0.01)
    assert (tmp_path / "file").read_text().split() == ['{"n":1}', '{"n":2}', '{"n":3}']
    for _ in range(20_000):
        lines_.put(dict, lambda: len(arrived) > 1)
    arrived.append(True)
    assert errors == ["the disk does not keep up"]


@on_ranks(2, device="cuda")
def test_a_recorded_step_never_waits_for_the_gpu(ctx, tmp_path):
    with recording(tmp_path):
        run = Run(ctx, "sharded").train(4)
        x = sample(0, ctx.rank, ctx.device)
        torch.cuda.synchronize()
        dist.barrier()
        torch.cuda._sleep(4_000_000_000)
        asleep = torch.cuda.current_stream().record_event()
        run.forward_backward(x)
        run.optimizer.step()
        run.model.stats()
        assert not asleep.query()
    assert len(lines(tmp_path, "step", ctx.rank)) == 5


@on_ranks(1, device=DEVICES)
def test_a_late_writer_has_the_values_of_each_step(ctx, tmp_path):
    with recording(tmp_path), mock.patch.object(writer._Entry, "is_ready", return_value=False):
        run = Run(ctx)
        rate, betas = torch.tensor(1.0, device=ctx.device), [0.5, 0.9]
        run.optimizer = torch.optim.SGD([{"params": run.module.parameters(), "b": betas}], rate)

        def change(run):
            rate.fill_(2**-run.step)
            betas[0] = run.step

        run.train(3, change)
    changed = [(line["changed"]["lr"], line["changed"]["b"]) for line in lines(tmp_path, "update")]
    assert changed == [([2**-step], [[step, 0.9]]) for step in (1, 2, 3)]


def test_only_hyperparameters_that_changed_are_written():
    def values(*rates, **more):
        return [{"class": "SGD"}, *({"lr": lr, "x": float("nan"), **more} for lr in rates)]

    first = {"class": ["SGD"], "lr": [1, 2], "x": ["nan"], "fused": [None]}
    assert changes([], values(1, 2, fused=None)) == first
    assert changes(values(1, 2), values(1, 2)) == changes(values(1), values(1, 1)) == {}
    assert changes(values(1, 2, old=3), values(2, 2)) == {"lr": [2], "old": None}
    assert changes(values(1, 2), values(1)) == {"lr": [1]}


@on_ranks(1)
def test_the_loss_scale_of_compiled_code_and_after_a_scaler_is_put_away(ctx, tmp_path):
    with recording(tmp_path):
        run, scaler = Run(ctx), torch.amp.GradScaler("cpu", 8.0)
        scaled = torch.compile(lambda x: scaler.scale(run.model(x)), backend="eager")
        for step in range(3):
            (scaled if step < 2 else run.model)(sample(step, 0)).backward()
    assert [line.get("loss_scale") for line in lines(tmp_path, "step")] == [8, 8, None]
