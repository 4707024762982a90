"""The life of a gradient, from autograd's hook to the mean over ranks. Start at `reducer`."""
