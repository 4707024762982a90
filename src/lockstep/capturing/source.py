"""Telling the user's code from that of libraries, and saying where something happened."""

import functools
import itertools
import linecache
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

import torch

from lockstep import errors

_OURS = os.path.dirname(errors.__file__) + os.sep
_CALLERS = (_OURS + "check" + os.sep, _OURS + "integrations" + os.sep)
_CAPTURING = os.path.dirname(__file__) + os.sep
_TORCH = os.path.dirname(torch.__file__) + os.sep
_STANDARD = sysconfig.get_path("stdlib") + os.sep


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        code = linecache.getline(self.file, self.number).strip()
        return f"{self.file}:{self.number}" + f" (`{code}`)" * bool(code)


class Refusal(Exception):
    """Why a function cannot be captured: a `reason` that begins with "it", and maybe a `line`."""

    def __init__(self, reason: str, line: Line | None = None) -> None:
        what, stop, cure = reason.partition(". ")
        super().__init__(f"{what}{f', at {line}' if line else ''}{stop}{cure}")


def is_ours(file: str) -> bool:
    """Whether `file` is lockstep's. The fronts that call `capture` count as a library."""
    return file.startswith(_OURS) and not file.startswith(_CALLERS)


@functools.cache
def is_library(file: str) -> bool:
    """Whether `file` is installed, as opposed to being part of the user's project."""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(file.split(os.sep))
    return installed or file.startswith((_OURS, _STANDARD, "<frozen"))


@functools.cache
def is_plumbing(file: str) -> bool:
    """Whether a line in `file` would tell the user nothing about their program."""
    standard = file.startswith((_STANDARD, "<frozen")) and "-packages" not in file
    return standard or file.startswith(_TORCH) or is_ours(file)


def running_line() -> Line | None:
    """The innermost line of this thread that is not plumbing."""
    return _first(traceback.walk_stack(sys._getframe()))


def runs_for_lockstep() -> bool:
    """Whether it is the engine or amp that has called torch, and not the captured function."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    inner = itertools.takewhile(is_plumbing, files)
    return any(is_ours(file) and not file.startswith(_CAPTURING) for file in inner)


def failing_line(error: BaseException) -> Line | None:
    """The innermost line that is not plumbing, of where `error` was raised."""
    return _first(reversed(list(traceback.walk_tb(error.__traceback__))))


def _first(frames: Iterable[tuple[FrameType, int]]) -> Line | None:
    for frame, number in frames:
        if not is_plumbing(frame.f_code.co_filename):
            return Line(frame.f_code.co_filename, number)
    return None
