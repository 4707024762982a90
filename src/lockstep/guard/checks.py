"""The checks that a user runs by hand."""

import torch
import torch.distributed as dist
import xxhash

from lockstep import _recording
from lockstep.comm.channel import channel_of, checksum, resolve_group
from lockstep.comm.transport import as_bytes
from lockstep.errors import DivergenceError
from lockstep.guard.compare import Sample, culprits, differences, first_mismatch, measure
from lockstep.guard.contents import Contents
from lockstep.params.parameter_set import shape_of

_CHUNK_BYTES = 256 << 20


def fingerprint(obj: object) -> str:
    """32 hex digits (XXH3) of every bit of `obj`, on this rank.

    It depends on values, dtypes, shapes and order, and not on names, devices, memory formats or
    wrappers, so it can be compared between runs and machines. GPU tensors pass through the host.

    Args:
        obj: A tensor, module, optimizer, or nest of them. A module counts as its parameters and
            buffers.
    """
    _recording.refuse("it calls fingerprint(), which waits for the GPU")
    hasher = xxhash.xxh3_128()
    for tensor in Contents(obj, replicated=False).tensors.values():
        hasher.update(shape_of(tensor).encode())
        for chunk in as_bytes(_packed(tensor)).split(_CHUNK_BYTES):
            # Of a copy, since numpy() forbids resizing the storage, as FSDP2 does.
            hasher.update(chunk.to("cpu", copy=True).numpy().data)
    return hasher.hexdigest()


def assert_synced(obj: object, group: dist.ProcessGroup | None = None) -> None:
    """Raise `DivergenceError` on every rank unless `obj` holds the same bits on all of them.

    It is a collective, and covers buffers, optimizer state and plain values. What is per-rank by
    design is left out: a wrapper's ignored parameters, buffers that it does not sync, and sharded
    state. The shards of a DTensor are compared with their copies, if the group has any.

    Args:
        obj: A tensor, module, optimizer, or nest of them.
        group: By default the one that averages its parameters, or else the data-parallel group.
    """
    _recording.refuse(_recording.COMMUNICATES)
    if group is None and isinstance(obj, torch.nn.parallel.distributed.DistributedDataParallel):
        group = obj.process_group
    contents = Contents(obj, replicated=True)
    if group is None and len(contents.groups) == 1:
        (group,) = contents.groups
    tensors = {name: _packed(tensor) for name, tensor in contents.tensors.items()}
    channel = channel_of(resolve_group(group), "assert_synced()")
    digests = Sample(tensors).digests()
    shards = {
        name: placement.shard_index
        for name, placement in contents.placements.items()
        if placement.other_shards_among(channel.ranks)
    }
    whole = {name: tensor for name, tensor in tensors.items() if name not in shards}
    # Ranks may have other names for their experts, and no state for one that has had no tokens.
    listing = [(name, f"{shape_of(t)} on {t.device.type}") for name, t in whole.items()]
    consensus = channel.control_all_reduce(
        "assert_synced()", [checksum(listing), checksum(digests)]
    )
    if not consensus.agreed[0]:
        name, sentence, ranks = first_mismatch(channel, listing)
        raise DivergenceError(f"the ranks hold different things: {sentence}.", None, [name], ranks)
    if not consensus.agreed[1] and (odd := differences(channel, digests, shards)):
        lines = [f"{len(odd)} of {len(tensors)} tensors differ between ranks."]
        lines += measure(channel, whole, odd)
        raise DivergenceError("\n  ".join(lines), None, odd, channel.named(culprits(odd)))


def _packed(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` in row-major order. A lone element counts as contiguous whatever its stride."""
    return tensor.contiguous().as_strided(
        tensor.shape, torch.empty(tensor.shape, device="meta").stride()
    )
