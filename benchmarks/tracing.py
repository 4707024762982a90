"""Reading which kernels ran beside which from a profiler trace."""

import json
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile, schedule


def traced_kernels(step: Callable[[], None], file: str | None) -> list[dict]:
    """Those of a sixth step. The profiler can stall a kernel's first launch until the GPU idles."""
    plan = schedule(wait=3, warmup=2, active=1, repeat=1)
    with profile(activities=[ProfilerActivity.CUDA], schedule=plan) as profiler:
        for _ in range(6):
            step()
            torch.cuda.synchronize()
            profiler.step()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(file or f"{folder}/trace.json")
        profiler.export_chrome_trace(str(path))
        events = json.loads(path.read_text())["traceEvents"]
    return [event for event in events if event.get("cat") == "kernel"]


def spans(events: list[dict], *words: str) -> list[tuple[float, float]]:
    chosen = [e for e in events if any(word in e["name"].lower() for word in words)]
    return sorted((e["ts"], e["ts"] + e["dur"]) for e in chosen)


def under(work: list[tuple[float, float]], cover: list[tuple[float, float]]) -> str:
    count = sum(any(a < end and start < b for start, end in cover) for a, b in work)
    return f"{count} of {len(work)}"
