"""Records of any size, written straight from docs/reference/formats.md."""

import json

import numpy as np


def write(folder, steps, ranks, tensors=300, spoil=None, slow=None, host="node{}", module="GPT"):
    """The first tensor's gradient differs at step `spoil`. Rank `slow` is late in mid-run."""
    random, names = np.random.default_rng(0), [f"layers.{i}.weight" for i in range(tensors)]
    digests = random.bytes(4 * (tensors + steps))
    (start := folder / "model-1" / "start-1").mkdir(parents=True)
    for rank in range(ranks):
        header = {"type": "start", "format": "lockstep record", "version": 1, "rank": rank}
        header |= {"index": rank, "size": ranks, "host": host.format(rank // 8), "first_step": 1}
        header |= {"continues": None, "hashed_on": "cuda"}
        header |= {"settings": {"module": module, "device": "NVIDIA H100", "world size": ranks}}
        own = names[rank::ranks]
        listing = {"type": "tensors", "gradients": own, "weights": names, "backward": names[::-1]}
        jitter = random.uniform(0, 4, steps + 1).round(3).tolist()
        with open(start / f"rank-{rank}.jsonl", "w") as file:
            file.write(f"{json.dumps(header)}\n{json.dumps(listing)}\n")
            for step in range(1, steps + 1):
                delay = 40 * (slow is not None and 0.4 * steps < step <= 0.6 * steps)
                words = digests[4 * step : 4 * (step + tensors)]
                gradients = words[: 4 * len(own)].hex(" ", 4)
                if step == spoil and not rank:
                    gradients = "00000000" + gradients[8:]
                squares = '"inf"' if step % 2000 == 0 else 2**20 * (0.05 + 100 / step) / ranks
                weights = f',"weights":"{words.hex(" ", 4)}"' if not rank else ""
                file.write(
                    f'{{"type":"step","step":{step},"time":{1.8e9 + step},"step_ms":{200 + delay},'
                    f'"wait_ms":{jitter[step] + delay * (rank != slow)},"loss_scale":1024.0,'
                    f'"grad_squares":{squares},"inputs":{{"args[0]":"{step:08x}"}},"local":"0",'
                    f'"replica":"{step:016x}","gradients":"{gradients}"{weights}}}\n'
                    f'{{"type":"update","step":{step},"optimizer":"{names[0]}",'
                    f'"changed":{{"lr":[{1 / step}]}}}}\n'
                )
    return folder
