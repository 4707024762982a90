"""Timing contenders in turn, and printing the results."""

import json
import platform
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import torch

WARM_UP_STEPS = 4  # Kernels are compiled in the first, and buckets rebuilt after it.


@dataclass
class Table:
    title: str
    columns: list[str]
    rows: list[list[str | float]]

    def markdown(self) -> str:
        cells = [[c if isinstance(c, str) else f"{c:.3g}" for c in row] for row in self.rows]
        lines = [self.columns, ["---"] * len(self.columns), *cells]
        return "\n".join([f"{self.title}\n", *(f"| {' | '.join(line)} |" for line in lines)])


class Timing(NamedTuple):
    """Medians for one call, in milliseconds."""

    total: float
    host: float  # Until the call returned. A GPU may still have been working.


def interleave(
    contenders: dict[str, Callable[[], object]],
    device: torch.device,
    rounds: int = 9,
    calls: int = 0,
) -> dict[str, Timing]:
    """Time the contenders in turn, so that a drift in the machine's speed hits all alike."""
    on_gpu = device.type == "cuda"
    wait = torch.cuda.synchronize if on_gpu else lambda: None
    calls = calls or (20 if on_gpu else 2)
    samples = {name: [] for name in contenders}
    for _ in range(1 + rounds):  # The first round warms up.
        for name, call in contenders.items():
            wait()
            start = time.perf_counter()
            for _ in range(calls):
                call()
            returned = time.perf_counter()
            wait()
            samples[name].append((time.perf_counter() - start, returned - start))
    return {
        name: Timing(*(statistics.median(t) * 1e3 / calls for t in zip(*times[1:], strict=True)))
        for name, times in samples.items()
    }


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads, torch {torch.__version__}"


def publish(tables: Iterable[Table], device: torch.device, file: Path | None) -> None:
    """Print and save each table as it comes, so that a run that is cut short keeps those."""
    figures = {"machine": describe_machine(device), "tables": []}
    print(figures["machine"], flush=True)
    for table in tables:
        print(f"\n{table.markdown()}", flush=True)
        figures["tables"].append(asdict(table))
        if file:
            file.write_text(json.dumps(figures, indent=1))


def gpt_shapes(device: torch.device) -> list[tuple[int, ...]]:
    """GPT-2 medium on a GPU (355M parameters, 292 tensors); 4 layers of width 512 on a CPU."""
    layers, d, vocabulary = (24, 1024, 50257) if device.type == "cuda" else (4, 512, 256)
    norm = [(d,), (d,)]
    attention = [(3 * d, d), (3 * d,), (d, d), (d,)]
    mlp = [(4 * d, d), (4 * d,), (d, 4 * d), (d,)]
    return [(vocabulary, d), (1024, d)] + (norm + attention + norm + mlp) * layers + norm
