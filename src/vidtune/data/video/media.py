"""Where a video's bytes are: in a file, or in memory."""

import io
import stat
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO


class UnusableVideo(Exception):
    """A file cannot be read as video. The message is the reason, worded to follow the file's name."""


@dataclass(frozen=True, eq=False)
class Blob:
    """A file that came out of a shard."""

    name: str
    data: bytes = field(default=b"", repr=False)

    def __str__(self) -> str:
        return self.name


Media = Path | Blob


def open_media(media: Media) -> BinaryIO:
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
