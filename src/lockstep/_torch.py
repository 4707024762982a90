"""Every private or version-dependent use of torch, so that a new release breaks one file."""

from datetime import timedelta

import torch
import torch.distributed as dist


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def raw_stream(device: torch.device) -> int:
    """The handle of a GPU's current stream, without the cost of a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def backend_timeout(group: dist.ProcessGroup) -> timedelta | None:
    """How long collectives on `group` may wait, or None if its back end does not say."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if hasattr(options, "_timeout"):
            return options._timeout  # type: ignore[union-attr]
    return None


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Change how long collectives on `group` may wait, if its back end ever waits."""
    for device in group._device_types:
        backend = group._get_backend(device)
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timeout)
