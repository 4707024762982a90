"""The data-parallel part of nanotron's interface."""
