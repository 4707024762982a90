"""Values as the control channel sends them: JSON and tensors' bytes, so reading runs no code."""

import json
from typing import Any

import torch
from torch import Tensor

from lockstep import _values
from lockstep.comm.sockets import pack, unpack
from lockstep.errors import LockstepError


def dumps(value: Any) -> bytes:
    """A value that cannot be sent becomes a message that says so, for every rank to raise."""
    forms: list[Any] = []
    contents: list[bytes] = []

    def store(_: str, tensor: Tensor) -> str:
        forms.append([_values.dtype_name(tensor.dtype), list(tensor.shape)])
        contents.append(b"" if tensor.is_meta else _bytes_of(tensor))
        return str(len(forms) - 1)

    try:
        head = {"value": _values.encode(value, "", store), "tensors": forms}
    except _values.NotPlainError as error:
        head = {"refused": error.kind}
    return pack([json.dumps(head).encode(), *contents])


def loads(message: bytes, what: str) -> Any:
    """The inverse of `dumps`. Tensors arrive on the CPU, or on the meta device if they were."""
    text, *contents = unpack(message)
    head = json.loads(text)
    if "refused" in head:
        raise LockstepError(
            f"{what} would have to send a {head['refused']} to the other ranks, which could only "
            "travel as a pickle. Use numbers, strings, tensors and containers of them in its place."
        )

    def fetch(name: str, device: str) -> Tensor:
        (kind, shape), data = head["tensors"][int(name)], contents[int(name)]
        dtype = _values.dtype_named(kind)
        if not data:
            return torch.zeros(shape, dtype=dtype, device="meta" if device == "meta" else "cpu")
        return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)

    return _values.decode(head["value"], fetch)


def _bytes_of(tensor: Tensor) -> bytes:
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu")
    flat.view(tensor.shape).copy_(tensor.detach())
    return flat.view(torch.uint8).numpy().tobytes() if len(flat) else b""
