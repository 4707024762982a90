"""Digests and numbers as a record holds them."""

import math

import numpy as np


def to_words(digests: np.ndarray) -> str:
    """The low 32 bits of each digest, in hexadecimal, with spaces between."""
    return digests.astype(">u4").tobytes().hex(" ", 4)


def from_words(text: str) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(text), ">u4").astype(np.uint32)


def to_word(digest: int) -> str:
    return f"{digest % 2**32:08x}"


def to_number(value: float) -> float | str:
    """JSON has no infinity and no NaN. `float` reads both forms."""
    return value if math.isfinite(value) else str(value)
