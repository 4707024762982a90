"""torch's `SyncBatchNorm` on the CPU, for which torch has no kernels."""

from typing import Any

import torch
import torch.distributed as dist

from lockstep.launch.emulation.patching import Function, replace, wrap


def install() -> None:
    """Patch the layer, and the test by which torch's DDP refuses it on the CPU."""
    wrap(torch.nn.SyncBatchNorm, "forward", _forward)
    stock = torch.nn.parallel.distributed.DistributedDataParallel
    replace(stock, "_passing_sync_batchnorm_handle", lambda self, module: None)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, total = group, part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _SumOverRanks.apply(grad, ctx.group), None


def _forward(original: Function, self: Any, input: torch.Tensor) -> torch.Tensor:
    if not (self.training and dist.is_initialized()):
        return original(self, input)
    self._check_input_dim(input)
    # Channels last, in doubles: then one sum of squares is precise enough.
    values = input.double().movedim(1, -1)
    rows = values.flatten(0, -2)
    sums = torch.stack(
        [rows.sum(0), rows.square().sum(0), rows.new_full(rows.shape[1:], len(rows))]
    )
    total, squares, count = _SumOverRanks.apply(sums, self.process_group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp_min(0)
    if self.track_running_stats:
        with torch.no_grad():
            self.num_batches_tracked += 1
            step = 1 / self.num_batches_tracked.item() if self.momentum is None else self.momentum
            unbiased = variance * count / (count - 1)
            for running, now in ((self.running_mean, mean), (self.running_var, unbiased)):
                running.lerp_(now.to(running.dtype), step)
    output = (values - mean) * (variance + self.eps).rsqrt()
    if self.weight is not None:
        output = output * self.weight
    if self.bias is not None:
        output = output + self.bias
    return torch.empty_like(input).copy_(output.movedim(-1, 1))
