"""Batch normalization over the batches of all ranks, on any device."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn.modules.batchnorm import _BatchNorm

from lockstep.comm.channel import resolve_group


class SyncBatchNorm(_BatchNorm):
    """BatchNorm of the ranks' batches joined. They may differ in size, or be empty.

    Forward and backward are collectives whenever batch statistics are used. The gradients of
    `weight` and `bias` stay local, for the wrapper to average.

    Args:
        process_group: The ranks whose batches are joined; by default, all replicas.
        channel_last: The channels are the last dimension, not the second.
        fuse_relu: End with a ReLU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        channel_last: bool = False,
        fuse_relu: bool = False,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats)
        self.process_group = process_group
        self.channel_last = channel_last
        self.fuse_relu = fuse_relu

    def _specify_process_group(self, process_group: dist.ProcessGroup | None) -> None:
        self.process_group = process_group

    def _specify_channel_last(self, channel_last: bool) -> None:
        self.channel_last = channel_last

    def _check_input_dim(self, input: Tensor) -> None:
        if input.dim() < 2 or input.shape[1] != self.num_features:
            where = "last" if self.channel_last else "second"
            raise ValueError(
                f"SyncBatchNorm needs a batch whose {where} dimension has {self.num_features} "
                "channels. Check num_features and channel_last."
            )

    def forward(self, input: Tensor, z: Tensor | None = None) -> Tensor:
        """Normalize `input`, and add `z` before the ReLU, if any."""
        x = input.movedim(-1, 1) if self.channel_last and input.dim() > 2 else input
        batch_statistics = self.training or self.running_mean is None
        group = resolve_group(self.process_group) if batch_statistics else None
        alone = group is None or group.size() == 1
        y = super().forward(x) if alone else self._joined(x, group)
        y = y.movedim(1, -1) if self.channel_last else y
        y = y if z is None else y + z
        return F.relu(y) if self.fuse_relu else y

    def _joined(self, x: Tensor, group: Any) -> Tensor:
        self._check_input_dim(x)
        with torch.no_grad():
            count, mean, variance = _statistics(x, group)
            if self.training and self.track_running_stats:
                self._track(count, mean, variance)
        scale = (variance + self.eps).rsqrt()
        return _Normalize.apply(x, self.weight, self.bias, mean, scale, count, group)

    def _track(self, count: Tensor, mean: Tensor, variance: Tensor) -> None:
        batches: Any = self.num_batches_tracked
        batches += 1
        momentum = 1 / batches.to(count) if self.momentum is None else self.momentum
        # One value has no unbiased variance. Raising for it would need a wait for the device.
        rate = (count > 1).to(count) * momentum
        unbiased = variance * count / (count - 1).clamp(min=1)
        for running, new in ((self.running_mean, mean), (self.running_var, unbiased)):
            assert running is not None
            running.copy_(running.to(new).lerp(new, rate))


def _widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _others(x: Tensor) -> list[int]:
    """All dimensions but the channels'."""
    return [0, *range(2, x.dim())]


def _spread(row: Tensor, x: Tensor) -> Tensor:
    """A value for each channel, shaped to broadcast over `x`."""
    return row.view(-1, *[1] * (x.dim() - 2))


def _statistics(x: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Tensor, Tensor]:
    """Each channel's count, mean and biased variance over all ranks, with equal bits on each."""
    x = _widened(x)
    mine = x.new_zeros(3, x.shape[1])
    if x.numel():
        mine[0] = x.numel() // x.shape[1]
        mine[2], mine[1] = torch.var_mean(x, _others(x), correction=0)
    rows = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(rows, mine, group=group)
    counts, means, variances = torch.stack(rows, dim=1)
    count = counts.sum(0)
    shares = counts / count.clamp(min=1)
    mean = (shares * means).sum(0)
    # From deviations: a sum of squares would lose a small variance under a large mean.
    return count, mean, (shares * (variances + (means - mean).square())).sum(0)


class _Normalize(torch.autograd.Function):
    """`(x - mean) * scale * weight + bias`, where `mean` and `scale` come from every rank's `x`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        mean: Tensor,
        scale: Tensor,
        count: Tensor,
        group: dist.ProcessGroup,
    ) -> Tensor:
        gain = scale if weight is None else scale * weight
        ctx.save_for_backward(x, mean, scale, gain, count)
        ctx.group = group
        y = (x - _spread(mean, x)).mul_(_spread(gain, x))
        return (y if bias is None else y.add_(_spread(bias, x))).to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, scale, gain, count = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        dy = _widened(dy)
        normal = (x - _spread(mean, x)).mul_(_spread(scale, x))
        dweight, dbias = (dy * normal).sum(_others(x)), dy.sum(_others(x))
        dx = None
        if needs_x:
            sums = torch.stack([dweight, dbias])
            dist.all_reduce(sums, group=ctx.group)
            slope, shift = sums / count.clamp(min=1)
            dx = normal.mul_(_spread(-slope, x)).add_(dy).sub_(_spread(shift, x))
            dx = dx.mul_(_spread(gain, x)).to(x.dtype)
        return dx, dweight if needs_weight else None, dbias if needs_bias else None, *[None] * 4


def convert_syncbn_model(
    module: nn.Module, process_group: dist.ProcessGroup | None = None, channel_last: bool = False
) -> nn.Module:
    """Replace each batch norm by a `SyncBatchNorm` that has the same tensors and mode."""
    result = module
    if isinstance(module, _BatchNorm):
        result = SyncBatchNorm(
            module.num_features,
            module.eps,
            module.momentum,
            module.affine,
            module.track_running_stats,
            process_group,
            channel_last,
            fuse_relu=isinstance(module, SyncBatchNorm) and module.fuse_relu,
        )
        for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked"):
            setattr(result, name, getattr(module, name))
        result.training = module.training
    # `named_children` would list a layer that is used twice only once.
    for name, child in list(module._modules.items()):
        if child is not None:
            result.add_module(name, convert_syncbn_model(child, process_group, channel_last))
    return result


def create_syncbn_process_group(group_size: int) -> dist.ProcessGroup | None:
    """This rank's run of `group_size` consecutive ranks, or None for 0. A collective."""
    if group_size == 0:
        return None
    if group_size < 0 or dist.get_world_size() % group_size:
        raise ValueError(
            f"group_size={group_size} does not divide the {dist.get_world_size()} ranks. Pass a "
            "divisor, or 0 for one group of all."
        )
    return dist.new_subgroups(group_size)[0]
