"""Classes with torch's DDP constructor: a plain one that is right, and one for each fault."""

import contextlib
import os
import signal
import time
import types

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDDP


class Bare(nn.Module):
    """Averages each gradient as it arrives. Has neither no_sync nor comm hooks."""

    def __init__(self, module, **options):
        super().__init__()
        self.module, self.syncing, self.hook = module, True, None
        for param in module.parameters():
            self.share(param.data)
            param.register_post_accumulate_grad_hook(self.arrive)

    def forward(self, *args):
        return self.module(*args)

    def share(self, weight):
        dist.broadcast(weight, 0)

    def arrive(self, param):
        if self.syncing and self.hook:
            param.grad.copy_(self.hook(types.SimpleNamespace(buffer=lambda: param.grad)).wait())
        elif self.syncing:
            self.average(param.grad)

    def average(self, grad):
        dist.all_reduce(grad)
        grad /= dist.get_world_size()


class Plain(Bare):
    @contextlib.contextmanager
    def no_sync(self):
        self.syncing = False
        yield
        self.syncing = True

    def register_comm_hook(self, state, hook):
        self.hook = lambda bucket: hook(state, bucket)


def on_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


class LastBit(Plain):
    def average(self, grad):
        super().average(grad)
        if on_last_rank():
            grad.view(torch.int32 if grad.itemsize == 4 else torch.int16).view(-1)[-1] ^= 1


class LastBitInBf16(LastBit):
    def average(self, grad):
        (LastBit if grad.dtype == torch.bfloat16 else Plain).average(self, grad)


class OnePercent(Plain):
    def average(self, grad):
        super().average(grad)
        grad *= 1.01


class Sum(Plain):
    def average(self, grad):
        dist.all_reduce(grad)


class Local(Plain):
    def average(self, grad):
        pass


class NotANumber(Plain):
    def average(self, grad):
        super().average(grad)
        grad.view(-1)[0] = torch.nan


class Compressed(Plain):
    def average(self, grad):
        super().average(grad)
        grad.copy_(grad.half())


class Stale(Plain):
    """Hands out the last step's values at the end of a large tensor."""

    tail = None

    def average(self, grad):
        super().average(grad)
        if grad.numel() > 2**21:
            earlier, self.tail = self.tail, grad[-1].clone()
            grad[-1] = self.tail if earlier is None else earlier


class NoBroadcast(Plain):
    def share(self, weight):
        pass


class SyncsAnyway(TorchDDP):
    def no_sync(self):
        return contextlib.nullcontext()


class DropsHook(TorchDDP):
    def register_comm_hook(self, state, hook):
        pass


class DropsHookResult(Plain):
    def register_comm_hook(self, state, hook):
        def call(bucket):
            hook(state, bucket).wait()
            return types.SimpleNamespace(wait=bucket.buffer)

        self.hook = call


class Unreliable(Plain):
    """Hangs in the bucket check, crashes in the next, raises in the third, and can train."""

    def __init__(self, module, **options):
        super().__init__(module)
        print("chatter")
        self.has_small_buckets = "bucket_cap_mb" in options
        if next(module.parameters()).dtype == torch.bfloat16:
            raise ValueError("no bf16 here")

    def average(self, grad):
        if self.has_small_buckets and on_last_rank():
            time.sleep(600)
        super().average(grad)

    def no_sync(self):
        if on_last_rank():
            os.kill(os.getpid(), signal.SIGKILL)
        return super().no_sync()


class SendsEarly(Plain):
    """Reduces on its own stream, which does not wait for the one that writes the gradient."""

    def __init__(self, module, **options):
        super().__init__(module)
        self.stream = torch.cuda.Stream()

    def average(self, grad):
        with torch.cuda.stream(self.stream):
            super().average(grad)
        torch.cuda.current_stream().wait_stream(self.stream)


class ReturnsEarly(SendsEarly):
    """Reduces on its own stream, for which the caller's does not wait."""

    def average(self, grad):
        self.stream.wait_stream(torch.cuda.current_stream())
        grad.record_stream(self.stream)
        with torch.cuda.stream(self.stream):
            Plain.average(self, grad)
