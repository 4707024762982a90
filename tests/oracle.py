"""Training a model on several ranks beside a plain copy that does every rank's work itself."""

import contextlib
from unittest import mock

import torch
from torch import nn

import lockstep
from lockstep import errors
from lockstep.comm.streams import Readback
from lockstep.optim import DistributedFusedAdam

WIDTH = 5
TINY = 1e-5  # Megabytes: one bucket for each parameter.
# With so large an eps the update is nearly proportional to the gradient, so its scale is tested.
ADAM = {"lr": 0.2, "eps": 1.0, "weight_decay": 0.05}

# How the model is wrapped: the bucket size, and the arguments of a sharded optimizer if any.
SETUPS = {
    "ddp": (None, None),
    "ddp-tiny": (TINY, None),
    "sharded": (None, {}),
    "sharded-tiny": (TINY, {}),
    "sharded-state": (TINY, {"shard_grads": False}),
}


class Plain(nn.Module):
    """A wrapper's surface and nothing behind it."""

    no_sync = force_sync = contextlib.nullcontext

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


class Layers(nn.Module):
    """Runs the layers whose letters are in `route`."""

    def __init__(self, letters="abcd", width=WIDTH):
        super().__init__()
        for letter in letters:
            self.add_module(letter, nn.Linear(width, width))

    def forward(self, x, route="abcd"):
        for letter in route:
            x = torch.sin(getattr(self, letter)(x))
        return x


def seeded(build, seed=0):
    torch.manual_seed(seed)
    return build()


def data(model, *key, shape=(3, WIDTH)):
    generator = torch.Generator().manual_seed(hash(key) % 2**31)
    return torch.randn(shape, generator=generator).to(next(model.parameters()).device)


def loss(output):
    return (output - 0.5).abs().pow(2).sum()


def simple(model, rank, step):
    loss(model(data(model, rank, step))).backward()


def mean_gradients(model, work, ranks, step, divisor):
    """Add to `model`'s gradients those of `work` for each rank, over `divisor`."""
    params = list(model.parameters())
    totals = [p.grad for p in params]
    for rank in ranks:
        model.zero_grad()
        work(model, rank, step)
        for i, p in enumerate(params):
            if p.grad is not None:
                share = p.grad.detach() / divisor
                if totals[i] is not None and totals[i].is_sparse:
                    share, totals[i] = totals[i], share
                totals[i] = share if totals[i] is None else totals[i] + share
    for p, total in zip(params, totals, strict=True):
        p.grad = total


class Trial:
    def __init__(self, ctx, setup, build=Layers, wrap=None, tolerance=2e-5, **options):
        self.ctx, self.step, self.tolerance = ctx, 0, tolerance
        cap, self.sharding = SETUPS[setup] if isinstance(setup, str) else setup
        wrap = wrap or (lambda wrapper, module: wrapper(module))
        self.model = wrap(
            lambda module: lockstep.DDP(module, bucket_cap_mb=cap, **options),
            seeded(build, ctx.rank).to(ctx.device),
        )
        self.plain = wrap(Plain, seeded(build).to(ctx.device))
        self.new_optimizers()

    def new_optimizers(self):
        if self.sharding is None:
            self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
            self.plain_optimizer = torch.optim.SGD(self.plain.parameters(), lr=0.05)
        else:
            self.optimizer = DistributedFusedAdam(self.model.parameters(), **ADAM, **self.sharding)
            self.plain_optimizer = torch.optim.AdamW(self.plain.parameters(), **ADAM)

    def both(self, change):
        for model in (self.model, self.plain):
            seeded(lambda model=model: change(model), seed=99)

    def train(self, work=simple, steps=3, clear=nn.Module.zero_grad, plain_work=None):
        size = self.ctx.world_size
        for _ in range(steps):
            work(self.model, self.ctx.rank, self.step)
            mean_gradients(self.plain, plain_work or work, range(size), self.step, size)
            self.check_gradients()
            self.update()
            self.both(clear)

    def update(self):
        self.optimizer.step()
        self.plain_optimizer.step()
        self.step += 1
        self.check_weights()

    def pairs(self):
        pairs = zip(self.model.named_parameters(), self.plain.parameters(), strict=True)
        return [(f"step {self.step}, {name}", p, q) for (name, p), q in pairs]

    def close(self, label, actual, wanted):
        torch.testing.assert_close(
            actual, wanted, rtol=self.tolerance, atol=self.tolerance, msg=lambda m: f"{label}: {m}"
        )

    def check_gradients(self):
        whole = {}
        for label, p, q in self.pairs():
            assert (p.grad is None) == (q.grad is None), label
            if type(p.grad) is torch.Tensor:
                assert p.grad.layout == q.grad.layout, label
                self.close(label, p.grad.to_dense(), q.grad.to_dense())
                whole[label] = p.grad
            elif p.grad is not None:
                self.close(label, p.grad.norm(), q.grad.norm())
        lockstep.assert_synced(whole)

    def check_weights(self):
        for label, p, q in self.pairs():
            self.close(label, p.detach(), q.detach())
        lockstep.assert_synced(list(self.model.parameters()))


class Failure(Exception):
    pass


def fail_below(model, letter, rank, step):
    """Start a backward of `Layers` that raises once it has passed the layers after `letter`."""

    def explode(grad):
        raise Failure

    def arm(module, args, output):
        output.register_hook(explode)

    with getattr(model.module, letter).register_forward_hook(arm), contextlib.suppress(Failure):
        simple(model, rank, step)


@contextlib.contextmanager
def notices():
    """Collects what lockstep says once."""
    given = []
    errors.forget_notices()
    with mock.patch.object(errors.logger, "warning", lambda _, text: given.append(text)):
        yield given


def late_verdicts(late=True):
    """Have the guards of CPU ranks compare a step late, as they do on a GPU."""
    return mock.patch.object(Readback, "lags", late)
