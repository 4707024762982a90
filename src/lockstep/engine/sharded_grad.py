"""The `.grad` of a parameter whose gradient is sharded. See Note [Sharded gradients].

It has the gradient's shape and no memory. It does what clipping, loss scaling, zeroing and autograd
ask of a gradient, and refuses everything else. Under amp the shards may stay scaled, but it shows
the true gradient.
"""

import collections
import functools
import inspect
import math
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from lockstep import _torch, kernels
from lockstep.engine.derived_grad import FINITE, INF, NAN, derive
from lockstep.engine.reconcile import BROKEN, CARRIED, CLEARED
from lockstep.engine.shards import ShardedSlot
from lockstep.errors import LockstepError
from lockstep.params import registry
from lockstep.params.changes import grad_dtype

aten = torch.ops.aten

_CURE = "Pass shard_grads=False to the optimizer to keep whole gradients on every rank."


def _refusing(use: str) -> Callable[..., NoReturn]:
    return lambda self, *args, **kwargs: self.unsupported(use)


class ShardedGrad(torch.Tensor):
    """A sharded gradient."""

    _slot: weakref.ref[ShardedSlot]
    _name: str

    @staticmethod
    def __new__(cls, slot: ShardedSlot) -> "ShardedGrad":
        self = _torch.hollow_tensor(cls, slot.param, grad_dtype(slot.param), slot.param.device)
        self._slot, self._name = weakref.ref(slot), slot.name
        return self

    def slot(self) -> ShardedSlot:
        """The slot that holds this gradient."""
        slot = self._slot()
        if slot is None or slot.sharded_grad is not self:
            self.refuse("was sharded, and a later backward or another layout has replaced it")
        if settle := slot.shard.settle():
            settle()
        return slot

    def count(self, kinds: int, exact: bool) -> int:
        """How many elements are of those kinds. Unless `exact`, just 0 or more than 0.

        The 2-norm usually tells. Where it does not, this is a collective.
        """
        slot = _reduced(self)
        norm = 0.0 if slot.state == CLEARED else float(slot.norms.of_order(2)[slot.row])
        # Scaling multiplies the norm, without seeing the elements that it has made overflow.
        if norm < (torch.finfo(slot.piece.dtype).max if slot.norms.scaled else math.inf):
            return self.numel() if kinds & FINITE else 0
        if not (exact or slot.norms.scaled):
            if math.isnan(norm) and kinds & NAN:
                return 1
            if math.isinf(norm) and kinds == NAN:
                return 0
            # The square of a finite number can overflow too, unless that is an fp16 one.
            if math.isinf(norm) and kinds & INF and slot.piece.dtype == torch.float16:
                return 1
        tests = {FINITE: torch.isfinite, NAN: torch.isnan, INF: torch.isinf}
        here = sum(int(test(slot.piece).sum()) for kind, test in tests.items() if kind & kinds)
        return slot.norms.count(slot.name, here)

    def add_mean(self, mean: torch.Tensor) -> None:
        """Add a whole gradient that is the same on every rank, and at the shards' loss scale."""
        slot = self.slot()
        slot.piece += slot.owned_part(mean)
        slot.norms.known.clear()

    def refuse(self, reason: str) -> NoReturn:
        """Raise the error that names the way out."""
        raise LockstepError(f"the gradient of {self._name!r} {reason}. {_CURE}")

    def unsupported(self, use: object) -> NoReturn:
        """Refuse an operation."""
        self.refuse(f"is sharded over the ranks, so it does not support {use}")

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return f"<sharded gradient of {self._name!r}, shape {tuple(self.shape)}>"

    def detach(self) -> "ShardedGrad":
        return self

    def _set_data(self, value: torch.Tensor) -> None:
        if value is not self:
            self.refuse("is sharded over the ranks, so its `.data` cannot be assigned")

    detach_ = detach
    data = property(detach, _set_data)
    # These never reach the dispatcher, and would read a null pointer or fail obscurely.
    data_ptr = untyped_storage = storage = _refusing("access to its memory")
    numpy = tolist = __array__ = __dlpack__ = _refusing("conversion")
    __reduce_ex__ = __deepcopy__ = _refusing("copying or saving")
    __cuda_array_interface__ = property()
    __torch_function__ = _torch.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        first, *rest = args
        packet = func.overloadpacket
        result = NotImplemented
        handler = _ONE.get(packet) if isinstance(first, ShardedGrad) else _MANY.get(packet)
        if handler is not None and _accepts(handler, len(args), *kwargs):
            result = handler(first, *rest, **kwargs)
        elif isinstance(first, ShardedGrad):
            result = derive(func, first, "values", args, kwargs)
        if result is NotImplemented:
            culprit = next(t for t in _torch.leaves([args, kwargs]) if isinstance(t, ShardedGrad))
            culprit.unsupported(packet)
        return result


