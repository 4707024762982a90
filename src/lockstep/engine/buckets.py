"""Gradients that are reduced together, and the ways of reducing them."""

import enum
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch

from lockstep import _torch, kernels
from lockstep.comm import streams
from lockstep.comm.channel import Channel
from lockstep.comm.connect import all_gather_uneven
from lockstep.comm.transport import AllToAll, Pending, Then, tiles
from lockstep.engine.accumulation import Accumulation
from lockstep.engine.partition import Layout
from lockstep.engine.precision import SHORT_LOOP
from lockstep.engine.reconcile import DENSE, SPARSE
from lockstep.engine.shards import Shard
from lockstep.errors import LockstepError, notice
from lockstep.params.changes import grad_dtype

Gradients = Sequence[torch.Tensor | None]


class State(enum.Enum):
    FILLING = enum.auto()  # The running backward has not launched it.
    LAUNCHED = enum.auto()
    LATE = enum.auto()  # A gradient has been written since.


class CommHook(Protocol):
    """A replacement for averaging a bucket."""

    @property
    def overlaps(self) -> bool:
        """Whether it may be called before backward has ended."""

    def __call__(self, bucket: "Bucket") -> Pending:
        """Start replacing `bucket.flat` by its reduction."""


class Pass(NamedTuple):
    """What holds for all the buckets of one backward."""

    accumulation: Accumulation
    factor: float  # What the mean over ranks is multiplied by.
    hook: CommHook | None
    wide_shards: bool  # See Note [Precision], also for the next.
    widen: Callable[[torch.Tensor, torch.Tensor], None] | None = None  # Before a mean is written.
    on_launch: Callable[[list[torch.Tensor], bool], None] | None = None  # Gradients; whether last.


class Reduction(Protocol):
    """A way of reducing a bucket."""

    consumes: bool  # Whether a launch takes the gradients away.

    def start(self, bucket: "Bucket", how: Pass) -> Pending:
        """Start the collective on `bucket.flat`."""

    def finish(self, bucket: "Bucket", pending: Pending | None, held: bytes, how: Pass) -> None:
        """Wait for it, if one was started. Give gradients to the slots that some rank `held`."""


