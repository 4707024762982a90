"""Tensors in, tensors out: Triton on GPUs, ATen and xxhash elsewhere. Nothing waits for a GPU."""

from lockstep.kernels.adam import AdamPlan, checksum_mismatches, reset_checksums, verify_checksums
from lockstep.kernels.hashing import Hasher, digest, part_digests
from lockstep.kernels.hyper import Hyper, MuonHyper, StepInputs
from lockstep.kernels.memory import GRANULE, flat, is_dense, overlapping
from lockstep.kernels.muon import MuonPlan
from lockstep.kernels.norms import binned_squares, squared_norms, sum_bins
from lockstep.kernels.pieces import Matrix, Piece, make_pieces

__all__ = [
    "GRANULE",
    "AdamPlan",
    "Hasher",
    "Hyper",
    "Matrix",
    "MuonHyper",
    "MuonPlan",
    "Piece",
    "StepInputs",
    "binned_squares",
    "checksum_mismatches",
    "digest",
    "flat",
    "is_dense",
    "make_pieces",
    "overlapping",
    "part_digests",
    "reset_checksums",
    "squared_norms",
    "sum_bins",
    "verify_checksums",
]
