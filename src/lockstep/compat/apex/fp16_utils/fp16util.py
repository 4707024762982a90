"""Casting a network to fp16, and moving values between it and fp32 masters."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.amp.model import cast_nest


class tofp16(nn.Module):
    """A layer that casts its input to fp16."""

    def forward(self, input: Tensor) -> Tensor:
        return input.half()


class FP16Model(nn.Module):
    """`network` in fp16, but for its batch norms, with floating-point inputs cast on the way in."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = convert_network(network, torch.float16)

    def forward(self, *inputs: Any) -> Any:
        return self.network(*cast_nest(inputs, torch.float16))


def _stays_fp32(module: nn.Module) -> bool:
    return isinstance(module, _BatchNorm) and module.affine


def BN_convert_float(module: nn.Module) -> nn.Module:
    """Cast the batch norms that have weights to fp32, in place."""
    for layer in filter(_stays_fp32, module.modules()):
        layer.float()
    return module


def network_to_half(network: nn.Module) -> nn.Sequential:
    """`tofp16`, followed by `network` in fp16 with its batch norms in fp32."""
    return nn.Sequential(tofp16(), BN_convert_float(convert_network(network, torch.float16)))


def convert_module(module: nn.Module, dtype: torch.dtype) -> None:
    """Cast the floating-point tensors of `module` itself, not those of its children."""
    module._apply(lambda t: t.to(dtype) if t.is_floating_point() else t, recurse=False)


def convert_network(network: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Cast `network` in place, leaving out the batch norms that have weights."""
    for layer in network.modules():
        if not _stays_fp32(layer):
            convert_module(layer, dtype)
    return network


def prep_param_lists(
    model: nn.Module, flat_master: bool = False
) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The parameters that train, and fp32 copies of them: with `flat_master`, one for all."""
    params = [param for param in model.parameters() if param.requires_grad]
    copies = [param.detach().to(torch.float32, copy=True) for param in params]
    if not flat_master:
        return params, [nn.Parameter(copy) for copy in copies]
    flat = nn.Parameter(torch.cat([copy.reshape(-1) for copy in copies]))
    flat.grad = torch.zeros_like(flat)
    return params, [flat]


@torch.no_grad()
def model_grads_to_master_grads(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Copy gradients to the masters. A flat master gets zeros for one that is missing."""
    if flat_master:
        grads = (torch.zeros_like(p) if p.grad is None else p.grad for p in model_params)
        master_params[0].grad = torch.cat([grad.float().reshape(-1) for grad in grads])
        return
    for param, master in zip(model_params, master_params, strict=True):
        master.grad = None if param.grad is None else param.grad.to(master, copy=True)


@torch.no_grad()
def master_params_to_model_params(
    model_params: Sequence[Tensor], master_params: Sequence[Tensor], flat_master: bool = False
) -> None:
    """Round the masters into the model."""
    if flat_master:
        master_params = master_params[0].split([param.numel() for param in model_params])
    for param, master in zip(model_params, master_params, strict=True):
        param.copy_(master.reshape(param.shape))


def to_python_float(t: Any) -> float:
    """The value of a tensor of one element, or the first of a sequence."""
    return t.item() if hasattr(t, "item") else t[0]
