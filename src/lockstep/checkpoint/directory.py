"""A checkpoint's files, and replacing them in one step.

Note [Commit]
Each save has a random token in its file names, so it never touches the files of another. It begins
by making an empty `.pending` file, and ends by writing the manifest into that and renaming it. A
new directory is filled under another name and renamed last, so it never exists half-written.
"""

import contextlib
import os
import re
import secrets
from pathlib import Path
from typing import NamedTuple

from lockstep.checkpoint import manifest
from lockstep.errors import CheckpointError, CheckpointNotFoundError

_OURS = re.compile(r"lockstep-([0-9a-f]{16})(-\d+\.data|\.pending)")


def data_name(token: str, rank: int) -> str:
    return f"lockstep-{token}-{rank}.data"


def _pending_name(token: str) -> str:
    return f"lockstep-{token}.pending"


class Draft(NamedTuple):
    """A save that has not been committed. See Note [Commit]."""

    target: Path
    folder: Path  # Where its files go: `target`, if that exists.
    token: str

    @classmethod
    def begin(cls, path: Path) -> "Draft":
        """Make room for a save, and clear away what failed ones have left."""
        target = Path(os.path.realpath(path))
        if target.exists() and not target.is_dir():
            raise CheckpointError(f"{path} is a file, but a checkpoint is a directory. Move it.")
        tidy(target)
        folder = target if target.exists() else _staging(target)
        missing = [parent for parent in folder.parents if not parent.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        for made in missing:
            _sync_folder(made.parent)
        token = secrets.token_hex(8)
        (folder / _pending_name(token)).touch()
        _sync_folder(folder)
        return cls(target, folder, token)

    def commit(self, contents: manifest.Manifest) -> None:
        """Make the files that `contents` lists the checkpoint."""
        for rank, size in contents["files"].items():
            file = self.folder / data_name(self.token, int(rank))
            try:
                with file.open("rb") as stream:  # On NFS, opening is what refreshes the size.
                    whole = stream.seek(0, os.SEEK_END) == size
            except FileNotFoundError:
                whole = False
            if not whole:
                raise CheckpointError(
                    f"rank 0 cannot see all that rank {rank} wrote to {file}. Save to a file "
                    "system that all ranks share."
                )
        pending = self.folder / _pending_name(self.token)
        with pending.open("wb") as out:
            out.write(manifest.render(contents))
            out.flush()
            os.fsync(out.fileno())
        _sync_folder(self.folder)
        os.replace(pending, self.folder / manifest.NAME)
        _sync_folder(self.folder)
        if self.folder != self.target:
            os.replace(self.folder, self.target)
            _sync_folder(self.target.parent)


def tidy(target: Path) -> None:
    """Delete our files that are no part of the checkpoint at `target`. The rest can wait."""
    with contextlib.suppress(OSError):
        staging = _staging(target)
        (staging / manifest.NAME).unlink(missing_ok=True)
        _delete(staging, set(_saves(staging)))
        staging.rmdir()
    with contextlib.suppress(OSError):
        saves = _saves(target)
        try:
            stale = saves.keys() - {manifest.read(target)[0]["token"]}
        except (OSError, CheckpointError):  # Someone may yet repair it.
            stale = {token for token, finished in saves.items() if not finished}
        _delete(target, stale)


def find(path: Path) -> tuple[manifest.Manifest, str]:
    """Like `manifest.read`, but tells a checkpoint that never was from one that is damaged."""
    try:
        return manifest.read(path)
    except NotADirectoryError:
        raise CheckpointError(
            f"{path} is not a directory. Pass the path that lockstep.save() was given."
        ) from None
    except FileNotFoundError:
        if path.is_dir() and any(_saves(path).values()):
            raise CheckpointError(
                f"{path / manifest.NAME} is missing. {manifest.RESTORE}"
            ) from None
        if (path / ".metadata").exists():
            raise CheckpointError(
                f"{path} was not written by lockstep.save(). Use torch.distributed.checkpoint.load."
            ) from None
        raise CheckpointNotFoundError(f"there is no checkpoint at {path}.") from None


def _staging(target: Path) -> Path:
    return target.with_name(f".{target.name}.lockstep-unfinished")


def _saves(folder: Path) -> dict[str, bool]:
    """The token of each save that has files in `folder`, and whether it was committed."""
    names = set(os.listdir(folder))
    tokens = {match[1] for match in map(_OURS.fullmatch, names) if match}
    return {token: _pending_name(token) not in names for token in tokens}


def _delete(folder: Path, tokens: set[str]) -> None:
    # In this order a `.pending` file outlives its data, which so never looks committed.
    for name in sorted(os.listdir(folder)):
        if (match := _OURS.fullmatch(name)) and match[1] in tokens:
            (folder / name).unlink(missing_ok=True)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
