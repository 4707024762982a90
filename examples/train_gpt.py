"""Train a small byte-level GPT on text, and check that every rank ends with the same weights.

    lockstep run -n 2 examples/train_gpt.py [--data FILE ...] [--optimizer muon] [--checkpoint DIR]

The model reads bytes, so any language, encoding and line ending will do. Without --data it learns
from the source of Python's standard library.

With --checkpoint it saves in the background and when it is pre-empted, and goes on from there on
any number of ranks. DIR/record has every step for `lockstep report`, and DIR the finished model for
`lockstep export`.
"""

import argparse
import contextlib
import math
import os
import random
import sys
import sysconfig
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from rich.progress import track
from torch import nn

import lockstep

BYTE_VALUES = 256
HEAD_WIDTH = 32
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.attention_norm(x)).unflatten(-1, (3, -1, HEAD_WIDTH))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class GPT(nn.Module):
    def __init__(self, context: int, width: int, layers: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(BYTE_VALUES, width)
        self.positions = nn.Parameter(0.02 * torch.randn(context, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, BYTE_VALUES))
        nn.init.normal_(self.embed.weight, std=0.02)

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        """The mean loss, in nats, of predicting each byte from those before it."""
        logits = self.head(self.blocks(self.embed(text[:, :-1]) + self.positions))
        return F.cross_entropy(logits.flatten(0, 1).float(), text[:, 1:].flatten())


def read_text(files: list[Path] | None, context: int) -> np.ndarray:
    """The bytes of `files`, end to end."""
    library = Path(sysconfig.get_path("stdlib"))
    pieces = []
    for file in files or sorted(library.glob("*.py")):
        try:
            pieces.append(file.read_bytes())
        except OSError as error:
            sys.exit(f"cannot read {file}: {error.strerror}. --data takes text files.")
        if files and not pieces[-1]:
            sys.exit(f"{file} is empty. Give --data a file with text in it.")
    text = np.frombuffer(b"".join(pieces), dtype=np.uint8)
    if len(text) <= context:
        sys.exit(
            f"{' + '.join(map(str, files or [library]))} is too short: {len(text)} bytes, where "
            f"one sample takes {context + 1}. Give --data more text, or lower --context."
        )
    return text


class Samples(torch.utils.data.Dataset):
    """Windows from random places in the text: more than any run will take."""

    def __init__(self, text: np.ndarray, context: int) -> None:
        self.text, self.context = text, context

    def __len__(self) -> int:
        return 2**48

    def __getitem__(self, index: int) -> torch.Tensor:
        start = random.randrange(len(self.text) - self.context)  # The loader seeds this by index.
        return torch.tensor(self.text[start : start + self.context + 1], dtype=torch.long)


def learning_rate(step: int, options: argparse.Namespace) -> float:
    """Rises over the first twentieth of the run, then follows a cosine down to a tenth."""
    done = step / options.steps
    return options.lr * min(1.0, 20 * done) * (0.55 + 0.45 * math.cos(math.pi * done))


def build_optimizer(gpt: GPT, options: argparse.Namespace) -> torch.optim.Optimizer:
    shared = {"lr": options.lr, "weight_decay": 0.0, "max_grad_norm": 1.0}
    if options.optimizer == "adamw":
        return lockstep.optim.DistributedFusedAdam(gpt.parameters(), betas=(0.9, 0.95), **shared)
    # Muon is for the hidden layers' matrices. Embeddings, the head, biases and norms get AdamW.
    matrices = [param for param in gpt.blocks.parameters() if param.dim() == 2]
    rest = [param for param in gpt.parameters() if param not in set(matrices)]
    groups = [{"params": matrices}, {"params": rest, "algorithm": "adamw", "betas": (0.9, 0.95)}]
    # This scales Muon's steps to the size of AdamW's, so that one learning rate serves both.
    return lockstep.optim.DistributedMuon(groups, adjust_lr_fn="match_rms_adamw", **shared)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, nargs="+", action="extend", help="text files")
    parser.add_argument(
        "--precision", choices=PRECISIONS, help="(default: bf16 on a GPU that has it, else fp32)"
    )
    parser.add_argument(
        "--optimizer", choices=["adamw", "muon"], default="adamw", help="(default: adamw)"
    )
    parser.add_argument("--checkpoint", type=Path, metavar="DIR", help="where to save and resume")
    parser.add_argument(
        "--reproducible", action="store_true", help="get the same bits on any number of ranks"
    )
    settings = [  # Name, default, least value, meaning.
        ("--steps", 300, 1, "optimizer steps"),
        ("--microbatches", 4, 1, "micro-batches a step, over all ranks"),
        ("--microbatch-size", 8, 1, "samples in a micro-batch"),
        ("--context", 64, 1, "bytes in a sample"),
        ("--width", 128, HEAD_WIDTH, f"the model's width, a multiple of {HEAD_WIDTH}"),
        ("--layers", 4, 1, "transformer blocks"),
        ("--lr", 3e-3, 0, "peak learning rate"),
        ("--seed", 0, 0, "seed of the weights and the samples"),
        ("--checkpoint-every", 10, 1, "steps between checkpoints"),
        ("--log-every", 0, 0, "steps between lines of output; 0 chooses by the run's length"),
    ]
    for name, default, _, meaning in settings:
        parser.add_argument(
            name, type=type(default), default=default, help=f"{meaning} (default: {default})"
        )
    options = parser.parse_args()
    for name, _, least, _ in settings:
        if not least <= getattr(options, name[2:].replace("-", "_")) < math.inf:
            sys.exit(f"{name} must be a finite number, {least} or more.")
    if options.width % HEAD_WIDTH:
        sys.exit(f"--width must be a multiple of {HEAD_WIDTH}.")
    return options


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


