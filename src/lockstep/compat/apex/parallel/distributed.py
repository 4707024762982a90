"""apex's two ways of averaging gradients: during backward, and when asked."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from lockstep.comm import streams
from lockstep.comm.transport import Pending, Then, as_real
from lockstep.ddp import wrapper
from lockstep.engine.buckets import Bucket


class _Arithmetic(NamedTuple):
    """How a bucket is reduced. Unless it is the default, it serves as the engine's hook."""

    in_fp32: bool = False
    average: bool = True
    predivide: float = 1.0

    @property
    def overlaps(self) -> bool:
        return True

    def __call__(self, bucket: Bucket) -> Pending:
        flat = total = as_real(bucket.flat)
        if self.in_fp32:
            total = flat.to(torch.promote_types(flat.dtype, torch.float32))
        total.div_(self.predivide)
        factor = self.predivide / bucket.transport.size if self.average else 1.0
        producers = bucket.producers

        def finish() -> None:
            torch.mul(total, factor, out=flat)
            if producers.foreign():  # Then `total` may be from another stream's pool.
                streams.hold([total])

        return Then(bucket.transport.all_reduce(total), finish)


class DistributedDataParallel(wrapper.DistributedDataParallel):
    """`lockstep.DDP` with apex's arguments. Buffers stay local and inputs are not moved.

    Args:
        message_size: The elements in a bucket.
        delay_allreduce: Use one bucket for each dtype, launched when the backward is over.
        allreduce_always_fp32: Add half-precision gradients up in fp32.
        gradient_average: If false, the gradient is the sum over ranks, over the predivide factor.
        gradient_predivide_factor: Divide by this before the sum, and make up for it afterwards.

    The other arguments tuned how apex reduces its buckets, and change no result.
    """

    def __init__(
        self,
        module: nn.Module,
        message_size: int = 10_000_000,
        delay_allreduce: bool = False,
        shared_param: None = None,
        allreduce_trigger_params: Iterable[Tensor] | None = None,
        retain_allreduce_buffers: bool = False,
        allreduce_always_fp32: bool = False,
        num_allreduce_streams: int = 1,
        allreduce_communicators: Sequence[Sequence[Any]] | None = None,
        gradient_average: bool = True,
        gradient_predivide_factor: float = 1.0,
        gradient_average_split_factor: float | None = None,
        prof: bool = False,
        *,
        on_divergence: str = "raise",
    ) -> None:
        if shared_param is not None:
            raise ValueError("shared_param is not supported, nor needed. Leave it out.")
        if delay_allreduce and (allreduce_trigger_params is not None or num_allreduce_streams > 1):
            raise ValueError(
                "delay_allreduce=True cannot go with allreduce_trigger_params or "
                "num_allreduce_streams, which are for reducing during backward. Drop one."
            )
        if not 0 < gradient_predivide_factor < math.inf:
            raise ValueError(
                f"gradient_predivide_factor must be above 0, but is {gradient_predivide_factor}."
            )
        if not message_size >= 0:
            raise ValueError(f"message_size counts elements, so it cannot be {message_size}.")
        groups = allreduce_communicators[0] if allreduce_communicators else ()
        if any(dist.get_world_size(group) != dist.get_world_size() for group in groups):
            raise ValueError(
                "allreduce_communicators must each span all ranks. For a sub-group, use "
                "lockstep.DDP(module, process_group=group)."
            )
        self.message_size = message_size
        self.delay_allreduce = delay_allreduce
        self._arithmetic = _Arithmetic(
            bool(allreduce_always_fp32), bool(gradient_average), float(gradient_predivide_factor)
        )
        super().__init__(
            module,
            broadcast_buffers=False,
            bucket_cap_mb=_bucket_bytes(module, math.inf if delay_allreduce else message_size)
            / 2**20,
            on_divergence=on_divergence,
        )
        self.world_size = self._engine.channel.size

    def _attach(self, *args: Any, **kwargs: Any) -> None:
        sparse = any(getattr(layer, "sparse", None) is True for layer in self.module.modules())
        if sparse and not self.gradient_average:
            raise ValueError(
                "gradient_average=False does not work with sparse gradients, which are always "
                "averaged. Multiply the loss by the number of ranks instead."
            )
        super()._attach(*args, **kwargs)
        if self._arithmetic != _Arithmetic():
            self._engine.set_comm_hook(self._arithmetic)

    @property
    def allreduce_always_fp32(self) -> bool:
        return self._arithmetic.in_fp32

    @property
    def gradient_average(self) -> bool:
        return self._arithmetic.average

    @property
    def gradient_predivide_factor(self) -> float:
        return self._arithmetic.predivide

    def disable_allreduce(self) -> None:
        """Keep the gradients of the backwards that follow local."""
        policy = self._engine.policy
        policy.enabled = policy.forced_once = False

    def enable_allreduce(self) -> None:
        """Reduce again from the next backward on, even if its forward has run already."""
        policy = self._engine.policy
        policy.forced_once |= not policy.enabled
        policy.enabled = True

    def __getstate__(self) -> dict[str, Any]:
        hook = self._engine.hook
        if hook is self._arithmetic:  # Not lost, as the parent would say: the copy attaches it.
            self._engine.hook = None
        try:
            return super().__getstate__()
        finally:
            self._engine.hook = hook


