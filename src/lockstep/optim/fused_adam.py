"""Adam with all of its state on every rank."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep import _torch
from lockstep.optim import adam
from lockstep.optim.base import Entries, OptimizerBase
from lockstep.optim.slots import StateSlot

_KEYS = ("step", *adam.MOMENTS)


class FusedAdam(OptimizerBase):
    """AdamW or Adam in one pass over memory, with clipping and fp32 masters built in.

    It never communicates gradients: under data parallelism, wrap the model in `lockstep.DDP`.
    Half-precision weights are stepped through fp32 masters and have fp32 moments.

    Args:
        params: Parameters, or groups of them, as for any torch optimizer.
        lr: The learning rate, a number or a tensor. A tensor on the GPU is read there.
        betas: The decay rates of the two moments.
        eps: Added to the denominator, outside the square root.
        weight_decay: The rate of weight decay. Note that torch's AdamW defaults to 0.01.
        adam_w_mode: Decoupled decay as in AdamW if true, else an L2 penalty as in Adam. Groups
            store it as `decoupled_weight_decay`.
        max_grad_norm: Clip the 2-norm of all gradients to this, without changing `p.grad`.
        bias_correction: Whether the moments are corrected for starting at zero, as in torch.
        amsgrad: Refused if true.
        maximize: Whether to step up the gradient.
        skip_grad_norm: Skip a step unless the gradients' norm, before clipping, is below this.

    Attributes:
        last_grad_norm: With `max_grad_norm` or `skip_grad_norm`, the last step's norm before
            clipping, as a tensor on the parameters' device.
    """

    _rule = adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
        max_grad_norm: float | None = None,
        *,
        bias_correction: bool = True,
        amsgrad: bool = False,
        maximize: bool = False,
        skip_grad_norm: float | None = None,
    ) -> None:
        group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        group |= {"amsgrad": amsgrad, "maximize": maximize}
        defaults = adam.defaults(group, adam_w_mode, bias_correction)
        super().__init__(params, defaults, max_grad_norm, skip_grad_norm)

    def _slots_changed(self) -> None:
        super()._slots_changed()
        for slot in self._slots:
            entry = {name: slot.shaped(run) for name, run in slot.piece.moments.items()}
            # An alias, so that `entry["step"].data = ...` cannot take the piece's memory away.
            self.state[slot.param].update({"step": slot.piece.step.detach(), **entry})
        # Copies, which keep the tensors alive, so that their ids stay their own.
        self._shown = {param: dict(self.state[param]) for param in self._params}
        self._outlines = {param: _outline([entry]) for param, entry in self._shown.items()}
        # Any other entry may yet have to be adopted, so only without one does this suffice.
        self._outline = self._outline_now() if len(self.state) == len(self._slots) else None

    def _outline_now(self) -> list[int]:
        return [*map(id, self.state), *_outline(self.state.values())]

    def _refresh(self, addresses_only: bool = False) -> None:
        """Also follow entries of `state` that the user has cleared, replaced or added."""
        if self._outline_now() == self._outline:
            return super()._refresh(addresses_only)
        edited = {}
        for param in (param for group in self.param_groups for param in group["params"]):
            entry = self.state.get(param, {})
            if _outline([entry]) != self._outlines[param] if param in self._outlines else entry:
                edited[param] = {key: entry[key] for key in _KEYS if key in entry}
        for param, entry in edited.items():
            if entry:
                adam.check_entry(param, entry)
            if param in self._slot_of:
                self._slot_of[param].used = False  # Its old state need not fit any more.
        super()._refresh(addresses_only)
        if edited:
            for param, entry in edited.items():
                if param in self._slot_of:
                    _adopt(self._slot_of[param], entry)
            self._slots_changed()

    def _load_entries(self, entries: Entries) -> None:
        before, self.state = self.state, defaultdict(dict)
        for param, entry in entries.items():  # Keys of the user's own come along.
            self.state[param] = {key: value for key, value in entry.items() if key != "master"}
        try:
            super()._load_entries(entries)
        except BaseException:
            self.state = before
            raise

    @_torch.uncompiled
    def state_dict(self) -> dict[str, Any]:
        """torch AdamW's format, plus an fp32 `"master"` for each half-precision parameter."""
        self._refresh()
        with self.register_state_dict_post_hook(FusedAdam._complete, prepend=True):
            return super().state_dict()

    def _complete(self: Any, state_dict: dict[str, Any]) -> None:
        for group, packed in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for param, key in zip(group["params"], packed["params"], strict=True):
                if param in self._slot_of:
                    # Its step count is on the host: torch's AdamW would wait for one on a GPU.
                    entry = state_dict["state"][key]
                    moments = {name: entry[name] for name in adam.MOMENTS}
                    state_dict["state"][key] = entry | self._slot_of[param].entry() | moments

    def __getstate__(self) -> dict[str, Any]:
        self._refresh()
        # A scheduler leaves a wrapper of `step` on the instance, bound to this very optimizer.
        public = {k: v for k, v in vars(self).items() if not k.startswith("_") and not callable(v)}
        masters = {s.param: s.shaped(s.master()) for s in self._slots if s.piece.master is not None}
        return public | {"_saved_masters": masters, "_skipped": self._skipped}

    def __setstate__(self, state: dict[str, Any]) -> None:
        masters = state.pop("_saved_masters", {})
        super().__setstate__(state)
        if not hasattr(self, "_slots"):
            self._begin()
        self._refresh()
        for param, master in masters.items():
            slot = self._slot_of[param]
            slot.piece.write_master(slot.cut(master))


def _outline(entries: Iterable[adam.Entry]) -> list[int]:
    """Which tensors Adam's keys stand for, and where their memory is."""
    values: list[Any] = [entry.get(key) for entry in entries for key in _KEYS]
    tensors = _torch.local_all([value for value in values if isinstance(value, Tensor)])
    return [*map(id, values), *map(Tensor.data_ptr, tensors)]


def _adopt(slot: StateSlot, entry: adam.Entry) -> None:
    """Step the user's own tensors, as torch would, unless they have to be converted first."""
    piece = slot.piece
    slot.used = bool(entry)
    for name in _KEYS:
        own = getattr(piece, name)
        if not entry:
            new = torch.zeros_like(own)
        elif name == "step":
            new = torch.as_tensor(entry[name]).detach().to(own).reshape(())
        else:
            new = slot.cut(entry[name]).to(own)
        if name == "step":
            piece.step = new
        else:
            piece.moments = piece.moments | {name: new}
