"""Measure lockstep beside its peers: `python benchmarks/run.py [NAME ...]`."""

import argparse
import importlib
from pathlib import Path

import torch
from harness import publish

# Each is a module here, `bench_NAME.py`, whose `run(device)` yields tables.
BENCHMARKS = (
    "optimizer",
    "muon",
    "digest",
    "gpu_step",
    "fsdp",
    "compiled",
    "allreduce",
    "cpu_step",
    "reproducible",
    "tensors",
    "hosts",
    "scale",
    "checkpoint",
    "loader",
    "record",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(BENCHMARKS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures here")
    args = parser.parse_args()
    if unknown := sorted(set(args.names) - set(BENCHMARKS)):
        parser.error(f"no benchmark named {', '.join(unknown)}; try {', '.join(BENCHMARKS)}")
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU; use --device cpu")
    device = torch.device(args.device or ("cuda" if torch.cuda.is_available() else "cpu"))

    modules = (importlib.import_module(f"bench_{name}") for name in args.names or BENCHMARKS)
    publish((table for module in modules for table in module.run(device)), device, args.json)


if __name__ == "__main__":
    main()
