"""The functions that a training script calls."""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from lockstep import _recording, _torch
from lockstep.amp import casts, options, scale_tracker, wrappers
from lockstep.amp import model as model_casts
from lockstep.amp.optimizer import Handler, check_new, handler_of
from lockstep.amp.scaler import LossScaler
from lockstep.amp.state import Scaling, State, state
from lockstep.errors import LockstepError, notice
from lockstep.params import masters, registry


def initialize(
    models: Any,
    optimizers: Any = None,
    enabled: bool = True,
    opt_level: str = "O1",
    cast_model_type: torch.dtype | bool | None = None,
    patch_torch_functions: bool | None = None,
    keep_batchnorm_fp32: bool | str | None = None,
    master_weights: bool | None = None,
    loss_scale: float | str | None = None,
    cast_model_outputs: torch.dtype | None = None,
    num_losses: int = 1,
    verbosity: int = 1,
    min_loss_scale: float | None = None,
    max_loss_scale: float = 2.0**24,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    """Set models and optimizers up for mixed precision, in place, and return them as given.

    It may come before or after `lockstep.DDP` and a scheduler. A later call replaces the loss
    scales and the O1 casts of an earlier one.

    Args:
        models: A module or a list of them.
        optimizers: An optimizer or a list of them. Without any, only the models are returned.
        enabled: If false, nothing is changed, and `scale_loss` yields the loss itself.
        opt_level: "O0" is fp32, "O1" casts operations, "O2" casts the model and keeps fp32 masters,
            "O3" only casts the model. The next five arguments override parts of the level.
        cast_model_type: The dtype of the weights, or False to leave them.
        patch_torch_functions: Whether operations are cast, by torch's autocast.
        keep_batchnorm_fp32: Whether batch norms are left out of the model's cast.
        master_weights: Whether half weights are stepped through fp32 masters.
        loss_scale: A number, or "dynamic", which is the default for fp16 under O1 and O2.
        cast_model_outputs: The dtype of the outputs. By default fp32, if the model is cast.
        num_losses: How many loss scales to keep; see `loss_id` of `scale_loss`.
        verbosity: 0 keeps skipped steps from being logged as warnings.
        min_loss_scale: The floor of a dynamic scale, by default 1.
        max_loss_scale: Its ceiling.
        dtype: The half dtype: `torch.float16`, the default, or `torch.bfloat16`.
    """
    given = models if optimizers is None else (models, optimizers)
    if not enabled:
        _reset()
        state.initialized = True
        return given

    chosen = options.resolve(
        opt_level,
        dtype,
        cast_model_type,
        patch_torch_functions,
        keep_batchnorm_fp32,
        master_weights,
        loss_scale,
    )
    ceiling = options.positive("max_loss_scale", max_loss_scale)
    floor = min(1.0, ceiling) if min_loss_scale is None else min_loss_scale
    if (floor := options.positive("min_loss_scale", floor)) > ceiling:
        raise ValueError(f"min_loss_scale={floor:g} is above max_loss_scale={ceiling:g}.")
    if not isinstance(num_losses, int) or num_losses < 1:
        raise ValueError(f"num_losses must be 1 or more, but got {num_losses!r}.")
    if cast_model_outputs is not None and not isinstance(cast_model_outputs, torch.dtype):
        raise TypeError(f"cast_model_outputs must be a dtype, not {cast_model_outputs!r}.")
    modules = [_checked(model, chosen) for model in _as_list(models)]
    steppers = _as_list(optimizers)
    for optimizer in steppers:
        check_new(optimizer)
    if len(set(map(id, steppers))) < len(steppers):
        raise LockstepError("an optimizer is in the list twice. Pass each one once.")

    _reset()
    devices = [param.device for module in modules for param in module.parameters()]
    device = next((d for d in devices if d.type != "meta"), torch.device("cpu"))
    state.initialized, state.options, state.verbosity = True, chosen, verbosity
    state.scalers = [
        LossScaler(chosen.loss_scale, floor, ceiling, device) for _ in range(num_losses)
    ]
    for module in modules:
        model_casts.prepare(module, chosen, cast_model_outputs)
    for model in _as_list(models) if chosen.master_weights else ():
        wrappers.watch(model)
    for optimizer in steppers:
        (handler_of(optimizer) or Handler(optimizer, chosen.master_weights)).restored = False
    if chosen.patch_torch_functions:
        kinds = {d.type for d in [device, *devices] if d.type != "meta"}
        casts.switch_on(kinds | ({"cuda"} if torch.cuda.is_available() else set()), chosen.dtype)
    return given


@contextlib.contextmanager
def scale_loss(
    loss: Tensor,
    optimizers: Any,
    loss_id: int = 0,
    model: object = None,
    delay_unscale: bool = False,
    delay_overflow_check: bool = False,
) -> Iterator[Tensor]:
    """Yield `loss` times its scale, to call `backward()` on. On exit the gradients are unscaled.

    Args:
        loss: The loss.
        optimizers: The optimizer or optimizers that this loss is for. If it overflows, the next
            step of each is skipped.
        loss_id: Which of the `num_losses` scales to use.
        model: Unused, as in apex.
        delay_unscale: Leave the gradients scaled until a later exit, `master_params` or `step`.
            That saves two passes over them for each micro-batch.
        delay_overflow_check: Leave it to `step` to find an overflow and the loss that it is from.
    """
    if not state.initialized:
        raise LockstepError("call amp.initialize before amp.scale_loss.")
    if recorder := _recording.recorder():
        seen = state.scalers, state.options, state.scaled
        recorder.valid_while(lambda: (state.scalers, state.options, state.scaled) == seen)
    if state.options is None:
        yield loss
        return
    if loss_id not in range(len(state.scalers)):
        raise ValueError(
            f"loss_id={loss_id!r}, but amp.initialize got num_losses={len(state.scalers)}."
        )
    handlers = [_handler(optimizer) for optimizer in _as_list(optimizers)]
    tells = not (delay_unscale or delay_overflow_check)
    scaling = functools.partial(_scaling, handlers, loss_id, loss.device, delay_unscale, tells)
    if recorder:
        scaling = _for_replays(recorder, scaling, state.scalers[loss_id])
    # Autograd takes the thread's casts along, and would apply them to the backward of fp32 code.
    with casts.disable_casts(), scaling() as unit:
        loss = loss.to(torch.promote_types(loss.dtype, torch.float32))
        yield loss if unit is None else loss * unit.to(loss.device)


@contextlib.contextmanager
def _scaling(
    handlers: list[Handler], loss_id: int, device: torch.device, delays: bool, tells: bool
) -> Iterator[Tensor | None]:
    """All that `scale_loss` does besides multiplying. Yields the scale, unless that is 1."""
    if state.active is not None:
        raise LockstepError(
            "scale_loss cannot be nested: a backward has one scale. Add the losses, or run their "
            "backwards one after the other."
        )
    scaler = state.scalers[loss_id]
    scaler.begin(device)
    scaling = Scaling(None if scaler.is_one else scaler.scale, loss_id)
    telling = (
        tells
        and scaler.dynamic
        and (len(handlers) > 1 or len(state.scalers) > 1)
        and all(handler.overflow_check.can_compare_marks() for handler in handlers)
    )
    for handler in handlers:
        handler.refresh()
        masters.check_forward(handler.tracker.masters)
    were_bad = [_is_bad(handler.tracker) for handler in handlers if telling]
    for handler in handlers:
        handler.tracker.open(scaling)
        handler.tracker.listed.add(loss_id)
    state.active, registry.scaled_loss = scaling, None if scaler.is_one else loss_id
    try:
        yield scaling.unit
    finally:
        state.active = registry.scaled_loss = None
    for opened in () if delays else scale_tracker.opened_for(scaling):
        opened.close()
    if were_bad:
        pairs = zip(handlers, were_bad, strict=True)
        turned = [(_is_bad(h.tracker) & ~was).to(device) for h, was in pairs]
        for handler in handlers:
            handler.overflow_check.mark(loss_id, functools.reduce(torch.logical_or, turned))


def _for_replays(
    recorder: _recording.Recorder, scaling: Callable[[], Any], scaler: LossScaler
) -> Any:
    """Have `scaling` run around each replay. Returns what stands for it in the graph."""

    @contextlib.contextmanager
    def around() -> Iterator[None]:
        casting = casts.current()  # The function is recorded inside, and begins with its forward.
        with casts.disable_casts(), scaling() as unit, casts.setting(casting):
            if unit is not None:
                scaler.scale_in_graphs.copy_(unit)
            yield

    if not recorder.around_replay(scale_loss, around):
        recorder.refuse(_recording.SEVERAL_BACKWARDS)
    return lambda: contextlib.nullcontext(None if scaler.is_one else scaler.scale_in_graphs)


def master_params(optimizer: Any) -> Iterator[Tensor]:
    """The tensors that `optimizer` steps, with unscaled gradients: the ones to clip.

    A sharded optimizer splits its masters over the ranks, and gives the model's parameters.
    """
    _recording.refuse("it calls amp.master_params(). Do that after the captured function")
    if (handler := handler_of(optimizer)) is not None:
        with casts.disable_casts():
            return iter(handler.expose())
    return (param for group in optimizer.param_groups for param in group["params"])


def state_dict(destination: MutableMapping[str, Any] | None = None) -> MutableMapping[str, Any]:
    """The loss scales, in apex's format. Masters are in the optimizer's state dict.

    Args:
        destination: A mapping to fill and return, in place of a new one.
    """
    destination = collections.OrderedDict() if destination is None else destination
    for index, scaler in enumerate(state.scalers):
        scale, unskipped = scaler.get()
        destination[f"loss_scaler{index}"] = {"loss_scale": scale, "unskipped": unskipped}
    return destination


def load_state_dict(state_dict: Mapping[str, Any]) -> None:
    """Go on from the loss scales in `state_dict`, which may be lockstep's or apex's."""
    if not state.initialized:
        raise LockstepError("call amp.initialize before amp.load_state_dict.")
    if strangers := [key for key in state_dict if "loss_scaler" not in str(key)]:
        raise LockstepError(f"this is not amp's state dict: it has the keys {strangers}.")
    # By number where there is one: a format that sorts its keys puts 10 before 2.
    keys = sorted(state_dict, key=lambda key: (len(key), key))
    saved = [
        (options.positive("loss_scale", values["loss_scale"]), int(values["unskipped"]))
        for values in map(state_dict.__getitem__, keys)
    ]
    if len(saved) != len(state.scalers):
        notice(
            f"the state dict has {len(saved)} loss scales and amp has {len(state.scalers)}. "
            "Those that both have were loaded."
        )
    for scaler, (scale, unskipped) in zip(state.scalers, saved, strict=False):
        if scaler.dynamic:
            scaler.set(min(max(scale, scaler.floor), scaler.ceiling), unskipped)
        elif scale != scaler.get()[0]:
            notice(f"the loss scale is static, so the saved scale of {scale:g} was not loaded.")


def _reset() -> None:
    """Be as before any `initialize`. Models and optimizers stay as it left them."""
    casts.switch_off()
    vars(state).update(vars(State()))


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _checked(model: object, chosen: options.Options) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"models must be a module or a list of them, not {type(model).__name__}.")
    casting = chosen.cast_model_type in options.HALVES
    for name, param in model.named_parameters() if casting else ():
        if nn.parameter.is_lazy(param):
            raise ValueError(
                f"{name!r} is a lazy parameter with no values yet. Run one forward before "
                "amp.initialize."
            )
    is_cast = any(
        p.is_floating_point() and p.dtype != chosen.cast_model_type for p in model.parameters()
    )
    if casting and is_cast and _torch.Fsdp(model).has_run():
        raise ValueError(
            "FSDP2 fixes a model's dtypes in its first forward, which this one has run. Call "
            "amp.initialize before that."
        )
    return model_casts.unwrap(model, casting)


def _handler(optimizer: object) -> Handler:
    if (handler := handler_of(optimizer)) is None:
        raise LockstepError(
            f"this {type(optimizer).__name__} has not been through amp.initialize, so its step "
            "would not skip an overflow. Pass it there, with the others."
        )
    return handler


def _is_bad(gradients: scale_tracker.ScaleTracker) -> Tensor:
    return gradients.find_bad() < len(gradients.entries)
