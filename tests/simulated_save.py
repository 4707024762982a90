"""What the ranks of a large job would offer to a save: GPT-2 medium in bf16, with sharded Adam."""

import json
import math

import torch

from lockstep.checkpoint.offers import Offer, TensorOffer
from lockstep.checkpoint.parts import Region
from lockstep.engine import partition

WIDTH = 1024
BLOCK = [(WIDTH,)] * 6 + [(3 * WIDTH,), (4 * WIDTH,), (3 * WIDTH, WIDTH), (WIDTH, WIDTH)]
BLOCK += [(4 * WIDTH, WIDTH), (WIDTH, 4 * WIDTH)]
SHAPES = [(50257, WIDTH), (1024, WIDTH), *BLOCK * 24, (WIDTH,), (WIDTH,)]


def placements(ranks, shapes):
    """Each tensor's offset in its bucket, and that bucket's size."""
    items = [partition.Item(None, 2 * math.prod(shape)) for shape in shapes]
    found = {}
    for indices in partition.assign(items, (85 << 20,)):
        offsets, total = partition.place([math.prod(shapes[index]) for index in indices], ranks)
        found |= {index: (offset, total) for index, offset in zip(indices, offsets, strict=True)}
    return [found[index] for index in range(len(shapes))]


def offers_of(ranks, shapes=SHAPES):
    """What gives each rank's offer."""
    placed, everyone = placements(ranks, shapes), tuple(range(ranks))

    def offer_of(rank):
        offer = Offer({"model": "module", "opt": "optimizer", ".random/torch": "object"}, {}, {})

        def add(key, shape, dtype, digest, span=None):
            whole = range(math.prod(shape))
            region = Region(shape, (0,) * len(shape), shape, tuple(range(len(shape))), whole)
            if span is not None:
                region = region._replace(span=span)
            peers = () if span is None else everyone
            offer.tensors[key] = TensorOffer(region, dtype, (digest,), peers, key)

        for index, (shape, (offset, total)) in enumerate(zip(shapes, placed, strict=True)):
            name = f"transformer.layers.{index}.weight"
            span = partition.owned(offset, math.prod(shape), total, rank, ranks)
            add(("model", name), shape, torch.bfloat16, hash((index, 1)))
            add(("opt", f"state/{name}/step"), (), torch.float32, hash((2, 1)))
            names = {key: f"state/{name}/{key}" for key in ("exp_avg", "exp_avg_sq", "master")}
            for number, key in enumerate(names.values()):
                add(("opt", key), shape, torch.float32, len(span) and hash((number, rank)), span)
            record = {"group": 0, "shape": shape, "state": {}, "tensors": names}
            offer.values["opt", f"params/{name}"] = json.dumps(record)
        add((".random/torch", "value"), (5056,), torch.uint8, rank)
        return offer

    return offer_of
