"""Tensors in, tensors out: Triton on GPUs, ATen and xxhash elsewhere. Nothing waits for a GPU."""

from lockstep.kernels.adam import AdamPlan, broken_seals, check_seals, reseal
from lockstep.kernels.hashing import digest
from lockstep.kernels.hyper import Hyper, StepInputs
from lockstep.kernels.memory import GRANULE, flat, is_dense
from lockstep.kernels.norms import binned_squares, squared_norms, sum_bins
from lockstep.kernels.pieces import Piece, make_pieces

__all__ = [
    "GRANULE",
    "AdamPlan",
    "Hyper",
    "Piece",
    "StepInputs",
    "binned_squares",
    "broken_seals",
    "check_seals",
    "digest",
    "flat",
    "is_dense",
    "make_pieces",
    "reseal",
    "squared_norms",
    "sum_bins",
]