class Bucket:
    """A flat buffer for the gradients of some slots. On a GPU it has memory only while in use.

    Attributes:
        shard: This rank's part of the mean, if that is all that it keeps.
        waiting: How many more gradients the running backward is expected to bring.
    """

    def __init__(
        self,
        layout: Layout,
        flat: torch.Tensor,
        producers: streams.Producers,
        reduction: Reduction,
        shard: Shard | None,
    ) -> None:
        self.slots, _, self.transport, self.sizes = layout
        self.params, self.producers = [slot.param for slot in self.slots], producers
        self.reduction, self.shard = reduction, shard
        self.position = (0, False)  # In the order of launches, and whether last.
        self.state, self.waiting = State.FILLING, 0
        self._pending: Pending | None = None
        self._sent: Gradients = []
        self._versions: list[int] = []
        self._digests: torch.Tensor | None = None
        self._reserved = True
        self._use(flat)
        self._own = self.flat, self.views

    def gradients(self) -> Gradients:
        """What the next launch would send."""
        return self.shard.local_gradients() if self.shard else [p.grad for p in self.params]

    def holdings(self) -> bytes:
        """This rank's part of a `Report`."""
        if self.shard:
            return self.shard.holdings()
        grads = self.gradients()
        return bytes([0 if g is None else SPARSE if g.is_sparse else DENSE for g in grads])

    def launch(self, how: Pass, zeros: bool = False, audit: bool = False) -> None:
        """Start reducing this rank's gradients, or zeros in their place.

        Unless the reduction consumes it, `.grad` stays local and untouched until `finish`. So a
        gradient that is added to later, or a backward that fails, needs only another launch. With
        `audit`, gradients are hashed, so that `written_since` also sees writes through `.data`.
        """
        taking = self.shard if self.reduction.consumes else None
        if self.shard:
            self.shard.begin()
            self.shard.in_flight = bool(taking)
        nothing: Gradients = [None] * len(self.slots)
        grads = nothing if zeros else taking.take() if taking else self.gradients()
        with _torch.profiled("lockstep::pack_bucket"):
            sources = self._pack(grads, self.factors(how)[0], zero_gaps=how.hook is not None)
        if how.on_launch:
            how.on_launch(sources, self.position[1])
        if taking and self.producers.foreign():
            streams.hold(sources)
        self._sent = nothing if taking else grads
        self._versions = [] if taking else _torch.versions(grads)
        self._digests = kernels.digest(sources) if audit and not taking else None
        self.state, self._pending = State.LAUNCHED, self.reduction.start(self, how)

    def factors(self, how: Pass) -> tuple[float, float]:
        """What to multiply by before the collective, and after. See Note [Precision]."""
        if isinstance(
            self.reduction, SumInOrder
        ):  # It divides by itself, all that it has room for.
            return 1, how.accumulation.per_count if self.flat.dtype == torch.float16 else 1
        if self.flat.dtype != torch.float16:
            return 1, how.factor
        if how.accumulation.total is not None:
            return how.accumulation.ranks / how.accumulation.terms, how.accumulation.per_count
        return (how.factor, 1) if how.factor < 1 / SHORT_LOOP else (1, how.factor)

    def written_since(self) -> list[torch.Tensor]:
        """Parameters whose gradient has changed since the launch. Some layers write by hand."""
        changed = list(map(operator.is_not, self.gradients(), self._sent))
        if self._versions and (versions := _torch.versions(self._sent)) != self._versions:
            changed = list(map(operator.or_, changed, map(operator.ne, versions, self._versions)))
        if self._digests is not None and not any(changed):
            dense = {i: g for i, g in enumerate(self._sent) if g is not None and not g.is_sparse}
            edited = kernels.digest(_torch.local_all(dense.values())) != self._digests
            for index in itertools.compress(dense, edited.tolist()):
                changed[index] = True
                notice(
                    f"the gradient of {self.slots[index].name!r} was edited through `.data` after "
                    "its bucket was launched, so from now on that waits for the end of backward. "
                    "Such edits are looked for only now and then: edit `.grad` itself, under "
                    "torch.no_grad()."
                )
        return list(itertools.compress(self.params, changed))

    def finish(self, held: bytes, how: Pass) -> None:
        """Wait, and give a gradient to each slot for which some rank `held` one."""
        pending, self._pending = self._pending, None
        with _torch.profiled("lockstep::unpack_bucket"):
            self.reduction.finish(self, pending, held, how)
        self.release()

    def discard(self) -> None:
        """Wait, and drop the result."""
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.wait()
            self.release()

    def end(self, failed: bool) -> None:
        """Get ready for the next backward."""
        self.state, self._sent = State.FILLING, []
        if self.shard:
            self.shard.end(failed)
        if self._pending is None and self.flat is not self._own[0]:
            self._use(*self._own)

    def widen(self) -> None:
        """Reduce in fp32 until `end`. Nothing may be in flight."""
        self._use(self.flat.new_empty(len(self.flat), dtype=torch.float32))

    def unpack(self, held: Sequence[int], how: Pass) -> None:
        """Copy the buffer, times the second of `factors`, into the gradients that a rank `held`."""
        factor = self.factors(how)[1]
        if factor != 1 and not how.widen:
            self.flat.mul_(factor)
        params, views = self.params, self.views
        if not all(wanted := [has & DENSE for has in held]):
            params, views = (list(itertools.compress(each, wanted)) for each in (params, views))
        for param in [param for param in params if param.grad is None]:
            param.grad = torch.empty_like(param, dtype=grad_dtype(param))
        for param in params if how.widen else ():
            how.widen(param, param.grad)  # type: ignore[misc, arg-type]
        grads = _torch.local_all([param.grad for param in params])  # type: ignore[misc]
        _torch.copy_all(grads, views)
        for grad in grads if factor != 1 and how.widen else ():
            grad.mul_(factor)

    def all_gather_shards(self) -> None:
        """Fill the buffer with the whole mean. A collective."""
        assert self.shard is not None
        self.reserve()
        self.transport.mine(self.flat, self.sizes).copy_(self.shard.values)
        self.transport.all_gather(self.flat, self.sizes).wait()

    def densify(self, held: bytes) -> None:
        """Make gradients dense that are dense on some other rank."""
        for param, has in zip(self.params, held, strict=True):
            if has == DENSE | SPARSE and param.grad is not None:
                param.grad = param.grad.to_dense()

    def reduce_sparse(self, held: bytes, channel: Channel, factor: float) -> None:
        """Average the gradients that are sparse or None on all ranks. A collective."""
        for param in itertools.compress(self.params, map(SPARSE.__eq__, held)):
            grad = None if param.grad is None else param.grad.coalesce()
            wide = grad is not None and grad.dtype.itemsize > param.dtype.itemsize
            found = channel.all_reduce_or(0 if grad is None else grad.sparse_dim() << 1 | wide, 8)
            dims, dtype = found >> 1, grad_dtype(param)
            wire = torch.promote_types(dtype, torch.float32) if found & 1 else dtype
            if grad is None:
                indices = torch.empty(0, dims, dtype=torch.int64, device=param.device)
                values = param.new_empty(0, *param.shape[dims:], dtype=wire)
            else:
                indices, values = grad.indices().T, grad.values().to(wire) * (factor / channel.size)
            indices = all_gather_uneven(channel, self.transport, indices).T
            values = all_gather_uneven(channel, self.transport, values)
            total = torch.sparse_coo_tensor(indices, values, param.shape, check_invariants=False)
            param.grad = total.coalesce().to(dtype)

    def reserve(self) -> None:
        """Give the buffer memory. Its views survive the resizing."""
        if self._storage is not None and not self._reserved:
            self._storage.resize_(self.flat.nbytes)
        self._reserved = True

    def release(self) -> None:
        """Give that memory back."""
        if self._reserved:
            elsewhere, self._reserved = bool(self.producers.foreign()), False
            if self._storage is not None:
                if elsewhere:
                    streams.hold([self.flat])
                self._storage.resize_(0)
            if self.shard:
                self.shard.release_output(elsewhere)

    def _use(self, flat: torch.Tensor, views: list[torch.Tensor] | None = None) -> None:
        self.flat, self.views = flat, views or [slot.view_in(flat) for slot in self.slots]
        self._storage, self._reserved = flat.untyped_storage() if flat.is_cuda else None, True
        self.release()

    def _pack(self, grads: Gradients, factor: float, zero_gaps: bool) -> list[torch.Tensor]:
        """Fill the buffer, and return the tensors that were read."""
        self.reserve()
        self.producers.join()
        views, sources = self.views, [g for g in grads if g is not None and not g.is_sparse]
        if zero_gaps or not sources:
            self.flat.zero_()
        if len(sources) < len(grads):
            absent = [grad is None or grad.is_sparse for grad in grads]
            for slot, grad in itertools.compress(zip(self.slots, grads, strict=True), absent):
                if self.shard and grad is not None:
                    raise LockstepError(
                        f"{slot.name!r} has a sparse gradient, which cannot be sharded. Build the "
                        "embedding with sparse=False, or give it to torch.optim.SparseAdam."
                    )
            _torch.zero_all(list(itertools.compress(views, absent)) if sources else [])
            views = list(itertools.compress(views, map(operator.not_, absent)))
        sources = _torch.local_all(sources)
        if factor == 1:
            _torch.copy_all(views, sources)
        else:
            for view, source in zip(views, sources, strict=True):
                torch.mul(source, factor, out=view)
        return sources


