"""What a job tells its user: messages, tables, progress bars, and what each rank was doing when it failed.

Only rank 0 prints. Text is printed as it is, with none of rich's markup, and with control characters escaped.
"""

import contextlib
import os
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from time import monotonic
from types import TracebackType
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column, Table

_console = Console(markup=False, emoji=False, highlight=False, quiet=os.environ.get("RANK", "0") != "0")
_LOG_EVERY_SECONDS = 15
# The characters that a terminal acts on or that break a line, those that reverse the text, and the surrogates that
# stand for the bytes of a badly encoded file name.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(name: object) -> str:
    r"""Return a name or a caption as one line, with each control character written out, as in `\n` or `\x1b`.

    Whatever prints escapes all of these but the newline. So use this for a name from a dataset that goes into a
    message, where a newline could otherwise pass for the start of another message.
    """
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), str(name))


def _printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def say(text: str = "") -> None:
    """Print one or more lines."""
    # Soft wrapping keeps paths and code whole for copying.
    _console.print(_printable_lines(text), soft_wrap=True)


def alert(text: str) -> None:
    """Print to standard error, from any rank. This never raises, since it is used on the way to saving or exiting."""
    with contextlib.suppress(OSError):
        print(_printable_lines(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    """Print `text` after "Warning: "."""
    say(f"Warning: {text}")


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drop the messages that this thread prints meanwhile."""
    with _console.capture():
        yield


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print an indented table without borders. A cell that is too wide is folded rather than cut."""
    grid = Table(*map(printable, header), box=None, padding=(0, 0, 0, 2))
    for column in grid.columns:
        column.overflow = "fold"
    for row in rows:
        grid.add_row(*map(printable, row))
    _console.print(grid)


class Progress:
    """A progress display, used as a context manager, that counts from `done` up to `total`.

    On a terminal it is a bar with the time left. In a log it is a line now and then, and one at the end.
    """

    def __init__(self, title: str, total: int, done: int = 0) -> None:
        self._bar = progress.Progress(
            progress.TextColumn(title, markup=False),
            progress.BarColumn(bar_width=20),
            progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            # On a narrow terminal the note wraps, so that none of its figures is cut off.
            progress.TextColumn("{task.fields[note]}", markup=False, table_column=Column()),
            console=_console,
            # A step can take minutes, and the default window of 30 s would then never give an estimate.
            speed_estimate_period=1800,
            refresh_per_second=2,
        )
        self._task = self._bar.add_task(title, total=total, completed=done, note="")
        self._show_bar = _console.is_terminal and total > 0
        self._last_logged = monotonic()

    def __enter__(self) -> Self:
        if self._show_bar:
            self._bar.start()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._show_bar:
            self._bar.stop()

    def advance(self, note: str = "") -> None:
        """Count one more unit as done, and show `note` beside the count."""
        self._bar.update(self._task, advance=1, note=note)
        if self._show_bar:
            return
        task = self._bar.tasks[0]
        if task.finished or monotonic() - self._last_logged > _LOG_EVERY_SECONDS:
            self._last_logged = monotonic()
            parts = [f"{task.description} {task.completed}/{task.total}"]
            if note:
                parts.append(note)
            if task.time_remaining:
                parts.append(f"{task.time_remaining:.0f} s left")
            say("  ".join(parts))


class Activity:
    """What this rank is doing, for the message that explains a failure. Use the module's one instance, `activity`.

    The text is kept in a file too, so that the launcher can read it after a rank has been killed without warning.
    """

    def __init__(self) -> None:
        self.text = ""
        self._descriptor: int | None = None

    def keep_in(self, folder: Path, rank: int) -> None:
        """Write each later note to this rank's file in `folder`, where `last_activity` finds it."""
        self._descriptor = os.open(_activity_file(folder, rank), os.O_WRONLY | os.O_CREAT, 0o600)

    def note(self, text: str) -> None:
        """Record what the rank is doing now. `text` must read well after the word "while"."""
        if text != self.text and self._descriptor is not None:
            # The file is not truncated, so only its first line counts.
            with contextlib.suppress(OSError):
                os.pwrite(self._descriptor, f"{text}\n".encode(), 0)
        self.text = text


activity = Activity()


def last_activity(folder: Path, rank: int) -> str:
    """Return the last note that a rank wrote to `folder`, or an empty string if it wrote none."""
    path = _activity_file(folder, rank)
    if not path.exists():
        return ""
    first_line = path.read_bytes().partition(b"\n")[0]
    return first_line.decode(errors="replace")


def _activity_file(folder: Path, rank: int) -> Path:
    return folder / f"activity-{rank}"
