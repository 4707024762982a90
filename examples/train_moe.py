"""A mixture of experts that are spread over the ranks: `lockstep run -n 4 examples/train_moe.py`.

Each token goes by all-to-all to the rank that has its expert. With fewer `--expert-ranks` than
ranks, every expert has several copies, which share its tokens and its optimizer state.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

import lockstep


class AllToAll(torch.autograd.Function):
    """Sends `sent[r]` rows to each rank `r`. Their gradients come back the same way."""

    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.way_back = received, sent, group
        out = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(out, rows.contiguous(), received, sent, group=group)
        return out

    @staticmethod
    def backward(ctx, grad):
        return AllToAll.apply(grad, *ctx.way_back), None, None, None


class Mixture(nn.Module):
    """Top-1 routing. The ranks of `group` hold equal runs of the experts; None holds them all."""

    def __init__(self, width: int, count: int, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        self.group, self.router = group, nn.Linear(width, count, bias=False)
        every = [  # Building them all gives the same weights on any number of ranks.
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))
            for _ in range(count)
        ]
        rank, share = (group.rank(), count // group.size()) if group else (0, count)
        self.experts = nn.ModuleDict(
            {str(i): every[i] for i in range(rank * share, (rank + 1) * share)}
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        gates, choices = self.router(x).softmax(-1).max(-1)
        order = choices.argsort(stable=True)
        counts = choices.bincount(minlength=self.router.out_features).view(-1, len(self.experts))
        tokens, arrived = x[order], counts.clone()  # For each rank, and each expert here.
        if self.group:
            dist.all_to_all_single(arrived, counts, group=self.group)
            sent, received = counts.sum(1).tolist(), arrived.sum(1).tolist()
            tokens = AllToAll.apply(tokens, sent, received, self.group)
        runs = tokens.split(arrived.flatten().tolist())
        experts = list(self.experts.values()) * len(arrived)
        # An empty run is passed on, so that backward reaches the all-to-all on every rank.
        out = torch.cat([f(run) if len(run) else run for f, run in zip(experts, runs, strict=True)])
        if self.group:
            out = AllToAll.apply(out, received, sent, self.group)
        return x + gates[:, None] * out[order.argsort()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--experts", type=int, default=8)
    parser.add_argument("--expert-ranks", type=int, help="ranks that share them (default: all)")
    args = parser.parse_args()
    ctx = lockstep.init()
    size = ctx.world_size if args.expert_ranks is None else args.expert_ranks
    if size < 1 or ctx.world_size % size or args.experts < 1 or args.experts % size:
        parser.error(f"--expert-ranks must divide both --experts and the {ctx.world_size} ranks")
    group, _ = dist.new_subgroups(size)

    torch.manual_seed(0)
    mixture = Mixture(32, args.experts, group)
    net = nn.Sequential(nn.Linear(16, 32), mixture, nn.Linear(32, 1)).to(ctx.device)
    lockstep.mark_sharded(*mixture.experts.parameters(), group=group)
    model = lockstep.DDP(net)
    opt = lockstep.optim.DistributedFusedAdam(model.parameters(), lr=1e-2, max_grad_norm=1.0)

    for step in range(1, args.steps + 1):
        total = torch.zeros((), device=ctx.device)
        for x in model.accumulate(torch.randn(ctx.world_size, 256 // ctx.world_size, 16)):
            x = x.to(ctx.device)
            loss = (model(x).squeeze(1) - x[:, 0].abs() * x[:, 1].sin()).square().mean()
            loss.backward()
            total += loss.detach()
        opt.step()
        opt.zero_grad()
        if step % 20 == 0 or step == 1:
            dist.all_reduce(total)
            if ctx.rank == 0:
                print(f"step {step:4}  loss {total.item() / ctx.world_size:.4f}", flush=True)
    lockstep.assert_synced(model)


if __name__ == "__main__":
    main()
