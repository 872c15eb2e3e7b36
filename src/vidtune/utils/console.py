"""What each rank is doing, for the message that explains a failure."""

import contextlib
import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from time import monotonic
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Table

_console = Console(markup=False, emoji=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0")
_LOG_EVERY_SECONDS = 15


def say(text: str = "") -> None:
    # Soft wrapping keeps paths and code whole for copying.
    _console.print(text.encode(errors="backslashreplace").decode(), soft_wrap=True)


def warn(text: str) -> None:
    say(f"Warning: {text}")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    grid = Table(*header, box=None, padding=(0, 0, 0, 2))
    for column in grid.columns:
        column.overflow = "fold"
    for row in rows:
        grid.add_row(*map(str, row))
    _console.print(grid)


class Progress:
    """A bar with the time left on a terminal, and a line now and then in a log."""

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self._bar = progress.Progress(
            progress.TextColumn(title, markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=_console,
            # A step can take minutes, and the default window of 30 s would then never give an estimate.
            speed_estimate_period=1800,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(title, total=total, completed=done, note="")
        self._live = _console.is_terminal and total > 0
        self._logged = monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._live:
            self._bar.stop()

    def advance(self, note: str = "") -> None:
        self._bar.update(self._task, advance=1, note=note)
        task = self._bar.tasks[0]
        if not self._live and (task.finished or monotonic() - self._logged > _LOG_EVERY_SECONDS):
            self._logged = monotonic()
            left = f"{task.time_remaining:.0f} s left" if task.time_remaining else ""
            say("  ".join(filter(None, (f"{task.description} {task.completed}/{task.total}", note, left))))


class Activity:
    """What this rank is doing. It is kept in a file too, since a rank that is killed has no last words."""

    def __init__(self) -> None:
        self.text = ""
        self._file: int | None = None

    def keep_in(self, folder: Path, rank: int) -> None:
        self._file = os.open(folder / f"activity-{rank}", os.O_WRONLY | os.O_CREAT, 0o600)

    def note(self, text: str) -> None:
        """`text` goes after "while"."""
        if text != self.text and self._file is not None:
            with contextlib.suppress(OSError):
                os.pwrite(self._file, f"{text}\n".encode(), 0)
        self.text = text


activity = Activity()


def last_activity(folder: Path, rank: int) -> str:
    path = folder / f"activity-{rank}"
    return path.read_bytes().partition(b"\n")[0].decode(errors="replace") if path.exists() else ""
