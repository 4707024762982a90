"""accelerate's `Accelerator`, on lockstep."""

from typing import Any

import torch
from torch import nn
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP
from torch.optim import Optimizer

from lockstep._attributes import replaced
from lockstep.comm import environment
from lockstep.ddp.wrapper import DDP
from lockstep.errors import notice
from lockstep.guard.replicas import check_policy
from lockstep.integrations._common import needing, sharded, verify

with needing("accelerate"):
    import accelerate
    from accelerate.utils import DistributedType, DynamoBackend, compile_regions

__all__ = ["Accelerator"]

_SUPPORTED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


class Accelerator(accelerate.Accelerator):
    """Prepares models with `lockstep.DDP`, and saves and loads a sharded optimizer whole.

    Optimizers are used as they are: pass a sharded one of `lockstep.optim` to shard the state.

    Args:
        on_divergence: As for `lockstep.DDP`.

    The other arguments are those of accelerate's class.
    """

    def __init__(self, *args: Any, on_divergence: str = "raise", **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._configure(on_divergence)

    @classmethod
    def _adopt(cls, stock: Any, on_divergence: str) -> None:
        """Make one of ours out of an accelerator that a library has built."""
        stock.__class__ = cls
        stock._configure(on_divergence)

    def _configure(self, on_divergence: str) -> None:
        self._on_divergence = check_policy(on_divergence)
        if self.distributed_type not in _SUPPORTED:
            raise ValueError(
                f"lockstep cannot run under {self.distributed_type.value}: it does the data "
                "parallelism itself, on CPUs and CUDA GPUs. Take that out of the configuration."
            )
        config = self.parallelism_config
        if config is not None and config.total_size > config.dp_replicate_size:
            raise ValueError(
                "lockstep cannot honour a `parallelism_config` that splits the model or the "
                "sequence. Leave it out."
            )
        if self.mixed_precision == "fp8":
            raise ValueError("lockstep does not support mixed_precision='fp8'. Use 'bf16'.")
        if (launched := environment.world_size()) > self.num_processes:
            raise ValueError(
                f"{launched} ranks were launched, but accelerate would let each train alone. "
                "Without GPUs, pass cpu=True to Accelerator, or use_cpu=True to TrainingArguments. "
                "Under srun or mpirun, call lockstep.init() first."
            )
        if self.mixed_precision == "fp16" and not self.native_amp:
            notice("accelerate ignores fp16 on a CPU, and computes in fp32. bf16 works there.")

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> nn.Module:
        """Place `model`, apply autocast, wrap it in `lockstep.DDP`, and compile it if asked."""
        uncompiled = getattr(model, "_orig_mod", model)
        if isinstance(uncompiled, DDP):
            bare = uncompiled.module
            if not getattr(model, "_is_accelerate_prepared", False):
                self._place_and_cast(bare, device_placement)
                model = self._compiled(model)
        elif isinstance(uncompiled, TorchDDP):
            raise ValueError(
                "the model is already in torch's DistributedDataParallel. Pass it without that "
                "wrapper, and its options as DistributedDataParallelKwargs."
            )
        elif evaluation_mode or not self.use_distributed or not _trains(model):
            return super().prepare_model(model, device_placement, evaluation_mode=True)
        else:
            bare = self._place_and_cast(model, device_placement)
            model = self._compiled(self._wrapped(bare))
        if bare not in self._models:  # Saved without the wrapper, it loads on one rank too.
            self._models.append(bare)
        model._is_accelerate_prepared = True  # type: ignore[assignment]
        return model

    def _place_and_cast(self, model: nn.Module, device_placement: bool | None) -> nn.Module:
        """All that accelerate does to a model before it wraps it."""
        prepared = getattr(model, "_is_accelerate_prepared", False)
        with (
            replaced(self, "_models", []),
            replaced(self.state.dynamo_plugin, "backend", DynamoBackend.NO),
        ):
            model = super().prepare_model(model, device_placement, evaluation_mode=True)
        # With this mark, the next accelerator would leave the bare model as it is.
        model._is_accelerate_prepared = prepared
        return model

    def _wrapped(self, model: nn.Module) -> DDP:
        options = {} if self.ddp_handler is None else self.ddp_handler.to_kwargs()
        if self.device.type == "cuda" and all(p.device == self.device for p in model.parameters()):
            options["device_ids"] = [self.device.index]
        wrapper = DDP(model, on_divergence=self._on_divergence, **options)
        if self.ddp_handler is not None:
            self.ddp_handler.register_comm_hook(wrapper)
        return wrapper

    def _compiled(self, model: Any) -> Any:
        plugin = self.state.dynamo_plugin
        if plugin.backend == DynamoBackend.NO or hasattr(model, "_orig_mod"):
            return model
        if plugin.use_regional_compilation:
            # This copies the module that it is given, and a copied wrapper loses its comm hook.
            model.module = compile_regions(model.module, **plugin.to_kwargs())
            return model
        return torch.compile(model, **plugin.to_kwargs())

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: bool | None = None) -> Any:
        """As in accelerate. A sharded optimizer's state follows the weights by itself."""
        # Placing goes through `state_dict()`, which would put the whole state on every device.
        return super().prepare_optimizer(
            optimizer, False if sharded([optimizer]) else device_placement
        )

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        """Check the replicas, gather sharded state, and save as accelerate does. A collective."""
        verify("save_state()", self._models, self._optimizers)
        everywhere = self.project_configuration.save_on_each_node
        for optimizer in sharded(self._optimizers):
            optimizer.consolidate_state_dict(to=None if everywhere else 0)
        # accelerate asks every rank for the state, also those that will not write it.
        kept = self._optimizers if everywhere or self.is_main_process else []
        with replaced(self, "_optimizers", kept):
            folder = super().save_state(*args, **kwargs)
        self.wait_for_everyone()
        return folder

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        """As in accelerate, at any world size. Only a rank's own shard goes to its device."""
        if sharded(self._optimizers):
            kwargs.setdefault("map_location", "cpu")
        super().load_state(*args, **kwargs)


def _trains(model: nn.Module) -> bool:
    return any(param.requires_grad for param in model.parameters())
