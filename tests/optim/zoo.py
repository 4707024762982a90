"""Optimizers of the kinds that users bring, and a model whose gradients are known exactly."""

import functools

import torch
from torch import nn
from torch.optim import Optimizer

import lockstep
from lockstep.optim import DistributedFusedAdam, DistributedMuon, FusedAdam, ShardedOptimizer


class EachTensor(Optimizer):
    def __init__(self, params, lr=0.05, **options):
        super().__init__(params, {"lr": lr, **options})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, self.state[p], group)


class Lamb(EachTensor):
    def update(self, p, state, group):
        state["step"] = state.get("step", 0) + 1
        m = state.setdefault("m", torch.zeros_like(p)).lerp_(p.grad, 0.1)
        v = state.setdefault("v", torch.zeros_like(p)).lerp_(p.grad.square(), 0.01)
        direction = m / (1 - 0.9 ** state["step"]) / (v.sqrt() + 0.1) + 0.01 * p
        p -= group["lr"] * p.norm() / direction.norm() * direction


class Shampoo(EachTensor):
    """Its state is a list of tensors unlike the parameter, and it assigns to `.data`."""

    def update(self, p, state, group):
        g = p.grad.reshape(len(p) if p.dim() else 1, -1)
        factors = state.setdefault("factors", [torch.eye(n).to(g) for n in g.shape])
        factors[0], factors[1] = factors[0] + g @ g.T, factors[1] + g.T @ g
        left, right = (v * w**-0.25 @ v.T for w, v in map(torch.linalg.eigh, factors))
        p.data = p.data - group["lr"] * (left @ g @ right).view_as(p)


