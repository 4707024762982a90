"""Checkpoints that each rank writes a share of, and that load at any world size."""
