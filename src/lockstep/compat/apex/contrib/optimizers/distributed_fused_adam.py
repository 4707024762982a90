"""apex's DistributedFusedAdam, as it was in 2020 and as it is now."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from lockstep import _torch, kernels, optim
from lockstep.amp.options import positive
from lockstep.comm.channel import resolve_group
from lockstep.compat.apex.contrib.optimizers import _arguments
from lockstep.compat.apex.optimizers._shared import TorchScaler, scaled_by
from lockstep.engine import weights
from lockstep.errors import LockstepError
from lockstep.kernels.backend import upload
from lockstep.optim.base import Gradients, OptimizerBase

Params = Tensor | Iterable[Tensor]


class DistributedFusedAdam(optim.DistributedFusedAdam):
    """`lockstep.optim.DistributedFusedAdam` with both of apex's argument lists and their methods.

    Positional arguments after `eps` are read in the current order, unless their types or a
    keyword belong to the order of 2020. docs/from-apex.md says what becomes of each option.

    Args:
        shard_grads: As in lockstep. Off by default for a call of 2020, when `p.grad` was kept.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *args: Any,
        shard_grads: bool | None = None,
        on_divergence: str = "raise",
        **kwargs: Any,
    ) -> None:
        options = self._apex = _arguments.bind(args, kwargs)
        self._step_supports_amp_scaling = options.step_supports_amp_scaling
        self._global_scale: float | Tensor = 1.0
        self._pending: float | Tensor = 1.0  # What the next step multiplies the gradients by.
        self._has_overflow = self._initialized = False
        self.L2_grad_norm: Tensor | None = None
        process_group = options.process_group or options.current_process_group
        ranks = resolve_group(process_group)
        _arguments.check_sizes(options, 1 if ranks is None else ranks.size())
        clips = options.clip_grad_norm and (options.max_grad_norm or 0) > 0
        super().__init__(
            params,
            lr,
            betas,
            eps,
            options.weight_decay,
            options.adam_w_mode,
            options.max_grad_norm if clips else None,
            not options.of_2020 if shard_grads is None else shard_grads,
            process_group,
            on_divergence=on_divergence,
            bias_correction=bias_correction,
        )
        for group in (self.defaults, *self.param_groups):
            group.setdefault("bias_correction", True)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict) and not isinstance(param_group.get("params"), set):
            param_group["params"] = listed = _as_list(param_group["params"])
            named = (item[1] if isinstance(item, tuple) else item for item in listed)
            params = [param for param in named if isinstance(param, Tensor) and param.is_leaf]
            _arguments.check_dtypes(params, self._apex)
            _arguments.set_grad_dtypes(params, self._apex)
        super().add_param_group(param_group)

    def parameters(self) -> Iterator[Tensor]:
        """The parameters of all groups."""
        return (param for group in self.param_groups for param in group["params"])

    def parameter(self, group_id: int, param_id: int) -> Tensor:
        """One parameter, by its place in `param_groups`."""
        return self.param_groups[group_id]["params"][param_id]

    # Set-up, which the constructor has done

    def init_params(
        self,
        params: Params | None = None,
        dtype: torch.dtype | None = None,
        grad_sync_dtype: torch.dtype | None = None,
        param_sync_dtype: torch.dtype | None = None,
    ) -> None:
        """Choose dtypes for some parameters. Their state exists already."""
        chosen = list(self.parameters()) if params is None else _as_list(params)
        options = SimpleNamespace(**vars(self._apex))
        options.dtype = dtype or options.dtype
        options.grad_sync_dtype = grad_sync_dtype
        options.param_sync_dtype = param_sync_dtype
        _arguments.check_dtypes(chosen, options)
        if grad_sync_dtype is not None:
            _arguments.set_grad_dtypes(chosen, options)

    init_params_bucket = init_params

    def init_param_buffer(self) -> None:
        """The weights lie in flat buffers from the start."""

    def _init_everything(self) -> None:
        """Copy the first rank's weights to the others, once, as they are now. A collective."""
        if not self._initialized and not self._steps:
            own = self._partition.own
            own.update_plan()
            weights.broadcast(own, own.params.owned.values(), 0, ())
        self._initialized = True

    def grad_buffer_view(self, param: Tensor) -> NoReturn:
        """Refused: no rank has a lasting buffer of whole gradients."""
        raise LockstepError(
            "grad_buffer_view is not supported. Pass shard_grads=False and add to `param.grad`."
        )

    # Gradients

    def no_sync(self, greedy_grad_copy: bool = False) -> Any:
        """Keep the gradients of backwards inside local, until a later backward or `step`."""
        return super().no_sync()

    def zero_grad(self, set_to_none: bool = False) -> None:
        """Clear the gradients, and any clipping or unscaling that was waiting for a step."""
        super().zero_grad(set_to_none)
        self._pending = 1.0

    @torch.no_grad()
    def grad_sync(self) -> None:
        """Reduce the gradients that are still local. A collective."""
        self._refresh()
        self._settle()
        self._follow_layout()

    def complete_reductions(self) -> None:
        """`grad_sync`, which with `compute_L2_grad_norm` also sets `L2_grad_norm`."""
        if self._apex.compute_L2_grad_norm:
            self.L2_grad_norm = self.grad_norm() * self._global_scale
        else:
            self.grad_sync()

    def param_sync(self) -> None:
        """The weights are current as soon as `step` returns."""

    def set_last_step(self, last_step: bool) -> None:
        """In apex, a hint on whether to overlap. Nothing here depends on it."""

    def set_global_scale(self, global_scale: float | Tensor) -> None:
        """Divide the gradients by this in every step from now on."""
        if not isinstance(global_scale, Tensor):
            global_scale = positive("global_scale", global_scale)
        self._global_scale = global_scale

    @property
    def global_scale(self) -> float | Tensor:
        return self._global_scale

    @torch.no_grad()
    def grad_norm(
        self, parameters: Params | None = None, norm_type: float = 2.0, force: bool = False
    ) -> Tensor:
        """The 2-norm of the gradients as the next step will use them. A collective."""
        if norm_type != 2:
            raise ValueError(f"norm_type={norm_type} is not supported: only 2, as in apex.")
        self.grad_sync()
        squares = self._squared_norms(self._gradients())
        if parameters is not None:
            wanted = set(_as_list(parameters))
            rows = [row for row, slot in enumerate(self._slots) if slot.param in wanted]
            squares = squares[upload(rows, torch.int64, squares.device)]
        norm = squares.sum().sqrt()
        if self._scaler is not None:
            norm = norm / self._scaler.grad_scale().to(norm)
        return norm.float()

    def clip_grad_norm(
        self, max_norm: float, parameters: Params | None = None, norm_type: float = 2.0
    ) -> Tensor:
        """Have the next step clip, and return the norm before clipping. A collective.

        As in apex, `parameters` chooses what is measured. All the gradients are scaled.
        """
        if not max_norm > 0:
            raise ValueError(f"max_norm must be above 0, but is {max_norm}.")
        norm = self.grad_norm(parameters, norm_type)
        self._pending = self._pending * (max_norm / (norm + 1e-6)).clamp(max=1.0)
        return norm

    def unscale_grads(
        self,
        *args: Any,
        inv_scale: Tensor | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> dict[torch.device, Tensor]:
        """Have the next step undo a loss scale, and return whether it overflowed. A collective.

        Positional arguments are those of `GradScaler._unscale_grads_`, which this can replace.
        """
        inv_scale = args[1] if len(args) > 1 and inv_scale is None else inv_scale
        if grad_scaler is not None and not grad_scaler.is_enabled():
            return {}
        if grad_scaler is not None:
            if _torch.grad_scaler_record(grad_scaler, self)[0]:
                raise LockstepError("these gradients have been unscaled since the last update().")
            inv_scale = _torch.grad_scaler_scale(grad_scaler).double().reciprocal()
        if inv_scale is None:
            raise ValueError("unscale_grads needs inv_scale or grad_scaler.")
        self._pending = self._pending * torch.as_tensor(inv_scale).reshape(())
        overflow = ~self.grad_norm().isfinite()
        if grad_scaler is not None:
            TorchScaler(grad_scaler, self).agree(overflow)
            _torch.note_unscaled(grad_scaler, self)
        return {overflow.device: overflow.float()}

    def strided_check_finite(
        self,
        output_params: Tensor,
        stride: int = 1,
        start: int = -1,
        end: int = -1,
        clear: bool = True,
    ) -> bool:
        """Whether every `stride`-th element shows an overflow, which `has_overflow` remembers."""
        part = output_params[start:end] if 0 <= start < end else output_params
        found = not part.reshape(-1)[::stride].isfinite().all()
        self._has_overflow = found or (self._has_overflow and not clear)
        return self._has_overflow

    @property
    def peek_overflow(self) -> bool:
        """What `strided_check_finite` has found."""
        return self._has_overflow

    @property
    def has_overflow(self) -> bool:
        """The same, which reading it clears."""
        found, self._has_overflow = self._has_overflow, False
        return found

    # The step

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        *,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> Any:
        """Update the weights on all ranks, and return what `closure` returned. A collective."""
        with scaled_by(grad_scaler, self):
            # The parent's `step` may have been wrapped by torch, and would run step hooks again.
            loss = OptimizerBase.step(self, closure)
        self._pending = 1.0
        return loss

    def _factor(self, device: torch.device) -> Tensor | None:
        """What the step uses, over the mean that the engine holds; None for 1."""
        averages = self._apex.average_grad_sync and self._apex.predivide
        ranks = 1 if averages else self._partition.own.channel.size
        factor = self._pending * ranks / self._global_scale
        if isinstance(factor, Tensor):
            return factor.to(device, torch.float64).reshape(())
        return None if factor == 1 else upload(factor, torch.float64, device)

    def _squared_norms(self, grads: Gradients) -> Tensor:
        squares = super()._squared_norms(grads)
        factor = self._factor(squares.device)
        return squares if factor is None else squares * factor.square()

    def _update(self, grads: Gradients, inputs: kernels.StepInputs) -> None:
        if (factor := self._factor(self._slots[0].weight.device)) is not None:
            factor = factor if inputs.multiplier is None else factor * inputs.multiplier
            inputs = kernels.StepInputs(inputs.groups, factor, inputs.skip)
        super()._update(grads, inputs)

    # State

    def state_dict(
        self, *, state_dict_format: int | None = None, gather_on_root: bool | None = None
    ) -> dict[str, Any]:
        """The whole state on every rank, in host memory, in apex's second format. A collective."""
        if state_dict_format not in (None, 1, 2):
            raise ValueError(f"state_dict_format is 1 or 2, not {state_dict_format!r}.")
        self.consolidate_state_dict()
        packed = super().state_dict()
        live = not self._partition.flats
        state: dict[Any, Any] = {}
        for key, param in enumerate(self.parameters()):
            if entry := packed["state"].get(key):
                state[key] = {name: value.to("cpu", copy=live) for name, value in entry.items()}
                weight = state[key].pop("master", None)
                state[key]["param"] = (
                    param.detach().to("cpu", copy=True) if weight is None else weight
                )
        state["step"] = max((int(entry["step"]) for entry in state.values()), default=0)
        return packed | {"state": state, "format": 2}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load this format, whose weights go into the model as in apex, or `FusedAdam`'s."""
        saved = state_dict.get("state") if isinstance(state_dict, Mapping) else None
        if not isinstance(saved, Mapping) or "step" not in saved:
            return super().load_state_dict(state_dict)
        if state_dict.get("format") == 1 or "buckets" in saved:
            raise ValueError(
                "this state dict holds apex's own shards. Save it there with state_dict_format=2."
            )
        state = {key: dict(entry) for key, entry in saved.items() if key != "step" and entry}
        for entry in state.values():
            entry.setdefault("step", saved["step"])
            entry["master"] = entry.pop("param", None)
        super().load_state_dict(state_dict | {"state": state})
        keys = (key for group in state_dict["param_groups"] for key in group["params"])
        with torch.no_grad():
            for key, param in zip(keys, self.parameters(), strict=True):
                if (weight := state.get(key, {}).get("master")) is not None:
                    param.copy_(weight)


def _as_list(params: Params) -> list[Any]:
    return [params] if isinstance(params, Tensor) else list(params)
