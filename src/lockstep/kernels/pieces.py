"""An optimizer's state for one run of a parameter's elements.

Note [Split masters]
A half-precision weight is its fp32 master rounded to nearest even, so the Triton path stores only
`delta = bits(master) - bits(float(weight))`, as `low + (high << 16)`. The high plane is needed,
and so is read or written, only where `low` is -32768 (a tie, which either sign could have caused)
or an fp16 weight is tiny or infinite. On both paths a master counts only where it rounds to the
weight: elsewhere the user has edited the weight, and the weight wins. All zeros is therefore a
valid master for any weight.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lockstep.kernels import backend
from lockstep.kernels.constants import FP16_TINY

ADAM_MOMENTS = ("exp_avg", "exp_avg_sq")
MUON_MOMENT = "momentum_buffer"
HIGH_PLANE = {torch.bfloat16: torch.int8, torch.float16: torch.int16}
_ALIGN_BYTES = 128
_CHUNK = 1 << 22  # Bounds the temporaries of reading and writing a master.


@dataclass(eq=False)
class Piece:
    """A flat run of real weights, in memory order, with its state."""

    weight: Tensor
    group: int
    step: Tensor  # fp32 scalar. Only Adam counts.
    moments: dict[str, Tensor]  # The state with an element for each weight, under torch's names.
    # Half precision only: the fp32 master, or its low plane if `high` is set.
    master: Tensor | None = None
    high: Tensor | None = None
    # int64[2]: the hashes written less the hashes read back, and the hash last written.
    checksum: Tensor | None = None
    # The state that a torch optimizer keeps for the whole tensor, if one of those steps it.
    extra: dict[Any, Any] | None = None

    @property
    def is_adam(self) -> bool:
        return "exp_avg_sq" in self.moments

    @property
    def counts(self) -> dict[str, Tensor]:
        """The state that all the pieces of a parameter have alike."""
        return {"step": self.step} if self.is_adam else {}

    @property
    def exp_avg(self) -> Tensor:
        return self.moments["exp_avg"]

    @property
    def exp_avg_sq(self) -> Tensor:
        return self.moments["exp_avg_sq"]

    def read_master(self, part: slice = slice(None)) -> Tensor:
        """A new fp32 tensor with the values that the next step would start from."""
        if self.master is not None and self.high is not None and runs_on_triton(self.weight):
            from lockstep.kernels import triton_masters

            return triton_masters.read(self.weight[part], self.master[part], self.high[part])
        out = self.weight[part].to(torch.float32, copy=True)
        if self.master is not None:
            for chunk in _chunks(len(out)):
                weight, values = self.weight[part][chunk], self.master[part][chunk]
                if self.high is not None:
                    values = _join(weight, values, self.high[part][chunk])
                out[chunk] = reconciled(values, weight)
        return out

    def write_master(self, values: Tensor) -> None:
        """Store flat fp32 `values`. They take effect where they round to the weight, now or later.

        The weight is not touched. A checksummed piece needs `reset_checksums` afterwards.
        """
        assert self.master is not None
        if self.high is None:
            self.master.copy_(values)
            return
        for part in _chunks(len(self.weight)):
            exact = values[part].to(self.weight.device, torch.float32)
            delta = _bits(exact) - _bits(exact.to(self.weight.dtype).float())
            delta.masked_fill_(exact.isnan(), 0)
            self.master[part] = delta.to(torch.int16)
            self.high[part] = (delta - self.master[part]) >> 16


class Matrix(NamedTuple):
    """A piece that is a whole matrix, or empty."""

    piece: Piece
    shape: tuple[int, int]
    transposed: bool  # Whether its columns lie one after another in memory.


def _chunks(length: int) -> Iterator[slice]:
    return (slice(i, i + _CHUNK) for i in range(0, length, _CHUNK))


def reconciled(master: Tensor, weight: Tensor) -> Tensor:
    """`master` where it rounds to `weight`, and `weight` elsewhere."""
    intact = master.to(weight.dtype).view(torch.int16) == weight.view(torch.int16)
    return torch.where(intact, master, weight)


def _bits(values: Tensor) -> Tensor:
    return values.view(torch.int32)


def _join(weight: Tensor, low: Tensor, high: Tensor) -> Tensor:
    wide = weight.float()
    needs_high = low == -32768
    if weight.dtype == torch.float16:
        needs_high |= (wide.abs() < FP16_TINY) | wide.isinf()
    return (_bits(wide) + low + ((high.int() * needs_high) << 16)).view(torch.float32)


def runs_on_triton(weight: Tensor) -> bool:
    return weight.dtype != torch.float64 and backend.uses_triton(weight.device)


def make_pieces(
    weights: Sequence[Tensor],
    groups: Sequence[int],
    checksummed: bool = False,
    moments: tuple[str, ...] = ADAM_MOMENTS,
) -> list[Piece]:
    """Zeroed state for flat real `weights`. Call `reset_checksums` on it before its first step."""
    kinds = defaultdict(list)
    for index, weight in enumerate(weights):
        kinds[weight.device, weight.dtype].append(index)

    pieces = {}
    for (device, dtype), indices in kinds.items():
        planes = dict.fromkeys(moments, torch.promote_types(dtype, torch.float32))
        if dtype in HIGH_PLANE and moments == ADAM_MOMENTS and runs_on_triton(weights[indices[0]]):
            planes |= {"master": torch.int16, "high": HIGH_PLANE[dtype]}
        elif dtype in HIGH_PLANE:
            planes["master"] = torch.float32
        sizes = [len(weights[index]) for index in indices]
        fields = {name: _carve(sizes, kind, device) for name, kind in planes.items()}
        fields["step"] = [s.view(()) for s in _carve([1] * len(sizes), torch.float32, device)]
        if checksummed:
            fields["checksum"] = _carve([2] * len(sizes), torch.int64, device)
        for position, index in enumerate(indices):
            state = {name: parts[position] for name, parts in fields.items()}
            runs = {name: state.pop(name) for name in moments}
            pieces[index] = Piece(weights[index], groups[index], moments=runs, **state)  # type: ignore[arg-type]
    return [pieces[index] for index in range(len(weights))]


def _carve(sizes: Sequence[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """Aligned parts of one zeroed allocation."""
    if device.type == "meta":
        return [torch.empty(size, dtype=dtype, device=device) for size in sizes]
    widths = [-(-size * dtype.itemsize // _ALIGN_BYTES) * _ALIGN_BYTES for size in sizes]
    storage = torch.zeros(sum(widths), dtype=torch.uint8, device=device).untyped_storage()
    parts, start = [], 0
    for size, width in zip(sizes, widths, strict=True):
        # Each gets a storage object of its own: pickling a plain view writes the whole allocation.
        part = torch.empty(0, dtype=dtype, device=device)
        parts.append(part.set_(storage[start : start + size * dtype.itemsize]) if size else part)
        start += width
    return parts
