"""A directory with a checkpoint for each of several steps."""

import contextlib
import os
import re
from collections.abc import Collection
from pathlib import Path

from lockstep.checkpoint import directory
from lockstep.checkpoint.files import DataFiles
from lockstep.errors import CheckpointError, CheckpointNotFoundError, notice

_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,})")


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:08d}"


def steps_in(folder: Path) -> list[int]:
    """The steps that have a directory there, newest first."""
    try:
        matches = filter(None, map(_STEP.fullmatch, os.listdir(folder)))
    except FileNotFoundError:
        return []
    return sorted(
        (int(match[1]) for match in matches if (folder / match[0]).is_dir()), reverse=True
    )


def prune(folder: Path, newest: int, keep: int, damaged: Collection[int]) -> None:
    """After the commit of `newest`, delete all but `keep` checkpoints and the last finite one.

    Later steps are not counted: they are damaged, or of a run that this one does not continue.
    """
    directory.clear_unfinished(folder, "step-[0-9]*")
    kept, has_finite = 0, False
    for step in steps_in(folder):
        path = path_of(folder, step)
        if step > newest and step not in damaged:
            notice(f"{folder} has later steps than this run's, and resume() would take the last.")
        if step > newest or path.is_symlink():
            continue
        try:
            contents, _ = directory.find(path)
            if kept < keep or not has_finite:
                DataFiles(path, contents["token"], contents["files"]).close()  # Is it all there?
                is_finite = contents.get("finite", True)
                if step not in damaged and (kept < keep or is_finite):
                    kept, has_finite = kept + 1, has_finite or is_finite
                    continue
            directory.retire(path, contents["token"])
        except CheckpointNotFoundError:  # A kill cut its deletion short.
            directory.tidy(path)
            with contextlib.suppress(OSError):
                path.rmdir()
        except (CheckpointError, OSError) as error:  # What cannot be read is not ours to judge.
            notice(f"leaving {path} as it is: {error}")
