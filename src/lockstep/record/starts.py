"""Where a process's steps go in a folder that may hold a record already.

No script says that it has resumed, or from where. Its first weights do: a run that goes on from a
checkpoint begins with bits that the record has seen, at a step or in a `state_dict()`.
"""

import contextlib
import fcntl
import itertools
import json
import os
from pathlib import Path
from typing import IO, Any, NamedTuple

from lockstep.errors import LockstepError, notice
from lockstep.record import format
from lockstep.record.reader import raw_lines

_RESTART_COUNTS = "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"
_claimed: dict[Path, list[Path]] = {}  # For each folder given: those of this process's models.


class Place(NamedTuple):
    folder: str  # Below the one that the user gave.
    first_step: int = 1
    continues: int | None = None  # The start that has the steps before.


class _Match(NamedTuple):
    """A step that began with the same weights. Skips make for several: the greatest wins."""

    inputs_fit: bool
    was_saved: bool
    start: int
    step: int


def claim(root: Path, number: int, rank: int, first: dict[str, Any]) -> Place:
    """Make the folder for a start of the process's model of that `number`.

    `rank` is the first of its group, and `first` is the line of its first step.
    """
    claimed, model = _claimed.setdefault(root, []), format.model_folder(number, rank)
    later = [run for _, run in format.numbered(root, format.RUN)]
    runs = [claimed[-1].parent] if claimed else [*reversed(later), root]
    own = [run / model for run in runs if (run / model).is_dir()]
    # A script that resumes may build fewer models than it did, or more.
    others = [f for run in runs for _, f in format.numbered(run, format.MODEL) if f not in own]
    for folder in (folder for folder in own + others if folder not in claimed):
        starts = format.numbered(folder, format.START)
        files = {n: start / format.rank_file(rank) for n, start in starts}
        if files and (place := _continuation(files, first, may_begin_again=[folder] == own[:1])):
            names = (f"start-{n}" for n in itertools.count(max(files) + 1))
            start = next(folder / name for name in names if _made(folder / name))
            claimed.append(folder)
            return place._replace(folder=str(start.relative_to(root)))
    candidates = itertools.chain(runs[-1:], (root / f"run-{n}" for n in itertools.count(2)))
    run = next(run for run in candidates if _made(run / model))
    claimed.append(run / model)
    if run != root:
        notice(f"{root} holds the record of another run, so this one's goes to {run}.")
    return Place(str((run / model / "start-1").relative_to(root)))


def _made(folder: Path) -> bool:
    """Whether this call has made it. Another job may be making the same."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        return True
    return False


def _continuation(
    files: dict[int, Path], first: dict[str, Any], may_begin_again: bool
) -> Place | None:
    matches: list[_Match] = []
    for number, file in files.items():
        found, was_cut_short = _search(file, number, first)
        matches += found
    for opening in [match for match in matches if match.step == 1][-1:]:
        # A first step may leave the weights alone, as a warm-up does. Going on takes more proof.
        later = (m for m in matches if m.inputs_fit and (m.was_saved or not opening.inputs_fit))
        matches = [match for match in later if match.step > 1] or [opening]
    best = max(matches, default=None)
    if best and best.step > 1:
        return Place("", best.step, best.start)
    # From step 1 again. That is the same run if it was cut short before its first checkpoint.
    counts = (os.environ.get(name, "0") for name in _RESTART_COUNTS)
    signs = [best is not None, was_cut_short, any(count != "0" for count in counts)]
    if not may_begin_again or sum(signs) < 2 or _is_being_written(files[max(files)]):
        return None
    if best is None:
        notice("the record has not seen these weights, so it counts their steps from 1 again.")
    return Place("")


def _search(file: Path, start: int, first: dict[str, Any]) -> tuple[list[_Match], bool]:
    """The matches in one start, and whether it was cut short before any checkpoint."""
    needle, saved, fits, raw = _weights(first).encode(), set[int](), dict[int, bool](), b""
    has_saved = False
    with contextlib.suppress(LockstepError, ValueError, KeyError):  # Damage matches nothing.
        for raw in raw_lines(file) if file.exists() else ():
            has_saved |= raw.startswith(b'{"type":"state_dict"')
            if needle in raw and (line := json.loads(raw))["type"] == "state_dict":
                saved.add(line["next_step"])
            elif needle in raw:
                fits[line["step"]] = _first_batch(line) == _first_batch(first)
    found = [_Match(fits.get(step, True), step in saved, start, step) for step in {*saved, *fits}]
    return found, not (has_saved or raw.startswith(b'{"type":"end","raised":false'))


def _weights(line: dict[str, Any]) -> str:
    return line.get("anchor") or line["replica"]


def _first_batch(line: dict[str, Any]) -> object:
    """Micro-batch 0 is the first rank's on any world size."""
    return line.get("microbatches", {}).get("0") or line["inputs"]


def create(file: Path) -> IO[bytes]:
    """Open a new file, and lock it for as long as this process lives."""
    file.parent.mkdir(parents=True, exist_ok=True)
    opened = file.open("xb", buffering=0)
    with contextlib.suppress(OSError):  # Some network file systems have no locks.
        fcntl.lockf(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
    return opened


def _is_being_written(file: Path) -> bool:
    with contextlib.suppress(OSError), file.open("rb") as opened:
        try:
            fcntl.lockf(opened, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False
