"""The one owner of fp32 master weights.

Note [Masters]
All 32 bits of a half weight are in one of three places: a `Master`, whose tensor stands in a torch
optimizer's groups; the state of a lockstep optimizer; or the *stash*, where bits from a cast or a
load wait for either of those. The rule for all three: **a master counts where it rounds to the
weight**. Elsewhere the weight was edited, and wins. Only a `Master` can itself be edited, and it
wins if the whole weight is as it was last seen.

An edited weight replaces its master no sooner than the next step, and a load keeps what it
replaces until then. So weights that are swapped out and back, to validate an average, lose no bit.
"""

import collections
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from lockstep import _recording, _torch, kernels
from lockstep.comm import connect
from lockstep.comm.channel import Channel
from lockstep.errors import notice
from lockstep.kernels.pieces import reconciled
from lockstep.params import registry
from lockstep.params.writes import WriteWatch, audit, restart

HALVES = (torch.float16, torch.bfloat16)


class Master:
    """A weight, and the fp32 `tensor` that an optimizer steps in its place."""

    def __init__(self, weight: Tensor, tensor: Tensor | None = None) -> None:
        if tensor is None:
            tensor = nn.Parameter(weight.detach().float())
            if (bits := stash(weight)) is not None:
                _torch.local(tensor).data.copy_(bits)
        self.weight, self.tensor = weight, tensor
        self._record, link = registry.info(weight), registry.info(tensor)
        self._record.master = tensor
        link.name, link.master_of = self._record.name, weakref.ref(weight)
        self._digest: Tensor | None = None  # Of the weight, when the two last agreed.
        self._writes = WriteWatch(tensor)  # Tells whether `tensor` has been written since.
        self._versions: list[int] | None = None
        _live[id(weight)] = self

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be reconciled with its weight."""
        return self._digest is None

    def follow_placement(self) -> None:
        """Move and resize after the weight. Elements that keep their index keep their bits."""
        weight, tensor = self.weight, self.tensor
        if (weight.device, weight.shape, weight.stride()) == (
            tensor.device,
            tensor.shape,
            tensor.stride(),
        ):
            return
        moved = weight.detach().to(torch.float32, copy=True)
        if tensor.shape == weight.shape:
            moved.copy_(tensor.detach())
        else:
            self._digest = None
            if tensor.dim() == weight.dim() and _torch.local(weight) is weight:
                both = tuple(map(slice, map(min, tensor.shape, weight.shape)))
                moved[both] = _counted(tensor.detach()[both].to(moved), weight.detach()[both])
        tensor.grad = None
        _torch.set_data(tensor, moved)

    def value(self) -> Tensor:
        """What the next step would start from. It is `tensor`'s own memory if that is intact."""
        publish([self])
        _undo_if_swapped_back(self.weight)
        weight, bits = self._parts()
        if _rounds_to(bits, weight):
            return self.tensor.detach()
        return _torch.distributed_like(self.tensor, _counted(bits, weight))

    @torch.no_grad()
    def load(self, value: Tensor) -> None:
        """Take saved bits. They count where they round to the weight, which may be loaded later."""
        self.tensor.copy_(value)
        self._record.replaced.clear()
        self._expect(self._parts()[0])

    def _parts(self) -> tuple[Tensor, Tensor]:
        # `.data` leaves version counters alone: a graph may have saved the weight.
        return _torch.local(self.weight).data, _torch.local(self.tensor).data

    def _expect(self, weight: Tensor) -> None:
        """The bits were replaced for the sake of `weight`, which is no edit to publish."""
        fits = not weight.is_meta and _rounds_to(self._parts()[1], weight)
        self._digest = kernels.digest([weight])[0] if fits else None
        _watch([self])

    def _may_be_edited(self) -> bool:
        return self._digest is not None and not self._writes.is_clean()

    def _weight_is_unchanged(self, digest: Tensor) -> Tensor:
        """A flag on the device. If both sides were edited, say that one edit is lost."""
        if self._digest is None or self._digest.device != digest.device:
            return torch.zeros_like(digest, dtype=torch.bool)
        same = self._digest == digest
        then, now = self._versions, _torch.versions((self.weight, self.tensor))
        self._versions = now
        weight, bits = self._parts()
        both = then is not None and then[0] != now[0] and then[1] != now[1]
        if both and not same and not _rounds_to(bits, weight):
            notice(
                "a weight and its fp32 master were both edited since the last step. The "
                "weight is kept, and the master's edit is lost. Make both edits through "
                "amp.master_params(optimizer)."
            )
        return same


# By the id of the weight, which a master keeps alive.
_live: weakref.WeakValueDictionary[int, Master] = weakref.WeakValueDictionary()


def has_master(param: Tensor) -> bool:
    """Whether `param` is a half weight that amp or a lockstep optimizer steps through a master."""
    keepers = registry.lookup(param).master_keepers
    return param.dtype in HALVES and (id(param) in _live or any(ref() for ref in keepers))


