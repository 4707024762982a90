"""Layer and RMS normalization under apex's names, on torch's operators.

Input and weights may differ in dtype; the arithmetic is then in the wider one. `memory_efficient`
chose what apex kept for backward, and changes no result.
"""

import numbers
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep.amp import casts

Shape = int | Sequence[int]


def _normalize(
    operator: Callable[..., Tensor],
    input: Tensor,
    shape: Shape,
    affine: Sequence[Tensor | None],
    eps: float,
    dtype: torch.dtype,
) -> Tensor:
    common = input.dtype
    for tensor in affine:
        common = common if tensor is None else torch.promote_types(common, tensor.dtype)
    affine = [None if tensor is None else tensor.to(common) for tensor in affine]
    output = operator(input.to(common), _size(shape), *affine, eps=eps)
    # apex followed torch's autocast on a GPU, but not its own O1, which here is an autocast too.
    if input.is_cuda and torch.is_autocast_enabled("cuda") and not any(casts.current().values()):
        dtype = dtype if dtype == torch.float64 else torch.get_autocast_dtype("cuda")
    return output.to(dtype)


def _size(shape: Any) -> torch.Size:
    return torch.Size([int(shape)] if isinstance(shape, numbers.Integral) else shape)


def fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Layer norm, in the dtype of `input`."""
    return _normalize(F.layer_norm, input, normalized_shape, [weight, bias], eps, input.dtype)


def mixed_dtype_fused_layer_norm_affine(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """Layer norm, in the dtype of `weight`."""
    return _normalize(F.layer_norm, input, normalized_shape, [weight, bias], eps, weight.dtype)


def fused_layer_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """Layer norm without weights."""
    return _normalize(F.layer_norm, input, normalized_shape, [], eps, input.dtype)


def fused_rms_norm_affine(
    input: Tensor,
    weight: Tensor,
    normalized_shape: Shape,
    eps: float = 1e-6,
    memory_efficient: bool = False,
) -> Tensor:
    """RMS norm, in the dtype of `weight`: T5 feeds it fp32 and expects half back."""
    return _normalize(F.rms_norm, input, normalized_shape, [weight], eps, weight.dtype)


mixed_dtype_fused_rms_norm_affine = fused_rms_norm_affine


def fused_rms_norm(
    input: Tensor, normalized_shape: Shape, eps: float = 1e-6, memory_efficient: bool = False
) -> Tensor:
    """RMS norm without a weight."""
    return _normalize(F.rms_norm, input, normalized_shape, [], eps, input.dtype)


def manual_rms_norm(
    input: Tensor, normalized_shape: Shape, weight: Tensor | None, eps: float
) -> Tensor:
    """RMS norm with or without a weight."""
    if weight is None:
        return fused_rms_norm(input, normalized_shape, eps)
    return fused_rms_norm_affine(input, weight, normalized_shape, eps)


def _applying(name: str, function: Callable[..., Tensor]) -> type:
    """What callers use of one of apex's autograd functions."""
    return type(name, (), {"apply": staticmethod(function)})


FusedLayerNormFunction = _applying("FusedLayerNormFunction", fused_layer_norm)
FusedLayerNormAffineFunction = _applying("FusedLayerNormAffineFunction", fused_layer_norm_affine)
FusedLayerNormAffineMixedDtypesFunction = _applying(
    "FusedLayerNormAffineMixedDtypesFunction", mixed_dtype_fused_layer_norm_affine
)
FusedRMSNormFunction = _applying("FusedRMSNormFunction", fused_rms_norm)
FusedRMSNormAffineFunction = _applying("FusedRMSNormAffineFunction", fused_rms_norm_affine)
FusedRMSNormAffineMixedDtypesFunction = FusedRMSNormAffineFunction


class _Norm(nn.Module):
    """No subclass of torch's layers, as in apex: code picks what to decay by `isinstance`."""

    _INITIAL: tuple[tuple[str, float], ...]
    _needs_weights = False
    weight: Any
    bias: Any

    def __init__(
        self,
        normalized_shape: Shape,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        memory_efficient: bool = False,
    ) -> None:
        super().__init__()
        if self._needs_weights and not elementwise_affine:
            raise RuntimeError(
                f"{type(self).__name__} gives the dtype of its weight, so it needs "
                "elementwise_affine=True. Use the class without 'Mixed'."
            )
        self.normalized_shape = _size(normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.memory_efficient = memory_efficient
        for name, _ in self._INITIAL:
            param = nn.Parameter(torch.empty(self.normalized_shape)) if elementwise_affine else None
            self.register_parameter(name, param)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, value in self._INITIAL if self.elementwise_affine else ():
            nn.init.constant_(getattr(self, name), value)

    def extra_repr(self) -> str:
        shape = tuple(self.normalized_shape)
        return f"{shape}, eps={self.eps}, elementwise_affine={self.elementwise_affine}"


class FusedLayerNorm(_Norm):
    """`torch.nn.LayerNorm`."""

    _INITIAL = (("weight", 1.0), ("bias", 0.0))

    def forward(self, input: Tensor) -> Tensor:
        dtype = self.weight.dtype if self._needs_weights else input.dtype
        affine = [self.weight, self.bias]
        return _normalize(F.layer_norm, input, self.normalized_shape, affine, self.eps, dtype)


class FusedRMSNorm(_Norm):
    """`torch.nn.RMSNorm`, in the dtype of its weight."""

    _INITIAL = (("weight", 1.0),)

    def forward(self, input: Tensor) -> Tensor:
        return manual_rms_norm(input, self.normalized_shape, self.weight, self.eps)


class MixedFusedLayerNorm(FusedLayerNorm):
    """`FusedLayerNorm` in the dtype of its weight."""

    _needs_weights = True


class MixedFusedRMSNorm(FusedRMSNorm):
    """`FusedRMSNorm` that always has a weight."""

    _needs_weights = True
