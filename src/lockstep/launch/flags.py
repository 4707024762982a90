"""Checking the values of torchrun's flags, which its agent would meet late and with a traceback."""

import argparse
import math
import os
import signal
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.elastic.events.handlers import get_logging_handler
from torch.distributed.elastic.multiprocessing import Std
from torch.distributed.elastic.multiprocessing.api import to_map
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint

from lockstep.errors import LockstepError
from lockstep.launch.folders import is_writable_folder


def _are_streams(text: str) -> bool:
    return bool(to_map(Std.from_str(text), 1))


def _are_signals(text: str) -> bool:
    return all(signal.Signals[name.strip()] for name in text.split(",") if text)


def _are_settings(text: str) -> bool:
    pairs = [item.partition("=") for item in text.split(",") if text.strip()]
    return all(key.strip() and value.strip() for key, _, value in pairs)


_STREAMS = "0 (none), 1 (stdout), 2 (stderr) or 3 (both), or one for each local rank, as in 0:1,1:3"
_SECONDS = "a number of seconds, 0 or more"
# For each flag: a test, which may also fail by raising, and what to give instead.
_RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "max_restarts": (lambda count: count >= 0, "0 or more"),
    "monitor_interval": (
        lambda seconds: 0 < seconds <= 86400,
        "above 0 seconds, and at most a day",
    ),
    "shutdown_timeout": (lambda seconds: 0 <= seconds < math.inf, _SECONDS),
    "exit_barrier_timeout": (lambda seconds: 0 <= seconds < math.inf, _SECONDS),
    "master_port": (lambda port: 0 <= port < 2**16, "a port, up to 65535"),
    "rdzv_endpoint": (lambda text: parse_rendezvous_endpoint(text, 0), "HOST or HOST:PORT"),
    "rdzv_conf": (_are_settings, "KEY=VALUE, or several with commas between them"),
    "redirects": (_are_streams, _STREAMS),
    "tee": (_are_streams, _STREAMS),
    "local_ranks_filter": (
        lambda text: not text or [int(rank) for rank in text.split(",")],
        "local ranks, as in 0,1",
    ),
    "signals_to_handle": (_are_signals, "names of signals, as in SIGTERM,SIGINT"),
    "event_log_handler": (get_logging_handler, "null or console"),
    "numa_binding": (lambda _: torch.cuda.is_available(), "left out where there is no GPU"),
    "log_dir": (
        lambda path: path == os.devnull or is_writable_folder(path),
        "a directory that can be made and written to",
    ),
}


def check(options: argparse.Namespace) -> None:
    """Raise for the first flag that has a bad value."""
    for name, (test, wanted) in _RULES.items():
        if (value := getattr(options, name, None)) is None:  # Or this torch has no such flag.
            continue
        try:
            is_good = test(value)
        except (ValueError, KeyError, OSError):
            is_good = False
        if not is_good:
            raise LockstepError(f"--{name.replace('_', '-')} must be {wanted}, but got {value!r}.")