def kept_by(optimizer: object, params: Iterable[Tensor]) -> None:
    """Note that `optimizer` keeps a master for each of `params` that is, or becomes, half."""
    for record in map(registry.info, params):
        others = (ref for ref in record.master_keepers if ref() not in (None, optimizer))
        record.master_keepers = [*others, weakref.ref(optimizer)]


def of(params: Iterable[Tensor]) -> list[Master]:
    """The masters that stand for any of `params` in an optimizer's groups."""
    return list(filter(None, map(_master_of, params)))


def model_parameter(param: Tensor) -> Tensor:
    """The weight that `param` is the master of, or else `param` itself."""
    master_of = registry.lookup(param).master_of
    weight = None if master_of is None else master_of()
    return param if weight is None else weight


# Masters in an optimizer's groups. Unless there was a load, nothing here waits for the GPU.


@torch.no_grad()
def take_edits(masters: Sequence[Master]) -> None:
    """Bring the weights' edits into the masters, before those are read or stepped."""
    for master in masters:
        if master._record.replaced:
            _undo_if_swapped_back(master.weight)
    for master, digest in _digests(masters):
        same = master._weight_is_unchanged(digest)
        weight, bits = master._parts()
        torch.where((bits.to(weight.dtype) == weight).logical_or_(same), bits, weight, out=bits)
        master._digest = digest


@torch.no_grad()
def write_weights(masters: Sequence[Master]) -> None:
    """Round the masters into the model, after they have been stepped."""
    weights = _torch.local_all(master.weight for master in masters)
    _torch.copy_all(weights, _torch.local_all(master.tensor for master in masters))
    for master, digest in _digests(masters):
        master._digest = digest
        master._record.replaced.clear()
    _watch(masters)


def publish(masters: Iterable[Master] | None = None) -> None:
    """Round into the model the masters that were edited outside a step; by default, any. Local."""
    if edited := _edited(_live.values() if masters is None else masters):
        with torch.inference_mode(False), torch.no_grad():
            unchanged = {}
            for master, digest in _digests(edited):
                same = unchanged[master] = master._weight_is_unchanged(digest)
                weight, bits = master._parts()
                torch.where(same, bits.to(weight.dtype), weight, out=weight)
            for master, digest in _digests(edited):
                if master._digest is not None and master._digest.device == digest.device:
                    master._digest = torch.where(unchanged[master], digest, master._digest)
            _watch(edited)


def before_forward() -> None:
    """`publish`, and look for the edits that only their values show."""
    publish()
    if _live and _may_launch():
        audit([master._writes for master in _live.values() if master._digest is not None])


def check_forward(masters: Iterable[Master]) -> None:
    """At a backward, say if its forward has missed an edit. Only then may it wait for the GPU."""
    for master, digest in _digests(_edited(masters)):
        weight, bits = master._parts()
        if master._weight_is_unchanged(digest) and not _rounds_to(bits, weight):
            notice(
                "master weights were edited outside the optimizer's step, and the last forward ran "
                "without the edit: it came first, or was called on a submodule or from compiled "
                "code. Call amp.master_params(optimizer) after the edit to bring it into the model."
            )
            return


def _before_reading() -> None:
    edited = _edited(_live.values())
    if edited and _torch.running_node() is not None:
        check_forward(edited)
    publish(edited)


registry.before_reading.append(_before_reading)


def _edited(masters: Iterable[Master]) -> list[Master]:
    if _recording.recorder():  # Edits are published before each replay.
        return []
    edited = [master for master in masters if master._may_be_edited()]
    if not edited or not _may_launch():
        return []
    for master in edited:
        master.follow_placement()
    return edited


def _may_launch() -> bool:
    """Whether a kernel would run now, on plain tensors."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return not (is_capturing or _recording.recorder() or _torch.inside_torch_func())


def _watch(masters: Sequence[Master]) -> None:
    restart([master._writes for master in masters])
    for master in masters:
        master._versions = _torch.versions((master.weight, master.tensor))


def _digests(masters: Iterable[Master]) -> Iterator[tuple[Master, Tensor]]:
    by_device = collections.defaultdict(list)
    for master in masters:
        if not master.weight.is_meta:
            by_device[master.weight.device].append(master)
    for members in by_device.values():
        digests = kernels.digest([_torch.local(master.weight).detach() for master in members])
        yield from zip(members, digests, strict=True)


# The stash


def stash(param: Tensor) -> Tensor | None:
    """The bits that wait for an optimizer, shaped like this rank's part of `param`; any device."""
    _undo_if_swapped_back(param)
    bits = registry.lookup(param).master
    if bits is None or _torch.local(bits).shape != _torch.local(param).shape:  # Resized since.
        return None
    return _torch.local(bits).detach()


