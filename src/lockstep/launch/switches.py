"""`--compat`, `--emulate-gpus` and `--record`, as variables that every descendant inherits.

Each Python process reads the first two at start-up, in `site/sitecustomize.py`.
"""

import argparse
import os

from lockstep.errors import notice
from lockstep.launch.folders import is_writable_folder
from lockstep.record import format

COMPAT = "LOCKSTEP_COMPAT"
EMULATED_GPUS = "LOCKSTEP_EMULATED_GPUS"
REAL_GPUS = "LOCKSTEP_REAL_GPUS"
REAL_VISIBLE = "LOCKSTEP_REAL_VISIBLE_DEVICES"  # CUDA_VISIBLE_DEVICES at the launch, if it was set.
VISIBLE = "CUDA_VISIBLE_DEVICES"

_SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_MOST_GPUS = 127  # torch keeps a device's index in a signed byte.


def add_to(parser: argparse.ArgumentParser) -> None:
    """Give `parser` the switches."""
    parser.add_argument(
        "--compat",
        action="store_true",
        help="resolve apex, nanotron and torch's DistributedDataParallel to lockstep",
    )
    parser.add_argument(
        "--emulate-gpus",
        type=_gpu_count,
        metavar="G",
        help="show the program G GPUs, on however many there are, or on the CPU",
    )
    parser.add_argument(
        "--record",
        type=_record_folder,
        metavar="DIR",
        help="keep a record of every step there, for `lockstep diff` and `lockstep report`",
    )


def _record_folder(word: str) -> str:
    folder = os.path.abspath(os.path.expanduser(word))
    if not word or "://" in word or not is_writable_folder(folder):
        raise argparse.ArgumentTypeError(f"{word!r} is no local folder that can be written to")
    return folder


def _gpu_count(word: str) -> int:
    if not (word.isdecimal() and 1 <= int(word) <= _MOST_GPUS):
        raise argparse.ArgumentTypeError(f"{word!r} is no number of GPUs from 1 to {_MOST_GPUS}")
    return int(word)


def environment(options: argparse.Namespace) -> dict[str, str]:
    """The variables that carry the switches in `options`. Says what is emulated, if anything is."""
    variables = compat_environment() if options.compat else {}
    if options.emulate_gpus is not None:
        variables |= _emulation_environment(options.emulate_gpus)
    if options.record is not None:
        variables[format.VARIABLE] = options.record
    return variables


def compat_environment() -> dict[str, str]:
    """The variables that carry `--compat`."""
    return {COMPAT: "1", "PYTHONPATH": _python_path()}


def _emulation_environment(gpus: int) -> dict[str, str]:
    variables = {EMULATED_GPUS: str(gpus), "PYTHONPATH": _python_path()}
    if REAL_GPUS in os.environ:  # An outer launch has looked at the machine already.
        real = int(os.environ[REAL_GPUS])
    else:
        import torch

        real = torch.cuda.device_count() if torch.cuda.is_available() else 0
        variables[REAL_GPUS] = str(real)
        if VISIBLE in os.environ:
            variables[REAL_VISIBLE] = os.environ[VISIBLE]
    notice(describe(gpus, real))
    return variables


def describe(gpus: int, real: int) -> str:
    """What it means to emulate `gpus` GPUs on a machine that has `real`."""
    asked = f"{gpus} GPU{'s' * (gpus != 1)}"
    if real == 0:
        return (
            f"emulating {asked} on the CPU: CUDA calls run there, and NCCL is Gloo. "
            "Timings and stream races mean nothing."
        )
    if real < gpus:
        return (
            f"emulating {asked} on {real} real GPU{'s' * (real != 1)}, which the ranks share, with "
            "real NCCL, streams and kernels. Timings mean nothing."
        )
    return f"showing {asked} of the {real} here. Nothing needs to be emulated."


def _python_path() -> str:
    inherited = os.environ.get("PYTHONPATH")
    others = [entry for entry in inherited.split(os.pathsep) if entry != _SITE] if inherited else []
    return os.pathsep.join([_SITE, *others])
