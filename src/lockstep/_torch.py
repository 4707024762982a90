"""Every private or version-dependent use of torch, so that a new release breaks one file."""

import torch


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def raw_stream(device: torch.device) -> int:
    """The handle of a GPU's current stream, without the cost of a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device.index)
