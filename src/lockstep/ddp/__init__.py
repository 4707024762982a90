"""The data-parallel wrapper."""
