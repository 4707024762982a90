"""Casting a model, and what goes in and out of it.

The hooks hold no reference to a module, so a copy or a pickle of the model runs its own weights.
"""

import functools
import itertools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel.distributed import DistributedDataParallel

from lockstep import _torch
from lockstep._nests import items_of, rebuilt
from lockstep.amp import frequencies
from lockstep.amp.options import Options
from lockstep.errors import LockstepError, listed, notice
from lockstep.params import masters, registry, wide_grads
from lockstep.params.masters import HALVES

_callers = threading.local()  # See `_record_caller`.


def map_floats(cast: Callable[[Any], Any], nest: Any, duck_typed: bool = True) -> Any:
    """Apply `cast` to the floating-point tensors in `nest`, whose containers keep their types.

    With `duck_typed`, also to objects of other kinds that have a `to` method.
    """
    if isinstance(nest, Tensor):
        return cast(nest) if nest.is_floating_point() else nest
    if (items := items_of(nest)) is None:
        castable = duck_typed and callable(getattr(type(nest), "to", None))
        return cast(nest) if castable and not isinstance(nest, nn.Module) else nest
    mapped = {key: map_floats(cast, value, duck_typed) for key, value in items.items()}
    # The compiler cannot compare containers by identity.
    compiling = torch.compiler.is_compiling()
    changed = [key for key, value in mapped.items() if compiling or value is not items[key]]
    return rebuilt(nest, mapped) if changed else nest


def cast_nest(nest: Any, dtype: torch.dtype, duck_typed: bool = True) -> Any:
    """`nest` with its floating-point tensors in `dtype`."""
    return map_floats(lambda value: value.to(dtype), nest, duck_typed)


