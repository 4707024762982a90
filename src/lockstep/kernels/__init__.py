"""Tensors in, tensors out: Triton on GPUs, ATen and xxhash elsewhere. Nothing waits for a GPU."""

from lockstep.kernels.hashing import digest
from lockstep.kernels.memory import flat, is_dense

__all__ = ["digest", "flat", "is_dense"]
