"""The two places where a video can be, on disk or in memory, and the error for one that cannot be read."""

import io
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple


class UnusableVideo(Exception):
    """Raised when a file cannot be read as video. Its message is worded to follow the file's name: "it is empty"."""


@dataclass(frozen=True, eq=False)
class Blob:
    """A file that is held in memory, such as a member of a tar shard. It prints as its name, like a path."""

    name: str
    data: bytes = field(default=b"", repr=False)

    def __str__(self) -> str:
        return self.name


Media = Path | Blob


class Crop(NamedTuple):
    """A rectangle of a picture as it is displayed, in pixels from its top left corner."""

    x: int
    y: int
    width: int
    height: int


def open_media(media: Media) -> BinaryIO:
    """Open a file or a `Blob` for reading. Raises `UnusableVideo` if it is missing, empty or not a regular file."""
    if isinstance(media, Blob):
        if not media.data:
            raise UnusableVideo("it is empty")
        return io.BytesIO(media.data)
    try:
        status = media.stat()
        if not stat.S_ISREG(status.st_mode):  # Opening a named pipe would block for ever.
            raise UnusableVideo("it is not a regular file")
        if not status.st_size:
            raise UnusableVideo("it is empty")
        return media.open("rb")
    except FileNotFoundError as error:
        raise UnusableVideo("it does not exist") from error
    except OSError as error:
        raise UnusableVideo(f"it cannot be read ({error.strerror})") from error
