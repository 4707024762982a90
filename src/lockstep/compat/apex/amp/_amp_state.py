"""apex's private view of amp's settings and scalers. Writes go through to the real ones."""

import dataclasses
from types import SimpleNamespace
from typing import NoReturn

import torch.distributed as dist

from lockstep.amp import master_params, options
from lockstep.amp.scaler import WINDOW, LossScaler
from lockstep.amp.state import state
from lockstep.compat.apex.amp.handle import AmpHandle

__all__ = ["_amp_state", "master_params", "maybe_print"]


class ScalerView:
    """One of `_amp_state.loss_scalers`. Assigning a name that it lacks raises."""

    __slots__ = ("_scaler",)
    _scale_seq_len = WINDOW

    def __init__(self, scaler: LossScaler) -> None:
        self._scaler = scaler

    def loss_scale(self) -> float:
        """The scale of the next loss."""
        return self._loss_scale

    @property
    def dynamic(self) -> bool:
        return self._scaler.dynamic

    @property
    def _loss_scale(self) -> float:
        return self._scaler.get()[0]

    @_loss_scale.setter
    def _loss_scale(self, value: float) -> None:
        self._scaler.set(options.positive("_loss_scale", value), self._unskipped)

    @property
    def _unskipped(self) -> int:
        return self._scaler.get()[1]

    @_unskipped.setter
    def _unskipped(self, value: int) -> None:
        self._scaler.set(self._loss_scale, int(value))

    @property
    def _min_loss_scale(self) -> float:
        return self._scaler.floor

    @_min_loss_scale.setter
    def _min_loss_scale(self, value: float) -> None:
        self._scaler.floor = options.positive("_min_loss_scale", value)

    @property
    def _max_loss_scale(self) -> float:
        return self._scaler.ceiling

    @_max_loss_scale.setter
    def _max_loss_scale(self, value: float) -> None:
        self._scaler.ceiling = options.positive("_max_loss_scale", value)

    @property
    def _overflow_buf(self) -> NoReturn:
        raise AttributeError(
            "lockstep's loss scaler has no _overflow_buf: it checks the gradients itself, in "
            "optimizer.step(). Remove the check by hand, and use amp.scale_loss."
        )


class AmpState:
    """As in apex, the attributes that `initialize` sets are missing until it has been called."""

    # They waive checks that lockstep does not make.
    hard_override = False
    allow_incoming_model_not_fp32 = False

    @property
    def verbosity(self) -> int:
        return state.verbosity

    @verbosity.setter
    def verbosity(self, value: int) -> None:
        state.verbosity = value

    @property
    def loss_scalers(self) -> list[ScalerView]:
        _require_initialized("loss_scalers")
        return [ScalerView(scaler) for scaler in state.scalers]

    @property
    def opt_properties(self) -> SimpleNamespace:
        _require_initialized("opt_properties")
        chosen = state.options or options.resolve("O0", None, False, None, None, None, None)
        found = dataclasses.asdict(chosen) | {"enabled": state.options is not None}
        return SimpleNamespace(**found, options=found)

    @property
    def handle(self) -> AmpHandle:
        _require_initialized("handle")
        return AmpHandle()


def _require_initialized(name: str) -> None:
    if not state.initialized:
        raise AttributeError(f"_amp_state has no {name} before amp.initialize.")


def maybe_print(msg: str, rank0: bool = False) -> None:
    """Print unless amp's verbosity is 0; with `rank0`, only on the first rank."""
    if state.verbosity > 0 and not (rank0 and dist.is_initialized() and dist.get_rank()):
        print(msg)


_amp_state = AmpState()
