"""The insides of torch's DDP that trainers, torch.compile and pipelining reach for."""

from typing import Any, NoReturn

from torch import nn

from lockstep import _torch
from lockstep.comm.connect import BROADCAST_BYTES
from lockstep.engine.reducer import Reducer
from lockstep.errors import LockstepError
from lockstep.params.module_parameters import ModuleParameters


class ReducerHandle:
    """What `model.reducer` offers of torch's C++ reducer."""

    def __init__(self, engine: Reducer) -> None:
        self._engine = engine

    def prepare_for_backward(self, outputs: object) -> None:
        """Sync the next backward, whatever its forward ran under."""
        self._engine.policy.forced_once = True

    def _not_needed(self, *args: object) -> bool:
        return False

    prepare_for_forward = _rebuild_buckets = _delay_all_reduce = _set_static_graph = _not_needed


def _refused(name: str, cure: str) -> Any:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise LockstepError(f"lockstep.DDP does not support `{name}`. {cure}")

    return refuse


class TorchInternals:
    """Stands before torch's class, whose constructor never runs."""

    _engine: Reducer
    _params: ModuleParameters
    module: nn.Module

    logger: Any = None
    mixed_precision: Any = None
    use_side_stream_for_tensor_copies = False
    broadcast_bucket_size = BROADCAST_BYTES
    _has_rebuilt_buckets = True
    lazy_bucket_allocation = False
    require_manual_backward_finalization = False

    @property
    def should_finalize_after_backward(self) -> bool:
        return self.require_manual_backward_finalization

    def finalize_backward(self) -> None:
        """Nothing is left to do once `backward()` has returned."""
        if _torch.backward_id() != -1:
            raise LockstepError(
                "gradients are not averaged until backward() returns, so call finalize_backward() "
                "after it, as `should_finalize_after_backward` says."
            )

    @property
    def reducer(self) -> ReducerHandle:
        return ReducerHandle(self._engine)

    @property
    def modules_buffers(self) -> list[Any]:
        return list(self.named_module_buffers.values())

    @property
    def named_module_buffers(self) -> dict[str, Any]:
        return self._params.buffers()

    def _set_static_graph(self) -> None:
        self.static_graph = True

    def _get_ddp_logging_data(self) -> dict[str, Any]:
        sizes = self._engine.plan.bucket_bytes
        return {"iteration": self._engine.step, "bucket_sizes": ", ".join(map(str, sizes))}

    _register_builtin_comm_hook = _refused(
        "_register_builtin_comm_hook", "Pass the Python version of the hook to register_comm_hook."
    )
    _register_buffer_comm_hook = _refused(
        "_register_buffer_comm_hook", "Pass broadcast_buffers=False and sync the buffers yourself."
    )
    _register_fused_optim = _refused(
        "_register_fused_optim", "Use lockstep.optim.DistributedFusedAdam."
    )
    _update_process_group = _refused("_update_process_group", "Wrap `model.module` again.")
