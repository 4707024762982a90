"""Reading a record, a block at a time. It needs neither torch nor the model's code."""

import contextlib
import dataclasses
import itertools
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lockstep._terminal import shown
from lockstep.errors import LockstepError, listed
from lockstep.record import format

Line = dict[str, Any]
Progress = Callable[[int], None]  # Is told of the bytes that have been read.

_parse = json.JSONDecoder().decode
_BLOCK = 1 << 15  # Bytes. Each rank of two records has one in memory.


def raw_lines(file: Path, progress: Progress = lambda _: None) -> Iterator[bytes]:
    """The whole lines. The file is not kept open: there may be more ranks than descriptors."""
    offset = 0
    while True:
        with file.open("rb") as opened:
            opened.seek(offset)
            block = opened.readlines(_BLOCK)
            progress(opened.tell() - offset)
            offset = opened.tell()
        if not (block and block[-1].endswith(b"\n")):  # A kill may have cut the last one short.
            return (yield from block[:-1])
        yield from block


@contextlib.contextmanager
def as_one_error(what: str) -> Iterator[None]:
    """Around the use of lines, any of which may lack a field or hold a wrong one."""
    try:
        yield
    except OSError as error:
        raise LockstepError(f"cannot read {shown(error.filename)}: {error.strerror}.") from None
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise LockstepError(f"{what} has a line that lockstep did not write: {error!r}.") from None


def _lines(file: Path, progress: Progress = lambda _: None) -> Iterator[Line]:
    for number, raw in enumerate(raw_lines(file, progress), 1):
        try:
            line = _parse(raw.decode())
        except (ValueError, RecursionError):
            line = None
        if not isinstance(line, dict) or "type" not in line:
            raise LockstepError(
                f"line {number} of {shown(file)} is damaged. Cut the file off before that line to "
                "read the steps until then."
            )
        yield line


@dataclasses.dataclass(slots=True)
class Step:
    """All that one rank has written about one step."""

    line: Line
    header: Line
    tensors: Line
    optimizers: dict[str, dict[str, list[Any]]] = dataclasses.field(default_factory=dict)
    was_skipped: bool = False  # By one of lockstep's optimizers.
    state_dicts: tuple[str, ...] = ()  # Checksums of the weights in those since its last update.

    @property
    def number(self) -> int:
        return self.line["step"]

    @property
    def rank(self) -> int:
        return self.header["rank"]


class Start:
    """What the processes of one launch have written.

    Attributes:
        files: Those that have a header, in the order of the group.
    """

    def __init__(self, folder: Path, number: int) -> None:
        self.folder, self.number = folder, number
        found = [(_header(file), file) for _, file in format.numbered(folder, format.RANK)]
        whole = sorted(((h, file) for h, file in found if h), key=lambda pair: pair[0]["index"])
        self.headers, self.files = [header for header, _ in whole], [file for _, file in whole]
        header: Line = self.headers[0] if whole else {"size": 1, "first_step": 1, "continues": None}
        self.size, self.first_step = int(header["size"]), int(header["first_step"])
        self.continues = int(header["continues"] or 0)

    @property
    def is_whole(self) -> bool:
        """Whether every rank has a file."""
        return len(self.files) == self.size

    def has_steps(self) -> bool:
        return next(self.steps(), None) is not None

    def steps(
        self, stop: float = math.inf, progress: Progress = lambda _: None
    ) -> Iterator[list[Step]]:
        """Those before `stop` that all ranks have written."""
        streams = [self.steps_of(index, stop, progress) for index in range(len(self.files))]
        for ranks in zip(*streams, strict=False) if self.is_whole else ():
            if any(step.number != ranks[0].number for step in ranks):
                raise LockstepError(
                    f"the files in {shown(self.folder)} do not agree on step {ranks[0].number}. "
                    "Are they from one run, and unedited?"
                )
            yield list(ranks)

    def steps_of(self, index: int, stop: float, progress: Progress) -> Iterator[Step]:
        """Those before `stop` in one of the `files`."""
        header, tensors, step = self.headers[index], Line(), None
        columns: dict[str, dict[str, list[Any]]] = {}
        for line in _lines(self.files[index], progress):
            match line["type"]:
                case "step":
                    if step is not None:
                        yield step
                    if line["step"] >= stop:
                        return
                    step = Step(line, header, tensors)
                case "tensors":
                    tensors = line
                case "update" if step is not None:
                    key = line["optimizer"]
                    step.optimizers[key] = columns[key] = columns.get(key, {}) | line["changed"]
                    step.was_skipped |= line.get("skipped", False)
                    step.state_dicts = ()
                case "state_dict" if step is not None:
                    step.state_dicts += (line["replica"],)
                case "replica" if step is not None and line["step"] == step.number:
                    step.line["weights"] = line["weights"]
        if step is not None:
            yield step


def _header(file: Path) -> Line | None:
    if (header := next(_lines(file), None)) is None:
        return None
    if header.get("format") != format.NAME:
        raise LockstepError(f"{shown(file)} does not begin like a file of a record.")
    if header["version"] > format.VERSION:
        raise LockstepError(
            f"{shown(file)} has version {header['version']} of the format, and this lockstep reads "
            f"up to {format.VERSION}. Upgrade lockstep."
        )
    return header


class Model:
    """One wrapper's starts.

    Attributes:
        lineage: The starts that lead to the last one, each with the step at which the next took
            over. Steps that a start repeats are therefore read from that one.
    """

    def __init__(self, name: str, starts: list[Start]) -> None:
        self.name, self.starts = name, starts
        self.lineage: list[tuple[Start, float]] = []
        earlier = {start.number: start for start in starts}
        start, stop = next((s for s in reversed(starts) if s.has_steps()), None), math.inf
        while start is not None:
            del earlier[start.number]
            self.lineage.insert(0, (start, stop))
            stop = min(stop, start.first_step)
            start = earlier.get(start.continues)

    def steps(self, progress: Progress) -> Iterator[list[Step]]:
        return itertools.chain.from_iterable(s.steps(stop, progress) for s, stop in self.lineage)

    def nbytes(self) -> int:
        return sum(file.stat().st_size for start, _ in self.lineage for file in start.files)


def open_record(path: Path) -> tuple[list[Model], list[str]]:
    """The models that have steps, and notes on what else is there.

    `path` may also be the folder of one model, or of one start.
    """
    if not path.is_dir():
        problem = "is a file. Give the record's folder" if path.exists() else "does not exist"
        raise LockstepError(f"{shown(path)} {problem}.")
    folders = [folder for _, folder in format.numbered(path, format.MODEL)] or [path]
    models = [Model(folder.name, _starts_in(folder)) for folder in folders]
    notes = [
        f"{shown(start.folder)} is left out: only {len(start.files)} of its {start.size} ranks "
        "have a file there. If the hosts share no disk, copy their folders into one."
        for model in models
        for start in model.starts
        if start.files and not start.is_whole
    ]
    if others := [shown(run) for _, run in format.numbered(path, format.RUN)]:
        notes.append(f"Later runs into {shown(path)} have records of their own: {listed(others)}.")
    if not (models := [model for model in models if model.lineage]):
        cure = "A record begins with the first synced backward of a lockstep.DDP, under --record."
        raise LockstepError(f"{shown(path)} holds no recorded step. {' '.join(notes) or cure}")
    return models, notes


def _starts_in(folder: Path) -> list[Start]:
    numbered = format.numbered(folder, format.START) or [(1, folder)]
    return [Start(start, number) for number, start in numbered]
