"""Whether the weights that are being saved have gone to NaN or infinity."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _torch, kernels
from lockstep.checkpoint.contents import unfit
from lockstep.checkpoint.entries import WRAPPERS, Entries, modules_of_object
from lockstep.comm.streams import Readback


class FiniteCheck:
    """Making one starts the check, and does not wait for a GPU."""

    def __init__(self, table: Entries) -> None:
        self._weights = {
            name: (local, may_be_infinite)
            for entry in table.items()
            for name, tensor, may_be_infinite in _weights(*entry)
            if tensor.layout is torch.strided
            and not unfit(tensor)
            and _is_plain_float(local := _torch.local(tensor).detach())
        }
        self._squares = Readback(kernels.squared_norms([t for t, _ in self._weights.values()]))

    def offenders(self) -> list[str]:
        # A square may also have overflowed, so these are only suspects.
        suspects = itertools.compress(
            self._weights.items(), (~self._squares.get().isfinite()).tolist()
        )
        return [
            name
            for name, (tensor, may_be_infinite) in suspects
            if (tensor.isnan() if may_be_infinite else ~tensor.isfinite()).any()
        ]


def _weights(name: str, value: Any) -> Iterator[tuple[str, Tensor, bool]]:
    """Each with whether it may be infinite, as a buffer that is a mask is."""
    if isinstance(value, nn.Module):
        yield from ((f"{name}/{key}", buffer, True) for key, buffer in value.named_buffers())
        yield from ((f"{name}/{key}", param, False) for key, param in value.named_parameters())
    elif isinstance(value, nn.Parameter):
        yield name, value, False
    elif isinstance(value, dict) and _torch.is_module_state_dict(value):
        yield from ((f"{name}/{k}", v, True) for k, v in value.items() if torch.is_tensor(v))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from _weights(f"{name}/{key}", item) if isinstance(item, dict) else ()
    else:
        for index, module in enumerate(modules_of_object(value)):
            yield from _weights(f"{name.removeprefix(WRAPPERS)}/{index}", module)


def _is_plain_float(tensor: Tensor) -> bool:
    return (
        type(tensor) is Tensor
        and tensor.itemsize > 1
        and (tensor.is_floating_point() or tensor.is_complex())
    )
