"""What each optimization level means, and which overrides make sense."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from lockstep.errors import LockstepError
from lockstep.params.masters import HALVES


@dataclass(frozen=True)
class Options:
    """The arguments of `initialize`, with the level's defaults filled in."""

    opt_level: str
    dtype: torch.dtype
    cast_model_type: torch.dtype | None
    patch_torch_functions: bool
    keep_batchnorm_fp32: bool
    master_weights: bool
    loss_scale: float | str


def resolve(
    level: str,
    dtype: torch.dtype | None,
    cast_model_type: Any,
    patch_torch_functions: bool | None,
    keep_batchnorm_fp32: bool | str | None,
    master_weights: bool | None,
    loss_scale: float | str | None,
) -> Options:
    """Check the arguments against each other, and apply those that are not None to the level."""
    if level not in ("O0", "O1", "O2", "O3"):
        raise LockstepError(
            f"opt_level is 'O0', 'O1', 'O2' or 'O3', with the letter O, but got {level!r}."
        )
    if cast_model_type not in (None, False, torch.float32, *HALVES):
        raise ValueError(
            f"cast_model_type is False or a 16- or 32-bit float dtype, not {cast_model_type!r}."
        )
    if dtype is None:
        dtype = cast_model_type if cast_model_type in HALVES else torch.float16
    if dtype not in HALVES:
        raise ValueError(
            f"dtype is torch.float16 or torch.bfloat16, not {dtype!r}. For fp32, pass "
            "opt_level='O0'."
        )
    if cast_model_type in HALVES and cast_model_type != dtype:
        raise ValueError(f"cast_model_type={cast_model_type} contradicts dtype={dtype}. Pass one.")
    if isinstance(keep_batchnorm_fp32, str):
        keep_batchnorm_fp32 = {"True": True, "False": False}.get(
            keep_batchnorm_fp32, keep_batchnorm_fp32
        )
    if keep_batchnorm_fp32 not in (None, True, False):
        raise ValueError(f"keep_batchnorm_fp32 is True or False, not {keep_batchnorm_fp32!r}.")

    if level == "O1":
        unfit = {
            "cast_model_type": cast_model_type in HALVES,
            "keep_batchnorm_fp32": keep_batchnorm_fp32 is not None,
            "master_weights": master_weights,
        }
        for name in (name for name, given in unfit.items() if given):
            raise LockstepError(f"O1 leaves the weights in fp32, so drop {name}, or use O2.")
    elif patch_torch_functions:
        raise LockstepError(f"patch_torch_functions=True needs opt_level='O1', not {level!r}.")

    if cast_model_type is None:
        cast_model_type = {"O0": torch.float32, "O1": None}.get(level, dtype)
    if loss_scale is None:
        loss_scale = "dynamic" if level in ("O1", "O2") and dtype == torch.float16 else 1.0
    return Options(
        level,
        dtype,
        cast_model_type or None,
        _or(patch_torch_functions, level == "O1"),
        _or(keep_batchnorm_fp32, level == "O2"),
        _or(master_weights, level == "O2"),
        loss_scale if loss_scale == "dynamic" else positive("loss_scale", loss_scale),
    )


def positive(name: str, value: Any) -> float:
    """`value`, a number or its text, as a scale."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not 0 < number < math.inf:
        raise ValueError(f"{name} must be a positive, finite number, but got {value!r}.")
    return number


def _or(value: object, default: bool) -> bool:
    return default if value is None else bool(value)