def local_gradient(param: torch.Tensor) -> torch.Tensor | None:
    """What autograd adds the next gradient of `param` to. See Note [Sharded gradients]."""
    grad = param.grad
    return grad.slot().local if isinstance(grad, ShardedGrad) else grad


def set_local_gradient(param: torch.Tensor, grad: torch.Tensor | None) -> None:
    """Replace that, and leave any shards as they are."""
    if isinstance(sharded := param.grad, ShardedGrad):
        sharded.slot().local = grad
    else:
        param.grad = grad


@functools.cache
def _accepts(handler: Callable[..., Any], count: int, *keywords: str) -> bool:
    """Whether `handler` knows the overload that takes such arguments."""
    try:
        inspect.signature(handler).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _reduced(grad: ShardedGrad) -> ShardedSlot:
    """The slot of a gradient that has no local part."""
    slot = _intact(grad)
    if slot.local is not None:
        grad.refuse("is sharded, and what no_sync() has added to it is not averaged yet")
    return slot


def _at_rest(grad: ShardedGrad) -> ShardedSlot:
    slot = grad.slot()
    if slot.shard.in_flight:
        grad.refuse("is on its way to the other ranks, and cannot be used until backward has ended")
    return slot


def _intact(grad: ShardedGrad) -> ShardedSlot:
    slot = _at_rest(grad)
    if slot.state == BROKEN:
        grad.refuse("was being sharded when its backward failed; zero the gradients first")
    return slot


def _is_scalar(value: object) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1 and not isinstance(value, ShardedGrad)
    return isinstance(value, (int, float))


def _add(grad: ShardedGrad, new: Any, alpha: float = 1) -> Any:
    if not _torch.is_accumulator(_torch.running_node()) or alpha != 1:
        return _add_to_shards(grad, new, alpha)
    slot = grad.slot()
    if slot.local is None:
        # Autograd may have given the same tensor to others.
        slot.local = new.clone()
    else:
        slot.local += new
    return grad


def _zero(grad: ShardedGrad) -> ShardedGrad:
    slot = _at_rest(grad)
    slot.state, slot.local = CLEARED, None
    return grad


def _scale_all(grads: Sequence[ShardedGrad], factor: Any, divide: bool = False) -> None:
    if isinstance(factor, torch.Tensor):
        factor = _torch.whole(factor).reshape(())
    widen = isinstance(factor, torch.Tensor) and factor.element_size() > 2
    by_norms = collections.defaultdict(list)
    for slot in map(_intact, grads):
        by_norms[slot.norms].append(slot.row)
        for part in (slot.piece if slot.owned else None, slot.local):
            if part is not None:
                # A GPU would first round a wider factor to half precision, where 65536 is infinite.
                wide = part.float() if widen and part.element_size() == 2 else part
                part.copy_(wide.div_(factor) if divide else wide.mul_(factor))
    for norms, rows in by_norms.items():
        norms.scale(rows, 1 / factor if divide else factor)


def _scale(divide: bool) -> Callable[..., Any]:
    def scale(grad: ShardedGrad, factor: object, rounding_mode: str | None = None) -> Any:
        if rounding_mode or not _is_scalar(factor):
            return NotImplemented
        _scale_all([grad], factor, divide)
        return grad

    return scale


def _edit(grad: ShardedGrad, operation: str, *operands: Any) -> tuple[ShardedSlot, Any]:
    """Begin an edit of single elements, which the step compares between the ranks.

    Returns the slot, and the loss scale that its shard holds.
    """
    slot = _reduced(grad)
    if slot.state == CLEARED:
        slot.piece.zero_()
        slot.state = CARRIED
    numbers = [None if isinstance(value, torch.Tensor) else value for value in operands]
    slot.norms.edits.append((slot.row, f"{operation}{numbers}"))
    for value in operands:
        if isinstance(value, torch.Tensor) and value is not slot.param:
            slot.norms.operands.append(kernels.digest([_torch.local(value).detach()]))
    slot.norms.known.clear()
    scale = registry.loss_scale(slot.param)
    return slot, 1 if scale is None else scale


