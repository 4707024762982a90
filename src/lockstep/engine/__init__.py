"""The life of a gradient, from autograd to the mean over ranks. Start at `reducer`."""
