"""Checking a count that a user has passed."""

import contextlib
import operator
from typing import Any


def whole_number(name: str, value: Any, least: int) -> int:
    """`value` as an int, which must be `least` or more."""
    with contextlib.suppress(TypeError):
        if (number := operator.index(value)) >= least:
            return number
    raise ValueError(f"{name} must be a whole number, {least} or more, but got {value!r}.")
