"""A model for FSDP2, and the same model in one process on all the ranks' data."""

import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import lockstep
from lockstep.optim import DistributedFusedAdam, DistributedMuon, FusedAdam

DEVICES = ["cpu", "cuda"]
WIDTH, VOCABULARY, MAX_NORM = 12, 7, 0.05
# With a small eps, Adam would hide a gradient that is wrongly scaled or clipped.
ADAM = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.1}
MUON = {"lr": 0.02, "ns_steps": 1}  # One iteration magnifies the last bits less than five.


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = (
            nn.LayerNorm(WIDTH),
            nn.Linear(WIDTH, 16),
            nn.Linear(16, WIDTH),
        )
        self.reentrant = None

    def inner(self, x):
        return self.down(self.up(self.norm(x)).tanh())

    def forward(self, x):
        if self.reentrant is None:
            return x + self.inner(x)
        return x + checkpoint(self.inner, x, use_reentrant=self.reentrant)


class Net(nn.Module):
    """It has a tied and a frozen weight, uneven shards, and a gate with empty ones."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.embed, self.gate = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, 1)
        self.blocks, self.head = nn.Sequential(Block(), Block()), nn.Linear(WIDTH, VOCABULARY)
        self.head.weight = self.embed.weight
        self.blocks[0].up.bias.requires_grad_(False)

    def forward(self, tokens):
        x = self.blocks(self.embed(tokens))
        logits = self.head(x * self.gate(x).sigmoid()).float()
        return nn.functional.cross_entropy(logits, tokens.roll(1), reduction="none")


def batch(ctx, step, index, length=8):
    generator = torch.Generator().manual_seed(100 * step + index)
    return torch.randint(VOCABULARY, (length,), generator=generator).to(ctx.device)


def mesh_of(ctx, shape=None, names=("replicate", "shard")):
    shape = shape or (ctx.world_size,)
    return dist.init_device_mesh(ctx.device.type, shape, mesh_dim_names=names[-len(shape) :])


def shard(net, mesh, **options):
    for module in (*net.blocks, net):
        fully_shard(module, mesh=mesh, **options)
    return net


def wrapped(ctx, shape=None, seed=0, **options):
    return lockstep.DDP(shard(Net(seed).to(ctx.device), mesh_of(ctx, shape)), **options)


def is_matrix(name, param):
    return param.dim() == 2 and "embed" not in name


def optimizer_for(model, kind, **options):
    """Ours, which clip by themselves, or torch's."""
    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    if kind == "muon":
        rest = {
            "params": [p for n, p in named if not is_matrix(n, p)],
            "algorithm": "adamw",
            **ADAM,
        }
        groups = [{"params": [p for n, p in named if is_matrix(n, p)]}, rest]
        return DistributedMuon(groups, **MUON, max_grad_norm=MAX_NORM, **options)
    if kind == "stock":
        is_mixed = len({isinstance(p, DTensor) for _, p in named}) > 1
        return torch.optim.AdamW([p for _, p in named], **ADAM, foreach=False if is_mixed else None)
    make = {"fused": FusedAdam, "sharded": DistributedFusedAdam}[kind]
    return make([p for _, p in named], **ADAM, max_grad_norm=MAX_NORM, **options)


class Oracle:
    """Only torch, in one process."""

    def __init__(self, net, kind):
        self.net, self.clips = net, kind != "stock"
        named = [(name, p) for name, p in net.named_parameters() if p.requires_grad]
        matrices = [p for n, p in named if is_matrix(n, p) and kind == "muon"]
        rest = [p for n, p in named if not (is_matrix(n, p) and kind == "muon")]
        self.optimizers = [torch.optim.AdamW(rest, **ADAM)]
        self.optimizers += [torch.optim.Muon(matrices, **MUON)] if matrices else []

    def step(self):
        """Returns the gradient norm."""
        norm = nn.utils.clip_grad_norm_(self.net.parameters(), MAX_NORM if self.clips else 1e9)
        for optimizer in self.optimizers:
            optimizer.step()
        self.net.zero_grad()
        return norm


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def weights(model):
    module = getattr(model, "module", model)
    return {name: whole(value).clone() for name, value in module.state_dict().items()}


def gradients(model):
    """Less those that an optimizer of ours has sharded."""
    named = getattr(model, "module", model).named_parameters()
    return {name: whole(p.grad) for name, p in named if type(p.grad) in (torch.Tensor, DTensor)}


def train(ctx, model, optimizer, steps, count=4):
    for step in steps:
        for tokens in model.accumulate([batch(ctx, step, index) for index in range(count)]):
            model(tokens).mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def check_training(ctx, model, kind, oracle=None, steps=range(3), optimizer=None, dp=None):
    """Gradients, norms and weights follow the oracle's."""
    oracle = oracle or Oracle(Net().to(ctx.device), kind)
    optimizer, (rank, size) = (
        optimizer or optimizer_for(model, kind),
        dp or (ctx.rank, ctx.world_size),
    )
    tolerance = 5e-4 if kind == "muon" else 1e-5
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=tolerance)
    for step in steps:
        model(batch(ctx, step, rank)).mean().backward()
        (sum(oracle.net(batch(ctx, step, r)).mean() for r in range(size)) / size).backward()
        if step == 0:
            ours, theirs = gradients(model), gradients(oracle.net)
            torch.testing.assert_close(ours, {name: theirs[name] for name in ours})
        optimizer.step()
        optimizer.zero_grad()
        norm = oracle.step()
        if kind != "stock":
            assert norm > 2 * MAX_NORM
            close(optimizer.last_grad_norm, norm, rtol=10 * tolerance)
        close(weights(model), weights(oracle.net))
    return optimizer, oracle
