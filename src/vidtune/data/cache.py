"""Encoded tensors on disk, one safetensors file for each key. Jobs can share it without a lock."""

import hashlib
import json
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from vidtune.data.video import Blob, Media, frame_files
from vidtune.types import Tensors
from vidtune.utils.files import atomic, write_text


def stable_hash(*parts: object) -> str:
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
            if stored_key == stable_hash(key, value):
                return value
        except (OSError, ValueError, TypeError):
            pass
        value = compute()
        write_text(path, json.dumps([stable_hash(key, value), value]))
        return value

    def digest(self, media: Media) -> str:
        if isinstance(media, Blob):
            return hashlib.sha256(media.data).hexdigest()
        if media.is_dir():
            files = frame_files(media)
            return self.recall(stable_hash(*map(version_of, files)), lambda: stable_hash(*map(_hash, files)))
        return self.recall(version_of(media), lambda: _hash(media))


def version_of(path: Path) -> str:
    # The change time cannot be set back, so this also notices a replacement that kept the size and the date.
    stat = path.stat()
    return stable_hash(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _hash(path: Path) -> str:
    # Reading a pipe or a device might never end. Its reader gives the reason why it is of no use.
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


FORMAT_VERSION = 1
_CHECKSUM = "crc32"


class Cache:
    def __init__(self, root: Path) -> None:
        self.folder = root / f"v{FORMAT_VERSION}"

    def path(self, stage: str, key: str) -> Path:
        return self.folder / stage / key[:2] / f"{key}.safetensors"

    def read(self, stage: str, key: str) -> Tensors | None:
        """None if the entry is absent or damaged."""
        try:
            return unpack(self.path(stage, key).read_bytes())
        except FileNotFoundError:
            return None

    def write(self, stage: str, key: str, tensors: Tensors) -> None:
        with atomic(self.path(stage, key)) as draft:
            draft.write_bytes(pack(tensors))


def pack(tensors: Tensors) -> bytes:
    return safetensors.torch.save(tensors | {_CHECKSUM: torch.tensor(_checksum(tensors))})


def unpack(data: bytes) -> Tensors | None:
    """None if `data` is damaged."""
    try:
        tensors = safetensors.torch.load(data)
    except SafetensorError:
        return None
    stored = tensors.pop(_CHECKSUM, None)
    return tensors if stored is not None and stored.tolist() == _checksum(tensors) else None


def _checksum(tensors: Tensors) -> int:
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return total