def stashed(records: Sequence[registry.ParamInfo]) -> list[bool]:
    """For each, whether `stash` may have anything. Cheap enough for every step."""
    return [record.master is not None for record in records]


def set_stash(param: Tensor, bits: Tensor | None) -> None:
    """Have `bits`, or nothing, wait for an optimizer, in place of all that did."""
    record = registry.info(param)
    record.master = bits
    record.replaced.clear()


def resolve(bits: Tensor, weight: Tensor) -> Tensor:
    """Stashed `bits` where they count, and the half `weight` elsewhere, as a new fp32 tensor."""
    return reconciled(bits.to(weight.device, torch.float32), weight)


# Loads


@torch.no_grad()
def before_load(param: Tensor, value: Tensor) -> None:
    """`value` is about to be copied into the half `param`: keep the bits that do not fit."""
    record, weight, value = registry.lookup(param), _torch.local(param), _torch.local(value)
    if record.master is None and record.scale is None:
        return
    if value.shape != weight.shape or value.is_meta:
        return
    if weight.is_meta:
        record.master = value.to("cpu", torch.float32, copy=True)
        return
    if (master := _master_of(param)) is not None:
        master.follow_placement()
        publish([master])
    _undo_if_swapped_back(param)
    rounded = torch.empty_like(weight).copy_(value)
    # Rounded values say nothing of the low bits, which the optimizer may have loaded already.
    has_bits = value.itemsize > 2 and not torch.equal(value.to(weight.dtype), value)
    if not has_bits:
        _undo_loads(param, rounded)
    if master is None:
        if has_bits:
            _remember(param, record.master)
            record.master = value.to("cpu", torch.float32, copy=True)
        return
    bits = master._parts()[1]
    if has_bits or not _rounds_to(bits, rounded):
        _remember(param, bits.to("cpu", copy=True))
        bits.copy_(value if has_bits else _counted(bits, rounded))
    master._expect(rounded)
    master._versions = None  # The copy that follows is no edit.


def _remember(param: Tensor, bits: Tensor | None) -> None:
    replaced = registry.info(param).replaced
    # The oldest is what was trained. Of the rest keep one, as a script may try many checkpoints.
    replaced[1:] = []
    replaced.append((_digest_now(param), bits))


def _undo_loads(param: Tensor, weight: Tensor) -> None:
    """If `weight` is what `param` was before a load, bring back the master that it had then."""
    record = registry.lookup(param)
    digest = _digest_now(weight) if record.replaced else None
    for index, (before, bits) in reversed(list(enumerate(record.replaced))):
        if before != digest:
            continue
        del record.replaced[index:]
        if (master := _master_of(param)) is None:
            record.master = bits
        elif bits is not None and bits.shape == weight.shape:
            master._parts()[1].copy_(bits)
            master._expect(weight)


def _undo_if_swapped_back(param: Tensor) -> None:
    """Follow a weight that has been put back by hand since a load."""
    record, weight = registry.lookup(param), _torch.local(param).detach()
    if record.replaced and record.master is not None:
        bits = _torch.local(record.master).detach()
        if bits.shape == weight.shape and not _rounds_to(bits, weight):
            _undo_loads(param, weight)


def _master_of(param: Tensor) -> Master | None:
    master = _live.get(id(param))
    return master if master is not None and master.tensor is master._record.master else None


def _digest_now(weight: Tensor) -> int:
    return int(kernels.digest([_torch.local(weight).detach()]))


def _rounds_to(bits: Tensor, weight: Tensor) -> bool:
    return torch.equal(bits.to(weight.dtype).to(weight.device), weight)


def _counted(bits: Tensor, weight: Tensor) -> Tensor:
    return torch.where(bits.to(weight.dtype) == weight, bits, weight)


# Ranks


@torch.no_grad()
def broadcast(
    params: Collection[Tensor], channel: Channel, transports: connect.Transports, source: int
) -> None:
    """Copy the masters of `params` from the group rank `source`, after the weights. A collective.

    After a `Join`, ranks may differ in which masters they have made or used up. Those inside a
    lockstep optimizer are its state, and stay.
    """
    mine = sum((stash(param) is not None) << i for i, param in enumerate(params))
    theirs = channel.all_reduce_or(mine * (channel.rank == source), len(params))
    for i, param in enumerate(params):
        weight, master = _torch.local(param).detach(), _master_of(param)
        if master is not None:
            master.follow_placement()
        bits = stash(param) if theirs >> i & 1 else None
        if theirs >> i & 1:
            bits = weight.to("cpu", torch.float32, copy=True) if bits is None else bits.data
            staged = bits.to(weight.device)
            connect.broadcast(transports, [staged], source)
            bits.copy_(staged)
        set_stash(param, bits if master is None else master.tensor)
        if master is not None:
            master._expect(weight)
