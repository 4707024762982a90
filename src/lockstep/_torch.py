"""Every private or version-dependent use of torch, so that a new release breaks one file."""

import contextlib
import ctypes
import functools
import itertools
import operator
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch.utils._pytree as pytree
from torch.autograd.graph import Node

F = TypeVar("F", bound=Callable[..., Any])

NormWithStatistics = torch.nn.modules.batchnorm._NormBase  # Batch and instance norms.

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


def stream_reader(device: torch.device) -> Callable[[], int]:
    """What gives the handle of a GPU's current stream, without the cost of a `Stream` object."""
    return functools.partial(torch._C._cuda_getCurrentRawStream, device.index)


def backend_timeout(group: dist.ProcessGroup) -> timedelta | None:
    """How long collectives on `group` may wait, or None if its back end does not say."""
    for device in group._device_types:
        options = getattr(group._get_backend(device), "options", None)
        if hasattr(options, "_timeout"):
            return options._timeout  # type: ignore[union-attr]
    return None


def set_group_timeout(group: dist.ProcessGroup, timeout: timedelta) -> None:
    """Change how long collectives on `group` may wait, if its back end ever waits."""
    for device in group._device_types:
        backend = group._get_backend(device)
        if hasattr(backend, "_set_default_timeout"):
            backend._set_default_timeout(timeout)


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


def fused_adam(decoupled: bool) -> Callable[..., None]:
    """torch's multi-tensor AdamW or Adam kernel."""
    return torch._fused_adamw_ if decoupled else torch._fused_adam_


def optimizer_load_hooks(optimizer: torch.optim.Optimizer) -> tuple[list[Any], list[Any]]:
    """The hooks that users want run before and after `optimizer.load_state_dict`."""
    before = optimizer._optimizer_load_state_dict_pre_hooks
    after = optimizer._optimizer_load_state_dict_post_hooks
    return list(before.values()), list(after.values())


def group_timeout(group: dist.ProcessGroup) -> float:
    """`backend_timeout` in seconds, with torch's default where the back end does not say."""
    return (backend_timeout(group) or dist.constants.default_pg_timeout).total_seconds()


def group_is_open(group: dist.ProcessGroup) -> bool:
    """Whether `group` has not been destroyed."""
    return group in dist.distributed_c10d._world.pg_map


def open_gloo(store: dist.Store, rank: int, size: int, seconds: float) -> Any:
    """A Gloo group that torch's tables do not know, so only its members need to make it."""
    return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=seconds))


def open_nccl(store: dist.Store, like: Any, seconds: float) -> Any:
    """A NCCL communicator over the ranks of the group `like`, whose errors are the caller's."""
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options._timeout = timedelta(seconds=seconds)
    options.global_ranks_in_group = dist.get_process_group_ranks(like)
    # By default torch ends the process when a peer dies, before anyone can say which peer.
    switch = "TORCH_NCCL_ASYNC_ERROR_HANDLING"
    before = os.environ.get(switch)
    os.environ[switch] = "0"
    try:
        return dist.ProcessGroupNCCL(store, like.rank(), like.size(), options)
    finally:
        del os.environ[switch]
        if before is not None:
            os.environ[switch] = before


def reduce_scatter(backend: Any, out: torch.Tensor, flat: torch.Tensor) -> dist.Work:
    """Start a reduce-scatter of the mean on a bare back end."""
    options = dist.ReduceScatterOptions()
    options.reduceOp = dist.ReduceOp.AVG  # type: ignore[assignment]
    start = getattr(backend, "reduce_scatter_single", None) or backend._reduce_scatter_base
    return start(out, flat, options)


def all_gather(backend: Any, flat: torch.Tensor, part: torch.Tensor) -> dist.Work:
    """Start an all-gather into one tensor on a bare back end."""
    return (getattr(backend, "all_gather_single", None) or backend._allgather_base)(flat, part)


def work_result(work: Any) -> torch.futures.Future:
    """A future that NCCL's watchdog sets to 0 when `work` has succeeded, or to an error's code."""
    return work.get_future_result()


