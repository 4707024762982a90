"""A small model, and mixed precision written out in plain torch to compare with."""

import copy
import functools

import torch
from torch import nn

from lockstep import amp
from lockstep.amp.frontend import _reset
from lockstep.errors import forget_notices
from lockstep.optim import DistributedFusedAdam, FusedAdam

FP16, BF16 = torch.float16, torch.bfloat16
# With so large an eps, the size of Adam's update shows a gradient that is scaled wrongly.
ADAM = {"lr": 0.02, "eps": 0.1, "weight_decay": 0.01}
OPTIMIZERS = {
    "sgd": lambda params: torch.optim.SGD(params, lr=0.05, momentum=0.9),
    "adamw": lambda params: torch.optim.AdamW(params, **ADAM),
    "fused": lambda params: FusedAdam(params, **ADAM),
    "fused-clip": lambda params: FusedAdam(params, **ADAM, max_grad_norm=0.5),
    "sharded": lambda params: DistributedFusedAdam(params, **ADAM),
    "sharded-clip": lambda params: DistributedFusedAdam(params, **ADAM, max_grad_norm=0.5),
    "whole-clip": lambda params: DistributedFusedAdam(
        params, **ADAM, max_grad_norm=0.5, shard_grads=False
    ),
}
KINDS = list(OPTIMIZERS)


def resetting(test):
    """Leave no autocast or loss scale behind on a rank, whose process other tests go on to use."""

    @functools.wraps(test)
    def wrapper(*args, **kwargs):
        forget_notices()
        try:
            return test(*args, **kwargs)
        finally:
            _reset()

    return wrapper


def net(seed=0, device="cpu"):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)).to(device)


def batch(seed, device="cpu"):
    return torch.randn(8, 6, generator=torch.Generator().manual_seed(seed)).to(device)


def loss_of(model, x):
    return (model(x).float() - 1).square().mean()


def setup(kind, level="O2", dtype=FP16, device="cpu", wrap=lambda model: model, **options):
    model = wrap(net(device=device))
    optimizer = OPTIMIZERS[kind](model.parameters())
    options = {"max_loss_scale": 1024, "verbosity": 0} | options
    return amp.initialize(model, optimizer, opt_level=level, dtype=dtype, **options)


def backward(loss, optimizers, **options):
    with amp.scale_loss(loss, optimizers, **options) as scaled:
        scaled.backward()


def scale(loss_id=0):
    return amp.state_dict()[f"loss_scaler{loss_id}"]["loss_scale"]


def weights(model):
    return [param.detach().clone() for param in model.parameters()]


def same(model, before):
    return all(map(torch.equal, model.parameters(), before))


def stepped_values(model, optimizer):
    """All 32 bits of each weight: its master if it has one."""
    if hasattr(optimizer, "consolidate_state_dict"):
        optimizer.consolidate_state_dict()
    state = optimizer.state_dict()["state"]
    found = [state.get(i, {}).get("master", p) for i, p in enumerate(model.parameters())]
    return [value.detach().float().cpu().clone() for value in found]


class Reference:
    """fp32 weights under a torch optimizer, with gradients from a half copy or from autocast."""

    def __init__(self, kind, level="O2", dtype=FP16, device="cpu"):
        self.model, self.level, self.dtype = net(device=device), level, dtype
        self.optimizer = OPTIMIZERS["sgd" if kind == "sgd" else "adamw"](self.model.parameters())
        self.max_norm = 0.5 if kind.endswith("clip") else None
        self.start = [w.cpu() for w in weights(self.model)]

    def add(self, x, weight=1.0, by=1024.0):
        twin = copy.deepcopy(self.model)
        if self.level == "O2":
            twin, x = twin.to(self.dtype), x.to(self.dtype)
        with torch.autocast(x.device.type, self.dtype, enabled=self.level == "O1"):
            loss = loss_of(twin, x)
        with torch.autocast(x.device.type, enabled=False):
            grads = torch.autograd.grad(loss * by, list(twin.parameters()))
        for param, grad in zip(self.model.parameters(), grads, strict=True):
            grad = grad.float() * (weight / by)
            param.grad = grad if param.grad is None else param.grad + grad

    def clip(self, max_norm):
        return nn.utils.clip_grad_norm_(self.model.parameters(), max_norm)

    def step(self):
        if self.max_norm:
            self.clip(self.max_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def check(self, model, optimizer, roundings=0):
        """Compare how far the weights have moved, allowing some roundings of half gradients."""
        ours = torch.cat([value.flatten() for value in stepped_values(model, optimizer)])
        theirs = torch.cat([value.flatten().cpu() for value in weights(self.model)])
        moved = (theirs - torch.cat([value.flatten() for value in self.start])).norm()
        assert moved > 0
        assert (ours - theirs).norm() <= moved * (2e-5 + roundings * torch.finfo(self.dtype).eps)
