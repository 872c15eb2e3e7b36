"""Rebuilds the weights in a checkpoint of `torch.distributed.checkpoint`, which FSDP trainers write.

The file `.metadata` says where each chunk of each tensor is in the ranks' `.distcp` files. torch's own reader loads it
with plain `pickle.load`, which runs whatever it names, so it is loaded here with inert placeholders.
"""

import io
import math
import pickle
import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vidtune.errors import UserError
from vidtune.loading.weight_files.base import LazyTensor, Shape, WeightFile, damaged, join_names, read_bytes

_METADATA = ".metadata"
# Matches up to the key that a trainer keeps its optimizer under, as in `app.optim.state.proj.weight.exp_avg`.
_OPTIMIZER = re.compile(r"([^.]+\.)*?(optim|optims|optimizer|optimizers)(_[^.]*)?(?=\.)")


class _Record:
    """Stands for any class or function in a pickle. It only keeps what it was given."""

    name = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state


class _RecordingUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Record]:
        return type("Record", (_Record,), {"name": name})


class _Chunk(NamedTuple):
    """A box within a tensor, and the bytes of a file to which `torch.save` wrote it."""

    corner: Shape
    shape: Shape
    path: Path
    offset: int
    length: int


def is_shard_folder(path: Path) -> bool:
    """Return whether `path` is a folder with any of the files of such a checkpoint."""
    return path.is_dir() and (any(path.glob(_METADATA)) or any(path.glob("[!.]*.distcp")))


def is_rank_file(path: Path) -> bool:
    """Return whether `path` is a file of such a checkpoint, which is of no use without the rest of its folder."""
    return path.suffix == ".distcp" or path.name == _METADATA


def open_distcp(folder: Path) -> WeightFile:
    """List the tensors other than the optimizer's. The keys that a trainer nested them under are their prefix."""
    metadata = folder / _METADATA
    if not metadata.is_file():
        raise UserError(
            f"{folder} has no {_METADATA}, which says what its shards hold. The file is hidden, so `cp *` leaves it "
            "behind. If the trainer never wrote it, the save did not finish, and you need an earlier checkpoint."
        )
    try:
        with metadata.open("rb") as file:
            tensors, chunks, passed_over = _list_tensors(folder, _RecordingUnpickler(file).load().state)
    except UserError:
        raise
    except Exception as error:  # A damaged pickle can fail with any exception.
        raise damaged(metadata, repr(error)) from error
    files = _require_files(folder, chunks)
    notes = [f"These entries of {folder} are not used: {join_names(passed_over)}."] if passed_over else []
    return WeightFile.of(folder, tensors, [metadata, *files], partial=True, notes=notes)


def _list_tensors(folder: Path, metadata: dict[str, Any]) -> tuple[dict[str, LazyTensor], list[_Chunk], list[str]]:
    """Return the model's tensors, all their chunks, and the names of the other entries."""
    places = {
        (index.state["fqn"], _size(index.state["offset"])): place.state
        for index, place in metadata["storage_data"].items()
        if index.state.get("offset")
    }
    tensors = {}
    all_chunks = []
    passed_over = set()
    for name, entry in metadata["state_dict_metadata"].items():
        optimizer = _OPTIMIZER.match(name)
        if optimizer or entry.name != "TensorStorageMetadata":
            passed_over.add(optimizer[0] if optimizer else name)
            continue
        shape, dtype = _size(entry.state["size"]), _dtype(entry.state["properties"])
        boxes = [(_size(chunk.state["offsets"]), _size(chunk.state["sizes"])) for chunk in entry.state["chunks"]]
        chunks = [_chunk(folder, corner, box, places[name, corner]) for corner, box in boxes if math.prod(box)]
        if sum(math.prod(chunk.shape) for chunk in chunks) != math.prod(shape):
            raise ValueError(f"the chunks of {name} do not add up to it")
        tensors[name] = LazyTensor(shape, dtype, partial(_read, chunks, shape, dtype))
        all_chunks += chunks
    return tensors, all_chunks, sorted(passed_over)


def _size(record: _Record) -> Shape:
    """Return the numbers in a placeholder for `torch.Size`."""
    return tuple(int(size) for size in record.arguments[0])


def _dtype(properties: _Record) -> torch.dtype:
    # The state is a dictionary in older versions of torch.
    record = properties.state["dtype"] if isinstance(properties.state, dict) else properties.state[0]
    dtype = vars(torch).get(record.name)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{record.name} is not a dtype")
    return dtype


def _chunk(folder: Path, corner: Shape, shape: Shape, place: dict[str, Any]) -> _Chunk:
    relative = Path(place["relative_path"])
    if relative.is_absolute() or ".." in relative.parts:
        raise UserError(f"{folder / _METADATA} points to {relative}, which is outside its folder. It was not read.")
    if place.get("transform_descriptors"):
        raise UserError(
            f"{folder} is compressed or encrypted ({join_names(place['transform_descriptors'])}). "
            "Save the whole model with the trainer that wrote it."
        )
    return _Chunk(corner, shape, folder / relative, int(place["offset"]), int(place["length"]))


def _require_files(folder: Path, chunks: list[_Chunk]) -> list[Path]:
    """Return the files that the chunks are in, after checking that each is there and long enough."""
    ends: dict[Path, int] = {}
    for chunk in chunks:
        ends[chunk.path] = max(ends.get(chunk.path, 0), chunk.offset + chunk.length)
    files = sorted(ends)
    if missing := [path.name for path in files if not path.is_file()]:
        raise UserError(
            f"{folder} lacks {join_names(missing)}. The first number in such a name is the rank that wrote it. "
            "If the job ran on several machines, copy the files from all of them into this folder."
        )
    for path in files:
        if path.stat().st_size < ends[path]:
            raise damaged(path, f"it ends before byte {ends[path]:,}")
    return files


def _read(chunks: list[_Chunk], shape: Shape, dtype: torch.dtype) -> torch.Tensor:
    whole = torch.empty(shape, dtype=dtype)
    for chunk in chunks:
        saved = io.BytesIO(read_bytes(chunk.path, chunk.offset, chunk.length).numpy().data)
        box = tuple(slice(start, start + size) for start, size in zip(chunk.corner, chunk.shape, strict=True))
        try:
            values = torch.load(saved, map_location="cpu", weights_only=True)
        except Exception as error:  # torch's own message is not passed on, because it advises `weights_only=False`.
            raise damaged(chunk.path, f"there is no tensor at byte {chunk.offset:,}") from error
        if not isinstance(values, torch.Tensor) or values.shape != chunk.shape:
            raise damaged(chunk.path, f"the tensor at byte {chunk.offset:,} is not the one that {_METADATA} lists")
        whole[box] = values.detach()
    return whole
