"""NVIDIA apex's names, on lockstep's engine and torch's operators. See docs/from-apex.md."""

from lockstep.compat.apex import amp, fp16_utils, normalization, optimizers, parallel

__all__ = ["amp", "fp16_utils", "normalization", "optimizers", "parallel"]
