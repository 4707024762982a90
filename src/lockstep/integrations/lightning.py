"""A Lightning strategy on lockstep."""

import contextlib
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import PostLocalSGDState
from torch.optim import Optimizer

from lockstep._attributes import replaced, shadowed
from lockstep.ddp.wrapper import DDP
from lockstep.guard.replicas import check_policy
from lockstep.integrations._common import needing, on_any_rank, sharded, verify
from lockstep.params import masters
from lockstep.params.protocols import Fused

with needing("lightning"):
    from lightning.pytorch.overrides.distributed import _register_ddp_comm_hook
    from lightning.pytorch.plugins.environments import SLURMEnvironment
    from lightning.pytorch.strategies import DDPStrategy
    from lightning.pytorch.trainer.states import TrainerFn

__all__ = ["LockstepStrategy"]


class _RequeueTogether:
    """Lightning saves inside its signal handler, wherever in a step each rank happens to be.

    With this, the ranks run that handler before they fetch the first batch of one step.
    """

    def __init__(self, trainer: Any, number: int) -> None:
        self._trainer, self._number, self._requested = trainer, number, False
        self._connector, self._loop = trainer._signal_connector, trainer.fit_loop.epoch_loop

    def installed(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        stack.enter_context(shadowed(self._connector, _slurm_sigusr_handler_fn=self._note))
        stack.enter_context(shadowed(self._loop, advance=self._advance))
        return stack

    def _note(self, number: int, frame: object) -> None:
        self._requested = True

    def _advance(self, *args: Any) -> None:
        done = self._loop.batch_progress.current.completed
        between_steps = done % self._trainer.accumulate_grad_batches == 0
        if between_steps and on_any_rank(self._requested, f"the end of batch {done}"):
            type(self._connector)._slurm_sigusr_handler_fn(self._connector, self._number, None)
            self._requested = False
        type(self._loop).advance(self._loop, *args)


class LockstepStrategy(DDPStrategy):
    """Lightning's `DDPStrategy` with `lockstep.DDP` as the wrapper.

    Optimizers are used as they are: return a sharded one of `lockstep.optim` from
    `configure_optimizers` to shard the state.

    Args:
        on_divergence: As for `lockstep.DDP`.

    The other arguments are those of `DDPStrategy`, which passes those it lacks to the wrapper.
    """

    _requeuing: contextlib.ExitStack | None = None

    def __init__(self, *args: Any, on_divergence: str = "raise", **kwargs: Any) -> None:
        super().__init__(*args, on_divergence=check_policy(on_divergence), **kwargs)
        if self._model_averaging_period or isinstance(self._ddp_comm_state, PostLocalSGDState):
            raise ValueError(
                "lockstep does not support `model_averaging_period` or a PostLocalSGDState: they "
                "let the replicas drift apart. Use DDPStrategy for post-local SGD."
            )

    def setup(self, trainer: Any) -> None:
        """As in Lightning, but lockstep's optimizers get the weights from before a cast."""
        params = []
        halved = self.precision_plugin.precision in ("bf16-true", "16-true")
        if halved and trainer.state.fn == TrainerFn.FITTING:
            params = [p for p in self.lightning_module.parameters() if p.dtype == torch.float32]
        for param in params:
            masters.set_stash(param, param.data)
        super().setup(trainer)
        ours = (optimizer for optimizer in self.optimizers if isinstance(optimizer, Fused))
        stepped = {p for optimizer in ours for g in optimizer.param_groups for p in g["params"]}
        for param in params:
            if param not in stepped:
                masters.set_stash(param, None)
        cluster = self.cluster_environment
        requeues = isinstance(cluster, SLURMEnvironment) and cluster.auto_requeue
        if requeues and trainer.state.fn == TrainerFn.FITTING:
            self._requeuing = _RequeueTogether(trainer, cluster.requeue_signal).installed()

    def _setup_model(self, model: nn.Module) -> DDP:
        return DDP(model, device_ids=self.determine_ddp_device_ids(), **self._ddp_kwargs)

    def _register_ddp_hooks(self) -> None:
        # Lightning would ignore the hook on a CPU.
        _register_ddp_comm_hook(
            self.model, self._ddp_comm_state, self._ddp_comm_hook, self._ddp_comm_wrapper
        )

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        """The whole state on the first rank. A collective."""
        if not (found := sharded([optimizer])):
            return super().optimizer_state(optimizer)
        found[0].consolidate_state_dict(to=0)
        return found[0].state_dict() if self.is_global_zero else {}

    def save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        """Check the replicas, and save as Lightning does. A collective."""
        verify("a checkpoint", [self.lightning_module], self.optimizers)
        super().save_checkpoint(*args, **kwargs)

    def on_train_end(self) -> None:
        """Check the replicas after the last step."""
        verify("the end of fit()", [self.lightning_module], self.optimizers)
        super().on_train_end()

    def teardown(self) -> None:
        """As in Lightning. A sharded optimizer's state follows the weights by itself."""
        if self._requeuing is not None:
            self._requeuing.close()
        for optimizer in sharded(self.optimizers):
            optimizer.zero_grad()  # A sharded gradient cannot go to the host with its weight.
        # Lightning would swap the tensors of `optimizer.state` for copies on the host.
        with replaced(self, "optimizers", [o for o in self.optimizers if not sharded([o])]):
            super().teardown()
