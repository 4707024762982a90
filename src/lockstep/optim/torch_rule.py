"""Any torch optimizer class as an `UpdateRule` for whole tensors."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from lockstep import _torch, kernels
from lockstep.kernels import state_digests
from lockstep.kernels.memory import reals
from lockstep.kernels.pieces import reconciled
from lockstep.optim import state_dicts
from lockstep.optim.base import Entries, Gradients, Group
from lockstep.optim.coupling import coupling, names_parameters, refusal
from lockstep.optim.inner import Inner, Member, name_in, options_of, standing_for
from lockstep.optim.slots import StateSlot
from lockstep.params import registry
from lockstep.params.protocols import algorithm_of

# Where a state dict has the entries that hold only a master. A class would take them for its own.
IDLE = "idle_masters"


class TorchRule:
    """Steps as `kind(groups, **arguments)` would."""

    def __init__(self, kind: Any, arguments: Mapping[str, Any]) -> None:
        self._make = lambda groups: kind(groups, **arguments)
        self._arguments, self.inner = [arguments, getattr(kind, "keywords", {})], Inner(self._make)

    @property
    def algorithm(self) -> str:
        return algorithm_of(self.inner.optimizer)

    def prepare_group(self, group: Group, defaults: Group) -> None:
        """The class checks them, in `whole_costs`."""

    def whole_costs(self, groups: Sequence[Group]) -> dict[Tensor, int]:
        params = [param for group in groups for param in group["params"]]
        for param in (param for param in params if _torch.local(param) is not param):
            raise ValueError(
                f"ShardedOptimizer needs all of {registry.describe(param)} on one rank, but it is "
                "a DTensor. Use the optimizer's class by itself, or DistributedFusedAdam."
            )
        if len(groups) > len(self.inner):
            self._check(groups)
            self.inner.add_groups(groups[len(self.inner) :])
        return {param: max(1, param.numel()) for param in params}

    def _check(self, groups: Sequence[Group]) -> None:
        # The class's own errors, for a bad learning rate say, come first and as they are.
        trial, groups = Inner(self._make), list(map(dict, groups))
        trial.add_groups(groups)
        ids = {id(param) for group in groups for param in group["params"]}
        if names_parameters([self._arguments, *map(options_of, groups)], ids):
            reason: str | None = "its arguments name parameters, and it would see only stand-ins"
        else:
            reason = coupling(self._make, groups)
        if reason:
            raise ValueError(refusal(trial.optimizer, reason))

    def hyperparameters(self, group: Group) -> Group:
        return group

    def make_state(
        self,
        weights: Sequence[Tensor],
        indices: Sequence[int],
        groups: Sequence[Group],
        checksummed: bool,
    ) -> list[kernels.Piece]:
        pieces = kernels.make_pieces(weights, indices, checksummed, moments=())
        for piece in pieces:
            piece.extra = {}
        return pieces

    def plan(self, slots: Sequence[StateSlot]) -> "Plan":
        return Plan(self.inner, slots)

    def parse(
        self, state_dict: Mapping[str, Any], groups: list[Group]
    ) -> tuple[list[Group], Entries]:
        merged, entries = [], {}
        for group, saved in zip(groups, state_dicts.saved_groups(state_dict, groups), strict=True):
            for param, key in zip(group["params"], saved["params"], strict=True):
                if entry := state_dict["state"].get(key) or state_dict.get(IDLE, {}).get(key):
                    state_dicts.check_tensors(param, entry, ())
                    entries[param] = entry
            merged.append(saved | {k: group[k] for k in ("params", "param_names") if k in group})
        return merged, entries


class Plan:
    """The class sees this rank's tensors, with each half-precision one replaced by its master."""

    def __init__(self, inner: Inner, slots: Sequence[StateSlot]) -> None:
        self._inner, self._slots = inner, slots
        self._own = {
            row: (slot, standing_for(slot.param, _stepped(slot)))
            for row, slot in enumerate(slots)
            if slot.span
        }
        self._pieces = [slot.piece for slot, _ in self._own.values()]

    def run(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        if inputs.skip is not None and inputs.skip.item():  # The class cannot be told on the GPU.
            return
        pairs = zip(self._slots, grads, strict=True)
        active = {slot.piece.group for slot, grad in pairs if grad is not None}
        with self.serving(inputs.groups):
            for row, (slot, proxy) in self._own.items():
                if (grad := grads[row]) is not None:
                    # A copy, as a class may write to it, or keep it as its momentum.
                    run = reals(grad).to(proxy.dtype.to_real(), copy=True)
                    if inputs.multiplier is not None:
                        run *= inputs.multiplier.to(run)
                    proxy.grad = slot.shaped(run)
            self._inner.step([index in active for index in range(len(inputs.groups))])

    @contextlib.contextmanager
    def serving(self, groups: Sequence[Group]) -> Iterator[Any]:
        """Yield the class's instance. What it does to its tensors inside reaches the weights."""
        with state_digests.checksummed(self._pieces):
            for piece in self._pieces:
                if piece.master is not None:
                    piece.master.copy_(reconciled(piece.master, piece.weight))
            try:
                with self.holding(groups) as optimizer:
                    yield optimizer
            finally:
                for slot, proxy in self._own.values():
                    proxy.grad = None
                    if not proxy.is_set_to(target := _stepped(slot)):  # It has assigned `.data`.
                        proxy.data = target.copy_(proxy)
                halves = [piece for piece in self._pieces if piece.master is not None]
                masters: list[Any] = [piece.master for piece in halves]
                _torch.copy_all([piece.weight for piece in halves], masters)

    def holding(self, groups: Sequence[Group]) -> contextlib.AbstractContextManager[Any]:
        """Likewise, for work on the state alone."""
        members: list[list[Member]] = [[] for _ in groups]
        params: list[list[Tensor]] = [[] for _ in groups]
        named = [group for group in groups if "param_names" in group]
        names = {p: name_in(group, i) for group in named for i, p in enumerate(group["params"])}
        for slot, proxy in self._own.values():
            vars(proxy).update(vars(slot.param))
            state: Any = slot.piece.extra
            member, index = Member(proxy, state, names.get(slot.param)), slot.piece.group
            state.update(state or self._inner.first_state(groups[index], member))
            members[index].append(member)
            params[index].append(slot.param)
        _follow_bitsandbytes(self._inner.optimizer, params)
        alone = all(len(slot.peers) <= 1 for slot in self._slots)
        return self._inner.serving(groups, members, alone)


def _follow_bitsandbytes(optimizer: Any, groups: Sequence[Sequence[Tensor]]) -> None:
    """Its optimizers look options up by a parameter's identity, but see only our stand-ins.

    So this one gets a table of its own, which goes by position.
    """
    if not hasattr(getattr(optimizer, "mng", None), "module_weight_config_triple"):
        return
    shared = type(optimizer.mng).get_instance()
    options = {
        id(getattr(module, name)): o for module, name, o in shared.module_weight_config_triple
    }
    optimizer.mng = copy.copy(shared)
    optimizer.mng.initialize()
    for number, params in enumerate(groups):
        for index, key in enumerate(map(id, params)):
            optimizer.mng.index2config[number, index] = options.get(
                key, shared.pid2config.get(key, {})
            )


def _stepped(slot: StateSlot) -> Tensor:
    return slot.weight if slot.piece.master is None else slot.shaped(slot.piece.master)