class ScheduleFree(Optimizer):
    """It counts in its groups, and `eval()` puts the averaged weights into the model."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, {"lr": lr, "k": 0, "train_mode": False})

    @torch.no_grad()
    def train(self, mode=True):
        for group in self.param_groups:
            for p in group["params"] if group["train_mode"] != mode else ():
                if "z" in self.state[p]:
                    p.lerp_(self.state[p]["z"], 0.1 if mode else 1 - 1 / 0.9)
            group["train_mode"] = mode

    def eval(self):
        self.train(False)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["train_mode"]
            group["k"] += 1
            for p in (p for p in group["params"] if p.grad is not None):
                z = self.state[p].setdefault("z", p.detach().clone())
                p.lerp_(z, 1 / group["k"])
                p.add_(p.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["k"]) - 1))
                z.sub_(p.grad, alpha=group["lr"])


class CountsInItsGroup(EachTensor):
    """Only in steps in which the group has a gradient."""

    def step(self):
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + any(p.grad is not None for p in group["params"])
        super().step()

    def update(self, p, state, group):
        p -= group["lr"] / group["step"] * p.grad


CLASSES = {
    "sgd": (torch.optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    "rmsprop": (torch.optim.RMSprop, {"centered": True, "momentum": 0.5, "eps": 0.1}),
    "adafactor": (torch.optim.Adafactor, {"lr": 0.05}),
    "adagrad": (torch.optim.Adagrad, {"lr": 0.05, "initial_accumulator_value": 0.5}),
    "amsgrad": (torch.optim.AdamW, {"lr": 0.05, "amsgrad": True, "eps": 0.1}),
    "lamb": (Lamb, {}),
    "shampoo": (Shampoo, {}),
    "schedule-free": (ScheduleFree, {}),
    "counting": (CountsInItsGroup, {}),
}
MUON, ADAMW = {"lr": 0.02, "weight_decay": 0.05}, {"lr": 0.03, "eps": 0.1}
MATRICES = [(24, 9), (9, 24), (16, 16), (130, 8), (1, 5)]
OTHERS = [(7,), (), (3, 4, 5), (20, 30)]


class Weights(nn.Module):
    """The loss is linear in the weights, with slopes whose means are exact in any precision."""

    def __init__(self, seed=0, matrices=MATRICES, others=OTHERS):
        super().__init__()
        draw = functools.partial(torch.randn, generator=torch.Generator().manual_seed(seed))
        self.matrices = nn.ParameterList((draw(shape) * 32).round() / 128 for shape in matrices)
        self.others = nn.ParameterList((draw(shape) * 32).round() / 128 for shape in others)

    def forward(self, rank, step, unused=()):
        generator, terms = torch.Generator().manual_seed(1000 * step + rank), []
        for index, param in enumerate(self.parameters()):
            slope = torch.randint(-8, 9, param.shape, generator=generator) * 3 / 64
            if index not in unused:
                terms.append((param.float() * slope.to(param.device)).sum())
        return sum(terms)

    def groups(self, kind):
        rest = {"algorithm": "adamw", **ADAMW} if kind == "muon" else {"lr": 0.03}
        return [{"params": list(self.matrices)}, {"params": list(self.others), **rest}]


def sharded(kind, weights, **options):
    groups = weights.groups(kind)
    if kind == "muon":
        return DistributedMuon(groups, **MUON | options)
    if kind in ("adam", "fused"):
        return (DistributedFusedAdam if kind == "adam" else FusedAdam)(groups, **ADAMW, **options)
    optimizer = ShardedOptimizer(groups, CLASSES[kind][0], **CLASSES[kind][1], **options)
    optimizer.train()
    return optimizer


def unsharded(kind, weights, **options):
    """The optimizers that do the same in one process."""
    groups = weights.groups(kind)
    if kind == "muon":
        muon = torch.optim.Muon(groups[:1], **MUON | options)
        return [muon, torch.optim.AdamW(groups[1:], **MUON | ADAMW)]
    if kind in ("adam", "fused"):
        return [torch.optim.AdamW(groups, **ADAMW, weight_decay=0)]
    optimizer = CLASSES[kind][0](groups, **CLASSES[kind][1])
    getattr(optimizer, "train", int)()
    return [optimizer]


class Pair:
    """Weights trained on the ranks, and an fp32 copy that one process trains."""

    def __init__(self, ctx, kind, dtype=None, shapes=(), wrap=1e-3, arguments=None, **options):
        self.ctx, self.kind, self.steps, self.clip = ctx, kind, 0, options.get("max_grad_norm")
        self.weights = Weights(ctx.rank, *shapes).to(ctx.device, dtype)
        # In half precision, NCCL's mean over three ranks would not be exact.
        wrapping = {"reduce_dtype": torch.float32} if ctx.world_size == 3 else {}
        self.model = (
            lockstep.DDP(self.weights, bucket_cap_mb=wrap, **wrapping) if wrap else self.weights
        )
        self.optimizer = sharded(kind, self.weights, **(arguments or {}), **options)
        # cuBLAS may round partial sums to bf16, which Muon's iteration would magnify.
        device = "cpu" if kind == "muon" else ctx.device
        self.plain, self.start = (Weights(0, *shapes).to(device) for _ in range(2))
        self.theirs = unsharded(kind, self.plain, **arguments or {})

    def backward(self, unused=()):
        self.model(self.ctx.rank, self.steps, unused).backward()

    def plain_backward(self, unused=(), ranks=None):
        for rank in range(self.ctx.world_size) if ranks is None else ranks:
            self.plain(rank, self.steps, unused).backward()
        for param in self.plain.parameters():
            param.grad = None if param.grad is None else param.grad / self.ctx.world_size

    def plain_update(self):
        if self.clip:
            nn.utils.clip_grad_norm_(self.plain.parameters(), self.clip)
        for optimizer in self.theirs:
            optimizer.step()
        self.plain.zero_grad()

    def update(self):
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.plain_update()
        self.steps += 1

    def train(self, steps, unused=()):
        for _ in range(steps):
            self.backward(unused)
            self.plain_backward(unused)
            self.update()
        self.check()

    def state(self):
        getattr(self.optimizer, "consolidate_state_dict", int)()
        packed = self.optimizer.state_dict()
        return packed["state"] | packed.get("idle_masters", {})

    def check(self):
        lockstep.assert_synced(self.weights)
        state = self.state()
        models = self.weights, self.plain, self.start
        for index, (ours, wanted, start) in enumerate(
            zip(*(m.parameters() for m in models), strict=True)
        ):
            exact = state.get(index, {}).get("master", ours).to(ours.device)
            assert torch.equal(ours, exact.to(ours.dtype)), index
            # A last bit in a gradient can flip a rounding in Muon's iteration, which is in bf16.
            share = 0.01 if self.kind == "muon" and index < len(self.plain.matrices) else 2e-5
            error, moved = (exact.to(wanted) - wanted).norm(), (wanted - start).norm()
            assert error <= share * moved + 2e-7 * wanted.norm(), (index, error / moved)
