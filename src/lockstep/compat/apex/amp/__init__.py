"""`apex.amp`: `lockstep.amp`, the cast decorators, and the private names that scripts use."""

from lockstep.amp import load_state_dict, master_params, scale_loss, state_dict
from lockstep.amp.casts import (
    disable_casts,
    float_function,
    half_function,
    promote_function,
    register_float_function,
    register_half_function,
    register_promote_function,
)
from lockstep.compat.apex.amp._amp_state import _amp_state
from lockstep.compat.apex.amp.frontend import initialize
from lockstep.compat.apex.amp.handle import init

__all__ = [
    "_amp_state",
    "disable_casts",
    "float_function",
    "half_function",
    "init",
    "initialize",
    "load_state_dict",
    "master_params",
    "promote_function",
    "register_float_function",
    "register_half_function",
    "register_promote_function",
    "scale_loss",
    "state_dict",
]
