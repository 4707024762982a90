"""Which reducer averages a parameter's gradient, when several wrappers and optimizers hold it.

The newest wrapper's does. Without one, the newest sharded optimizer's own reducer does. Reducers
are in a higher layer; all that is read of one here is `of_optimizer`.
"""

import weakref
from typing import Any

import torch

from lockstep.params import registry


class _Epoch:
    """Weak references call `advance` until the very end, when a module's globals may be gone."""

    number = 0

    def advance(self, _: object = None) -> None:
        """Have every reducer look at its parameters again."""
        self.number += 1


epoch = _Epoch()  # Its number changes whenever some parameter's reducers do.


def add(param: torch.Tensor, reducer: Any) -> None:
    """Put `reducer` in line for `param`, for as long as it lives."""
    record = registry.info(param)
    if not any(ref() is reducer for ref in record.reducers):
        alive = [ref for ref in record.reducers if ref() is not None]
        record.reducers, record.owner = [*alive, weakref.ref(reducer, epoch.advance)], None
        epoch.advance()


def remove(param: torch.Tensor, reducer: Any) -> None:
    """Take `reducer` out of line for `param`."""
    record = registry.info(param)
    record.reducers, record.owner = [ref for ref in record.reducers if ref() is not reducer], None
    epoch.advance()


def resolve(record: registry.ParamInfo) -> Any:
    """The owner of the parameter that has this record. It is kept there, for the gradient hook."""
    alive = [reducer for ref in record.reducers if (reducer := ref()) is not None]
    eligible = [r for r in alive if not r.of_optimizer] or ([] if record.ignored else alive)
    record.owner = weakref.ref(eligible[-1]) if eligible else None
    return eligible[-1] if eligible else None


def owner(param: torch.Tensor) -> Any:
    """The reducer that averages the gradient of `param`, or None."""
    return resolve(registry.lookup(param))


def sharder(param: torch.Tensor) -> Any:
    """The reducer of the newest sharded optimizer that steps `param`, or None."""
    reducers = (ref() for ref in reversed(registry.lookup(param).reducers))
    return next((reducer for reducer in reducers if reducer and reducer.of_optimizer), None)


def wrapper(param: torch.Tensor) -> Any:
    """The reducer of the wrapper over whose ranks `param` is sharded, or None."""
    reference = registry.lookup(param).wrapper
    return reference and reference()