def separate_gradients(params: Sequence[torch.Tensor]) -> None:
    """Give each gradient memory of its own, or one mean would overwrite another.

    Autograd lets gradients be views of one tensor, as for `a[None] + b[None]`.
    """
    grads = _torch.local_all([g for p in params if (g := p.grad) is not None and not g.is_sparse])
    for _, index in kernels.overlapping(grads):
        grads[index].data = grads[index].detach().clone()


class AllReduce:
    """Every rank gets the whole mean, copied back into `.grad`."""

    consumes = False

    def start(self, bucket: Bucket, how: Pass) -> Pending:
        return how.hook(bucket) if how.hook else bucket.transport.all_reduce_mean(bucket.flat)

    def finish(self, bucket: Bucket, pending: Pending | None, held: bytes, how: Pass) -> None:
        if pending is not None:
            pending.wait()
            bucket.unpack(held, how)


class ReduceScatter:
    """Each rank adds its part of the mean to its shard. See Note [Sharded gradients]."""

    consumes = True

    def start(self, bucket: Bucket, how: Pass) -> Pending:
        assert bucket.shard is not None
        output = bucket.shard.output(how.wide_shards)
        if how.hook is None:
            return bucket.transport.reduce_scatter(output, bucket.flat, bucket.sizes)
        mine = bucket.transport.mine(bucket.flat, bucket.sizes)
        return Then(how.hook(bucket), lambda: output.copy_(mine))

    def finish(self, bucket: Bucket, pending: Pending | None, held: bytes, how: Pass) -> None:
        assert bucket.shard is not None
        if pending is not None:
            pending.wait()
            bucket.shard.keep_output(bucket.factors(how)[1])
        bucket.shard.attach(held)


