"""`lockstep inspect` and `lockstep export`. Neither needs ranks, or the model's code."""

import contextlib
import json
import math
import os
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from rich.filesize import decimal

from lockstep._terminal import Bar, shown
from lockstep._values import dtype_name
from lockstep.checkpoint import directory, history
from lockstep.checkpoint.exporting import Export
from lockstep.checkpoint.storage import Reader
from lockstep.errors import CheckpointError, CheckpointNotFoundError

_LONGEST_VALUE = 60


def inspect(path: Path) -> Iterator[str]:
    """Lines that list a checkpoint. It is verified before the last one."""
    with _opened(path) as (reader, bar):
        contents = reader.manifest
        total = sum(contents["files"].values())
        yield "{}: {}, saved with pp={}, dp={}, tp={}".format(
            shown(reader.path), decimal(total), *contents["grid"]
        )
        for entry, tables in contents["entries"].items():
            if not entry.startswith("."):
                yield f"\n{shown(entry)}: {tables['kind']}"
                yield from _aligned(list(_rows(reader, tables)))
        if not contents.get("finite", True):
            yield "\nSome of its weights are not finite."
        with bar(total):
            reader.verify()
    yield "\nAll checksums match."


def export(path: Path, file: Path, entry: str | None, dtype: str | None) -> str:
    """Write a module's weights as safetensors. Returns a line that says so."""
    wanted = None if dtype is None else vars(torch).get(dtype.removeprefix("torch."))
    if dtype is not None and not (isinstance(wanted, torch.dtype) and wanted.is_floating_point):
        raise CheckpointError(
            f"--dtype takes a floating-point dtype, such as bfloat16, not {dtype!r}."
        )
    file = directory.locate(file)
    with _opened(path) as (reader, bar):
        job = Export(reader, entry, wanted)
        draft = file.with_name(f".{file.name}.{secrets.token_hex(4)}")
        try:
            with bar(sum(reader.manifest["files"].values()) + job.bytes_to_read):
                reader.verify()
                job.write(draft)
            os.replace(draft, file)
        except OSError as error:
            raise CheckpointError(f"cannot write {file}: {error.strerror}.") from None
        finally:
            draft.unlink(missing_ok=True)
    size = decimal(file.stat().st_size)
    return f"wrote {len(job.numbers)} tensors of {job.entry!r} to {shown(file)}, {size}."


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[Reader, Bar]]:
    path, bar = directory.locate(path), Bar()
    try:
        reader = Reader(path, bar.advance)
        with contextlib.closing(reader.files):
            yield reader, bar
    except CheckpointNotFoundError:
        if steps := history.steps_in(path):
            newest = history.path_of(path, steps[0])
            raise CheckpointError(
                f"{path} has several steps. Name one, such as {newest}."
            ) from None
        raise
    except OSError as error:
        raise CheckpointError(f"cannot read {error.filename or path}: {error.strerror}.") from None
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(
            f"{path} has a manifest that lockstep did not write: {error!r}."
        ) from None


def _rows(reader: Reader, tables: dict[str, Any]) -> Iterator[tuple[str, str]]:
    for name, variants in tables["tensors"].items():
        shape, dtype = reader.form(variants[0]["is"])
        size = decimal(math.prod(shape) * dtype.itemsize)
        yield name, f"{dtype_name(dtype)} {list(shape)}, {size}{_variety(variants)}"
    for name, variants in tables["values"].items():
        if not (name in tables["tensors"] or name.startswith("params/")):
            text = json.dumps(variants[0]["is"])
            yield (
                name,
                text[:_LONGEST_VALUE] + "..." * (len(text) > _LONGEST_VALUE) + _variety(variants),
            )


def _variety(variants: list[Any]) -> str:
    return f" (one of {len(variants)} that differ between ranks)" if len(variants) > 1 else ""


def _aligned(rows: list[tuple[str, str]]) -> Iterator[str]:
    width = max((len(shown(name)) for name, _ in rows), default=0)
    return (f"  {shown(name):<{width}}  {text}" for name, text in rows)
