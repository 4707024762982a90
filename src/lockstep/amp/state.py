"""What the last `initialize` has set up. As in apex, there is one such state in a process."""

from dataclasses import dataclass, field

import torch

from lockstep.amp.options import Options
from lockstep.amp.scaler import LossScaler


@dataclass(frozen=True, eq=False)
class Scaling:
    """How the loss of a backward was scaled. One stands for each use of `scale_loss`."""

    unit: torch.Tensor | None = None  # None means 1.
    loss_id: int | None = None


@dataclass
class State:
    """The settings and scalers in force."""

    initialized: bool = False
    options: Options | None = None  # None if amp is not enabled.
    scalers: list[LossScaler] = field(default_factory=list)
    verbosity: int = 1
    active: Scaling | None = None  # Inside `scale_loss`. Autograd's threads read it too.

    @property
    def dynamic(self) -> bool:
        """Whether steps are checked for overflow."""
        return any(scaler.dynamic for scaler in self.scalers)

    @property
    def scaled(self) -> bool:
        """Whether any loss may be multiplied by something other than 1."""
        return not all(scaler.is_one for scaler in self.scalers)


state = State()
