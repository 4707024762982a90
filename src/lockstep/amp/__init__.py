"""Mixed precision for any torch optimizer, with the interface of apex's amp."""

from lockstep.amp.frontend import (
    initialize,
    load_state_dict,
    master_params,
    scale_loss,
    state_dict,
)

__all__ = ["initialize", "load_state_dict", "master_params", "scale_loss", "state_dict"]
