"""Parameters that are split over tensor-parallel ranks, or tied across pipeline stages."""

import functools
import weakref
from collections.abc import Callable, Mapping

import torch
import torch.distributed as dist
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from lockstep import _torch
from lockstep.comm import grid
from lockstep.comm.channel import channel_of, resolve_group
from lockstep.comm.connect import Transports, broadcast
from lockstep.errors import LockstepError
from lockstep.guard.replicas import ReplicaGuard
from lockstep.parallel.step_hook import before_update, weights_of
from lockstep.params import marks, masters, ownership, registry
from lockstep.params.parameter_set import shape_of
from lockstep.params.placement import ranks_of

_PRESENT, _WIDE = 1, 2  # What a stage says of its gradient of a tied weight.


def mark_sharded(*params: torch.Tensor, group: dist.ProcessGroup | None = None) -> None:
    """Declare that each rank of `group` holds a different part of these parameters.

    They are then not compared across those ranks, and all their parts count in `max_grad_norm`.
    Any other parameter is taken to be a copy. DTensors need no mark.

    Args:
        *params: The parameters.
        group: By default the tensor-parallel group. With data-parallel ranks, the parameters are
            experts: ranks at the same place in their groups hold copies, and the gradient is that
            of the mean loss over all ranks. Mark those before wrapping the model.
    """
    may_be_experts = group is not None
    group = _context("mark_sharded").tp_pg if group is None else resolve_group(group)
    if not isinstance(group, dist.ProcessGroup):
        raise TypeError(
            f"group must be a process group, such as mesh.get_group('ep'), not a "
            f"{type(group).__name__}."
        )
    for param in params:
        _check_parameter("mark_sharded", param)
        owner = ownership.owner(param)
        if owner and len(ranks_of(group).intersection(owner.channel.ranks)) > 1:
            raise LockstepError(
                f"{owner.label} already takes {registry.describe(param)} for the same on those "
                "ranks, and may have overwritten it. Call mark_sharded() before wrapping the model."
            )
    if group.size() > 1:
        for param in params:
            marks.add(param, group)
        if may_be_experts:
            marks.remember(params, group)
    ownership.epoch.advance()


def mark_tied(params: Mapping[str, torch.Tensor]) -> None:
    """Declare that the parameters given one name on several pipeline stages are one weight.

    A collective over all ranks: a stage that has none passes `{}`. The earliest stage's value is
    copied to the others. From then on, an optimizer's `step` first adds up the stages' gradients
    and compares their copies, and `max_grad_norm` counts the weight once.

    Args:
        params: This stage's copies, each under the name of its tie.
    """
    context = _context("mark_tied")
    for param in params.values():
        _check_parameter("mark_tied", param)
    world = channel_of(dist.group.WORLD, "mark_tied()")
    world.control_all_reduce("mark_tied()")
    pipeline = dist.get_process_group_ranks(context.pp_pg)[0]
    offers = world.all_gather({(name, pipeline): shape_of(param) for name, param in params.items()})
    holders: dict[tuple[str, int], dict[int, str]] = {}
    for rank, offer in enumerate(offers):
        for key, shape in offer.items():
            holders.setdefault(key, {})[rank] = shape
    for (name, _), shapes in holders.items():
        if len(set(shapes.values())) > 1 or len(shapes) == 1 < context.pp_pg.size():
            found = " and ".join(f"{shape} on rank {rank}" for rank, shape in shapes.items())
            raise ValueError(
                f"the tie {name!r} is {found}. Give the same name to parameters of one shape and "
                "dtype, on at least two stages."
            )
    timeout = _torch.backend_timeout(context.pp_pg)
    for (name, _), shapes in sorted(holders.items()):
        if len(shapes) > 1:
            group = dist.new_group(list(shapes), timeout)
            if context.rank in shapes:
                registry.info(params[name]).tie = Tie(name, params[name], group)
    ownership.epoch.advance()
    _hook_optimizers()


class Tie:
    """One stage's copy of a tied weight.

    Gradients are added up at the step, and not in backward: stages end their backwards one after
    another, each waiting for the one before, so a collective there would deadlock the pipeline.
    """

    def __init__(self, name: str, param: torch.Tensor, group: dist.ProcessGroup) -> None:
        self.name = name
        self._param = weakref.ref(param)
        self._channel = channel_of(group, f"the tying of {name!r}")
        self._transports = Transports(self._channel)
        self._guard: ReplicaGuard | None = None
        self._sum: Callable[[], torch.Tensor | None] = lambda: None
        self._steps = 0
        self.counts_here = self._channel.rank == 0
        self._channel.control_all_reduce(f"the tying of {name!r}")
        broadcast(self._transports, [param], 0)
        masters.broadcast([param], self._channel, self._transports, 0)
        if param.requires_grad:
            param.register_hook(lambda _: self._share_out())

    @torch.no_grad()
    def add_up(self) -> None:
        """Give each stage the sum of the stages' gradients, and compare their weights."""
        param, channel = self._param(), self._channel
        assert param is not None
        self._share_out()
        self._steps += 1
        owner = ownership.owner(param)
        if self._guard is None:
            policy = owner.guard.policy if owner else "raise"
            self._guard = ReplicaGuard(policy, "the stages' copies of a tied weight")
        weights = {self.name: param.detach()}
        checksum = self._guard.checksum(weights, self._steps)
        what = f"step {self._steps} of the tied weight {self.name!r}"
        flags = 0 if param.grad is None else _PRESENT | _WIDE * (param.grad.dtype != param.dtype)
        consensus = channel.control_all_reduce(what, [checksum], flags=flags)
        if consensus.flags:
            # Under amp, each stage's gradient may have a dtype and a scale of its own.
            if param.grad is None:
                param.grad = torch.zeros_like(param)
                if owner is not None:
                    owner.averaged.add(id(param))
            if consensus.flags & _WIDE:
                param.grad_dtype = None
                param.grad = param.grad.float()
            unit = registry.loss_scale(param)
            grad = _torch.local(param.grad)
            total = grad.to(torch.promote_types(grad.dtype, torch.float32)).contiguous()
            total = total if unit is None else total / unit
            self._transports[grad.device].all_reduce(total.view(-1)).wait()
            grad.copy_(total if unit is None else total * unit)
            if (scale := registry.info(param).scale) is not None:
                scale.received()
            self._sum = weakref.ref(param.grad)
        self._guard.report(channel, consensus.agreed[0], weights)

    def _share_out(self) -> None:
        """If the last sum was never cleared, keep a share, so that the next counts it once."""
        param, total, self._sum = self._param(), self._sum(), lambda: None
        if param is not None and total is not None and param.grad is total:
            total.detach().div_(self._channel.size)


@functools.cache
def _hook_optimizers() -> None:
    def add_up(optimizer: Optimizer) -> None:
        ties = (registry.lookup(param).tie for param in weights_of(optimizer))
        for tie in sorted(filter(None, ties), key=lambda tie: tie.name):
            tie.add_up()

    register_optimizer_step_pre_hook(_torch.uncompiled(before_update(add_up)))


def _context(caller: str) -> grid.ParallelContext:
    context = grid.current()
    if context is None:
        raise LockstepError(f"{caller}() needs the rank grid. Call lockstep.init(tp=, pp=) first.")
    return context


def _check_parameter(caller: str, param: object) -> None:
    if not isinstance(param, torch.nn.Parameter):
        raise TypeError(f"{caller}() takes parameters, but got a {type(param).__name__}.")
