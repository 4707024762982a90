"""The command line of `lockstep run`: our options, torchrun's, and where the script's begin."""

import argparse
import os
import shutil
from collections.abc import Sequence
from importlib.metadata import entry_points
from typing import NoReturn

from torch.distributed import run as torchrun

from lockstep.comm import loopback
from lockstep.errors import LockstepError, listed
from lockstep.launch import flags, switches

_USAGE = "lockstep run -n N [OPTIONS] SCRIPT [ARGUMENTS ...]"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise LockstepError(f"{message}. See `lockstep run --help`.")


def _our_options() -> argparse.ArgumentParser:
    parser = _Parser(
        usage=_USAGE,
        description="Run SCRIPT on several ranks. Everything after SCRIPT belongs to the script.",
        epilog="Every option of torchrun works too, such as -m, --max-restarts, --nnodes and "
        "--rdzv-endpoint. `torchrun --help` lists them.",
    )
    parser.add_argument(
        "-n",
        dest="nproc_per_node",
        metavar="N",
        default=argparse.SUPPRESS,
        help="ranks on this host: a number, or 'gpu' for one a GPU (default: 1)",
    )
    parser.add_argument(
        "--local-rank-arg",
        action="store_true",
        help="pass --local_rank=R to the script, as torch.distributed.launch once did",
    )
    switches.add_to(parser)
    return parser


def child_environment(options: argparse.Namespace) -> dict[str, str]:
    """What every rank's environment gains, besides torchrun's RANK, WORLD_SIZE and so on."""
    environment = loopback.interface_settings() if is_single_host(options) else {}
    if int(options.nproc_per_node) > 1 and "OMP_NUM_THREADS" not in os.environ:
        environment["OMP_NUM_THREADS"] = "1"  # Or each rank would start a thread on every core.
    return environment | switches.environment(options)


def is_single_host(options: argparse.Namespace) -> bool:
    """Whether no other host can ever join."""
    return torchrun.parse_min_max_nnodes(options.nnodes)[1] == 1


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """Read and check a command line. The result is torchrun's namespace, with our additions."""
    ours = _our_options()
    parser = _Parser(
        parents=[torchrun.get_args_parser(), ours], add_help=False, conflict_handler="resolve"
    )
    if "PET_MASTER_PORT" not in os.environ:
        parser.set_defaults(master_port=None)

    # argparse would read on past the script, and reject its `--n` as short for one of ours.
    script = _find_script(parser, arguments)
    if {"-h", "--help"} & set(arguments[:script]):
        ours.parse_args(["--help"])
    if script >= len(arguments):
        raise LockstepError(f"no script was given. Usage: {_USAGE}")
    options = parser.parse_args(arguments[: script + 1])
    options.training_script_args = list(arguments[script + 1 :])
    _check_sizes(options)
    _check_script(options)
    flags.check(options)
    return options


def _find_script(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> int:
    """The position of the first argument that is neither an option nor an option's value."""
    takes_value = {
        name: action.nargs != 0 for action in parser._actions for name in action.option_strings
    }
    position = 0
    while position < len(arguments) and (word := arguments[position]).startswith("-"):
        if word == "--":
            return position + 1
        meant = [word] if word in takes_value else [n for n in takes_value if n.startswith(word)]
        if not meant and word.startswith("--") and "=" not in word:
            parser.error(f"there is no option {word}; the script's own options go after its name")
        position += 2 if any(takes_value[name] for name in meant) else 1
    return position


def _check_sizes(options: argparse.Namespace) -> None:
    asked = options.nproc_per_node
    if asked in ("gpu", "auto") and options.emulate_gpus is not None:
        asked = options.emulate_gpus
    try:
        ranks = torchrun.determine_local_world_size(asked)
    except ValueError as error:
        raise LockstepError(f"-n {asked}: {error} (give a number of ranks, as in -n 2).") from None
    if ranks < 1:
        raise LockstepError(f"-n {asked} would start no rank. Give 1 or more, as in -n 2.")
    options.nproc_per_node = str(ranks)

    try:
        fewest, most = torchrun.parse_min_max_nnodes(options.nnodes)
    except (ValueError, RuntimeError):
        fewest = most = 0
    if not 0 < fewest <= most:
        raise LockstepError(
            f"--nnodes {options.nnodes} is no number of hosts. Give N or MIN:MAX, from 1 up."
        )
    backends = ["static", "c10d", "etcd", "etcd-v2", *entry_points(group="torchrun.handlers").names]
    if most > 1 and options.rdzv_backend not in backends:
        raise LockstepError(
            f"--rdzv-backend must be one of {listed(backends)}, but got {options.rdzv_backend!r}."
        )
    if options.rdzv_backend == "static" and not 0 <= options.node_rank < most:
        raise LockstepError(
            f"--node-rank {options.node_rank} is out of range for --nnodes {options.nnodes}. "
            "Hosts are numbered from 0."
        )


def _check_script(options: argparse.Namespace) -> None:
    script = options.training_script
    if options.no_python and not options.module and shutil.which(script) is None:
        raise LockstepError(f"{script!r} is not an executable file, here or on PATH.")
    if options.no_python or options.module or os.path.exists(script):
        return
    if os.path.basename(script).startswith("python") and shutil.which(script):
        raise LockstepError(f"leave out {script!r}: give the script itself, as in -n 2 train.py.")
    raise LockstepError(
        f"the script {script!r} does not exist (looked from {os.getcwd()}). "
        "Check the path, or put -m before the name of a module."
    )
