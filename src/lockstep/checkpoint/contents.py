"""One entry of a checkpoint, as one rank fills it or reads it."""

import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _torch, _values
from lockstep.checkpoint.coordinator import Coordinator
from lockstep.checkpoint.parts import Part, Region
from lockstep.checkpoint.storage import Reader
from lockstep.errors import CheckpointError, notice

CURE = "Build the model that was saved, or pass strict=False."
_DEEPEST = 100  # Reading recurses, and has to fit into what the caller has left of Python's stack.


def check_depth(value: Any, name: str, outside: int = 0) -> None:
    """Refuse a value that might not load again. `outside` levels of it do not count."""
    if _values.depth(value, _DEEPEST + outside) > _DEEPEST + outside:
        raise CheckpointError(
            f"{name} has containers nested more than {_DEEPEST} deep, or one that holds itself. "
            "Flatten it."
        )


class PerRankError(CheckpointError):
    """The ranks that saved a name differed, and none of them is this rank's predecessor."""


class Outbox:
    """What this rank has to save under one entry."""

    def __init__(self, entry: str) -> None:
        self.entry = entry
        self.values: dict[str, str] = {}
        self.parts: dict[str, Part] = {}

    def put(self, name: str, value: Any) -> None:
        check_depth(value, repr(self.entry))
        try:
            self.values[name] = json.dumps(_values.encode(value, name, self.put_tensor))
        except _values.NotPlainError as error:
            raise CheckpointError(
                f"cannot save {self.entry + error.path.removeprefix('value')!r}: a {error.kind} "
                "could only be stored as a pickle. Convert it to numbers, strings, tensors, arrays "
                "and containers of them, or give it state_dict() and load_state_dict()."
            ) from None

    def put_tensor(self, name: str, tensor: Tensor) -> str:
        """Add a tensor, and return the name that it got."""
        while name in self.parts:
            name += "'"
        if problem := unfit(tensor):
            raise CheckpointError(f"'{self.entry}/{name}' {problem}")
        self.parts[name] = Part.of(tensor)
        return name


def unfit(tensor: Tensor) -> str | None:
    """Why a tensor's bits cannot be read or written, if they cannot."""
    if nn.parameter.is_lazy(tensor):
        return "is lazy, with no shape yet. Run one forward first."
    local = _torch.local(tensor)
    if local.is_meta:
        return "is on the meta device. Give it memory first, as with module.to_empty()."
    if local.is_quantized or local.is_nested or (local.numel() and not local.data_ptr()):
        return "is not an ordinary dense tensor. Convert it to one."
    return None


class Inbox:
    """One saved entry, as this rank should see it.

    Attributes:
        used: The names that this rank has found a use for.
        passed_over: Unless loading is strict, a list for the names that do not fit.
    """

    def __init__(
        self, entry: str, reader: Reader, coordinator: Coordinator, passed_over: list[str] | None
    ) -> None:
        self.passed_over = passed_over
        self.entry, self.reader, self._coordinator = entry, reader, coordinator
        tables = reader.manifest["entries"][entry]
        self.kind: str = tables["kind"]
        self.values: Mapping[str, Any] = tables["values"]
        self.tensors: Mapping[str, Any] = tables["tensors"]
        self.used: set[str] = set()

    def get(self, name: str, like: Any = None) -> Any:
        """A new copy of a value. Its tensors are placed as any in `like` are."""
        models: dict[str, Tensor] = {}
        _find_tensors(like, name, models)

        def fetch(key: str, device: str) -> Tensor:
            return self.get_tensor(key, device, models.get(key))

        return _values.decode(self._choose(name, self.values[name]), fetch)

    def get_tensor(self, name: str, device: str, like: Tensor | None) -> Tensor:
        number = self.number(name)
        shape, dtype = self.reader.form(number)
        if like is not None and tuple(like.shape) == shape and not like.is_meta:
            tensor = torch.empty_like(like.detach(), dtype=dtype)
        else:
            usable = device == "cuda" and torch.cuda.is_available()
            tensor = torch.empty(shape, dtype=dtype, device=device if usable else "cpu")
        self.fill(number, tensor)
        return tensor

    def number(self, name: str, any_replica: bool = False) -> int:
        """Which stored tensor `name` is on this rank."""
        return self._choose(name, self.tensors[name], any_replica)

    def excuses(self, name: str, why: str) -> bool:
        """Whether loading may leave `name` alone. If so, it will say so."""
        if self.passed_over is not None:
            self.passed_over.append(f"{f'{self.entry}/{name}'.removesuffix('/value')!r} ({why})")
        return self.passed_over is not None

    def fits(self, name: str, number: int, tensor: Tensor) -> bool:
        """Whether a stored tensor has the shape and the sort of `tensor`. If strict, it must."""
        if problem := unfit(tensor):
            raise CheckpointError(f"'{self.entry}/{name}' {problem}")
        shape, dtype = self.reader.form(number)
        castable = dtype.is_floating_point and tensor.is_floating_point()
        castable |= dtype.is_complex and tensor.is_complex()
        if shape == tuple(tensor.shape) and (castable or dtype == tensor.dtype):
            return True
        here = f"{tensor.dtype} of shape {tuple(tensor.shape)}"
        forms = f"{dtype} of shape {shape} in the checkpoint, but {here} here"
        if self.excuses(name, forms):
            return False
        raise CheckpointError(f"'{self.entry}/{name}' is {forms}. {CURE}")

    def fill(self, number: int, tensor: Tensor) -> None:
        self.reader.fill(number, [(Region.of(tensor).origin, _torch.local(tensor).detach())])

    def _choose(self, name: str, variants: list[Any], any_replica: bool = False) -> Any:
        self.used.add(name)
        if len(variants) == 1:
            return variants[0]["is"]
        saved = self.reader.manifest["grid"]
        grid, rank = self._coordinator.grid, self._coordinator.rank
        alike: Callable[[int], bool]
        if saved == grid and any(rank in variant["ranks"] for variant in variants):
            alike = rank.__eq__
        elif saved[::2] == grid[::2]:
            alike = lambda old: _position(old, saved) == _position(rank, grid)  # noqa: E731
        else:
            alike, any_replica = lambda old: True, False
        found = [variant["is"] for variant in variants if any(map(alike, variant["ranks"]))]
        if len(found) > 1 and any_replica:
            notice(
                f"each replica saved buffers of its own for {self.entry!r}. As the number of "
                "replicas has changed, all now take those of the first."
            )
        elif len(found) != 1:
            label = f"{self.entry}/{name}".removesuffix("/value")
            raise PerRankError(
                f"{label!r} differed between the ranks that saved it ({_describe(saved)}), so it "
                f"has no one value here ({_describe(grid)}). Load on as many ranks as saved, "
                f"arranged alike, or leave {self.entry!r} out."
            )
        return found[0]


def _position(rank: int, grid: list[int]) -> tuple[int, int]:
    """A rank's pipeline stage and tensor-parallel index."""
    return rank // (grid[1] * grid[2]), rank % grid[2]


def _describe(grid: list[int]) -> str:
    return "pp={}, dp={}, tp={}".format(*grid)


def _find_tensors(nest: Any, path: str, found: dict[str, Tensor]) -> None:
    """Name the tensors in `nest` as `_values.encode` would."""
    if isinstance(nest, Tensor):
        if nest.layout == torch.strided:
            found[path] = nest
    elif isinstance(nest, (Mapping, list, tuple)):
        for key, item in nest.items() if isinstance(nest, Mapping) else enumerate(nest):
            _find_tensors(item, f"{path}/{key}", found)
