"""What a record costs CPU ranks, and how long its commands take. A GPU's cost is in `gpu_step`."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import cpu_ranks as ranks
import torch
from bench_cpu_step import example_step
from harness import Table

sys.path.append(str(ranks.REPOSITORY / "tests" / "record"))

import made_up

STEPS = 100_000


def overhead(ctx, folder: str) -> list[list[str | float]]:
    rows = []
    for name, build in {"example": lambda: example_step("raise"), "13M": ranks.sharded}.items():
        with mock.patch.dict(os.environ, LOCKSTEP_RECORD=folder):
            recorded = build()
        on, off = ranks.sample({"on": recorded, "off": build()}, 61, 2).values()
        ratio = statistics.median(a / b for a, b in zip(on, off, strict=True))
        rows.append([name, statistics.median(on), statistics.median(off), 100 * (ratio - 1)])
    return rows


def command(*arguments: object) -> list[float]:
    """Seconds, and the peak of its memory in MB."""
    program = """
import sys
from lockstep import cli
assert cli.app(sys.argv[1:], standalone_mode=False) != 2
print(next(line.split()[1] for line in open("/proc/self/status") if "VmHWM" in line))
"""
    began = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", program, *map(str, arguments)])
    return [time.perf_counter() - began, int(output.split()[-1]) / 1000]


def run(device: torch.device) -> Iterator[Table]:
    with tempfile.TemporaryDirectory() as folder:
        columns = ["", "on, ms", "off, ms", "median of the rounds' extra time, %"]
        yield Table("A record on 2 CPU ranks", columns, ranks.measure(overhead, folder))
    rows = []
    for size in (2, 8):
        with tempfile.TemporaryDirectory() as folder:
            a = made_up.write(Path(folder, "a"), STEPS, size)
            b = made_up.write(Path(folder, "b"), STEPS, size, spoil=STEPS)
            rows.append([size, *command("diff", a, b), *command("report", a, "--html", a / "page")])
    columns = ["ranks", "diff, s", "MB", "report --html, s", "MB"]
    yield Table(f"Made-up records of {STEPS:,} steps and 300 tensors", columns, rows)
