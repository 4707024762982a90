"""Expressions of a sharded gradient that end in one number, like `grad.isfinite().all()`.

Their intermediate tensors have no memory either. Each only remembers what it stands for, and the
final reduction is answered from the gradient's norms.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from lockstep import _torch

# Which elements a mask is true for.
FINITE, NAN, INF = 1, 2, 4
_ANY = FINITE | NAN | INF


class Derived(torch.Tensor):
    """A gradient's "values" in another shape or dtype, their "abs" or "square", or a mask."""

    source: Any
    form: str | int
    _seen_version: int

    @staticmethod
    def __new__(cls, source: Any, form: str | int, like: torch.Tensor) -> "Derived":
        self = _torch.hollow_tensor(cls, like, like.dtype, source.device)
        self.source, self.form, self._seen_version = source, form, _torch.version(source)
        return self

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<derived from {self.source!r}>"

    def _no_memory(self, *args: object, **kwargs: object) -> Any:
        self.source.refuse("is sharded over the ranks, so what is derived from it has no memory")

    data_ptr = untyped_storage = numpy = tolist = __array__ = __reduce_ex__ = _no_memory
    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        operands = [leaf for leaf in _torch.leaves([args, kwargs]) if isinstance(leaf, Derived)]
        source, result = operands[0].source, NotImplemented
        if any(each._seen_version != _torch.version(each.source) for each in operands):
            source.refuse("is sharded, and has changed since this tensor was derived from it")
        if args[0] is operands[0] and all(each.source is source for each in operands):
            result = derive(func, source, args[0].form, args, kwargs or {})
        if result is NotImplemented:
            source.unsupported(func.overloadpacket)
        return result


def derive(func: Any, source: Any, form: str | int, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of `func` on `args`, of which the first is that `form` of `source`."""
    name, rest = func.overloadpacket.__name__, args[1:]
    if "out" in kwargs or source.is_complex():
        return NotImplemented
    if name == "linalg_vector_norm" and form in ("values", "abs"):
        like = _on_meta(func, args, kwargs)
        order = rest[0] if rest else 2
        return NotImplemented if like.dim() else source.norm(order, dtype=like.dtype)
    if (reduce := _REDUCTIONS.get((name, form if isinstance(form, str) else "mask"))) is not None:
        if rest or kwargs.get("dtype") is not None:
            return NotImplemented
        return torch.as_tensor(reduce(args[0], source, form), device=source.device)
    new = _mask_after(name, form, rest) if isinstance(form, int) else _form_after(name, form, args)
    if name in ("view", "_unsafe_view", "detach", "alias"):
        new = form
    if name == "_to_copy" and kwargs.get("device", source.device) == source.device:
        new = form if kwargs.get("dtype") in (torch.float32, torch.float64) else None
        new = None if isinstance(form, int) else new
    return NotImplemented if new is None else Derived(source, new, _on_meta(func, args, kwargs))


def _form_after(name: str, form: str, args: Any) -> str | int | None:
    other = args[1] if len(args) == 2 else None
    is_number = isinstance(other, (int, float))
    if form == "square":
        return None
    if name in ("eq", "ne"):  # torch writes `isfinite` as `(x == x) * (x.abs() != inf)`.
        kinds = INF if is_number and (form, other) == ("abs", math.inf) else None
        kinds = FINITE | INF if other is args[0] else kinds
        return kinds and (kinds if name == "eq" else _ANY ^ kinds)
    if (name == "pow" and is_number and other == 2) or (name == "mul" and other is args[0]):
        return "square"
    return "abs" if name == "abs" else {"isnan": NAN, "isinf": INF}.get(name)


def _mask_after(name: str, kinds: int, rest: Any) -> int | None:
    if name in ("bitwise_not", "logical_not"):
        return _ANY ^ kinds
    if len(rest) != 1 or not isinstance(rest[0], Derived) or not isinstance(rest[0].form, int):
        return None
    if name in ("mul", "bitwise_and", "logical_and"):
        return kinds & rest[0].form
    return kinds | rest[0].form if name in ("bitwise_or", "logical_or") else None


def _on_meta(func: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
    """A tensor with the shape and dtype of the result."""
    args = _torch.map_tensors(lambda t: torch.empty(t.shape, dtype=t.dtype, device="meta"), args)
    return func(*args, **{key: value for key, value in kwargs.items() if key != "device"})


def _sum_of_squares(tensor: torch.Tensor, source: Any, _: object) -> torch.Tensor:
    return source.norm(dtype=torch.float64).square().to(tensor.dtype)


def _mean_magnitude(tensor: torch.Tensor, source: Any, _: object) -> torch.Tensor:
    return (source.norm(1, dtype=torch.float64) / tensor.numel()).to(tensor.dtype)


_REDUCTIONS: dict[tuple[str, str], Callable[[torch.Tensor, Any, Any], Any]] = {
    ("any", "mask"): lambda _, source, kinds: source.count(kinds, exact=False) > 0,
    ("all", "mask"): lambda _, source, kinds: source.count(_ANY ^ kinds, exact=False) == 0,
    ("sum", "mask"): lambda _, source, kinds: source.count(kinds, exact=True),
    ("sum", "square"): _sum_of_squares,
    ("max", "abs"): lambda tensor, source, _: source.norm(math.inf, dtype=tensor.dtype),
    ("sum", "abs"): lambda tensor, source, _: source.norm(1, dtype=tensor.dtype),
    ("mean", "abs"): _mean_magnitude,
}
