"""Many tensors as safetensors files in diffusers' layout, written and read in bounded memory."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from vidtune.errors import UserError
from vidtune.utils.files import read_json

# A shard is held in memory until it is written.
SHARD_BYTES = 2**29


class StoredTensors(Mapping[str, torch.Tensor]):
    """Reads a tensor when it is asked for."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._files: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in files:
            try:
                with safe_open(path, "pt") as file:
                    shapes = {key: tuple(file.get_slice(key).get_shape()) for key in file.offset_keys()}
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged or cut off ({error}). Download or copy it again.") from error
            self.shapes |= shapes
            self._files |= dict.fromkeys(shapes, path)

    def __getitem__(self, name: str) -> torch.Tensor:
        # Opened for each tensor: the pages of a mapped file count as this process's memory until it is closed.
        with safe_open(self._files[name], "pt") as file:
            return file.get_tensor(name).clone()

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def shard_files(folder: Path, stem: str) -> list[Path]:
    index = folder / f"{stem}.safetensors.index.json"
    if not index.is_file():
        return [folder / f"{stem}.safetensors"]
    return [folder / Path(file).name for file in sorted(set(read_json(index).get("weight_map", {}).values()))]


def read_shards(folder: Path, stem: str) -> StoredTensors:
    return StoredTensors(shard_files(folder, stem))


def write_shards(
    folder: Path, stem: str, tensors: Iterable[tuple[str, torch.Tensor]], limit: int = SHARD_BYTES
) -> None:
    """`stem.safetensors`, or numbered shards and their index if the tensors pass `limit` bytes."""
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    total = size = 0

    def flush() -> None:
        save_tensors(held, folder / f"{stem}.{len(shards)}")
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and size + tensor.nbytes > limit:
            flush()
            size = 0
        held[name] = tensor.cpu()
        size, total = size + tensor.nbytes, total + tensor.nbytes
    flush()
    places: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"{stem}-{number + 1:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else f"{stem}.safetensors"
        (folder / f"{stem}.{number}").rename(folder / file)
        places |= dict.fromkeys(names, file)
    if len(shards) > 1:
        index = {"metadata": {"total_size": total}, "weight_map": places}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(index, indent=2))


def save_tensors(tensors: Mapping[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    try:
        save_file({name: t.contiguous() for name, t in tensors.items()}, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise UserError(f"{path.parent} could not be written: {error}. Check its disk's free space.") from error
    # safetensors makes its files private, whatever the umask; a folder's mode shows what the umask allows.
    path.chmod(path.parent.stat().st_mode & 0o666)
