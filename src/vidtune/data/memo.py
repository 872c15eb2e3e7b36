"""Remembers what is costly to learn about a file: the hash of its content, and what probing it found."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from vidtune.data.video import Blob, Media, frame_files
from vidtune.files import write_text


def key_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


class Memo:
    """Keeps its notes in `folder`, or nowhere if that is None."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def recall(self, key: str, compute: Callable[[], Any]) -> Any:
        if self._folder is None:
            return compute()
        path = self._folder / key[:2] / f"{key}.json"
        try:
            stored_key, value = json.loads(path.read_bytes())
            if stored_key == key_of(key, value):
                return value
        except (OSError, ValueError, TypeError):
            pass
        value = compute()
        write_text(path, json.dumps([key_of(key, value), value]))
        return value

    def digest(self, media: Media) -> str:
        if isinstance(media, Blob):
            return hashlib.sha256(media.data).hexdigest()
        if media.is_dir():
            files = frame_files(media)
            return self.recall(key_of(*map(version_of, files)), lambda: key_of(*map(_hash, files)))
        return self.recall(version_of(media), lambda: _hash(media))


def version_of(path: Path) -> str:
    # The change time cannot be set back, so this also notices a replacement that kept the size and the date.
    stat = path.stat()
    return key_of(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _hash(path: Path) -> str:
    # Reading a pipe or a device might never end. Its reader gives the reason why it is of no use.
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
