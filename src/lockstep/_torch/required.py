"""Refusing a torch that has dropped a private name whose absence would not raise by itself."""

import torch

# These are read with a default, for speed, or are only ever set.
_QUIET_NAMES = ((torch.Tensor, "_version"), (torch.nn.Module, "_compiled_call_impl"))


def check_quiet_names() -> None:
    for owner, name in _QUIET_NAMES:
        if not hasattr(owner, name):
            raise ImportError(
                f"torch {torch.__version__} has no {owner.__name__}.{name}, which lockstep needs. "
                "Upgrade lockstep, or use a torch from 2.11 to 2.16."
            )


check_quiet_names()
