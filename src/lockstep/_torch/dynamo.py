"""Keeping `torch.compile` out of lockstep's own code."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

F = TypeVar("F", bound=Callable[..., Any])


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of `function` and its callees, without importing it now."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def passes_through_compile(function: F) -> F:
    """Have `torch.compile` leave the frames of `function` alone, but not those of its callees."""
    return _skip_frames(function, "DEFAULT")


def hidden_from_compile(function: F) -> F:
    """`uncompiled` at no cost a call, for what only autograd calls."""
    return _skip_frames(function, "SKIP")


def _skip_frames(function: F, callees: str) -> F:
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def breaks_the_graph(function: F) -> F:
    """Like `passes_through_compile`, also where compiled code calls `function`."""
    return torch._disable_dynamo(function, recursive=False)  # type: ignore[return-value]


def let_subclasses_into_graphs() -> None:
    """Turn off a check on custom ops that fails for any tensor subclass given to compiled code."""
    from torch._functorch import config

    if hasattr(config, "check_custom_op_aliasing"):
        config.check_custom_op_aliasing = False


def compiled_graphs() -> int:
    """How many graphs `torch.compile` has made so far."""
    module = sys.modules.get("torch._dynamo.utils")
    return 0 if module is None else module.counters["stats"]["unique_graphs"]
