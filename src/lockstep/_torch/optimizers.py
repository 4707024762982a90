"""The insides of optimizers and of `GradScaler`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lockstep._torch.dynamo import F


def fused_adam(decoupled: bool) -> Callable[..., None]:
    """torch's multi-tensor AdamW or Adam kernel."""
    return torch._fused_adamw_ if decoupled else torch._fused_adam_


def optimizer_load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks that users want run before and after `optimizer.load_state_dict`."""
    before = optimizer._optimizer_load_state_dict_pre_hooks
    after = optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


def steps_in_backward(param: torch.Tensor) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` has been given `param`."""
    return hasattr(param, "_in_backward_optimizers")


_blind: set[object] = set()


def blind_to_weights(hook: F) -> F:
    """Mark a global step pre-hook as one that `inside_step_hooks` may leave out of account."""
    _blind.add(hook)
    return hook


@contextlib.contextmanager
def inside_step_hooks(
    optimizer: Any, before: Callable[[], None], after: Callable[[], None]
) -> Iterator[bool]:
    """Run `before` as the last pre-hook of `step`, and `after` as its first post-hook.

    Yields whether there are any step hooks. If not, neither is run.
    """
    module = sys.modules[torch.optim.Optimizer.__module__]
    own = vars(optimizer)
    hooked = "_optimizer_step_post_hooks" in own and bool(
        own["_optimizer_step_pre_hooks"]
        or own["_optimizer_step_post_hooks"]
        or not _blind.issuperset(module._global_optimizer_pre_hooks.values())
        or module._global_optimizer_post_hooks
    )
    with contextlib.ExitStack() as stack:
        if hooked:
            stack.enter_context(optimizer.register_step_pre_hook(lambda *_: before()))
            handle = stack.enter_context(optimizer.register_step_post_hook(lambda *_: after()))
            optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
        yield hooked


def note_step(optimizer: Any) -> None:
    """Tell a scheduler that `step` was called, though it was skipped, so that it does not warn."""
    optimizer._opt_called = True


def grad_scaler_record(scaler: Any, optimizer: object) -> tuple[bool, dict[Any, torch.Tensor]]:
    """Whether a GradScaler has unscaled `optimizer`'s gradients, and its live overflow flags."""
    record = scaler._per_optimizer_states[id(optimizer)]
    return record["stage"].name == "UNSCALED", record["found_inf_per_device"]


def grad_scaler_scale(scaler: Any) -> torch.Tensor:
    """A GradScaler's scale, without waiting for its device."""
    return scaler._check_scale_growth_tracker("step")[0]


def note_unscaled(scaler: Any, optimizer: object) -> None:
    """Tell a GradScaler that `optimizer` has unscaled its own gradients."""
    record = scaler._per_optimizer_states[id(optimizer)]
    record["stage"] = type(record["stage"]).UNSCALED


def casting_state_on_load() -> contextlib.AbstractContextManager[Any]:
    """Have `load_state_dict` cast state to its parameter's dtype, without torch 2.16's warning."""
    choose = getattr(torch.optim, "preserve_state_dtype_on_load", None)
    return contextlib.nullcontext() if choose is None else choose(False)
