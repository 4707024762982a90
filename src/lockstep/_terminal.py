"""What the commands that read files share: a progress bar, and safe names."""

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn


class Bar:
    """Shows on a terminal how many bytes have been read. Call it with their total, in a `with`."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        columns = BarColumn(), DownloadColumn(), TimeRemainingColumn()
        self._progress = Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        )
        self._task = self._progress.add_task("")

    def __call__(self, total: int) -> Progress:
        self._progress.update(self._task, total=total)
        return self._progress

    def advance(self, nbytes: int) -> None:
        self._progress.advance(self._task, nbytes)


def shown(name: object) -> str:
    """A name from a file must not be able to steer the terminal."""
    return str(name) if str(name).isprintable() else repr(str(name))
