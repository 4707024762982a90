"""The file that says what a checkpoint holds, and where. See docs/reference/formats.md."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from lockstep.errors import CheckpointError, DamagedCheckpointError

NAME = "lockstep.json"
FORMAT = "lockstep-checkpoint"
VERSION = 1
RESTORE = "Restore the file from a copy, or load an older checkpoint."

Manifest = dict[str, Any]


class Chunk(NamedTuple):
    """A box of a tensor, stored in row-major order."""

    offsets: list[int]
    sizes: list[int]
    file: int
    start: int
    checksum: str


def checksum(data: Any) -> str:
    return xxhash.xxh3_64(data).hexdigest()  # Unlike the one-shot function, it releases the GIL.


def render(manifest: Manifest) -> bytes:
    body = json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode()
    return _head(checksum(body)) + body + b"}\n"


def _head(body_checksum: str) -> bytes:
    fields = f'"format":"{FORMAT}","version":{VERSION},"checksum":"{body_checksum}"'
    return f'{{{fields},\n"body":'.encode()


def read(directory: Path) -> tuple[Manifest, str]:
    """The verified manifest in `directory`, and its checksum. See `chunks_of`."""
    file = directory / NAME
    raw = file.read_bytes()
    try:
        whole = json.loads(raw, object_hook=_compact)
        if whole["format"] == FORMAT and whole["version"] > VERSION:
            raise CheckpointError(
                f"{file} has format version {whole['version']}, which is newer than version "
                f"{VERSION} that this lockstep reads. Upgrade lockstep."
            )
        head = _head(whole["checksum"])
        intact = raw.startswith(head) and raw.endswith(b"}\n")
        intact &= checksum(memoryview(raw)[len(head) : -2]) == whole["checksum"]
        intact &= whole["body"].keys() >= {"token", "grid", "files", "entries", "tensors"}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        intact = False
    if not intact:
        raise DamagedCheckpointError(
            f"{file} is damaged: it does not match its checksum. {RESTORE}"
        )
    return whole["body"], whole["checksum"]


def _compact(item: dict[str, Any]) -> dict[str, Any]:
    """A large job has many chunks, and as text they take a tenth of the memory."""
    if isinstance(item.get("dtype"), str) and "chunks" in item:
        item["chunks"] = json.dumps(item["chunks"], separators=(",", ":"))
    return item


def chunks_of(stored: dict[str, Any]) -> list[Chunk]:
    """Those of one of the tensors of a manifest that was `read`."""
    chunks = list(map(Chunk._make, json.loads(stored["chunks"])))
    if sum(math.prod(chunk.sizes) for chunk in chunks) != math.prod(stored["shape"]):
        raise DamagedCheckpointError(f"{NAME} has a tensor that its chunks do not fill. {RESTORE}")
    return chunks