def _clamp(grad: ShardedGrad, min: Any = None, max: Any = None) -> Any:
    if not all(bound is None or _is_scalar(bound) for bound in (min, max)):
        return NotImplemented
    slot, scale = _edit(grad, "clamp", min, max)
    slot.piece.clamp_(*(None if bound is None else bound * scale for bound in (min, max)))
    return grad


def _add_to_shards(grad: ShardedGrad, other: Any, alpha: float) -> Any:
    """Add what is the same on all ranks, as weight decay does."""
    if isinstance(other, ShardedGrad) or _torch.backward_id() != -1:
        return NotImplemented
    slot, scale = _edit(grad, "add", other, alpha)
    part = slot.owned_part(other) if isinstance(other, torch.Tensor) else other
    slot.piece.add_(part if isinstance(scale, int) else part * scale.reshape(1), alpha=alpha)
    return grad


def _nan_to_num(grad: ShardedGrad, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Any:
    slot, scale = _edit(grad, "nan_to_num", nan, posinf, neginf)
    largest = torch.finfo(grad.dtype).max
    pairs = zip((nan, posinf, neginf), (0.0, largest, -largest), strict=True)
    slot.piece.nan_to_num_(*(usual if x is None else x * float(scale) for x, usual in pairs))
    return grad


def _norm(
    grad: ShardedGrad, ord: float = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Any:
    if keepdim or (dim and len(dim) != grad.ndim):
        return NotImplemented
    slot = _reduced(grad)
    # Under amp, whole gradients of half weights are widened to fp32, so their norms are too.
    least = grad.dtype if registry.info(slot.param).scale is None else torch.float32
    dtype = (dtype or torch.promote_types(grad.dtype, least)).to_real()
    if slot.state == CLEARED:
        return torch.zeros((), dtype=dtype, device=grad.device)
    norm = slot.norms.of_order(ord)[slot.row]
    if ord != 0 and (scale := registry.loss_scale(slot.param)) is not None:
        norm = norm / scale
    return norm.to(grad.device, dtype, copy=True)


def _norms(grads: Sequence[torch.Tensor], ord: float = 2, dtype: Any = None) -> list[torch.Tensor]:
    return [torch.linalg.vector_norm(grad, ord, dtype=dtype) for grad in grads]


def _unscale(grads: Sequence[torch.Tensor], found_inf: torch.Tensor, inverse: torch.Tensor) -> None:
    """GradScaler's check. The norms are the same on every rank, so its verdict is too."""
    sharded = [grad for grad in grads if isinstance(grad, ShardedGrad)]
    if whole := [grad for grad in grads if not isinstance(grad, ShardedGrad)]:
        aten._amp_foreach_non_finite_check_and_unscale_(whole, found_inf, inverse)
    slots = [slot for slot in map(_reduced, sharded) if slot.state == CARRIED]
    if slots:
        norms = torch.stack([slot.norms.of_order(2)[slot.row] for slot in slots])
        found_inf.masked_fill_(~norms.isfinite().all(), 1.0)
    _scale_all(sharded, inverse)


def _each(method: str) -> Callable[..., None]:
    def each(grads: Sequence[torch.Tensor], *operands: Any, **options: Any) -> None:
        for index, grad in enumerate(grads):
            own = (x[index] if isinstance(x, list) else x for x in operands)
            getattr(grad, method)(*own, **options)

    return each


_ONE: dict[Any, Callable[..., Any]] = {
    aten.add_: _add,
    aten.sub_: lambda grad, other, alpha=1: _add_to_shards(grad, other, -alpha),
    aten.nan_to_num_: _nan_to_num,
    aten.zero_: _zero,
    aten.fill_: lambda grad, value: _zero(grad) if value == 0 else NotImplemented,
    aten.mul_: _scale(divide=False),
    aten.div_: _scale(divide=True),
    aten.clamp_: _clamp,
    aten.clamp_min_: _clamp,
    aten.clamp_max_: lambda grad, bound: _clamp(grad, max=bound),
    aten.linalg_vector_norm: _norm,
}
_MANY: dict[Any, Callable[..., Any]] = {
    aten._foreach_zero_: _each("zero_"),
    aten._foreach_add_: _each("add_"),
    aten._foreach_sub_: _each("sub_"),
    aten._foreach_mul_: _each("mul_"),
    aten._foreach_div_: _each("div_"),
    aten._foreach_clamp_min_: _each("clamp_min_"),
    aten._foreach_clamp_max_: _each("clamp_max_"),
    aten._foreach_norm: _norms,
    aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
}
