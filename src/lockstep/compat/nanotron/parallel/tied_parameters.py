"""`nanotron.parallel.tied_parameters`: one weight in several places of a model."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep.comm.channel import channel_of
from lockstep.compat.nanotron.parallel.context import ParallelContext
from lockstep.compat.nanotron.parallel.parameters import NanotronParameter
from lockstep.params import registry


def create_tied_parameter(
    parameter: torch.Tensor,
    name: str,
    global_ranks: tuple[int, ...],
    reduce_op: Any,
    root_module: nn.Module,
) -> NanotronParameter:
    """`parameter` as a `NanotronParameter`, marked as tied."""
    if not isinstance(parameter, NanotronParameter):
        parameter = NanotronParameter(parameter, parameter.requires_grad)
    parameter.mark_as_tied(name, global_ranks, reduce_op, root_module)
    return parameter


def tie_parameters(
    root_module: nn.Module,
    ties: Sequence[tuple[str, Sequence[int]]],
    parallel_context: ParallelContext,
    reduce_op: Any,
) -> None:
    """Make one weight of `ties`, each a dotted name and the ranks that hold it.

    Those on this rank become one object. Values are not copied between ranks.
    """
    if not ties:
        raise ValueError("`ties` is empty. Give a (name, ranks) pair for each place of the weight.")
    holders = tuple(sorted({int(rank) for _, ranks in ties for rank in ranks}))
    if len({parallel_context.get_local_ranks(rank)["dp"] for rank in holders}) > 1:
        raise AssertionError(  # The type that nanotron's callers catch.
            f"ranks {holders} belong to several data-parallel replicas. Tie within each replica."
        )
    shared = None
    for target, ranks in ties:
        if dist.get_rank() in ranks:
            path, _, name = target.rpartition(".")
            module = root_module.get_submodule(path)
            if shared is None:
                own = getattr(module, name)
                shared = create_tied_parameter(own, ties[0][0], holders, reduce_op, root_module)
            setattr(module, name, shared)


def create_pg_for_tied_weights(root_module: nn.Module, parallel_context: ParallelContext) -> None:
    """Make a group for the holders of each tied weight. A collective over all ranks."""
    mine = {param.get_tied_info().global_ranks for param in _tied(root_module.parameters())}
    channel = channel_of(parallel_context.world_pg, what := "create_pg_for_tied_weights()")
    channel.control_all_reduce(what)
    everyones = channel.all_gather(mine)
    parallel_context.create_new_group(sorted(set().union(*everyones)))


def get_tied_id_to_param(
    parameters: Iterable[torch.Tensor], root_module: nn.Module
) -> dict[tuple[str, tuple[int, ...]], NanotronParameter]:
    """The tied ones among `parameters`, by their full name and their holders."""
    infos = [(param.get_tied_info(), param) for param in _tied(parameters)]
    return {
        (info.get_full_name_from_model(root_module), info.global_ranks): param
        for info, param in infos
    }


def sync_tied_weights_gradients(
    module: nn.Module, parallel_context: ParallelContext, grad_accumulator: Any
) -> None:
    """Reduce each tied weight's gradient over its holders. Call it once, before the step."""
    trained = (param for param in module.parameters() if param.requires_grad)
    for (name, ranks), param in sorted(get_tied_id_to_param(trained, module).items()):
        reduce_op = param.get_tied_info().reduce_op
        # One that `lockstep.mark_tied` knows is added up by the optimizer's step.
        if reduce_op is None or len(ranks) == 1 or registry.info(param).tie is not None:
            continue
        group = parallel_context.world_ranks_to_pg.get(tuple(sorted(ranks)))
        if group is None:
            raise ValueError(f"{name} has no group. Call create_pg_for_tied_weights() first.")
        if grad_accumulator is not None:
            grad = grad_accumulator.get_grad_buffer(name=name)
        else:
            grad = param.grad = torch.zeros_like(param) if param.grad is None else param.grad
        dist.all_reduce(grad, reduce_op, group)


def _tied(parameters: Iterable[torch.Tensor]) -> list[NanotronParameter]:
    return [param for param in parameters if isinstance(param, NanotronParameter) and param.is_tied]
