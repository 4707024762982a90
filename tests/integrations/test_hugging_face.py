"""What is particular to Hugging Face's Trainer and to accelerate."""

import importlib
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import lockstep
from lockstep.optim import DistributedFusedAdam
from lockstep.testing import on_ranks


@on_ranks(2)
def test_saved_models_hold_every_weight(ctx, tmp_path):
    """Sharded weights lie in flat buffers, which savers must not take for tied weights."""
    from safetensors.torch import load_model
    from trainer_runs import Run, tiny_gpt, with_transformers

    run = Run(ctx.device, tmp_path, epochs=1)
    trainer = with_transformers(run)
    if ctx.rank == 0:  # Not a collective.
        trainer.save_model(tmp_path / "trainer")
    trainer.accelerator.save_model(run.wrapper, tmp_path / "accelerate")
    dist.barrier()
    copies = [type(run.model).from_pretrained(f) for f in (tmp_path / "trainer", run.checkpoint)]
    copies.append(tiny_gpt())
    load_model(copies[-1], tmp_path / "accelerate" / "model.safetensors")
    for copy in copies:
        torch.testing.assert_close(copy.state_dict(), run.weights, rtol=0, atol=0)
        assert copy.lm_head.weight is copy.transformer.wte.weight


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_grad_norm": 0.0},
        {"gradient_checkpointing": True},
        {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True},
        {"auto_find_batch_size": True, "ddp_bucket_cap_mb": 0.001},
    ],
    ids=lambda arguments: next(iter(arguments)),
)
@on_ranks(2)
def test_training_arguments_mean_the_same(ctx, tmp_path, arguments):
    from trainer_runs import Run, assert_same, with_transformers

    runs = [Run(ctx.device, tmp_path / str(ours), ours) for ours in (True, False)]
    for run in runs:
        with_transformers(run, **arguments)
    assert_same(*runs)


@on_ranks(2)
def test_the_last_step_is_checked_without_a_checkpoint(ctx, tmp_path):
    from trainer_runs import Run, with_transformers

    with pytest.raises(lockstep.DivergenceError):
        with_transformers(Run(ctx.device, tmp_path, epochs=1, spoil_at=3), save_strategy="no")


@on_ranks(2)
def test_a_subclass_evaluates_first_and_trains_twice(ctx, tmp_path):
    import transformers
    from trainer_runs import Run, hf_trainer

    from lockstep.integrations.transformers import Trainer

    class Both(Trainer, transformers.Seq2SeqTrainer):
        pass

    run = Run(ctx.device, tmp_path, precision="bf16", epochs=1)
    trainer = hf_trainer(run, Both, transformers.Seq2SeqTrainingArguments)
    losses = [trainer.evaluate()["eval_loss"]]
    for _ in range(2):
        trainer.train()
        assert isinstance(trainer.model_wrapped, lockstep.DDP)
        assert trainer.model_wrapped.module is run.model
        losses.append(trainer.evaluate()["eval_loss"])
    assert losses[0] > losses[1] > losses[2]
    assert run.dtypes == {torch.bfloat16}


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({"optim": "sgd"}, {"shard_optimizer": False}),
        ({}, {"optimizer_cls_and_kwargs": (torch.optim.SGD, {"lr": 0.1})}),
    ],
)
@on_ranks(2)
def test_another_optimizer_is_used_as_it_is(ctx, tmp_path, arguments, options):
    from trainer_runs import Run, with_transformers

    run = Run(ctx.device, tmp_path, epochs=1, options=options)
    with_transformers(run, **arguments)
    assert type(run.optimizer) is torch.optim.SGD
    assert isinstance(run.wrapper, lockstep.DDP)


@pytest.mark.parametrize("optim", ["adafactor", "adagrad", "schedule_free_adamw", "adamw_bnb_8bit"])
@on_ranks(2)
def test_other_optims_are_sharded_and_resume(ctx, tmp_path, optim):
    import trainer_runs
    from bitsandbytes.optim import GlobalOptimManager
    from trainer_runs import Run, assert_same, with_transformers

    def train(name, **settings):
        GlobalOptimManager.get_instance().initialize()  # It keeps earlier runs' overrides.
        # An embedding this large would have 8-bit state, but for the trainer's exception.
        with mock.patch.object(trainer_runs.tiny_gpt, "__defaults__", (300,)):
            run = Run(ctx.device, tmp_path / name, **settings)
        # Part of its gradient is rounding error alone, which these optimizers would scale up.
        run.model.transformer.h[0].attn.c_attn.bias.requires_grad_(False)
        with_transformers(run, optim=optim, eval_strategy="steps", eval_steps=2)
        dist.barrier()
        return run

    ours, stock = train("ours"), train("stock", ours=False)
    assert type(ours.optimizer) is lockstep.optim.ShardedOptimizer
    assert_same(ours, stock, 1e-4)
    for source, target in [(ours, False), (stock, True)]:
        resumed = train(str(target), ours=target, resume=source.folder / "checkpoint-3")
        torch.testing.assert_close(resumed.weights, stock.weights, rtol=1e-4, atol=1e-4)


