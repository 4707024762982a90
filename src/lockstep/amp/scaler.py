"""One loss's scale. It lives on the device, so that following it never waits for a GPU."""

import torch
from torch import Tensor

from lockstep.kernels.backend import upload

START = 2.0**16
WINDOW = 2000  # Clean steps before the scale doubles.


class LossScaler:
    """Halves on overflow and doubles after `WINDOW` clean steps, unless it is static.

    Attributes:
        scale: An fp32 scalar. It is replaced and never written to, so whoever keeps it knows for
            good what some gradients were multiplied by.
        scale_in_graphs: Where captured graphs read it. It is filled before each replay.
        is_one: Whether the scale is 1 and will stay so.
    """

    def __init__(
        self, loss_scale: float | str, floor: float, ceiling: float, device: torch.device
    ) -> None:
        self.dynamic = loss_scale == "dynamic"
        self.floor, self.ceiling = floor, ceiling
        self._device = device
        self.scale_in_graphs = torch.ones((), dtype=torch.float32, device=device)
        self.set(max(floor, min(START, ceiling)) if self.dynamic else float(loss_scale))

    def set(self, scale: float, unskipped: int = 0) -> None:
        """Go on from `scale`, after `unskipped` clean steps."""
        self.scale = upload(scale, torch.float32, self._device)
        self._unskipped = upload(unskipped, torch.int64, self._device)
        self.is_one = not self.dynamic and scale == 1
        self._before: tuple[Tensor, Tensor, Tensor] | None = None

    def get(self) -> tuple[float, int]:
        """The arguments of `set` that describe it now. Waits for the device."""
        return self.scale.item(), int(self._unskipped)

    def begin(self, device: torch.device | None = None) -> None:
        """A loss on `device` is being scaled, so the steps that follow are a new iteration's."""
        self._before = None
        if device is not None and device.type != "cpu" and self._device.type == "cpu":
            self._device, self.scale_in_graphs = device, self.scale_in_graphs.to(device)
            self.set(*self.get())

    def report(self, overflow: Tensor) -> Tensor:
        """Count a step in, and return whether the scale was at its floor.

        The steps of several optimizers on the same backwards make one update together.
        """
        overflow = overflow.to(self._device)
        if self._before is None:
            scale, unskipped = self.scale, self._unskipped
        else:
            scale, unskipped, earlier = self._before
            overflow = overflow | earlier
        self._before = scale, unskipped, overflow
        unskipped = unskipped + 1
        due = unskipped >= WINDOW
        raised = torch.where(due, (scale * 2).clamp(max=self.ceiling), scale)
        self.scale = torch.where(overflow, (scale / 2).clamp(min=self.floor), raised)
        self._unskipped = unskipped.masked_fill(overflow | due, 0)
        return scale <= self.floor
