"""Tensors, their subclasses and their memory."""

import itertools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.utils._pytree as pytree
from torch.multiprocessing.reductions import StorageWeakRef

_PLAIN = frozenset({torch.Tensor, torch.nn.Parameter})


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, sharing its memory; any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def local_all(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """`local` for each tensor, at a fraction of the cost if none is of a subclass."""
    tensors = list(tensors)
    return tensors if _PLAIN.issuperset(map(type, tensors)) else list(map(local, tensors))


def inner_tensors(tensor: torch.Tensor) -> dict[str, torch.Tensor]:
    """The plain tensors that hold this rank's bits of `tensor`, by what they add to its name.

    That is `local(tensor)` under "", except for a subclass that wraps others, as NF4 does.
    """
    tensor = local(tensor)
    if not hasattr(tensor, "__tensor_flatten__"):
        return {"": tensor}
    inner = {name: getattr(tensor, name) for name in tensor.__tensor_flatten__()[0]}
    return {
        f".{name}{suffix}": part
        for name, value in inner.items()
        if isinstance(value, torch.Tensor)
        for suffix, part in inner_tensors(value).items()
    }


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether this rank's part of `tensor` has no memory of its own, but `inner_tensors`."""
    return hasattr(local(tensor), "__tensor_flatten__")


def plain_tensors(tensors: Mapping[str, torch.Tensor]) -> Mapping[str, torch.Tensor]:
    """The `inner_tensors` of each, by name."""
    if _PLAIN.issuperset(map(type, tensors.values())):
        return tensors
    return {
        name + suffix: part
        for name, tensor in tensors.items()
        for suffix, part in inner_tensors(tensor).items()
    }


def plain_list(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """The `inner_tensors` of each, in one list."""
    tensors = list(tensors)
    if _PLAIN.issuperset(map(type, tensors)):
        return tensors
    return [part for tensor in tensors for part in inner_tensors(tensor).values()]


def is_readable(tensor: torch.Tensor) -> bool:
    """Whether a kernel can read the elements of `tensor` from its own memory."""
    if (kind := type(tensor)) not in _PLAIN:
        is_dispatched = kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
        if is_dispatched or torch.nn.parameter.is_lazy(tensor):
            return False
    is_strided = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return is_strided and bool(tensor.data_ptr())


def stored(tensor: torch.Tensor) -> torch.Tensor:
    """The plain, strided tensor that holds this rank's values of a gradient."""
    tensor = tensor if type(tensor) is torch.Tensor else plain_list([tensor])[0]
    return tensor._values() if tensor.is_sparse else tensor


def metadata_check(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """What tells, in C++, whether tensors passed one by one are of the same kind as these.

    That is their type, dtype, device, shape, strides and `requires_grad`. It may also say no
    because of the thread's modes, such as autocast.
    """
    sizes, strides = [list(t.shape) for t in tensors], [list(t.stride()) for t in tensors]
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(
        *tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides
    ).check


def flatten(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Their elements in one 1-D tensor, which is a view if there is only one."""
    return torch._utils._flatten_dense_tensors(tensors)


def unflatten(flat: torch.Tensor, like: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """The inverse of `flatten`, as views."""
    return torch._utils._unflatten_dense_tensors(flat, like)


def distributed_like(param: torch.Tensor, part: torch.Tensor) -> torch.Tensor:
    """The inverse of `local`: `part` as a DTensor placed like `param`, if that is one."""
    if local(param) is param:
        return part
    from torch.distributed.tensor import DTensor

    assert isinstance(param, DTensor)
    return DTensor.from_local(
        part, param.device_mesh, param.placements, shape=param.shape, stride=param.stride()
    )


def local_as(param: Any, grad: Any) -> torch.Tensor:
    """This rank's part of `grad`, once it is placed like `param`. Partial sums are reduced."""
    if local(grad) is not grad and grad.placements != param.placements:
        grad = grad.redistribute(placements=param.placements)
        part = local(grad)
        return part.wait() if hasattr(part, "wait") else part
    return local(grad)


def shard_origin(tensor: Any) -> tuple[int, ...]:
    """The index at which this rank's part of a DTensor begins; zeros for any other tensor."""
    if local(tensor) is tensor or not local(tensor).numel():
        return (0,) * tensor.dim()
    from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

    if any(placement.is_partial() for placement in tensor.placements):
        raise ValueError("a DTensor that holds partial sums has no shards. Redistribute it first")
    mesh, placements = tensor.device_mesh, tensor.placements
    return tuple(compute_local_shape_and_global_offset(tensor.shape, mesh, placements)[1])


def shard_groups(param: Any) -> list[dist.ProcessGroup]:
    """The groups over which a DTensor is split; none for any other tensor."""
    if local(param) is param:
        return []
    placements = enumerate(param.placements)
    return [param.device_mesh.get_group(dim) for dim, p in placements if not p.is_replicate()]


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's full value, which may take a collective; any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def set_data(param: Any, value: Any) -> None:
    """`param.data = value`, which by itself would leave a DTensor's local part as it was."""
    param.data = value
    if local(param) is not param:
        param._local_tensor, param._spec = value._local_tensor, value._spec


def set_local(tensor: Any, part: torch.Tensor) -> None:
    """Give a DTensor another tensor of the same shape as this rank's part."""
    tensor._local_tensor = part


def version(tensor: torch.Tensor) -> int:
    """A number that in-place operations on `tensor` raise."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Collection[torch.Tensor | None]) -> list[int]:
    """`version` for each tensor, and 0 for None."""
    try:
        return list(map(getattr, tensors, itertools.repeat("_version"), itertools.repeat(0)))
    except RuntimeError:  # One was made in inference mode.
        return [0 if tensor is None else version(tensor) for tensor in tensors]


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """The tensor that `tensor` is a view of, if it is one."""
    return tensor._base


class WriteToken(NamedTuple):
    alias: torch.Tensor
    version: int


def watch_writes(tensor: torch.Tensor) -> WriteToken | None:
    """A token for `is_unwritten`, or None if the memory is not from torch's own allocator.

    The storage becomes copy-on-write with one owner: the next write, through any alias, ends that
    state and copies nothing. A version counter would miss writes through `.data`.

    A GPU's foreach kernels, which take only dense tensors, ignore that state. Most raise the
    version, but `_foreach_zero_` and `GradScaler`'s do not, and none does through `.data`.
    """
    alias = tensor.detach()
    try:
        torch._lazy_clone(alias)
    except RuntimeError:
        return None
    return WriteToken(alias, version(tensor))


def is_unwritten(tensor: torch.Tensor, token: WriteToken | None) -> bool:
    """Whether no write has shown since `watch_writes`. Some reads count as writes."""
    if token is None or version(tensor) != token.version:
        return False
    return torch._C._is_cow_tensor(token.alias) and tensor.is_set_to(token.alias)  # type: ignore[attr-defined]


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl
as_plain_tensors: Any = torch._C.DisableTorchFunctionSubclass


def hollow_tensor(cls: Any, like: torch.Tensor, dtype: torch.dtype, device: torch.device) -> Any:
    """An instance of a tensor subclass that is shaped like `like` and has no memory."""
    return torch.Tensor._make_wrapper_subclass(
        cls, like.shape, strides=like.stride(), dtype=dtype, device=device
    )


def leaves(nest: object) -> list[Any]:
    """Everything in nested lists, tuples and dicts."""
    return pytree.tree_leaves(nest)


def map_tensors(function: Callable[[torch.Tensor], Any], nest: object) -> Any:
    """`nest` with `function` applied to each tensor in it."""
    return pytree.tree_map_only(torch.Tensor, function, nest)


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """`copy_` for each pair, in one kernel where their layouts allow."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def zero_all(targets: Sequence[torch.Tensor]) -> None:
    """`zero_` for each tensor, in one kernel."""
    if targets:
        torch._foreach_zero_(list(targets))


def multiply_all(targets: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    """`mul_` for each tensor of one device and dtype, in one kernel."""
    torch._foreach_mul_(list(targets), factor)


def norms(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The 2-norms of tensors of one device and dtype, in fp32 or better."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype))


# Where a tensor's storage begins. Unlike `data_ptr`, it does not count as a write.
storage_address: Callable[[torch.Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]


def storage_users(storage: torch.UntypedStorage) -> int:
    """How many tensors lie in `storage`."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def borrowed(tensor: torch.Tensor) -> torch.Tensor:
    """An alias that does not keep the memory allocated."""
    own = tensor.untyped_storage()
    storage: Any = torch._C._construct_storage_from_data_pointer(
        own.data_ptr(), own.device, own.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def storage_in_use(reference: StorageWeakRef) -> torch.UntypedStorage | None:
    """The storage behind a weak reference, if any tensor still lies in it."""
    storage = torch.UntypedStorage._new_with_weak_ptr(reference.cdata)
    return storage if storage is not None and storage_users(storage) else None
