"""What is kept on disk between runs: encoded tensors, and the hashes and measurements of files.

Every file is written atomically and carries a checksum, so jobs can share a cache without a lock, and a damaged file
counts as missing.
"""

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

# Each version has a folder of its own, so a cache is never migrated.
FORMAT_VERSION = 1
# The name of the extra tensor that holds an entry's checksum.
_CHECKSUM = "crc32"


class Cache:
    """Precomputed latents, text embeddings and conditions, as one safetensors file for each stage and key."""

    def __init__(self, root: Path) -> None:
        self.folder = root / f"v{FORMAT_VERSION}"

    def path(self, stage: str, key: str) -> Path:
        """Return the path of an entry, whether or not it exists."""
        return self.folder / stage / key[:2] / f"{key}.safetensors"

    def read(self, stage: str, key: str) -> Tensors | None:
        """Return an entry's tensors, or None if it is absent or damaged."""
        try:
            return unpack(self.path(stage, key).read_bytes())
        except FileNotFoundError:
            return None

    def write(self, stage: str, key: str, tensors: Tensors) -> None:
        """Store CPU tensors as an entry, replacing any that has the same key."""
        with atomic(self.path(stage, key)) as temporary:
            temporary.write_bytes(pack(tensors))


def pack(tensors: Tensors) -> bytes:
    """Serialize CPU tensors as a safetensors file with a checksum. The cache and encoded shards both store these."""
    return safetensors.torch.save(tensors | {_CHECKSUM: torch.tensor(_checksum(tensors))})


def unpack(data: bytes) -> Tensors | None:
    """Return the tensors that `pack` serialized, or None if `data` is damaged."""
    try:
        tensors = safetensors.torch.load(data)
    except SafetensorError:
        return None
    stored = tensors.pop(_CHECKSUM, None)
    if stored is None or stored.tolist() != _checksum(tensors):
        return None
    return tensors


def _checksum(tensors: Tensors) -> int:
    total = 0
    for name, tensor in sorted(tensors.items()):
        total = zlib.crc32(f"{name}{tensor.dtype}{list(tensor.shape)}".encode(), total)
        total = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, total)
    return total


class Memo:
    """Memoizes small results on disk, so that a later run need not hash and probe the same files again.

    Each result is a JSON file under `folder`. If `folder` is None, nothing is kept and everything is computed.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder

    def get_or_compute(self, key: str, compute: Callable[[], Any]) -> Any:
        """Return the value stored under `key`, or else store and return `compute()`, which must be a JSON value."""
        if self._folder is None:
            return compute()
        path = self._folder / key[:2] / f"{key}.json"
        try:
            checksum, value = json.loads(path.read_bytes())
            if checksum == stable_hash(key, value):
                return value
        except (OSError, ValueError, TypeError):
            pass  # The file is absent or damaged.
        value = compute()
        write_text(path, json.dumps([stable_hash(key, value), value]))
        return value

    def digest(self, media: Media) -> str:
        """Return a hash of the content of a file, a folder of frames or a `Blob`.

        A file whose hash is remembered is read again only if its `version_of` has changed.
        """
        if isinstance(media, Blob):
            return hashlib.sha256(media.data).hexdigest()
        if media.is_dir():
            files = frame_files(media)
            return self.get_or_compute(
                stable_hash(*map(version_of, files)), lambda: stable_hash(*map(_hash_file, files))
            )
        return self.get_or_compute(version_of(media), lambda: _hash_file(media))


def stable_hash(*parts: object) -> str:
    """Hash JSON values to 40 hexadecimal digits, which are the same in every process and on every machine."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:40]


def version_of(path: Path) -> str:
    """Return a key that changes whenever a file is modified, replaced or moved, without reading the file."""
    # The change time cannot be set back, so this also notices a replacement that kept the size and the date.
    stat = path.stat()
    return stable_hash(str(path.resolve()), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


def _hash_file(path: Path) -> str:
    # Reading a pipe or a device might never end. `video.probe` then gives the reason why it is unusable.
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
