"""Hugging Face's `Trainer`, on lockstep."""

import functools
import signal
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP
from torch.optim import Optimizer

from lockstep._attributes import replaced
from lockstep._signals import Deferred
from lockstep.capturing.function import Captured
from lockstep.ddp.wrapper import DDP
from lockstep.errors import notice
from lockstep.integrations._common import needing, on_any_rank, sharded, verify
from lockstep.optim import DistributedFusedAdam, ShardedOptimizer
from lockstep.params.protocols import Sharded

with needing("transformers"):
    import transformers
    from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME
    from transformers.trainer_jit_checkpoint import JITCheckpointCallback

    from lockstep.integrations.accelerate import Accelerator

__all__ = ["Trainer"]


class _SaveTogether(transformers.TrainerCallback):
    """Takes the place of transformers' callback for SIGTERM, which saves on each rank by itself."""

    def __init__(self, theirs: Any) -> None:
        self._theirs, self._manager = theirs, theirs.jit_manager

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if not on_any_rank(
            self._manager.is_checkpoint_requested, f"the end of step {state.global_step}"
        ):
            return
        control.should_save, control.should_training_stop = False, True
        if args.should_save:  # Only one rank may keep the file that marks it as incomplete.
            self._manager.execute_jit_checkpoint()
        else:
            self._manager.is_checkpoint_requested = False
            self._manager.trainer._save_checkpoint(self._manager.trainer.model, trial=None)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._theirs.on_train_end(*args, **kwargs)


