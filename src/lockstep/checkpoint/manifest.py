"""The file that says what a checkpoint holds, and where. docs/checkpoints.md has the format."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from lockstep.errors import CheckpointError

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
    return xxhash.xxh3_64_hexdigest(data)


def render(manifest: Manifest) -> bytes:
    body = json.dumps(manifest, separators=(",", ":"), allow_nan=False).encode()
    head = f'{{"format":"{FORMAT}","version":{VERSION},"checksum":"{checksum(body)}",\n"body":'
    return head.encode() + body + b"}\n"


def read(directory: Path) -> tuple[Manifest, str]:
    """The verified manifest in `directory`, and its checksum."""
    file = directory / NAME
    raw = file.read_bytes()
    try:
        whole = json.loads(raw)
        if whole["format"] == FORMAT and whole["version"] > VERSION:
            raise CheckpointError(
                f"{file} has format version {whole['version']}, which is newer than version "
                f"{VERSION} that this lockstep reads. Upgrade lockstep."
            )
        intact = render(whole["body"]) == raw
    except (ValueError, KeyError, TypeError, RecursionError):
        intact = False
    if not intact:
        raise CheckpointError(f"{file} is damaged: it does not match its checksum. {RESTORE}")
    return whole["body"], whole["checksum"]
