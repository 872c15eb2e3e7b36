"""Reads and writes safetensors files in diffusers' layout, without holding all the tensors in memory.

A set of tensors is either `{stem}.safetensors`, or numbered files such as `{stem}-00001-of-00003.safetensors` with
`{stem}.safetensors.index.json`. As in diffusers, these files are called shards. They have nothing to do with ranks.
"""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, TensorSpec, safe_open
from safetensors.torch import save_file

from vidtune.errors import UserError
from vidtune.utils.files import read_json

# A shard is held in memory until it is written.
SHARD_BYTES = 2**29
# The room in a file's header for one tensor's dtype, shape and offsets. A tensor with five dimensions takes about 100.
_HEADER_ENTRY_BYTES = 256


def open_safetensors_file(path: Path) -> Any:
    """Return safetensors' handle on a file, for `read_tensor`."""
    # The default backend maps the whole file, which Linux refuses if it is larger than the machine's memory.
    return safe_open(path, "pt", backend="pread")


def read_tensor(file: Any, name: str) -> torch.Tensor:
    """Read a tensor into memory that torch allocated. safetensors' own is less aligned, and cannot be resized."""
    return file.get_tensor(name).clone()


class StoredTensors(Mapping[str, torch.Tensor]):
    """The tensors in some safetensors files, each read from disk whenever it is looked up.

    Attributes:
        shapes: The shape of every tensor, by name.
    """

    def __init__(self, files: dict[str, Path], shapes: dict[str, tuple[int, ...]]) -> None:
        self._files = files
        self.shapes = shapes

    @classmethod
    def open(cls, paths: Iterable[Path]) -> "StoredTensors":
        """Read the files' headers, so that a damaged file raises a `UserError` before any weight is loaded."""
        files: dict[str, Path] = {}
        shapes: dict[str, tuple[int, ...]] = {}
        for path in paths:
            try:
                with open_safetensors_file(path) as file:
                    for name in file.offset_keys():
                        files[name] = path
                        shapes[name] = tuple(file.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged or cut off ({error}). Download or copy it again.") from error
        return cls(files, shapes)

    def __getitem__(self, name: str) -> torch.Tensor:
        with open_safetensors_file(self._files[name]) as file:
            return read_tensor(file, name)

    def __contains__(self, name: object) -> bool:
        return name in self._files

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


def shard_files(folder: Path, stem: str) -> list[Path]:
    """Return the paths of the shards that the index lists, or of the single file if there is no index."""
    index = folder / index_name(stem)
    if not index.is_file():
        return [folder / f"{stem}.safetensors"]
    file_names = set(read_json(index).get("weight_map", {}).values())
    # Only the last component is used, so that an index cannot point outside its folder.
    return [folder / Path(file_name).name for file_name in sorted(file_names)]


def read_shards(folder: Path, stem: str) -> StoredTensors:
    """Open the tensors that `write_shards` or diffusers wrote under `stem`."""
    return StoredTensors.open(shard_files(folder, stem))


def write_shards(
    folder: Path,
    stem: str,
    tensors: Iterable[tuple[str, torch.Tensor]],
    limit: int = SHARD_BYTES,
    metadata: dict[str, str] | None = None,
) -> None:
    """Write (name, tensor) pairs as one file, or as shards with an index if they take more than `limit` bytes.

    The tensors may be on any device. Only one shard is in host memory at a time, and no tensor is split. Each file's
    header gets `metadata`.
    """
    names_by_shard: list[list[str]] = []
    pending: dict[str, torch.Tensor] = {}
    pending_bytes = 0
    total_bytes = 0

    def flush() -> None:
        # The final name includes the number of shards, which is not known yet.
        save_tensors(pending, folder / f"{stem}.{len(names_by_shard)}", metadata)
        names_by_shard.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and pending_bytes + tensor.nbytes > limit:
            flush()
            pending_bytes = 0
        pending[name] = tensor.cpu()
        pending_bytes += tensor.nbytes
        total_bytes += tensor.nbytes
    flush()

    for number, file_name in enumerate(shard_names(stem, len(names_by_shard))):
        (folder / f"{stem}.{number}").rename(folder / file_name)
    if len(names_by_shard) > 1:
        (folder / index_name(stem)).write_text(shard_index(stem, names_by_shard, total_bytes))


def shard_names(stem: str, count: int) -> list[str]:
    """Return the file names of a set of tensors that takes `count` files."""
    if count == 1:
        return [f"{stem}.safetensors"]
    return [f"{stem}-{number:05d}-of-{count:05d}.safetensors" for number in range(1, count + 1)]


def index_name(stem: str) -> str:
    """Return the file name of the index, which a set of tensors has only if it takes several files."""
    return f"{stem}.safetensors.index.json"


def shard_index(stem: str, names_by_shard: Sequence[Sequence[str]], total_bytes: int) -> str:
    """Return the text of the index, given the names of the tensors in each file."""
    weight_map: dict[str, str] = {}
    for file_name, names in zip(shard_names(stem, len(names_by_shard)), names_by_shard, strict=True):
        weight_map |= dict.fromkeys(names, file_name)
    return json.dumps({"metadata": {"total_size": total_bytes}, "weight_map": weight_map}, indent=2)


def save_tensors(tensors: Mapping[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write one safetensors file. A failure, such as a full disk, raises a `UserError`."""
    contiguous = {name: tensor.contiguous() for name, tensor in tensors.items()}
    try:
        save_file(contiguous, path, {"format": "pt", **(metadata or {})})
    except SafetensorError as error:
        raise UserError(f"{path.parent} could not be written: {error}. Check its disk's free space.") from error
    if metadata:
        _sort_metadata(path)
    # safetensors makes its files private, whatever the umask; a folder's mode shows what the umask allows.
    path.chmod(path.parent.stat().st_mode & 0o666)


def _sort_metadata(path: Path) -> None:
    """Sort a file's metadata in place. safetensors writes it in a random order, so equal files would hash unequally."""
    with path.open("r+b") as file:
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(length))
        header["__metadata__"] = dict(sorted(header["__metadata__"].items()))
        text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
        assert len(text) <= length  # No JSON is more compact than this.
        file.seek(8)
        file.write(text.ljust(length))


def stream_tensors(tensors: Mapping[str, torch.Tensor], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write one safetensors file from a lazy mapping, with only one tensor in memory at a time.

    Each tensor is looked up once, and may be on any device. `save_tensors` cannot do this, because the safetensors
    library takes all tensors at once. A failure, such as a full disk, raises a `UserError`.
    """
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    # The header comes first in the file but is known last. The format lets spaces fill the room that it leaves.
    room = len(json.dumps(header)) + sum(len(json.dumps(name)) + _HEADER_ENTRY_BYTES for name in tensors)
    room += -room % 8
    try:
        with path.open("wb") as file:
            file.seek(8 + room)
            offset = 0
            for name in tensors:
                tensor = tensors[name].detach().cpu().contiguous()
                dtype = str(tensor.dtype).removeprefix("torch.")
                spec = TensorSpec(dtype=dtype, shape=tensor.shape, data_ptr=tensor.data_ptr(), data_len=tensor.nbytes)
                end = offset + tensor.nbytes
                header[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": [offset, end]}
                if tensor.numel():
                    file.write(tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data)
                offset = end
                del tensor  # Otherwise it would still be in memory while the next is made.
            text = json.dumps(header).encode()
            if len(text) > room:
                raise ValueError(f"The header of {path} takes {len(text)} bytes, but only {room} were left for it.")
            file.seek(0)
            file.write(room.to_bytes(8, "little") + text.ljust(room))
    except OSError as error:
        raise UserError(f"{path} could not be written: {error}. Check its disk's free space.") from error