def leak(backend: object) -> None:
    """Never destroy a failed Gloo group: its destructor waits for its unfinished operations."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def copy_all(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """`copy_` for each pair, in one kernel where their layouts allow."""
    if targets:
        torch._foreach_copy_(list(targets), list(sources))


def zero_all(targets: Sequence[torch.Tensor]) -> None:
    """`zero_` for each tensor, in one kernel."""
    if targets:
        torch._foreach_zero_(list(targets))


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


def is_future(value: object) -> bool:
    """Also true for the futures of collectives, which are not `torch.futures.Future`s."""
    return isinstance(value, torch._C.Future)


# The number of the backward that this thread is running, or -1. Nested ones have their own.
backward_id: Callable[[], int] = torch._C._current_graph_task_id


def backwards_running() -> int:
    """How many calls of `backward()` are open, in all threads. Slow: it reads their stacks."""
    entry = torch.autograd.graph._engine_run_backward.__code__
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return sum(frame.f_code is entry for stack in stacks for frame, _ in stack)


def backward_retains_graph() -> bool:
    """Whether the running backward has `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def inside_compiled_autograd() -> bool:
    """Whether compiled autograd is running a backward. It calls hooks, but no callbacks."""
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return module is not None and module.in_compiled_autograd_region


def collectives_so_far(ranks: Collection[int]) -> Callable[[], int]:
    """What counts the collectives of the user's groups that have two or more of `ranks`."""
    tables, wanted = dist.distributed_c10d._world.pg_group_ranks, set(ranks)
    known: list[Any] = []
    counters: list[Callable[[], int]] = []

    def count() -> int:
        if known != (groups := list(map(id, tables))):
            known[:] = groups
            # A group that this rank is not in stands there as a number.
            own = [group for group in tables if isinstance(group, dist.ProcessGroup)]
            shared = (group for group in own if len(wanted.intersection(tables[group])) > 1)
            backends: Any = (g._get_backend(device) for g in shared for device in g._device_types)
            counters[:] = (
                b._get_sequence_number_for_group for b in backends if b.name() in ("nccl", "gloo")
            )
        return sum(counter() for counter in counters)

    return count


def inside_torch_func() -> bool:
    """Whether a transform of `torch.func` is running."""
    return torch._C._are_functorch_transforms_active()


def running_node() -> Node | None:
    """The autograd node that this thread is evaluating."""
    return torch._C._current_autograd_node()


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call `callback` when the running backward succeeds; a failed one drops it."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_accumulator(node: Node | None) -> bool:
    """Whether `node` is one that adds to a leaf's `.grad`."""
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def will_accumulate(leaf: torch.Tensor | Node, reached: bool = False) -> bool:
    """Whether the running backward, not counting those nested in it, adds to the leaf's `.grad`.

    Say if the leaf has been `reached`: torch leaves out the one that `backward()` was called on.
    """
    node = torch.autograd.graph.get_gradient_edge(leaf).node if torch.is_tensor(leaf) else leaf
    try:
        return torch._C._will_engine_execute_node(node) or reached
    except RuntimeError:  # Raised for the inputs of `autograd.grad`.
        return False


def with_several_gradient_hooks(params: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    """Those that have more than one post-accumulate-grad hook."""
    return [param for param in params if len(param._post_accumulate_grad_hooks or ()) > 1]


def steps_in_backward(param: torch.Tensor) -> bool:
    """Whether torch's `_apply_optimizer_in_backward` has been given `param`."""
    return hasattr(param, "_in_backward_optimizers")


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of `function` and its callees, without importing it now."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


def passes_through_compile(function: F) -> F:
    """Have `torch.compile` leave the frames of `function` alone, but not those of its callees."""
    return _skip_frames(function, "DEFAULT")


def hidden_from_compile(function: F) -> F:
    """`uncompiled` at no cost a call, for what only autograd calls."""
    return _skip_frames(function, "SKIP")


def _skip_frames(function: F, callees: str) -> F:
    frames: Any = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    strategy = frames._FrameExecStrategy(actions.SKIP, getattr(actions, callees))
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def breaks_the_graph(function: F) -> F:
    """Like `passes_through_compile`, also where compiled code calls `function`."""
    return torch._disable_dynamo(function, recursive=False)  # type: ignore[return-value]


# The live tables of a module's own children, parameters and buffers.
module_tables: Callable[[torch.nn.Module], tuple[dict[str, Any], ...]] = operator.attrgetter(
    "_modules", "_parameters", "_buffers"
)
# The same from `vars(module)`, which spares the detour through `Module.__getattr__`.
children_and_parameters = operator.itemgetter("_modules", "_parameters")
buffer_table = operator.itemgetter("_buffers")


def is_persistent(module: torch.nn.Module, buffer: str) -> bool:
    """Whether one of the module's own buffers goes into its state dict."""
    return buffer not in module._non_persistent_buffers_set


NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl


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


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """A DTensor's full value, which may take a collective; any other tensor as it is."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def move_inputs(args: Any, kwargs: Any, device: torch.device) -> tuple[Any, Any]:
    """A forward's arguments on `device`, moved as torch's DDP moves them."""
    moved_args, moved_kwargs = dist.utils._to_kwargs(args, kwargs, device, False)
    return moved_args[0], moved_kwargs[0]


class CallWatcher:
    """Tells `observers` of each call of a module, and shows them its result.

    It sits where `Module.compile` puts its code. Unlike a forward hook, that place is left out of
    copies, pickles and TorchScript, so the module stays free of lockstep there.
    """

    def __init__(self, module: torch.nn.Module) -> None:
        self._module = weakref.ref(module)
        self._inner = vars(module).get("_compiled_call_impl")
        self.observers: weakref.WeakSet[Any] = weakref.WeakSet()

    @classmethod
    def of(cls, module: torch.nn.Module) -> "CallWatcher":
        """The watcher of `module`, put in place if need be."""
        if not isinstance(vars(module).get("_compiled_call_impl"), cls):
            vars(module)["_compiled_call_impl"] = cls(module)
        return vars(module)["_compiled_call_impl"]

    @passes_through_compile
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self._inner or self._module()._call_impl  # type: ignore[union-attr]
        if torch.compiler.is_exporting():
            return call(*args, **kwargs)
        self._announce()
        result = call(*args, **kwargs)
        self._show(result)
        return result

    @uncompiled
    def _announce(self) -> None:
        for observer in self.observers:
            observer.before_forward()

    @uncompiled
    def _show(self, result: object) -> None:
        for observer in self.observers:
            observer.after_forward(result)


def set_data(param: Any, value: Any) -> None:
    """`param.data = value`, which by itself would leave a DTensor's local part as it was."""
    param.data = value
    if local(param) is not param:
        param._local_tensor, param._spec = value._local_tensor, value._spec


def multiply_all(targets: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    """`mul_` for each tensor of one device and dtype, in one kernel."""
    torch._foreach_mul_(list(targets), factor)


def norms(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """The 2-norms of tensors of one device and dtype, in fp32 or better."""
    dtype = torch.promote_types(tensors[0].dtype, torch.float32)
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype))


def is_batch_norm(module: torch.nn.Module) -> bool:
    """Whether `module` is a batch norm of any kind."""
    return isinstance(module, torch.nn.modules.batchnorm._BatchNorm)


_blind: set[object] = set()


def blind_to_weights(hook: F) -> F:
    """Mark a global step pre-hook as one that `inside_step_hooks` may leave out of account."""
    _blind.add(hook)
    return hook


@contextlib.contextmanager
def inside_step_hooks(
    optimizer: Any, before: Callable[[], None], after: Callable[[], None]
) -> Iterator[bool]:
    """Run `before` as the last pre-hook of `step`, and `after` as its first post-hook.

    Yields whether there are any step hooks. If not, neither is run.
    """
    module = sys.modules[torch.optim.Optimizer.__module__]
    own = vars(optimizer)
    hooked = "_optimizer_step_post_hooks" in own and bool(
        own["_optimizer_step_pre_hooks"]
        or own["_optimizer_step_post_hooks"]
        or not _blind.issuperset(module._global_optimizer_pre_hooks.values())
        or module._global_optimizer_post_hooks
    )
    with contextlib.ExitStack() as stack:
        if hooked:
            stack.enter_context(optimizer.register_step_pre_hook(lambda *_: before()))
            handle = stack.enter_context(optimizer.register_step_post_hook(lambda *_: after()))
            optimizer._optimizer_step_post_hooks.move_to_end(handle.id, last=False)
        yield hooked


def note_step(optimizer: Any) -> None:
    """Tell a scheduler that `step` was called, though it was skipped, so that it does not warn."""
    optimizer._opt_called = True


def stall_stream(cycles: int) -> None:
    """Keep the current CUDA stream busy for that many clock cycles, without blocking the host."""
    torch.cuda._sleep(cycles)


def grad_scaler_record(scaler: Any, optimizer: object) -> tuple[bool, dict[Any, torch.Tensor]]:
    """Whether a GradScaler has unscaled `optimizer`'s gradients, and its live overflow flags."""
    record = scaler._per_optimizer_states[id(optimizer)]
    return record["stage"].name == "UNSCALED", record["found_inf_per_device"]


def grad_scaler_scale(scaler: Any) -> torch.Tensor:
    """A GradScaler's scale, without waiting for its device."""
    return scaler._check_scale_growth_tracker("step")[0]


def note_unscaled(scaler: Any, optimizer: object) -> None:
    """Tell a GradScaler that `optimizer` has unscaled its own gradients."""
    record = scaler._per_optimizer_states[id(optimizer)]
    record["stage"] = type(record["stage"]).UNSCALED


def watch_writes(tensor: torch.Tensor) -> torch.Tensor | None:
    """A token for `is_unwritten`, or None if the memory is not from torch's own allocator.

    The storage becomes copy-on-write with one owner: the next write, through any alias, ends that
    state and copies nothing. A version counter would miss writes through `.data`.
    """
    token = tensor.detach()
    try:
        torch._lazy_clone(token)
    except RuntimeError:
        return None
    return token


def is_unwritten(tensor: torch.Tensor, token: torch.Tensor | None) -> bool:
    """Whether `tensor` is surely as at `watch_writes`. Some reads count as writes."""
    return token is not None and torch._C._is_cow_tensor(token) and tensor.is_set_to(token)  # type: ignore[attr-defined]


as_plain_tensors: Any = torch._C.DisableTorchFunctionSubclass


def let_subclasses_into_graphs() -> None:
    """Turn off a check on custom ops that fails for any tensor subclass given to compiled code."""
    from torch._functorch import config

    if hasattr(config, "check_custom_op_aliasing"):
        config.check_custom_op_aliasing = False
