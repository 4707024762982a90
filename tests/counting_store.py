"""Starting a rank's groups again, on a store that counts what it is asked."""

import collections
import os
from datetime import timedelta

import torch.distributed as dist

import lockstep
from lockstep.comm import grid


class CountingStore(dist.Store):
    def __init__(self, inner, counts):
        super().__init__()
        self.inner, self.counts, self.clones = inner, counts, []

    def clone(self):
        self.clones.append(CountingStore(self.inner.clone(), self.counts))
        return self.clones[-1]


def _counted(name):
    def request(self, keys, *args):
        self.counts["requests"] += 1
        self.counts["keys"] += 1 if isinstance(keys, str) else len(keys)
        return getattr(self.inner, name)(keys, *args)

    return request


for _name in ("set", "get", "add", "append", "check", "compare_set", "multi_get", "wait"):
    setattr(CountingStore, _name, _counted(_name))


def reconnect(ctx, seconds):
    """The new context, and the store. Keep that alive: torch holds only its C++ half."""
    dist.barrier()
    ctx.destroy()
    inner = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    store = CountingStore(inner, collections.Counter())
    grid.connect(store, ctx.rank, ctx.world_size, "cpu", timedelta(seconds=seconds))
    return lockstep.init(), store
