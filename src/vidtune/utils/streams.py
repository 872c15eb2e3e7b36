"""Standard output and error that never raise, so that a lost terminal or pipe cannot end a job before it has saved."""

import io
import sys
from typing import Any, TextIO

from vidtune.utils.signals import note_closed_pipe


class _ForgivingFile(io.FileIO):
    """A file that drops what it cannot write."""

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except BrokenPipeError:
            note_closed_pipe()
        except OSError:
            # The terminal of a disowned job has closed, or the log's disk is full. Neither is a request to stop.
            pass
        return len(data)


def forgiving_stream(descriptor: int, like: TextIO) -> TextIO:
    """Return a stream that writes to `descriptor` with the encoding of `like`, and does not close it."""
    file = io.BufferedWriter(_ForgivingFile(descriptor, "w", closefd=False))
    return io.TextIOWrapper(file, like.encoding, like.errors, line_buffering=True)


def protect_standard_streams() -> None:
    """Replace `sys.stdout` and `sys.stderr`, which covers what libraries print too. Call it as a process starts.

    A stream that the calling program has already replaced is left alone.
    """
    if sys.stdout is sys.__stdout__ and sys.stdout is not None:
        sys.stdout = forgiving_stream(sys.stdout.fileno(), sys.stdout)
    if sys.stderr is sys.__stderr__ and sys.stderr is not None:
        sys.stderr = forgiving_stream(sys.stderr.fileno(), sys.stderr)
