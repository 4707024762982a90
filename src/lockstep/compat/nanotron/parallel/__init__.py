"""`nanotron.parallel`."""

from lockstep.compat.nanotron.parallel.context import ParallelContext

__all__ = ["ParallelContext"]
