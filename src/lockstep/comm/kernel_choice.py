"""Having all ranks step with the same kernels: Triton's and ATen's round differently."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch

from lockstep.errors import notice, ranks_phrase
from lockstep.kernels import backend


def agree(
    devices: Iterable[torch.device], ranks: Sequence[int], all_gather: Callable[[Any], list[Any]]
) -> None:
    """If Triton does not run for one of `ranks`, give it up on all. A collective."""
    own = {device.type: backend.uses_triton(device) for device in devices}
    found = list(zip(ranks, all_gather(own), strict=True))
    for kind in sorted(own):
        without = [rank for rank, theirs in found if not theirs.get(kind, True)]
        if without and any(theirs.get(kind) for _, theirs in found):
            backend.given_up.add(kind)
            notice(
                f"Triton does not run on {ranks_phrase(without)}, so all ranks use slower ATen "
                "kernels, to keep the same bits."
            )