class Progress:
    """Prints the loss and the speed now and then. Only those steps wait for the GPU."""

    def __init__(self, done: int, options: argparse.Namespace) -> None:
        no_bar = dist.get_rank() != 0 or not sys.stdout.isatty()
        self.steps = track(range(done + 1, options.steps + 1), transient=True, disable=no_bar)
        self.last, self.step, self.time = options.steps, done, time.perf_counter()
        self.every = options.log_every or max(1, min(options.steps // 10, 100))
        self.tokens = options.microbatches * options.microbatch_size * options.context

    def update(self, step: int, loss: torch.Tensor) -> None:
        if step in (1, self.last) or step % self.every == 0:
            dist.all_reduce(loss)
            if not math.isfinite(value := loss.item()):
                sys.exit(f"the loss is {value} at step {step}. Try a lower --lr.")
            now = time.perf_counter()
            speed = (step - self.step) * self.tokens / (now - self.time)
            say(f"step {step:>5}/{self.last}  loss {value:.4f}  {speed:>9,.0f} tokens/s")
            self.step, self.time = step, now


def resume(run: lockstep.Checkpointer, seed: int) -> int:
    """Load, and return the steps done. lockstep 0.1.0 kept its one checkpoint in DIR itself."""
    loader, changes = run.state["data"], {"seed": seed}  # A new --seed draws other samples.
    if any(run.directory.glob("step-*")) or not (run.directory / "lockstep.json").exists():
        done = run.resume()
    else:
        state = {"model": run.state["model"], "optimizer": run.state["optimizer"], "step": 0}
        done = lockstep.load(run.directory, state)["step"]
        changes["position"] = done * loader.microbatches * loader.microbatch_size
    loader.load_state_dict(loader.state_dict() | changes)
    return done


def main() -> None:
    options = parse_options()
    text = read_text(options.data, options.context)
    if options.checkpoint:  # As `lockstep run --record` would.
        os.environ.setdefault("LOCKSTEP_RECORD", str(options.checkpoint / "record"))

    ctx = lockstep.init()
    torch.manual_seed(options.seed)
    model = GPT(options.context, options.width, options.layers).to(ctx.device)
    model = lockstep.DDP(model, reproducible=options.reproducible)
    torch.manual_seed(options.seed + ctx.rank)  # For dropout, if you add any.
    optimizer = build_optimizer(model.module, options)
    has_bf16 = ctx.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    dtype = PRECISIONS[options.precision or ("bf16" if has_bf16 else "fp32")]
    model, optimizer = lockstep.amp.initialize(
        model, optimizer, opt_level="O2", dtype=dtype, enabled=dtype != torch.float32
    )
    loader = lockstep.ElasticLoader(
        Samples(text, options.context),
        options.microbatch_size,
        options.microbatches,
        shuffle=False,
        seed=options.seed,
        pin_memory=ctx.device.type == "cuda",
    )

    @lockstep.capture  # On a GPU, calls are replayed from CUDA graphs.
    def forward_backward(microbatch: torch.Tensor) -> torch.Tensor:
        loss = model(microbatch)
        with lockstep.amp.scale_loss(loss, optimizer) as scaled:
            scaled.backward()
        return loss

    size = sum(param.numel() for param in model.parameters())
    say(f"{size:,} parameters, {len(text):,} bytes of text, {ctx.world_size} x {ctx.device.type}")
    if options.microbatches < ctx.world_size:
        say(f"some ranks have nothing to do: pass --microbatches {ctx.world_size} or more")

    state = {"model": model, "optimizer": optimizer, "data": loader}
    saving = contextlib.nullcontext()
    if options.checkpoint:
        saving = lockstep.Checkpointer(options.checkpoint, state, every=options.checkpoint_every)
    with saving as run:
        if done := resume(run, options.seed) if run else 0:
            say(f"resumed from {options.checkpoint} after step {done}")
        progress = Progress(done, options)
        for step, microbatches in zip(progress.steps, loader, strict=False):
            loss = torch.zeros((), device=ctx.device)
            for microbatch in model.accumulate(microbatches):
                loss += forward_backward(microbatch.to(ctx.device, non_blocking=True))
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step, options)
            optimizer.step()
            optimizer.zero_grad()

            progress.update(step, loss / options.microbatches)
            if run and step < options.steps:
                run.step(step)
            elif run:
                run.save(step)
        if run:
            result = {"model": model, "optimizer": optimizer, "step": max(done, options.steps)}
            lockstep.save(run.directory, result)

    lockstep.assert_synced(model)
    say(f"replicas identical, fingerprint {lockstep.fingerprint(model)}")


if __name__ == "__main__":
    try:
        main()
    except lockstep.CheckpointError as error:
        sys.exit(str(error))
