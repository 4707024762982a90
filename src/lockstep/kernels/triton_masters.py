"""Reading split masters in Triton. See Note [Split masters] in `pieces`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from lockstep.kernels import backend
from lockstep.kernels.constants import FP16_TINY
from lockstep.kernels.triton_floats import FORMATS, FP16, narrow, widen

_BLOCK = tl.constexpr(2048)
_FP16_TINY = tl.constexpr(FP16_TINY)


@triton.jit
def needs_high(weight: tl.tensor, low: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    needed = low == -32768
    if FORMAT == FP16:
        needed |= (tl.abs(weight) < _FP16_TINY) | (tl.abs(weight) > 65504)
    return needed


@triton.jit
def load_master(
    half: tl.tensor, low: tl.tensor, high_at: tl.tensor, inside: tl.tensor, FORMAT: tl.constexpr
) -> tl.tensor:
    """The master where it rounds to the weight whose bits are `half`, and else that weight."""
    weight = widen(half, FORMAT)
    high = tl.load(high_at, mask=inside & needs_high(weight, low, FORMAT), other=0)
    bits = weight.to(tl.int32, bitcast=True) + low + (high.to(tl.int32) << 16)
    joined = bits.to(tl.float32, bitcast=True)
    return tl.where(narrow(joined, FORMAT) == half, joined, weight)


# One compilation for each format, however the runs are cut.
@triton.jit(do_not_specialize=["halves", "lows", "highs", "count"])
def _read(
    halves: tl.tensor,
    lows: tl.tensor,
    highs: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    FORMAT: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    inside = at < count
    half, low = tl.load(halves + at, mask=inside, other=0), tl.load(lows + at, mask=inside, other=0)
    tl.store(out + at, load_master(half, low, highs + at, inside, FORMAT), mask=inside)


def read(weight: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """The fp32 masters of a flat run of weights."""
    out = torch.empty_like(weight, dtype=torch.float32)
    if count := len(out):
        with backend.launching_on(out.device):
            launch = _read[(triton.cdiv(count, _BLOCK.value),)]
            launch(weight.view(torch.int16), low, high, out, count, FORMATS[weight.dtype])
    return out
