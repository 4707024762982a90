"""The names in a record's folder. `docs/reference/formats.md` describes the format."""

import re
from pathlib import Path

VARIABLE = "LOCKSTEP_RECORD"
NAME, VERSION = "lockstep record", 1

MODEL = re.compile(r"model-(\d+)(?:-group(\d+))?")
RUN = re.compile(r"run-(\d+)")
START = re.compile(r"start-(\d+)")
RANK = re.compile(r"rank-(\d+)\.jsonl")


def model_folder(number: int, first_rank: int) -> str:
    """Beside tensor or pipeline parallelism, each data-parallel group has a folder of its own."""
    return f"model-{number}" + f"-group{first_rank}" * bool(first_rank)


def rank_file(rank: int) -> str:
    return f"rank-{rank}.jsonl"


def numbered(folder: Path, pattern: re.Pattern[str]) -> list[tuple[int, Path]]:
    """The entries of `folder` that are named by `pattern`, in the order of their numbers."""
    matches = (pattern.fullmatch(path.name) for path in folder.iterdir()) if folder.is_dir() else ()
    return sorted((int(match[1]), folder / match[0]) for match in matches if match)