@on_ranks(2)
def test_the_trainer_refuses_by_name(ctx, tmp_path):
    from trainer_runs import Run, hf_trainer

    for arguments, words in [
        ({"optim_args": "amsgrad=True"}, "optim_args"),
        ({"use_cpu": False}, "2 ranks were launched.*use_cpu=True"),
    ]:
        with pytest.raises(ValueError, match=words):
            hf_trainer(Run(ctx.device, tmp_path), **arguments).train()

    class Clips(torch.optim.SGD):
        def step(self):
            torch.nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 1.0)
            super().step()

    for kind, options in [(Clips, {}), (torch.optim.SGD, {"optimizer_dict": {}})]:
        trainer = hf_trainer(Run(ctx.device, tmp_path), optim="sgd")
        trainer.get_optimizer_cls_and_kwargs = mock.Mock(return_value=(kind, options))
        with pytest.raises(ValueError, match=r"optim='sgd'.*shard_optimizer=False"):
            trainer.train()
    trainer = hf_trainer(Run(ctx.device, tmp_path, precision="bf16"))
    trainer.model_wrapped = lockstep.DDP(trainer.model)
    with pytest.raises(ValueError, match="model_wrapped"):
        trainer.train()


@on_ranks(2)
def test_the_accelerator_refuses_by_name(ctx):
    from accelerate.utils import DistributedType
    from trainer_runs import Accelerator, forget_accelerators

    forget_accelerators()
    accelerator = Accelerator(cpu=True)
    with pytest.raises(ValueError, match="torch's DistributedDataParallel"):
        accelerator.prepare(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2)))
    for name, value, words in [
        ("distributed_type", DistributedType.DEEPSPEED, "DEEPSPEED"),
        ("distributed_type", DistributedType.FSDP, "FSDP"),
        ("mixed_precision", "fp8", "fp8"),
        ("parallelism_config", mock.Mock(total_size=2, dp_replicate_size=1), "parallelism_config"),
    ]:  # None of these can start on a CPU.
        with mock.patch.object(Accelerator, name, value), pytest.raises(ValueError, match=words):
            Accelerator._adopt(accelerator, "raise")


@on_ranks(2)
def test_what_the_libraries_skip_in_silence_is_said(ctx, tmp_path):
    from trainer_runs import Run, with_transformers

    first = Run(ctx.device, tmp_path, epochs=1)
    with_transformers(first, save_only_model=True)
    dist.barrier()
    with mock.patch("lockstep.errors.logger") as logger:
        with_transformers(Run(ctx.device, tmp_path, precision="fp16", resume=first.checkpoint))
    assert "ignores fp16 on a CPU" in str(logger.mock_calls)
    assert "lacks optimizer.pt" in str(logger.mock_calls)


@on_ranks(2)
def test_accelerate_passes_on_the_wrappers_options_and_hook(ctx, tmp_path):
    from accelerate import DDPCommunicationHookType, DistributedDataParallelKwargs
    from trainer_runs import Run, with_accelerate

    handler = DistributedDataParallelKwargs(
        broadcast_buffers=False, comm_hook=DDPCommunicationHookType.FP16
    )
    norms = []
    for ours, handlers in [(False, [handler]), (True, []), (True, [handler])]:
        run = Run(ctx.device, tmp_path, ours, epochs=1)
        with_accelerate(run, kwargs_handlers=handlers)
        norms.append(run.norms[0])
    stock, exact, compressed = norms
    assert not run.wrapper.broadcast_buffers
    assert compressed == pytest.approx(stock, rel=1e-6)
    assert compressed != pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize("wrapped", [False, True])
@on_ranks(2)
def test_accelerate_casts_and_compiles_around_one_wrapper(ctx, wrapped):
    from trainer_runs import Accelerator, forget_accelerators

    forget_accelerators()
    accelerator = Accelerator(cpu=True, mixed_precision="bf16", dynamo_backend="eager")
    layer, frozen = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4).requires_grad_(False)
    optimizer = DistributedFusedAdam(layer.parameters())
    model, teacher, optimizer = accelerator.prepare(
        lockstep.DDP(layer) if wrapped else layer, frozen, optimizer
    )
    assert accelerator.prepare(model) is model
    assert isinstance(model._orig_mod, lockstep.DDP)
    assert model._orig_mod.module is layer
    assert teacher._orig_mod is frozen
    output = model(torch.randn(2, 4))
    assert torch.equal(output, output.bfloat16().float())
    accelerator.backward(output.sum())
    optimizer.step()
    lockstep.assert_synced(layer)


@pytest.mark.parametrize("extra", ["accelerate", "lightning", "transformers"])
def test_a_missing_library_names_its_extra(extra, monkeypatch):
    monkeypatch.setitem(sys.modules, extra, None)
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'lockstep-torch\[{extra}\]'"):
        importlib.import_module(f"lockstep.integrations.{extra}")
