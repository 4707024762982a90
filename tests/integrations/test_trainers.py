"""What every trainer promises, against the same trainer on stock DDP and AdamW."""

import pytest
import torch

import lockstep
from lockstep.testing import on_ranks
from lockstep.testing.ranks import Grid

each_trainer = pytest.mark.parametrize("trainer", ["transformers", "accelerate", "lightning"])
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# A last-bit difference in an fp32 weight can move its half-precision copy by one place.
TOLERANCES = {"fp32": 1e-5, "bf16": 2e-3, "fp16": 3e-4}


def check_against_stock(ctx, folder, trainer, precision):
    from trainer_runs import assert_same, train

    stock = train(trainer, ctx, folder / "stock", precision=precision, ours=False)
    ours = train(trainer, ctx, folder / "ours", precision=precision)
    assert isinstance(ours.wrapper, lockstep.DDP)
    assert not isinstance(stock.wrapper, lockstep.DDP)
    assert isinstance(ours.optimizer, lockstep.optim.DistributedFusedAdam)
    assert ours.dtypes == {DTYPES[precision]}
    assert_same(ours, stock, TOLERANCES[precision])
    assert ours.optimizer.param_groups[0]["lr"] == stock.optimizer.param_groups[0]["lr"]
    if precision == "fp16":
        assert ours.scaler.get_scale() == stock.scaler.get_scale() == 512
    return ours


@each_trainer
@pytest.mark.parametrize("precision", DTYPES)
@on_ranks(2)
def test_it_trains_as_on_stock_ddp_and_adamw(ctx, tmp_path, trainer, precision):
    check_against_stock(ctx, tmp_path, trainer, precision)


@pytest.mark.parametrize("trainer", ["accelerate", "lightning"])
@pytest.mark.parametrize(("algorithm", "tolerance"), [("muon", 3e-4), ("rmsprop", 1e-5)])
@on_ranks(2)
def test_other_sharded_optimizers_train_and_resume(ctx, tmp_path, trainer, algorithm, tolerance):
    from trainer_runs import train

    stock = train(trainer, ctx, tmp_path / "stock", algorithm=algorithm, ours=False)
    half = train(trainer, ctx, tmp_path / "half", algorithm=algorithm, epochs=1)
    for ours in (True, False):
        settings = {"algorithm": algorithm, "resume": str(half.checkpoint), "ours": ours}
        run = train(trainer, ctx, tmp_path / str(ours), **settings)
        assert type(run.optimizer).__module__.startswith("lockstep") == ours
        torch.testing.assert_close(run.weights, stock.weights, rtol=0, atol=tolerance)


@each_trainer
@pytest.mark.parametrize("step", [1, 3], ids=["early", "after the last step"])
@on_ranks(2)
def test_the_guard_fires_and_nothing_is_saved(ctx, tmp_path, trainer, step):
    from trainer_runs import train

    with pytest.raises(lockstep.DivergenceError) as caught:
        train(trainer, ctx, tmp_path, epochs=1, spoil_at=step)
    (name,) = caught.value.tensors
    assert name.endswith("transformer.ln_f.bias")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@each_trainer
@on_ranks(2)
def test_on_divergence_reaches_the_wrapper(ctx, tmp_path, trainer):
    from trainer_runs import train

    run = train(trainer, ctx, tmp_path, epochs=1, spoil_at=3, options={"on_divergence": "off"})
    assert run.checkpoint.exists()
    with pytest.raises(ValueError, match="on_divergence"):
        train(trainer, ctx, tmp_path, options={"on_divergence": "ignore"})


@on_ranks(2)
def save_halfway(ctx, folder, trainer):
    """Leave a checkpoint from each side after one epoch, and the stock weights after two."""
    from trainer_runs import train

    halves = {
        side: str(train(trainer, ctx, folder / side, epochs=1, ours=side == "ours").checkpoint)
        for side in ("ours", "stock")
    }
    whole = train(trainer, ctx, folder / "whole", ours=False)
    if ctx.rank == 0:
        torch.save(halves | {"weights": whole.weights}, folder / "saved.pt")


@pytest.fixture(scope="module", params=["transformers", "accelerate", "lightning"])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    save_halfway(ctx=Grid(2), folder=folder, trainer=request.param)
    return {"trainer": request.param, **torch.load(folder / "saved.pt")}


def check_resumes(ctx, folder, saved, source="ours", ours=True):
    from trainer_runs import ACCUMULATION, EPOCH_STEPS, train

    run = train(saved["trainer"], ctx, folder, resume=saved[source], ours=ours)
    assert len(run.losses) == EPOCH_STEPS * ACCUMULATION
    torch.testing.assert_close(run.weights, saved["weights"], rtol=1e-5, atol=1e-5)


@on_ranks(3)
def test_two_ranks_save_and_three_resume(ctx, tmp_path, saved):
    check_resumes(ctx, tmp_path, saved)


@on_ranks(2)
def test_two_ranks_save_and_a_plain_process_resumes_with_or_without_lockstep(ctx, tmp_path, saved):
    from trainer_runs import leave_the_job

    rank = ctx.rank
    leave_the_job()
    check_resumes(ctx, tmp_path / str(rank), saved, ours=rank == 0)


@on_ranks(2)
def test_the_stock_trainers_checkpoint_resumes(ctx, tmp_path, saved):
    check_resumes(ctx, tmp_path, saved, source="stock")


@each_trainer
@on_ranks(2, device="cuda", timeout=240)
def test_on_gpus(ctx, tmp_path, trainer):
    from trainer_runs import train

    whole = check_against_stock(ctx, tmp_path / "fp32", trainer, "fp32")
    half = train(trainer, ctx, tmp_path / "half", epochs=1)
    saved = {"trainer": trainer, "ours": half.checkpoint, "weights": whole.weights}
    check_resumes(ctx, tmp_path / "resumed", saved)
    for precision in ("bf16", "fp16"):
        check_against_stock(ctx, tmp_path / precision, trainer, precision)
    with pytest.raises(lockstep.DivergenceError):
        train(trainer, ctx, tmp_path / "spoilt", epochs=1, spoil_at=3)


@each_trainer
@on_ranks(2)
def test_a_resumed_run_has_the_record_of_an_unbroken_one(ctx, tmp_path, trainer):
    from record.recorded import diff, lines, recording
    from trainer_runs import train

    def run(name, **settings):
        with recording(tmp_path / f"{name}.record"):
            return train(trainer, ctx, tmp_path / name, precision="fp16", **settings)

    run("whole")
    run("broken", resume=str(run("broken", epochs=1).checkpoint))
    first = lines(tmp_path / "whole.record", "step")
    assert [line["loss_scale"] for line in first] == [1024] * 2 + [512] * 4
    assert "input_ids" in " ".join(first[0]["inputs"])
    # The overflow that is planted in each start's second step makes the only difference.
    found = diff(tmp_path / "whole.record", tmp_path / "broken.record")
    assert (found["step"], found["kind"], found["ranks"]) == (5, "gradients", [1])
