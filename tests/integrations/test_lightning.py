"""What is particular to Lightning."""

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import lockstep
from lockstep.testing import on_ranks


@on_ranks(2)
def test_manual_optimization_with_two_optimizers(ctx, tmp_path):
    from trainer_runs import ManualLit, Run, assert_same, with_lightning

    runs = [Run(ctx.device, tmp_path / str(ours), ours, epochs=1) for ours in (True, False)]
    for run in runs:
        # Only torch's DDP needs to be told that half the parameters sit out each backward.
        with_lightning(run, ManualLit, find_unused_parameters=not run.ours)
    assert_same(*runs)


@on_ranks(2)
def test_bf16_true_keeps_all_32_bits_from_the_start_and_through_a_checkpoint(ctx, tmp_path):
    from trainer_runs import tiny_gpt, train

    def masters(run):
        state = torch.load(run.checkpoint)["optimizer_states"][0]["state"]
        return [state[index]["master"] for index in range(len(state))]

    def run(name, **settings):
        return train("lightning", ctx, tmp_path / name, precision="bf16-true", **settings)

    exact = {"rtol": 0, "atol": 0}
    torch.testing.assert_close(masters(run("none", epochs=0)), [*tiny_gpt().parameters()], **exact)
    resumed = run("resumed", resume=run("half", epochs=1).checkpoint)
    assert resumed.dtypes == {torch.bfloat16}
    torch.testing.assert_close(masters(resumed), masters(run("whole")), **exact)


@on_ranks(2)
def test_the_last_step_is_checked_without_a_checkpoint(ctx, tmp_path):
    from trainer_runs import Run, with_lightning

    run = Run(ctx.device, tmp_path, epochs=1)
    trainer = with_lightning(run)
    trainer.fit_loop.max_epochs, run.spoil_at = 2, 6
    with pytest.raises(lockstep.DivergenceError):
        trainer.fit(trainer.lightning_module, trainer.train_dataloader)
    assert trainer.global_step == 6


@on_ranks(2)
def test_a_checkpoint_after_fit_is_checked(ctx, tmp_path):
    from trainer_runs import Run, with_lightning

    run = Run(ctx.device, tmp_path, epochs=1)
    trainer = with_lightning(run)
    run.model.double()  # Like the move off a GPU when fit() ends, it needs the gradients gone.
    run.model.lm_head.weight.data += ctx.rank
    with pytest.raises(lockstep.DivergenceError):
        trainer.save_checkpoint(tmp_path / "spoilt.ckpt")
    assert not (tmp_path / "spoilt.ckpt").exists()


@on_ranks(2)
def test_a_comm_hook_runs_and_post_local_sgd_is_refused(ctx, tmp_path):
    from trainer_runs import EPOCH_STEPS, LockstepStrategy, Run, with_lightning

    def hook(calls, bucket):
        calls.append(bucket.index())
        return allreduce_hook(None, bucket)

    calls = []
    with_lightning(Run(ctx.device, tmp_path, epochs=1), ddp_comm_hook=hook, ddp_comm_state=calls)
    assert calls.count(0) == EPOCH_STEPS  # Once a step: accumulation does not sync.
    with pytest.raises(ValueError, match="model_averaging_period"):
        LockstepStrategy(model_averaging_period=4)
