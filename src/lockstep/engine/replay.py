"""A backward as the reducers see it, written down once and told to them again after each replay.

Note [Replayed backwards]
A CUDA graph holds only the user's forward and backward, which leave local gradients. No hook runs
in a replay, so the reducers are told of it afterwards: the same outputs and gradients, in the same
order. That happens inside a real backward of one node, as everything that follows a backward hangs
on autograd's callbacks. Buckets, collectives and the guard are therefore those of an eager step.

Reducers and parameters are known by their positions, so that a log keeps no model alive.
"""

import collections
import contextlib
from collections.abc import Callable, Collection, Sequence

import torch
from torch.autograd.graph import Node

from lockstep import _torch
from lockstep._attributes import replaced
from lockstep.engine import autograd
from lockstep.engine.reducer import Reducer
from lockstep.record import inputs


def switches(reducers: Sequence[Reducer]) -> tuple[tuple[bool, bool, bool], ...]:
    """What `no_sync()` and its like have set."""
    return tuple((r.policy.enabled, r.policy.forced, r.policy.forced_once) for r in reducers)


def set_switches(reducers: Sequence[Reducer], values: Sequence[tuple[bool, bool, bool]]) -> None:
    for reducer, own in zip(reducers, values, strict=True):
        reducer.policy.enabled, reducer.policy.forced, reducer.policy.forced_once = own


class BackwardLog:
    """One call of `backward()` or `autograd.grad`, with those that are nested in it."""

    def __init__(self, reducers: Sequence[Reducer]) -> None:
        self._switches = switches(reducers)
        self._outputs: list[tuple[int, bool]] = []
        self._nodes: dict[int, list[Node]] = collections.defaultdict(list)
        self._plain: set[int] = set()  # The reducers for which it is a plain `backward()`.
        self._arrived: collections.Counter[int] = collections.Counter()  # By id of the bucket.

    def output_reached(self, reducer: int, syncs: bool) -> None:
        self._outputs.append((reducer, syncs))
        if (node := _torch.running_node()) is not None:
            self._nodes[reducer].append(node)

    def fills_a_bucket(self, reducer: Reducer, param: torch.Tensor) -> bool:
        """Count a gradient in, and say whether something could be launched now."""
        if (bucket := reducer.plan.bucket_of.get(id(param))) is None:
            return False
        self._arrived[id(bucket)] += 1
        return self._arrived[id(bucket)] >= sum(param.requires_grad for param in bucket.params)

    def end(self) -> None:
        """Call it from the backward's last callback."""
        self._plain = {r for r, nodes in self._nodes.items() if autograd.fills_every_leaf(nodes)}
        self._nodes.clear()

    def replay(
        self,
        reducers: Sequence[Reducer],
        arriving: Collection[torch.Tensor],
        deliver: Callable[[], None],
    ) -> None:
        """Tell the reducers. `deliver` calls `autograd.report_gradient` for those `arriving`."""
        batch = inputs.of_replay()

        @_torch.hidden_from_compile
        def backward(_: object) -> None:
            autograd.expect(arriving)
            for index, syncs in self._outputs:
                node = _torch.running_node() if index in self._plain else None
                autograd.output_reached(reducers[index], syncs, node, batch)
            deliver()

        with contextlib.ExitStack() as stack, torch.enable_grad():
            for reducer, (enabled, forced, _) in zip(reducers, self._switches, strict=True):
                stack.enter_context(replaced(reducer.policy, "enabled", enabled))
                stack.enter_context(replaced(reducer.policy, "forced", forced))
            for param in [param for param in arriving if not param.requires_grad]:
                stack.enter_context(replaced(param, "requires_grad", True))  # As it was then.
            root = torch.zeros((), device="cpu", requires_grad=True).clone()
            root.grad_fn.register_prehook(backward)  # type: ignore[union-attr]
            root.backward()