class Trainer(transformers.Trainer):
    """Trains with `lockstep.DDP`, and with its optimizer sharded.

    For another trainer, inherit from both: `class Mine(Trainer, Seq2SeqTrainer)`.

    Args:
        shard_optimizer: Whether to shard the optimizer that `args.optim` names: AdamW becomes a
            `DistributedFusedAdam`, and any other a `ShardedOptimizer`. One given as `optimizers`
            or `optimizer_cls_and_kwargs` is used as it is.
        on_divergence: As for `lockstep.DDP`.
        capture: Whether to run each forward and backward through `lockstep.capture`.

    The other arguments are those of Hugging Face's class.
    """

    optimizer: Any

    def __init__(
        self,
        *args: Any,
        shard_optimizer: bool = True,
        on_divergence: str = "raise",
        capture: bool = False,
        **kwargs: Any,
    ) -> None:
        self._shard_optimizer = shard_optimizer
        self._on_divergence = on_divergence
        self._captured = Captured(self._forward_backward) if capture else None
        super().__init__(*args, **kwargs)
        self._on_sigterm = self.pop_callback(JITCheckpointCallback)
        if self._on_sigterm is not None:
            self.add_callback(_SaveTogether(self._on_sigterm))

    def train(self, *args: Any, **kwargs: Any) -> Any:
        """As in transformers."""
        if self._on_sigterm is None:
            return super().train(*args, **kwargs)
        if not callable(signal.getsignal(signal.SIGTERM)):  # An earlier train() has removed it.
            self._on_sigterm.jit_manager.setup_signal_handler()
        with Deferred((signal.SIGTERM,)):  # That handler still runs. This spares loader workers.
            return super().train(*args, **kwargs)

    @property
    def replays(self) -> int:
        """How many training steps were replayed from a CUDA graph."""
        return 0 if self._captured is None else self._captured.replays

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Run the forward and the backward of one batch."""
        if self._captured is None:
            return super().training_step(model, *args, **kwargs)
        # Hugging Face's step begins with these, which change what a graph would bake in.
        model.train()
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        return self._captured(model, *args, **kwargs)

    def _forward_backward(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        return super().training_step(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """Build the accelerator, through which the model is wrapped."""
        if self.args.n_gpu > 1 and not getattr(self.model, "hf_device_map", None):
            raise ValueError(
                f"this process sees {self.args.n_gpu} GPUs, so Trainer would use nn.DataParallel. "
                f"Start it with `lockstep run -n {self.args.n_gpu}`, or set CUDA_VISIBLE_DEVICES."
            )
        super().create_accelerator_and_postprocess()
        Accelerator._adopt(self.accelerator, self._on_divergence)

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Optimizer:
        """Build the optimizer, with Hugging Face's parameter groups."""
        if self.optimizer is not None or self.optimizer_cls_and_kwargs or not self._shard_optimizer:
            return super().create_optimizer(*args, **kwargs)
        # A subclass may have overridden this.
        kind, options = self.get_optimizer_cls_and_kwargs(self.args, self.model)
        if kind is torch.optim.AdamW and not options.get("amsgrad"):
            kind, options = DistributedFusedAdam, self._adam_options(options)
        elif not (isinstance(kind, type) and issubclass(kind, Optimizer)):
            raise self._cannot_shard("It is built by a factory.")
        elif {"model", "optimizer_dict"} & options.keys():
            raise self._cannot_shard("It steps during backward.")
        with replaced(self, "optimizer_cls_and_kwargs", (kind, options)):
            optimizer = super().create_optimizer(*args, **kwargs)
        if not issubclass(kind, Sharded):
            self.optimizer = None
            try:
                optimizer = ShardedOptimizer(
                    optimizer.param_groups, functools.partial(kind, **options)
                )
            except ValueError as error:
                raise self._cannot_shard(str(error)) from error
        self.optimizer = optimizer
        return optimizer

    def _adam_options(self, options: dict[str, Any]) -> dict[str, Any]:
        if self.args.optim_args:
            raise ValueError(
                f"optim_args={self.args.optim_args!r} would have no effect on AdamW. Set "
                "adam_beta1, adam_beta2, adam_epsilon and weight_decay instead."
            )
        options = {key: value for key, value in options.items() if key not in ("fused", "foreach")}
        return {"weight_decay": 0.01, **options}  # AdamW's default, for a group that has none.

    def _cannot_shard(self, reason: str) -> ValueError:
        name = getattr(self.args.optim, "value", self.args.optim)
        return ValueError(
            f"lockstep cannot shard optim={name!r}. Pass shard_optimizer=False to keep its whole "
            f"state on every rank. {reason}"
        )

    def _wrap_model(self, model: nn.Module, training: bool = True, **kwargs: Any) -> nn.Module:
        # Trainer prepares only `self.model`. Anything else would miss autocast or the wrapper.
        if training and model is not self.model:
            uncompiled = getattr(model, "_orig_mod", model)
            if not isinstance(uncompiled, TorchDDP):
                # Compiled by an earlier evaluate(), or by a train() on one rank.
                model = self.model if self.accelerator.use_distributed else model
            elif not (isinstance(uncompiled, DDP) and hasattr(model, "_is_accelerate_prepared")):
                raise ValueError(
                    "`model_wrapped` was set by hand, so Trainer would skip mixed precision. "
                    "Leave it alone: this trainer wraps the model itself."
                )
        return super()._wrap_model(model, training, **kwargs)

    def _verify(self, what: str) -> None:
        verify(what, [self.model], [self.optimizer])

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        self._verify("the end of train()")
        return super()._finalize_training(*args, **kwargs)

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        self._verify("a checkpoint")
        super()._save_checkpoint(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        # Every rank comes here, but only those that write ask for the state.
        for optimizer in sharded([self.optimizer]):
            optimizer.consolidate_state_dict(to=None if self.args.save_on_each_node else 0)
        super()._save_optimizer_and_scheduler(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        optimizer, scheduler = Path(checkpoint, OPTIMIZER_NAME), Path(checkpoint, SCHEDULER_NAME)
        if not (optimizer.is_file() and scheduler.is_file()):
            notice(
                f"{checkpoint} lacks {OPTIMIZER_NAME} or {SCHEDULER_NAME}. Unless it holds their "
                "state in another form, the optimizer and the schedule start afresh."
            )
        elif sharded([self.optimizer]):
            # Trainer would put the whole state on every GPU. Mapped, a rank reads only its shard.
            state = torch.load(optimizer, map_location="cpu", weights_only=True, mmap=True)
            self.optimizer.load_state_dict(state)
            self.lr_scheduler.load_state_dict(torch.load(scheduler, weights_only=True))
            return
        super()._load_optimizer_and_scheduler(checkpoint)
