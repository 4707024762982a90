"""Reading and rounding floats in Triton, from bare addresses.

Half-precision values are loaded as int16, and bf16 is converted with integer operations: that is
exact on every GPU and in Triton's interpreter, whose own conversion truncates.
"""

import torch
import triton
import triton.language as tl

FP32, BF16, FP16 = map(tl.constexpr, range(3))
FORMATS = {torch.float32: FP32.value, torch.bfloat16: BF16.value, torch.float16: FP16.value}


@triton.jit
def pointer(
    address: tl.tensor, start: tl.tensor, dtype: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """Points at element `start` of an array. ALIGNED promises that it lies on 16 bytes."""
    at = address.to(tl.pointer_type(dtype)) + start
    if ALIGNED:
        at = tl.multiple_of(at, 16)
    return at


@triton.jit
def widen(half: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT == BF16:
        wide = (half.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = half.to(tl.float16, bitcast=True).to(tl.float32)
    return wide


@triton.jit
def narrow(wide: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Round to nearest, ties to even."""
    if FORMAT == BF16:
        bits = wide.to(tl.int32, bitcast=True)
        half = tl.where(wide == wide, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        half = half.to(tl.int16)
    else:
        half = wide.to(tl.float16).to(tl.int16, bitcast=True)
    return half


@triton.jit
def load_floats(
    address: tl.tensor,
    start: tl.tensor,
    lane: tl.tensor,
    inside: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    """Elements `start + lane` as fp32, and 0 outside the mask."""
    if FORMAT == FP32:
        values = tl.load(pointer(address, start, tl.float32, ALIGNED) + lane, mask=inside, other=0)
    else:
        half = tl.load(pointer(address, start, tl.int16, ALIGNED) + lane, mask=inside, other=0)
        values = widen(half, FORMAT)
    return values


@triton.jit
def is_zero(address: tl.tensor) -> tl.tensor:
    """Whether the number at `address` is 0, as a mask."""
    # Triton 3.9's interpreter gives a result its left operand's dtype, even that of a comparison.
    return tl.full((), 1, tl.int1) & (tl.load(address) == 0)
