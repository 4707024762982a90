"""The owner of fp32 master weights."""

import torch

from lockstep.params import registry


def has_master(param: torch.Tensor) -> bool:
    """Whether `param` is a half weight that is stepped under amp."""
    return param.element_size() == 2 and registry.lookup(param).scale is not None