def _bucket_bytes(module: nn.Module, elements: float) -> float:
    """The bytes of that many elements of the model's main dtype."""
    sizes: collections.Counter[int] = collections.Counter()
    for param in module.parameters() if isinstance(module, nn.Module) else ():
        sizes[param.element_size()] += 0 if nn.parameter.is_lazy(param) else param.numel()
    width = max(sizes, key=sizes.__getitem__, default=4)
    return min(elements * width, 2**50)


class Reducer:
    """Averages a module's gradients, or some tensors, each time that `reduce` is called.

    Given a module, it first copies rank 0's parameters to the other ranks.
    """

    def __init__(self, module_or_grads_list: nn.Module | Iterable[Any]) -> None:
        self.module: nn.Module | None = None
        self.grads: list[Tensor] = []
        if isinstance(module_or_grads_list, nn.Module):
            self.module = module_or_grads_list
            flat_dist_call(self.module.parameters(), dist.broadcast, (0,))
        else:
            self.grads = list(_tensors_in(module_or_grads_list))

    def reduce(self) -> None:
        """Average in place. A gradient that only some ranks have counts as zero on the others."""
        grads = self.grads if self.module is None else _gradients(list(self.module.parameters()))
        flat_dist_call(grads, dist.all_reduce)


def _gradients(params: Sequence[Tensor]) -> list[Tensor]:
    if not params:
        return []
    holders = torch.tensor([int(p.grad is not None) for p in params], device=params[0].device)
    dist.all_reduce(holders)
    for param, count in zip(params, holders.tolist(), strict=True):
        if count and param.grad is None:
            param.grad = torch.zeros_like(param)
    return [param.grad for param in params if param.grad is not None]


def _tensors_in(nest: Any) -> Iterator[Tensor]:
    if isinstance(nest, Tensor):
        yield nest
    elif isinstance(nest, Iterable) and not isinstance(nest, str):
        for item in nest:
            yield from _tensors_in(item)
    elif nest is not None:
        raise TypeError(f"Reducer takes a module or lists of tensors, but got {nest!r}.")


@torch.no_grad()
def flat_dist_call(
    tensors: Iterable[Tensor], call: Callable[..., Any], extra_args: Sequence[Any] | None = None
) -> None:
    """Run a collective once for each dtype, in place. As in apex, `all_reduce` averages."""
    kinds = collections.defaultdict(list)
    for tensor in tensors:
        kinds[tensor.device, tensor.dtype].append(tensor)
    for members in kinds.values():
        flat = torch.cat([tensor.reshape(-1) for tensor in members])
        call(flat, *(extra_args or ()))
        if call is dist.all_reduce:
            flat /= dist.get_world_size()
        for tensor, part in zip(members, flat.split([t.numel() for t in members]), strict=True):
            tensor.copy_(part.view(tensor.shape))
