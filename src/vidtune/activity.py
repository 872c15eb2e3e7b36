"""What each rank is doing, for the message that explains a failure."""

import contextlib
import os
from pathlib import Path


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
