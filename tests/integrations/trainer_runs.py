"""One small training run, through each trainer, on lockstep or on stock DDP and AdamW.

Only the ranks import this: the trainers take seconds to load. A step sees the same 12 samples on
any number of ranks.
"""

import functools
import gc
import os
from dataclasses import dataclass, field
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState, GradientState
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment, TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

from lockstep.integrations.accelerate import Accelerator
from lockstep.integrations.lightning import LockstepStrategy
from lockstep.integrations.transformers import Trainer
from lockstep.optim import DistributedFusedAdam, DistributedMuon, ShardedOptimizer

gc.freeze()  # Later tests reuse these processes, which collect after each.

STEP_SAMPLES, ACCUMULATION, EPOCH_STEPS, MAX_NORM = 12, 2, 3, 0.05
# With a small eps, Adam would hide a gradient that is wrongly scaled or clipped.
ADAM = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1}
TOKENS = torch.randint(16, (STEP_SAMPLES * EPOCH_STEPS, 8), generator=torch.manual_seed(1))
DATA = [{"input_ids": row, "labels": row} for row in TOKENS]


def tiny_gpt(vocabulary=61):
    torch.manual_seed(0)
    sizes = {"vocab_size": vocabulary, "n_positions": 16, "n_embd": 16, "n_layer": 1, "n_head": 2}
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    config = transformers.GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0)
    return transformers.GPT2LMHeadModel(config)


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def leave_the_job():
    """Go on as a program that no launcher started."""
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        del os.environ[name]


@dataclass
class Run:
    """What to run, and then what happened."""

    device: torch.device
    folder: Path
    ours: bool = True
    precision: str = "fp32"
    algorithm: str = "adam"  # Where the program builds the optimizer.
    epochs: int = 2
    resume: Path | None = None
    spoil_at: int | None = None  # The step after which rank 1 edits a weight.
    options: dict = field(default_factory=dict)  # For lockstep's class.

    losses: list = field(default_factory=list)
    norms: list = field(default_factory=list)
    dtypes: set = field(default_factory=set)
    checkpoint: Path | None = None
    wrapper: object = None
    optimizer: object = None
    scaler: object = None

    def __post_init__(self):
        forget_accelerators()
        self.rank, self.size = (dist.get_rank(), dist.get_world_size()) if launched() else (0, 1)
        self.batch_size = STEP_SAMPLES // ACCUMULATION // self.size
        self.cpu = self.device.type == "cpu"
        os.environ["OMP_NUM_THREADS"] = "1"  # Or Lightning would give each rank all the cores.
        if launched():  # The trainers take it for the number of the GPU, which ranks may share.
            os.environ["LOCAL_RANK"] = str(self.device.index or 0)
        self.model = tiny_gpt()
        self.model.lm_head.register_forward_hook(self._on_logits)
        self.model.register_forward_hook(self._on_loss)

    def _on_logits(self, module, inputs, logits):
        self.dtypes.add(logits.dtype)
        if self.precision == "fp16" and self.rank == 1 and len(self.losses) == 2:
            logits.register_hook(lambda grad: grad * torch.inf)  # An overflow on one rank.

    def _on_loss(self, module, inputs, output):
        self.losses.append(output.loss.item())

    def after_step(self, step):
        if step == self.spoil_at and self.rank == 1:
            self.model.transformer.ln_f.bias.data[3] += 1

    def make_optimizer(self, params):
        if self.algorithm == "muon":
            # One step of the iteration magnifies the last bits less than five.
            matrices = [param for param in params if param.dim() == 2]
            return (DistributedMuon if self.ours else torch.optim.Muon)(matrices, 0.01, ns_steps=1)
        if self.algorithm == "rmsprop":
            sharded = functools.partial(ShardedOptimizer, optimizer_class=torch.optim.RMSprop)
            return (sharded if self.ours else torch.optim.RMSprop)(params, **ADAM)
        return (DistributedFusedAdam if self.ours else torch.optim.AdamW)(params, **ADAM)

    def use_fp16(self, accelerator):
        """Scale losses also on a CPU, where accelerate would not."""
        if self.precision == "fp16":
            accelerator.native_amp = True
            accelerator.scaler = self.scaler = torch.amp.GradScaler(self.device.type, 1024.0)

    @property
    def weights(self):
        return {name: value.detach().cpu() for name, value in self.model.state_dict().items()}


def launched():
    return dist.is_initialized()


def schedule(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.9)


