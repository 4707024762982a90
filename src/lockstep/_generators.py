"""Borrowing the global random generators."""

import contextlib
import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch


@contextlib.contextmanager
def kept(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Put back torch's `generators`, and NumPy's and Python's, afterwards."""
    states = [generator.get_state() for generator in generators]
    python_state = random.getstate()
    numpy_state: Any = np.random.get_state(legacy=False)
    try:
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
        random.setstate(python_state)
        if isinstance(words := numpy_state["state"].get("key"), np.ndarray):
            numpy_state["state"]["key"] = words.tolist()  # NumPy reads a list much faster.
        np.random.set_state(numpy_state)
