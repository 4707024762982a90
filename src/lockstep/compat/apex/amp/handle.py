"""`amp.init`, the entry point from before `amp.initialize`."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from lockstep.amp import casts, initialize, scale_loss
from lockstep.amp.casts import disable_casts
from lockstep.amp.optimizer import Handler, check_new, handler_of
from lockstep.amp.state import state


class AmpHandle:
    """The casts and the loss scale that are in force in this process."""

    def is_active(self) -> bool:
        """Whether operations are being cast."""
        return any(casts.current().values())

    def scale_loss(self, loss: Tensor, optimizer: Any) -> AbstractContextManager[Tensor]:
        """`amp.scale_loss`, for an optimizer that amp need not have seen before."""
        if state.options is not None and handler_of(optimizer) is None:
            check_new(optimizer)
            Handler(optimizer, master_weights=False)
        return scale_loss(loss, optimizer)

    def _disable_casts(self) -> AbstractContextManager[None]:
        return disable_casts()

    def _deactivate(self) -> None:
        casts.switch_off()


def init(
    enabled: bool = True,
    loss_scale: float | str = "dynamic",
    enable_caching: bool = True,
    verbose: bool = False,
    allow_banned: bool = False,
) -> AmpHandle:
    """Turn on the casts of O1, for the GPU if there is one."""
    if enabled and allow_banned:
        raise ValueError(
            "allow_banned=True is not supported. Use binary_cross_entropy_with_logits, or call "
            "amp.register_float_function(torch.nn.functional, 'binary_cross_entropy')."
        )
    # `initialize` casts on the devices that the model is on.
    device = "cuda" if enabled and torch.cuda.is_available() else "cpu"
    placeholder = nn.ParameterList([torch.empty(0, device=device)])
    initialize(placeholder, enabled=enabled, opt_level="O1", loss_scale=loss_scale)
    return AmpHandle()
