"""`lockstep.DDP`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel.distributed import DistributedDataParallel as TorchDDP

from lockstep import _torch
from lockstep._attributes import replaced
from lockstep.comm.channel import resolve_group
from lockstep.ddp import arguments
from lockstep.ddp import reproducible as same_bits
from lockstep.ddp.accumulate import accumulate
from lockstep.ddp.hooks import CommHook
from lockstep.ddp.internals import TorchInternals
from lockstep.engine import autograd, weights
from lockstep.engine.buffers import BufferSync, check_dense
from lockstep.engine.monitor import Monitor
from lockstep.engine.partition import DEFAULT_CAP
from lockstep.engine.planning import Settings
from lockstep.engine.reducer import Reducer
from lockstep.errors import LockstepError, notice
from lockstep.parallel import step_hook
from lockstep.parallel.join import LockstepJoinable
from lockstep.parallel.sharded_model import ShardedModel
from lockstep.params import registry
from lockstep.params.module_parameters import ModuleParameters
from lockstep.params.sharding import Sharding
from lockstep.record.model_record import record_of

T = TypeVar("T")


class DistributedDataParallel(LockstepJoinable, TorchInternals, TorchDDP):
    """Averages a module's gradients over the ranks, and compares the replicas at every step.

    It takes the arguments of torch's class and is an instance of it. Making one is a collective.
    When a synced `backward()` returns, each gradient is the mean over the ranks.

    Args:
        module: The model, already on its device. The first rank's weights go to the others.
        process_group: The ranks to average over; by default, the data-parallel group.
        on_divergence: What to do when the replicas' weights differ: "raise", "warn" or "off".
        reproducible: With `accumulate()`, give the same bits on any number of ranks.
        reduce_dtype: The dtype in which gradients are accumulated and reduced. By default their
            own, or fp32 where half precision would leave the mean more than 0.5% off.
        device_ids: One device, to which inputs are moved.
        device_mesh: A mesh of one dimension, in place of `process_group`.
        bucket_cap_mb: The size of a bucket of gradients. By default the first has 1 MiB and the
            rest 25. With over 200 MiB of gradients on a GPU, each has an eighth, up to 128 MiB.
        bucket_cap_mb_list: The size of each bucket in turn. The last one repeats.
        broadcast_buffers, forward_sync_buffers: Whether buffers take the first rank's values when a
            synced backward ends. By default they do.
        init_sync: If false, the first rank's weights are not sent. The models are still compared.
        find_unused_parameters, static_graph, skip_all_reduce_unused_params: Not needed, as the
            graph may differ between ranks and steps.
        gradient_as_bucket_view, batched_grad_copy, lazy_bucket_allocation: They have no effect. To
            hold less, use a sharded optimizer.
        output_device, dim, check_reduction: They have no effect on training, as in torch.
        mixed_precision, delay_all_reduce_named_params, param_to_hook_all_reduce: Refused. For the
            first, use `lockstep.amp`.

    Attributes:
        module: The model itself.
    """

    _reduce_dtype: torch.dtype | None = None  # Older pickles have none.
    _sharding: Sharding | None = None

    def __init__(
        self,
        module: nn.Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
        broadcast_buffers: bool | None = None,
        init_sync: bool = True,
        process_group: dist.ProcessGroup | None = None,
        bucket_cap_mb: float | None = None,
        find_unused_parameters: bool = False,
        check_reduction: bool = False,
        gradient_as_bucket_view: bool = False,
        static_graph: bool = False,
        delay_all_reduce_named_params: Any = None,
        param_to_hook_all_reduce: Any = None,
        mixed_precision: Any = None,
        device_mesh: Any = None,
        skip_all_reduce_unused_params: bool = False,
        bucket_cap_mb_list: Sequence[float] | None = None,
        batched_grad_copy: bool = False,
        forward_sync_buffers: bool | None = None,
        lazy_bucket_allocation: bool = False,
        *,
        on_divergence: str = "raise",
        reproducible: bool = False,
        reduce_dtype: torch.dtype | None = None,
    ) -> None:
        nn.Module.__init__(self)  # torch's constructor would build torch's reducer.
        if not isinstance(module, nn.Module):
            raise TypeError(f"lockstep.DDP wraps an nn.Module, not a {type(module).__name__}.")
        arguments.refuse(
            mixed_precision=mixed_precision,
            delay_all_reduce_named_params=delay_all_reduce_named_params,
            param_to_hook_all_reduce=param_to_hook_all_reduce,
        )
        arguments.refuse_steps_in_backward(module)
        self.module = module
        self._input_device = arguments.input_device(module, device_ids)
        self.device_ids = [self._input_device.index] if self._input_device else None
        self.is_multi_device_module = len({param.device for param in module.parameters()}) > 1
        self.output_device = (
            self.device_ids[0] if self.device_ids and output_device is None else output_device
        )
        self.dim = dim
        self.device_mesh = device_mesh
        self.process_group: Any = arguments.group_of(process_group, device_mesh)
        self.parameters_to_ignore = set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))
        is_default = process_group is None and device_mesh is None
        sharding = Sharding(module, self.parameters_to_ignore, self.process_group, is_default)
        self.process_group = sharding.group
        if sharding:
            arguments.refuse_on_shards(sharding, reproducible, reduce_dtype)
            self.parameters_to_ignore |= sharding.expert_buffers
        self.find_unused_parameters = find_unused_parameters
        self.gradient_as_bucket_view = gradient_as_bucket_view
        self.static_graph = static_graph
        self.skip_all_reduce_unused_params = skip_all_reduce_unused_params
        self.batched_grad_copy = batched_grad_copy
        self.lazy_bucket_allocation = lazy_bucket_allocation
        self.require_forward_param_sync = True
        self._caps = arguments.bucket_caps(bucket_cap_mb, bucket_cap_mb_list)
        self.bucket_bytes_cap_default = bucket_cap_mb is None and not bucket_cap_mb_list
        self.bucket_bytes_cap_list = list(self._caps) if bucket_cap_mb_list else []
        self._reduce_dtype = reduce_dtype
        share_buffers = broadcast_buffers is not False
        sync_buffers = share_buffers if forward_sync_buffers is None else forward_sync_buffers
        rng = None
        if reproducible:
            same_bits.prepare(module, self.parameters_to_ignore)
            rng = same_bits.RngState(torch.initial_seed())
        self._attach(sync_buffers, on_divergence, rng, sharding.homes)
        shares_buffers = init_sync and (share_buffers or sync_buffers)
        buffers = self._params.buffers() if shares_buffers else {}
        buffers = {name: b for name, b in buffers.items() if not (sharding and b.is_meta)}
        self._engine.replan(buffers)
        if sharding:
            self._engine.shards = shards = ShardedModel(self._engine, sharding)
            vars(self).update(arguments.fsdp_methods(module), _sharding=sharding)
            if init_sync:
                shards.broadcast_experts()
        if not self._engine.channel.alone:
            check_dense(buffers)
        if init_sync:
            weights.broadcast(self._engine, self._params.owned.values(), 0, buffers.values())
        if rng is not None:
            rng.seed = self._engine.channel.broadcast(rng.seed, 0)
        self._monitor.lap(self._engine.channel, self._engine.bytes_sent)

    def _attach(self, sync_buffers: bool, on_divergence: str, rng: object, homes: Any = ()) -> None:
        ignored = self.parameters_to_ignore
        params = ModuleParameters(self.module, ignored, autograd.hook_parameter, homes)
        settings = Settings(
            self.process_group, on_divergence, self._caps, self._reduce_dtype, rng is not None
        )
        self._params, self._buffer_sync = params, BufferSync(params, sync_buffers)
        label = f"DDP({type(self.module).__name__})"
        options = {
            "module": type(self.module).__name__,
            "world size": settings.ranks,
            "reproducible": settings.reproducible,
            "reduce_dtype": str(self._reduce_dtype),
            "bucket bytes": list(self._caps or ()),
        }
        self._monitor = Monitor(params, record_of(self.module, self.process_group, options))
        self._engine = Reducer(label, params, settings, self._buffer_sync, rng, self._monitor)
        self._observer = autograd.ForwardHooks(self._engine, params)
        self._watch(self.module)
        step_hook.install()

    def _watch(self, module: nn.Module) -> None:
        _torch.CallWatcher.of(module).observers.add(self._observer)

    @_torch.breaks_the_graph
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Call the module. Nothing is communicated."""
        args, kwargs = self._prepare(args, kwargs)
        with self._inside_ddp_forward():  # Lets torch.compile cut its graph at bucket borders.
            output = self.module(*args, **kwargs)
        if self._sharding and not torch.is_grad_enabled():
            self._end_evaluation(self._sharding)
        return output

    @_torch.uncompiled
    def _end_evaluation(self, sharding: Sharding) -> None:
        sharding.fsdp.reshard()  # No backward will, and averaged weights may be swapped in next.

    @_torch.uncompiled
    def _prepare(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        self._watch(self.module)  # `compile()` displaces the watcher.
        if shards := self._engine.shards:
            shards.drop_evaluated()
        if self._input_device is None or not (args or kwargs):
            return args, kwargs
        return _torch.move_inputs(args, kwargs, self._input_device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "module" and "_engine" in vars(self):
            _torch.CallWatcher.of(self.module).observers.discard(self._observer)
            self._params.point_at(value)
            self._watch(value)
        super().__setattr__(name, value)

    def named_parameters(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, Any]]:
        """As in torch. Under FSDP2 they are always the shards, which have the gradients.

        After a forward the module itself may show whole copies, which `zero_grad()` and clipping
        would find without any.
        """
        shards = self._sharding.shards_behind() if self._sharding else {}
        for name, param in super().named_parameters(*args, **kwargs):
            yield name, shards.get(id(param), param)

    def no_sync(self) -> Any:
        """Keep gradients local for backwards inside, and for backwards of the forwards inside."""
        return replaced(self._engine.policy, "enabled", False)

    def force_sync(self) -> Any:
        """Sync the backwards inside, even under `no_sync()` or after forwards under it."""
        return replaced(self._engine.policy, "forced", True)

    def local_weights(self) -> AbstractContextManager[None]:
        """Let the replicas differ on purpose during the backwards inside, as in SAM.

        They are compared when an optimizer next steps, so put the weights back before that.
        """
        return replaced(self._engine.guard, "paused", True)

    def accumulate(
        self, microbatches: Iterable[T], count: Callable[[T], Any] | None = None
    ) -> Iterator[T]:
        """Iterate over this rank's share of a step's micro-batches; run one backward for each.

        Every rank passes the whole sequence. Micro-batch `i` goes to rank `i % N`. When the loop
        ends, the gradient is the mean over all of them, however unevenly they divide.

        Args:
            microbatches: A sequence, of which a rank indexes only its share.
            count: Gives the number of tokens in a micro-batch. Run backward on the *sum* of their
                losses; the gradient is then the mean over the tokens of all ranks.
        """
        return accumulate(self._engine, self._params, microbatches, count)

    def stats(self, steps: int = 100) -> dict[str, Any]:
        """Plain numbers about the last `steps` steps, 100 at most. It is local, and never waits.

        A step lasts from the end of one synced backward to that of the next. On a GPU the times are
        the device's, so steps that it has not finished are left out.

        Returns:
            A dict. `steps` is how many were seen. `step_ms`, `wait_ms` (for other ranks) and
            `bytes_sent` are their medians. `slowest_rank` is the one that has lately held the
            others up, or None, and all ranks agree on it.
        """
        return self._monitor.timeline.stats(steps)

    def register_comm_hook(self, state: object, hook: Callable[[Any, Any], Any]) -> None:
        """Replace the averaging of each bucket by `hook`, which is given `state` and the bucket."""
        if not callable(hook):
            raise TypeError("a comm hook must be callable as hook(state, bucket).")
        if shards := self._engine.shards:
            raise ValueError(
                f"a comm hook cannot be used, because the model {shards.kind}. It would see only "
                "the replicated parameters. Leave it out."
            )
        if self._engine.settings.reproducible:
            raise ValueError(
                "a comm hook cannot be used with reproducible=True, which must do the summing "
                "itself. Leave one of them out."
            )
        if self._engine.hook is not None:
            raise LockstepError("this wrapper already has a comm hook. Compose the two into one.")
        self._engine.set_comm_hook(CommHook(state, hook, on_cpu=self.device_type == "cpu"))

    @property
    def bucket_bytes_cap(self) -> int:  # type: ignore[override]
        """The size of a bucket. torch.compile reads it in forward, and refuses less than 1 MiB."""
        compiling = self._get_active_ddp_module() is self
        if compiling and self._engine.settings.reproducible:
            return DEFAULT_CAP  # Where the graph is cut changes the bits.
        return max(*self._caps or [DEFAULT_CAP], compiling << 20)

    @property
    def require_backward_grad_sync(self) -> bool:
        """False inside `no_sync()`. Setting it has the same effect."""
        return self._engine.policy.enabled

    @require_backward_grad_sync.setter
    def require_backward_grad_sync(self, value: bool) -> None:
        self._engine.policy.enabled = bool(value)

    @property
    def broadcast_buffers(self) -> bool:
        """Whether buffers follow the first rank when a synced backward ends."""
        return self._buffer_sync.enabled

    @broadcast_buffers.setter
    def broadcast_buffers(self, value: bool) -> None:
        self._buffer_sync.enabled = bool(value)

    forward_sync_buffers = broadcast_buffers

    def will_sync_module_buffers(self) -> bool:
        """Whether a synced backward has buffers to copy."""
        return bool(self._buffer_sync.current())

    @property
    def device(self) -> torch.device:
        """Where the first parameter is."""
        return next((p.device for p in self.module.parameters()), torch.device("cpu"))

    @property
    def device_type(self) -> str:
        """The kind of that device."""
        return self.device.type

    def join_hook(self, **kwargs: Any) -> JoinHook:
        """The hook that `Join` runs on a rank that is out of inputs."""
        return self._hook_for(self._engine, kwargs)

    @property
    def join_device(self) -> torch.device:
        return self.device

    @property
    def join_process_group(self) -> Any:
        return self.process_group

    def __getstate__(self) -> dict[str, Any]:
        state = nn.Module.__getstate__(self)
        for name in (
            "_engine",
            "_params",
            "_buffer_sync",
            "_observer",
            "_monitor",
            "process_group",
            "device_mesh",
            "_join_settings",
            "_join_hook",
            "_sharding",
        ):
            state.pop(name, None)
        state["_options"] = self.broadcast_buffers, self._engine.guard.policy, self._engine.rng
        state["_group"] = _GroupReference(self.process_group)
        state["_experts"] = [
            (param, list(map(_GroupReference, registry.lookup(param).split_over)))
            for param in self._params.sharded.values()
        ]
        if self._engine.hook is not None:
            notice("a copied or pickled wrapper has no comm hook. Register it again on the copy.")
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Local, so that one rank alone may keep a copy. Its first backward sets it up.
        options, group = state.pop("_options"), state.pop("_group")
        for param, groups in state.pop("_experts", ()):  # Or they would be averaged as replicas.
            registry.info(param).split_over = tuple(each.resolve() for each in groups)
        nn.Module.__setstate__(self, state)
        self.device_mesh = None
        self.process_group = group.resolve()
        self._attach(*options)


DDP = DistributedDataParallel


class _GroupReference:
    """A group in a copy or a pickle. A pickle can only name the default one."""

    def __init__(self, group: dist.ProcessGroup | None = None) -> None:
        self._group = group

    def resolve(self) -> dist.ProcessGroup | None:
        return resolve_group(self._group)

    def __deepcopy__(self, memo: object) -> "_GroupReference":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        if self._group not in (None, resolve_group(None)):
            raise LockstepError(
                "a wrapper over a sub-group cannot be pickled. Pickle `model.module`, and after "
                "loading, mark any experts and wrap it again."
            )
        return _GroupReference, ()
