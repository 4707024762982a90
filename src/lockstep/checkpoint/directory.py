"""A checkpoint's files, and replacing them in one step.

Note [Commit]
Each save has a random token in its file names, so it never touches the files of another. It begins
by making an empty `.pending` file, and ends by writing the manifest into that and renaming it. A
new directory is filled under another name and renamed last, so it never exists half-written.

A save holds a lock on that file throughout. Nobody waits for the lock: it only tells other jobs
that the token's files are in use, and not left over from a kill.
"""

import contextlib
import errno
import fcntl
import glob
import os
import re
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from lockstep.checkpoint import manifest
from lockstep.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    DamagedCheckpointError,
    notice,
)

_OURS = re.compile(r"lockstep-([0-9a-f]{16})(-\d+\.data|\.pending)")
_UNFINISHED = ".lockstep-unfinished"
_URL = re.compile(r"[a-zA-Z][\w+.-]+:/")  # One slash: `Path` has dropped the other.


def locate(path: str | os.PathLike[str]) -> Path:
    """The absolute path that the user means."""
    text = os.fspath(path)
    if _URL.match(text):
        raise CheckpointError(
            f"{text!r} is a URL, but checkpoints need a file system. Mount the storage, or use a "
            "local directory and copy it."
        )
    expanded = Path(os.path.expanduser(text))
    if text.startswith("~") and not expanded.exists() and Path(text, manifest.NAME).exists():
        raise CheckpointError(
            f"{text!r} means {expanded}, but there is a checkpoint at {Path(text).absolute()}, "
            "where lockstep 0.1.0 put it. Move it."
        )
    return expanded.absolute()


def data_name(token: str, rank: int) -> str:
    return f"lockstep-{token}-{rank}.data"


def _pending_name(token: str) -> str:
    return f"lockstep-{token}.pending"


class Draft:
    """A save that has not been committed, on the rank that will. See Note [Commit].

    Attributes:
        folder: Where its files go: the checkpoint's own directory, if that exists.
    """

    _pending: BinaryIO | None = None

    def __init__(self, path: Path) -> None:
        self._target, self.token = Path(os.path.realpath(path)), secrets.token_hex(8)
        self.folder = self._target

    def begin(self) -> None:
        """Make room for the save, and clear away what failed ones have left."""
        target = self._target
        if target.exists() and not target.is_dir():
            raise CheckpointError(f"{target} is a file, but a checkpoint is a directory. Move it.")
        with contextlib.suppress(FileNotFoundError, DamagedCheckpointError):
            manifest.read(target)  # It refuses a newer format.
        tidy(target)
        staging = target.with_name(f".{target.name}{_UNFINISHED}-{self.token}")
        self.folder = target if target.exists() else staging
        missing = [parent for parent in self.folder.parents if not parent.exists()]
        self.folder.mkdir(parents=True, exist_ok=True)
        for made in missing:
            _sync_folder(made.parent)
        with _unless_overtaken():
            self._pending = (self.folder / _pending_name(self.token)).open("xb")
        try:
            fcntl.flock(self._pending, fcntl.LOCK_EX)
        except OSError as error:
            notice(f"{target} has no locks ({error.strerror}), so let only one job save to it.")
        _sync_folder(self.folder)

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
        assert self._pending is not None
        self._pending.write(manifest.render(contents))
        self._pending.flush()
        os.fsync(self._pending.fileno())
        _sync_folder(self.folder)
        with _unless_overtaken():
            os.replace(self._pending.name, self.folder / manifest.NAME)
            _sync_folder(self.folder)
            if self.folder != self._target:
                os.replace(self.folder, self._target)
                _sync_folder(self._target.parent)

    def unlock(self) -> None:
        """Let others take this save's files for leftovers, unless they are the checkpoint."""
        if self._pending is not None and not self._pending.closed:
            with contextlib.suppress(OSError), self._pending:
                fcntl.flock(self._pending, fcntl.LOCK_UN)  # Forked workers have the file open too.

    def close(self) -> None:
        """Delete whichever is not the checkpoint now: this save's files, or the earlier ones."""
        if self._pending is not None:
            self.unlock()
            tidy(self._target)


@contextlib.contextmanager
def _unless_overtaken() -> Iterator[None]:
    """Another job may make the directory first, or clear a draft away before it is locked."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EEXIST):
            raise
        raise CheckpointError(
            "another job is saving there. Give each a path of its own."
        ) from error


def tidy(target: Path) -> None:
    """Delete our files that belong to neither the checkpoint at `target` nor a running save."""
    clear_unfinished(target.parent, glob.escape(target.name))
    with contextlib.suppress(OSError), contextlib.ExitStack() as locks:
        saves = _saves(target)
        idle = {token for token in saves if _is_idle(target / _pending_name(token), locks)}
        try:  # Only now: a save that was not running above has committed by now, or never will.
            stale = idle - {manifest.read(target)[0]["token"]}
        except (OSError, CheckpointError):  # Someone may yet repair it.
            stale = {token for token in idle if (target / _pending_name(token)).exists()}
        _delete(target, stale)


def clear_unfinished(parent: Path, pattern: str) -> None:
    """Delete what killed saves have left of new checkpoints whose names match `pattern`."""
    for folder in parent.glob(f".{pattern}{_UNFINISHED}*"):
        with contextlib.suppress(OSError), contextlib.ExitStack() as locks:
            tokens = set(_saves(folder))
            names = [*map(_pending_name, tokens), manifest.NAME]  # In the order that it has them.
            if all(_is_idle(folder / name, locks) for name in names):
                (folder / manifest.NAME).unlink(missing_ok=True)
                _delete(folder, tokens)
                folder.rmdir()


def retire(target: Path, token: str) -> None:
    """Delete the checkpoint at `target`, so that it is whole or absent at every moment."""
    tidy(target)
    os.replace(target / manifest.NAME, target / _pending_name(token))
    _delete(target, {token})
    with contextlib.suppress(OSError):  # It has files of the user's.
        target.rmdir()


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
            if (path / manifest.NAME).exists():  # Another job has just committed.
                return manifest.read(path)
            raise DamagedCheckpointError(
                f"{path / manifest.NAME} is missing. {manifest.RESTORE}"
            ) from None
        if (path / ".metadata").exists():
            raise CheckpointError(
                f"{path} was not written by lockstep.save(). Use torch.distributed.checkpoint.load."
            ) from None
        raise CheckpointNotFoundError(f"there is no checkpoint at {path}.") from None


def _is_idle(file: Path, locks: contextlib.ExitStack) -> bool:
    """Whether no save holds `file`. If so, none can until `locks` is closed."""
    try:
        fcntl.flock(stream := locks.enter_context(file.open("rb")), fcntl.LOCK_SH | fcntl.LOCK_NB)
        locks.callback(fcntl.flock, stream, fcntl.LOCK_UN)
    except OSError as error:  # Else it is gone, or the file system has no locks.
        return not isinstance(error, (BlockingIOError, PermissionError))
    return True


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
