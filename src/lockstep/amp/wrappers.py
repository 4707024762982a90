"""Modules that are put around a model with masters, before or after `initialize`."""

import functools

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim.swa_utils import AveragedModel

from lockstep.errors import notice
from lockstep.params import masters
from lockstep.params.masters import HALVES


def watch(model: nn.Module) -> None:
    """Hook the wrappers that are in `model`, and any that are made later."""
    _watch_new_modules()
    for module in model.modules():
        for name, child in module.named_children():
            _on_child(module, name, child)


@functools.cache
def _watch_new_modules() -> None:
    register_module_module_registration_hook(_on_child)


def _on_child(module: nn.Module, name: str, child: nn.Module | None) -> None:
    compiles, averages = name == "_orig_mod", isinstance(module, AveragedModel)
    if child is None or not (compiles or averages):
        return
    if any("_amp_hooks" in vars(part) for part in child.modules()):
        module.register_forward_pre_hook(_publish if compiles else _check_average)


def _publish(*_: object) -> None:
    """The model's own hooks are traced into the graph. Those of the compiling wrapper are not."""
    if not torch.compiler.is_compiling():
        masters.before_forward()


def _check_average(module: nn.Module, _: object) -> None:
    if not torch.compiler.is_compiling() and any(p.dtype in HALVES for p in module.parameters()):
        notice(
            "this AveragedModel is a copy of a half-precision model, so small updates to its "
            "average are rounded away. Call .float() on it before the first update, and give it "
            "an avg_fn: torch's multi_avg_fn cannot mix dtypes."
        )
