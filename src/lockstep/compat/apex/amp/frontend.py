"""`amp.initialize`, which here also gives optimizers the private attributes that apex gave them."""

import functools
from typing import Any

from lockstep import amp
from lockstep.amp.entry import Entry, entry_of
from lockstep.amp.optimizer import Handler, handler_of
from lockstep.compat.apex.fp16_utils import FP16_Optimizer
from lockstep.errors import LockstepError
from lockstep.params import masters
from lockstep.params.masters import HALVES


@functools.wraps(amp.initialize, assigned=("__doc__",))  # Its signature shows through too.
def initialize(models: Any, optimizers: Any = None, *args: Any, **kwargs: Any) -> Any:
    listed = optimizers if isinstance(optimizers, (list, tuple)) else [optimizers]
    enabled = args[0] if args else kwargs.get("enabled", True)
    if enabled and any(isinstance(optimizer, FP16_Optimizer) for optimizer in listed):
        raise LockstepError(
            "an FP16_Optimizer has masters and a loss scale of its own. Pass amp.initialize the "
            "bare optimizer."
        )
    result = amp.initialize(models, optimizers, *args, **kwargs)
    for optimizer in listed:
        if (handler := handler_of(optimizer)) is not None:
            stash = optimizer._amp_stash = Stash(handler)
            optimizer._amp_lazy_init = optimizer._lazy_init_maybe_master_weights = handler.refresh
            optimizer._master_params_to_model_params = stash.write_weights
    return result


class Stash:
    """`optimizer._amp_stash`. Its lists are made when read, and amp never reads them back."""

    lazy_init_called = True
    already_patched = False
    params_have_scaled_gradients = False

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    def __getattr__(self, name: str) -> Any:
        if name not in _LISTS:
            raise AttributeError(f"lockstep's _amp_stash has no {name}. It has {sorted(_LISTS)}.")
        half, stepped, flat = _LISTS[name]
        groups = [
            [e.stepped_as if stepped else e.param for e in row if (e.param.dtype in HALVES) == half]
            for row in self._entries(with_masters=half and stepped)
        ]
        return [param for group in groups for param in group] if flat else groups

    def write_weights(self) -> None:
        """Round the masters into the model."""
        masters.write_weights(self._handler.tracker.masters)

    def _entries(self, with_masters: bool) -> list[list[Entry]]:
        if with_masters:
            self._handler.expose()
        groups = self._handler.optimizer.param_groups
        return [[entry_of(p) for p in group["params"] if p.requires_grad] for group in groups]


# For each list: whether it is of half weights, whether of their masters, and whether it is flat.
_LISTS = {
    "all_fp16_params": (True, False, True),
    "all_fp32_from_fp16_params": (True, True, True),
    "all_fp32_from_fp32_params": (False, False, True),
    "all_fp32_params": (False, False, True),
    "fp16_groups": (True, False, False),
    "fp32_from_fp16_groups": (True, True, False),
    "fp32_from_fp32_groups": (False, False, False),
}