def hf_trainer(run, kind=None, kind_of_arguments=transformers.TrainingArguments, **overrides):
    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            run.after_step(state.global_step)
            control.should_training_stop |= state.global_step == run.epochs * EPOCH_STEPS

    settings = {
        "use_cpu": run.cpu,
        "num_train_epochs": 2,
        "per_device_train_batch_size": run.batch_size,
        "gradient_accumulation_steps": ACCUMULATION,
        "learning_rate": ADAM["lr"],
        "adam_epsilon": ADAM["eps"],
        "weight_decay": ADAM["weight_decay"],
        "max_grad_norm": MAX_NORM,
        "bf16": run.precision == "bf16",
        "fp16": run.precision == "fp16",
        # The default, fused AdamW, lets the schedule advance over a step that overflowed.
        "optim": "adamw_torch" if run.precision == "fp16" else "adamw_torch_fused",
        "logging_steps": 1,
        "save_steps": EPOCH_STEPS,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    arguments = kind_of_arguments(str(run.folder), **settings | overrides)
    kind = kind or (Trainer if run.ours else transformers.Trainer)
    data = {"train_dataset": DATA, "eval_dataset": DATA}
    trainer = kind(run.model, arguments, **data, callbacks=[Watch], **run.options)
    run.use_fp16(trainer.accelerator)
    return trainer


def with_transformers(run, **overrides):
    trainer = hf_trainer(run, **overrides)
    run.checkpoint = run.folder / f"checkpoint-{run.epochs * EPOCH_STEPS}"
    trainer.train(run.resume and str(run.resume))
    run.norms = [line["grad_norm"] for line in trainer.state.log_history if "grad_norm" in line]
    run.wrapper, run.optimizer = trainer.model_wrapped, trainer.optimizer.optimizer
    return trainer


def with_accelerate(run, **options):
    accelerator = (Accelerator if run.ours else accelerate.Accelerator)(
        cpu=run.cpu,
        mixed_precision="no" if run.precision == "fp32" else run.precision,
        gradient_accumulation_steps=ACCUMULATION,
        step_scheduler_with_optimizer=False,
        **run.options | options,
    )
    run.use_fp16(accelerator)
    run.optimizer = run.make_optimizer(run.model.parameters())  # Before the model is on its device.
    run.wrapper, optimizer, loader, scheduler = accelerator.prepare(
        run.model, run.optimizer, DataLoader(DATA, run.batch_size), schedule(run.optimizer)
    )
    if run.resume:
        accelerator.load_state(run.resume)
    for _ in range(bool(run.resume), run.epochs):
        for batch in loader:
            with accelerator.accumulate(run.wrapper):
                accelerator.backward(run.wrapper(**batch).loss)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(run.wrapper.parameters(), MAX_NORM)
                    run.norms.append(norm.item())
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                if not accelerator.optimizer_step_was_skipped:
                    scheduler.step()
                run.after_step(len(run.norms))
    run.checkpoint = run.folder / "state"
    accelerator.save_state(run.checkpoint)
    return accelerator


class Lit(lightning.LightningModule):
    def __init__(self, run):
        super().__init__()
        self.run, self.gpt = run, run.model.train()

    def training_step(self, batch, index):
        return self.gpt(**batch).loss

    def configure_optimizers(self):
        self.run.wrapper = self.trainer.strategy.model
        optimizer = self.run.optimizer = self.run.make_optimizer(self.parameters())
        return [optimizer], [{"scheduler": schedule(optimizer), "interval": "step"}]

    def clip_gradients(self, optimizer, *args, **kwargs):
        grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
        self.run.norms.append(torch.nn.utils.get_total_norm(grads).item())
        super().clip_gradients(optimizer, *args, **kwargs)

    def on_train_batch_end(self, outputs, batch, index):
        if (index + 1) % ACCUMULATION == 0:
            self.run.after_step(self.global_step)


class ManualLit(Lit):
    """Two optimizers that take turns, as in a GAN. Each adds a local backward to a synced one."""

    def __init__(self, run):
        super().__init__(run)
        self.automatic_optimization = False

    def training_step(self, batch, index):
        for optimizer in self.optimizers():
            for sync, rows in ((False, slice(1)), (True, slice(1, None))):
                with optimizer.toggle_model(sync_grad=sync):
                    self.manual_backward(self.gpt(**{k: v[rows] for k, v in batch.items()}).loss)
            self.clip_gradients(optimizer, MAX_NORM, "norm")
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        params = list(self.parameters())
        return [self.run.make_optimizer(params[::2]), self.run.make_optimizer(params[1::2])]


def with_lightning(run, module=Lit, cluster=TorchElasticEnvironment, **strategy_options):
    strategy = (LockstepStrategy if run.ours else DDPStrategy)(**run.options | strategy_options)
    plugins = [cluster() if launched() else LightningEnvironment()]
    if launched():
        os.environ["LOCAL_RANK"] = "0"  # Each rank is a node, with one entry in `devices`.
    settings = {}
    if run.precision == "fp16":  # As a plugin, because on a CPU "16-mixed" turns into bf16.
        run.scaler = torch.amp.GradScaler(run.device.type, 1024.0)
        plugins.append(MixedPrecision("16-mixed", run.device.type, run.scaler))
    else:
        settings["precision"] = {"fp32": 32, "bf16": "bf16-mixed"}.get(run.precision, run.precision)
    if module is Lit:
        settings |= {"accumulate_grad_batches": ACCUMULATION, "gradient_clip_val": MAX_NORM}
    trainer = lightning.Trainer(
        strategy=strategy,
        accelerator=run.device.type,
        devices=1 if run.cpu else [run.device.index],
        num_nodes=run.size,
        plugins=plugins,
        max_epochs=run.epochs,
        default_root_dir=run.folder,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )
    run.checkpoint = run.folder / "last.ckpt"
    trainer.fit(module(run), DataLoader(DATA, run.batch_size), ckpt_path=run.resume)
    trainer.save_checkpoint(run.checkpoint)
    return trainer


def train(trainer, ctx, folder, **settings):
    run = Run(ctx.device, folder, **settings)
    drivers = {
        "transformers": with_transformers,
        "accelerate": with_accelerate,
        "lightning": with_lightning,
    }
    drivers[trainer](run)
    if launched():
        dist.barrier()  # The first rank has finished writing.
    return run


def assert_same(ours, stock, tolerance=1e-5):
    """Losses, gradient norms and weights agree, and every step was clipped."""
    close = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(ours.losses, stock.losses, **close)
    norms = torch.tensor([ours.norms, stock.norms]).nan_to_num(torch.inf, torch.inf)
    torch.testing.assert_close(*norms, rtol=10 * tolerance, atol=0)
    assert norms.min() > 2 * MAX_NORM
    torch.testing.assert_close(ours.weights, stock.weights, **close)
