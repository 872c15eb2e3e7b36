"""Encoded tensors on disk, one safetensors file for each key. Jobs can share it without a lock."""

import zlib
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError

from vidtune.files import atomic
from vidtune.samples import Tensors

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
