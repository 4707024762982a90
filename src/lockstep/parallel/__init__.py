"""The rare modes: `Join`, tied weights, norms over the grid, and gradients assigned by hand."""