class _Hooks:
    """The casts around one model's forward. A later `initialize` changes their dtypes."""

    inputs: torch.dtype | None = None
    outputs: torch.dtype | None = None
    follows_weights = False  # Whether the cast left any tensor of the model in `inputs`.

    def before(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            _record_caller(module)
            if not hasattr(vars(module).get("forward"), "_amp_casts"):  # Else that does it.
                masters.before_forward()
        return self.cast_inputs(module, (args, kwargs))

    def cast_inputs(self, module: nn.Module, nest: Any) -> Any:
        """Cast to `inputs`, unless the whole model has been cast since, as by `.float()`."""
        if self.inputs is None:
            return nest
        other = None
        for tensor in _tensors(module) if self.follows_weights else ():
            if tensor.dtype == self.inputs:
                return cast_nest(nest, self.inputs)
            if other is None and tensor.is_floating_point():
                other = tensor.dtype
        return cast_nest(nest, other or self.inputs)

    def after(self, module: nn.Module, args: Any, output: Any) -> Any:
        return None if self.outputs is None else cast_nest(output, self.outputs)


def _tensors(module: nn.Module) -> Iterator[Tensor]:
    return itertools.chain(module.parameters(), module.buffers())


def _cast_in_forward(model: nn.Module) -> None:
    """Have a direct call of `model.forward`, which runs no hooks, cast as well."""

    @functools.wraps(type(model).forward)  # Trainers read its signature.
    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            self = vars(_callers).pop(str(id(self)), self)
            masters.before_forward()
        outputs = self._amp_hooks.outputs
        args, kwargs = self._amp_hooks.cast_inputs(self, (args, kwargs))
        output = type(self).forward(self, *args, **kwargs)
        return output if outputs is None else cast_nest(output, outputs)

    # `deepcopy` binds a method to the copy. `pickle` looks it up by name, and finds the class's.
    forward.__name__ = "forward"
    vars(forward)["_amp_casts"] = True
    vars(model)["forward"] = types.MethodType(forward, model)


def _record_caller(module: nn.Module) -> None:
    """A shallow copy, as `nn.DataParallel` makes, has a `forward` that is bound to the original."""
    forward: Any = vars(module).get("forward")
    if getattr(forward, "__self__", module) is not module and hasattr(forward, "_amp_casts"):
        vars(_callers)[str(id(forward.__self__))] = module


class _Fp32StateDict:
    """Makes `state_dict()` give fp32 copies of half tensors, unless `keep_vars` is set."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled

    def __call__(self, module: nn.Module, found: dict[str, Any], prefix: str, _: object) -> None:
        _, params, buffers = _torch.module_tables(module)
        for name, tensor in [*params.items(), *buffers.items()]:
            value = found.get(prefix + name)
            if isinstance(value, Tensor) and value is not tensor:
                widen = self.enabled and value.dtype in HALVES
                found[prefix + name] = value.float() if widen else frequencies.plain(value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Moving averages are kept in a copy of the model, and written through its state dict.
        return type(self), (False,)


def _publish_own(module: nn.Module, *_: object) -> None:
    masters.publish(masters.of(module.parameters(recurse=False)))


def _keep_loaded_bits(module: nn.Module, loaded: dict[str, Any], prefix: str, *_: object) -> None:
    """Send to the masters what `load_state_dict` is about to round away."""
    for name, param in module.named_parameters(recurse=False):
        value = loaded.get(prefix + name)
        if isinstance(value, Tensor) and value.shape == param.shape and param.dtype in HALVES:
            masters.before_load(param, value.detach())


def unwrap(model: nn.Module, casting: bool) -> nn.Module:
    """The module inside any data-parallel or compiling wrappers."""
    while True:
        if isinstance(model, (DistributedDataParallel, nn.DataParallel)):
            if casting and isinstance(vars(model).get("reducer"), torch.distributed.Reducer):
                raise LockstepError(
                    "torch's DDP stops averaging gradients when its weights are cast. Call "
                    "amp.initialize before wrapping the model, or wrap it in lockstep.DDP."
                )
            model = model.module
        elif isinstance(inner := getattr(model, "_orig_mod", None), nn.Module):
            model = inner
        else:
            return model


def prepare(model: nn.Module, options: Options, outputs: torch.dtype | None) -> None:
    """Cast `model` in place as `options` say, and have its inputs and outputs cast."""
    for name, param in model.named_parameters():
        record = registry.info(param)
        record.name = record.name or name
    dtype = options.cast_model_type
    if dtype is not None:
        _cast(model, dtype, options)
        outputs = outputs or torch.float32
    hooks = vars(model).get("_amp_hooks")
    if hooks is None and outputs is not None:
        hooks = vars(model)["_amp_hooks"] = _Hooks()
        # Through the class, as a scripted module hides these methods but does run the hooks.
        nn.Module.register_forward_pre_hook(model, hooks.before, with_kwargs=True)
        nn.Module.register_forward_hook(model, hooks.after, prepend=True)
        if "forward" not in vars(model) and not isinstance(model, torch.jit.ScriptModule):
            _cast_in_forward(model)
    if hooks is not None:
        hooks.inputs, hooks.outputs = dtype, outputs
        hooks.follows_weights = any(tensor.dtype == dtype for tensor in _tensors(model))


@torch.no_grad()
def _cast(model: nn.Module, dtype: torch.dtype, options: Options) -> None:
    cast_buffers: dict[Tensor, Tensor] = {}  # Shared ones stay shared.
    rounded = []
    for prefix, module in model.named_modules():
        if options.keep_batchnorm_fp32 and _torch.is_batch_norm(module):
            continue
        _, _, buffers = _torch.module_tables(module)
        for name, param in module.named_parameters(recurse=False):
            if dtype in HALVES and frequencies.are_frequencies(module, name, param):
                frequencies.keep_exact(param)
            elif param.is_floating_point() and param.dtype != dtype:
                _cast_param(param, dtype, options.master_weights)
        for name, buffer in buffers.items():
            if buffer is None or not buffer.is_floating_point():
                continue
            exact = dtype in HALVES and frequencies.are_frequencies(module, name, buffer)
            cast = frequencies.keep_exact(buffer) if exact else buffer.to(dtype)
            buffers[name] = cast = cast_buffers.setdefault(buffer, cast)
            if _differ(buffer, cast):
                rounded.append(repr(f"{prefix}.{name}".lstrip(".")))
        if isinstance(module, nn.RNNBase):
            module.flatten_parameters()
        if dtype in HALVES and not isinstance(module, torch.jit.ScriptModule):
            _hook_state_dicts(module, options.master_weights)
    if rounded:
        notice(
            f"amp.initialize has rounded the buffers {listed(rounded)} to {dtype}. If one needs "
            "all its bits, assign it again afterwards, and cast what is computed from it."
        )


def _differ(buffer: Tensor, cast: Tensor) -> bool:
    if buffer.is_meta or buffer.dtype == cast.dtype:
        return False
    old, new = (
        _torch.local(t if t.layout == torch.strided else _values(t)) for t in (buffer, cast)
    )
    return bool(((old != new.to(old.dtype)) & (old == old)).any())


def _values(sparse: Tensor) -> Tensor:
    return (sparse.coalesce() if sparse.is_sparse else sparse).values()


def _hook_state_dicts(module: nn.Module, with_masters: bool) -> None:
    if "_amp_saving" not in vars(module):
        vars(module)["_amp_saving"] = _Fp32StateDict()
        module.register_state_dict_post_hook(vars(module)["_amp_saving"])
    vars(module)["_amp_saving"].enabled = True
    if with_masters and "_amp_loading" not in vars(module):
        vars(module)["_amp_loading"] = True
        module.register_load_state_dict_pre_hook(_keep_loaded_bits)
        module.register_state_dict_pre_hook(_publish_own)


def _cast_param(param: Tensor, dtype: torch.dtype, with_master: bool) -> None:
    grad, bits = param.grad, None
    if _torch.is_wrapper(param) and not param.requires_grad:  # A quantized weight has no more bits.
        with_master = False
        if not _torch.is_wrapper(param.detach().to(dtype)):  # The cast would dequantize it.
            return
    if with_master and dtype in HALVES and param.dtype not in HALVES and not param.is_meta:
        bits = _torch.local(param).detach().to("cpu", torch.float32, copy=True)
    masters.set_stash(param, bits)
    param.grad = None
    _torch.set_data(param, param.detach().to(dtype))
    wide_grads.follow_cast(param)
    if grad is not None:
        param.grad = grad.to(param.grad_dtype or dtype)
