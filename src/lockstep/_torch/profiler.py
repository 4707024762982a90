"""Naming lockstep's work in torch's profiler."""

import contextlib

import torch

_UNNAMED = contextlib.nullcontext()


def profiled(name: str) -> contextlib.AbstractContextManager[object]:
    """`record_function`, which takes microseconds, only while a profiler runs."""
    return torch.profiler.record_function(name) if torch.autograd._profiler_enabled() else _UNNAMED