class SumInOrder:
    """A sum that comes out the same on any number of ranks, for `reproducible=True`.

    Micro-batch `i` runs on rank `i % N`. After each backward an all-to-all brings each part of the
    gradients to its owner, which adds them to an fp32 total in rank order. Every element therefore
    sees the micro-batches in the order 0, 1, 2, ..., just as it would in one process.
    """

    consumes = False

    def __init__(self) -> None:
        self.total: torch.Tensor | None = None
        self._held: bytes | None = None  # The OR of the holdings that have gone into it.

    def start(self, bucket: Bucket, how: Pass) -> AllToAll:
        return bucket.transport.all_to_all(bucket.flat, bucket.sizes)

    def finish(self, bucket: Bucket, pending: Pending | None, held: bytes, how: Pass) -> None:
        for slot in (slot for slot, has in zip(bucket.slots, held, strict=True) if has & SPARSE):
            raise LockstepError(
                f"{slot.name!r} has a sparse gradient, which reproducible=True cannot sum in a "
                "fixed order. Build the embedding with sparse=False."
            )
        self._held = held = bytes(map(operator.or_, held, self._held or held))
        summed, last = pending is not None or self.total is not None, how.accumulation.last
        if pending is not None:
            pending.wait(lambda parts: self._add(bucket, parts, how))  # type: ignore[call-arg]
        elif summed and last:
            self._add(bucket, [], how)
        if bucket.shard and (summed or not last):
            bucket.shard.drop_local()
        if not last:
            for param in () if bucket.shard else bucket.params:
                param.grad = None
            return
        if summed and bucket.shard:
            bucket.shard.keep_output(bucket.factors(how)[1])
            bucket.shard.attach(held)
        elif summed:
            bucket.transport.all_gather(bucket.flat, bucket.sizes).wait()
            bucket.unpack(held, how)
        self.forget()

    def forget(self) -> None:
        """Start a new sum."""
        self.total = self._held = None

    def _add(self, bucket: Bucket, parts: Sequence[torch.Tensor], how: Pass) -> None:
        """Add `parts` to the total. After the last micro-batch, write the mean instead."""
        wide, last = torch.promote_types(bucket.flat.dtype, torch.float32), how.accumulation.last
        terms = list(parts) if self.total is None else [self.total, *parts]
        if last:
            bucket.reserve()
            mine = bucket.transport.mine(bucket.flat, bucket.sizes)
            target = bucket.shard.output(how.wide_shards) if bucket.shard else mine
        else:
            target = torch.empty_like(parts[0], dtype=wide) if self.total is None else self.total
        divisor = (
            how.accumulation.terms if bucket.factors(how)[1] != 1 else how.accumulation.divisor
        )
        for out, first, *rest in tiles([target, *terms]):
            # The running total is ours to change; a part is not, and `out` may be one.
            total = first.to(wide, copy=self.total is None)
            for term in rest:
                total += term
            if last:
                # Adding zero turns -0 into 0, as an idle rank's zeros would on other world sizes.
                out.copy_(total.add_(0.0).div_(divisor))
            elif self.total is None:
                out.copy_(total)
        self.total = None if last else target
