"""Which reducer averages a parameter's gradient, when several wrappers and optimizers hold it.

The newest wrapper does. Without one, the newest sharded optimizer's own reducer does.
"""

import functools
import weakref
from typing import TYPE_CHECKING

import torch

from lockstep import _torch
from lockstep.params import registry

if TYPE_CHECKING:
    from lockstep.engine.reducer import Reducer


class _Epoch:
    """Weak references call `advance` until the very end, when a module's globals may be gone."""

    number = 0

    def advance(self, _: object = None) -> None:
        """Have every reducer look at its parameters again."""
        self.number += 1


_epoch = _Epoch()
advance = _epoch.advance


def epoch() -> int:
    """A number that changes whenever some parameter's reducers do."""
    return _epoch.number


def claim(param: torch.Tensor, reducer: "Reducer") -> None:
    """Put `reducer` in line for `param`, for as long as it lives."""
    record = registry.info(param)
    record.claims = [ref for ref in record.claims if ref() is not None]
    if not any(ref() is reducer for ref in record.claims):
        record.claims.append(weakref.ref(reducer, advance))
        record.owner = None
        advance()
    can_train = (param.is_floating_point() or param.is_complex()) and not param.is_inference()
    # Some quantized subclasses cannot have a gradient, even for a moment.
    can_train &= param.requires_grad or not _torch.is_wrapper(param)
    if can_train and not record.hooked:
        # A frozen parameter refuses hooks, but keeps one for when it is unfrozen.
        trainable = param.requires_grad
        param.requires_grad_(True)
        param.register_post_accumulate_grad_hook(functools.partial(_on_gradient, record))
        param.requires_grad_(trainable)
        record.hooked = True


def release(param: torch.Tensor, reducer: "Reducer") -> None:
    """Take `reducer` out of line for `param`."""
    record = registry.info(param)
    record.claims = [ref for ref in record.claims if ref() is not reducer]
    record.owner = None
    advance()


def owner(record: registry.ParamInfo) -> "Reducer | None":
    """The reducer that averages this parameter's gradient."""
    found = None if record.owner is None else record.owner()
    if found is None:
        for ref in record.claims:
            reducer = ref()
            if reducer is not None and (found is None or found.shards or not reducer.shards):
                found, record.owner = reducer, weakref.ref(reducer)
    return None if record.ignored and found and found.shards else found


def sharder(record: registry.ParamInfo) -> "Reducer | None":
    """The reducer of the newest sharded optimizer that steps this parameter."""
    reducers = (ref() for ref in reversed(record.claims))
    return next((reducer for reducer in reducers if reducer and reducer.shards), None)


@_torch.hidden_from_compile
def _on_gradient(record: registry.ParamInfo, param: torch.Tensor) -> None:
    if (reducer := owner(record)) is not None:
        reducer.listener.on_gradient(reducer, param)
