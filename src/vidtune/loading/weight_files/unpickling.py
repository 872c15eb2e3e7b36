"""Loads a file that `torch.save` wrote, without running its code and without reading its tensors.

A pickle names the classes and functions that rebuild its objects. `torch.load(weights_only=True)` allows only tensors
and plain containers, and so refuses most trainers' checkpoints. Here every other name stands for an inert placeholder,
so the file loads and nothing that it names is imported or called.
"""

import struct
import threading
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import torch

from vidtune.errors import UserError
from vidtune.loading.weight_files.base import LazyTensor, damaged, join_names, read_bytes
from vidtune.loading.weight_files.recognition import recognize
from vidtune.utils.torch_compat import saved_storage_offset

# torch's list of allowed names is shared by the whole process.
_ALLOWED_NAMES_LOCK = threading.Lock()
# A zip entry's header ends with the lengths of the name and of the extra field, which come between it and the data.
_ZIP_ENTRY_HEADER = struct.Struct("<26xHH")
_SAVE_AGAIN = "If you trust it, save its state dict as safetensors with the program that wrote it."


class _Placeholder:
    """Stands for any class or function in a pickle. It accepts anything and does nothing."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


class _DictPlaceholder:
    """Stands for a class such as `defaultdict`, because torch's unpickler puts items only into the built-in dicts."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


class _ListPlaceholder:
    """Stands for a class such as `deque`, because torch's unpickler appends only to a list."""

    def __new__(cls, *arguments: object) -> Any:
        return []


class SavedObject:
    """What a file holds, with placeholders for its other objects and with its tensors on the meta device.

    Attributes:
        path: The file.
        value: The object that was saved. `lazy` makes any tensor in it readable.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        recognize(path)  # This explains a file that is missing, empty or a Git LFS pointer.
        try:
            # Given a path and not a file, `torch.load` would choose the format by the suffix.
            with path.open("rb") as file:
                self._entry_sizes = _list_entries(path, file)
                self.value = _load(path, file)
        except zipfile.BadZipFile as error:
            raise damaged(path, "the list of contents at its end is missing or wrong") from error
        except (struct.error, ValueError, NotImplementedError, OSError) as error:
            raise damaged(path, error) from error

    def lazy(self, name: str, tensor: torch.Tensor) -> LazyTensor:
        """Return a reader for a tensor of `value`, or for a view of one. `name` is for messages."""
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise UserError(f"{self.path} holds {name} as a sharded, quantized or sparse tensor. {_SAVE_AGAIN}")
        start = saved_storage_offset(tensor)
        if start is None:
            raise UserError(f"{self.path} has no values for {name}, which was on the meta device when it was saved.")
        if self._entry_sizes.get(start) != tensor.untyped_storage().nbytes():
            raise _repacked(self.path)
        offset = start + int(tensor.storage_offset()) * tensor.itemsize
        shape = tuple(tensor.shape)
        return LazyTensor(shape, tensor.dtype, partial(_read, self.path, offset, tensor.dtype, shape, tensor.stride()))


def _list_entries(path: Path, file: BinaryIO) -> dict[int, int]:
    """Check that this zip archive is one from `torch.save`, and return each entry's size by its data's position."""
    with zipfile.ZipFile(file) as archive:
        entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
        if "constants.pkl" in entries:
            raise UserError(f"{path} is a TorchScript archive, which is a program. {_SAVE_AGAIN}")
        if "data.pkl" not in entries:
            raise UserError(f"{path} is a zip archive, and not a PyTorch file. Unzip it, and give a file from it.")
        if any(
            entry.compress_type != zipfile.ZIP_STORED for name, entry in entries.items() if name.startswith("data/")
        ):
            raise _repacked(path)
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise UserError(f"{path} was saved on a big-endian machine. {_SAVE_AGAIN}")
    sizes = {}
    for entry in entries.values():
        file.seek(entry.header_offset)
        lengths = _ZIP_ENTRY_HEADER.unpack(file.read(_ZIP_ENTRY_HEADER.size))
        sizes[entry.header_offset + _ZIP_ENTRY_HEADER.size + sum(lengths)] = entry.file_size
    return sizes


def _load(path: Path, file: BinaryIO) -> Any:
    names: list[str] = []
    try:
        with _ALLOWED_NAMES_LOCK:
            file.seek(0)
            names = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(file))  # This only scans.
            file.seek(0)
            with torch.serialization.safe_globals([(_placeholder_for(name), name) for name in names]):
                return torch.load(file, map_location="meta", weights_only=True)
    # A pickle is a program for a stack machine, so one that is damaged or unusual can fail with any exception. torch's
    # own message is not passed on, because it advises `weights_only=False`.
    except Exception as error:
        cause = f"it needs {join_names(names)}" if names else "it is damaged, or uses a pickle protocol other than 2"
        raise UserError(f"{path} cannot be loaded safely, because {cause}. Nothing was run. {_SAVE_AGAIN}") from error


def _placeholder_for(name: str) -> type:
    if name.lower().endswith("dict"):
        return _DictPlaceholder
    return _ListPlaceholder if name == "collections.deque" else _Placeholder


def _read(path: Path, offset: int, dtype: torch.dtype, shape: tuple[int, ...], stride: tuple[int, ...]) -> torch.Tensor:
    """Read only the part of a storage that one tensor spans. A trainer may keep a whole model in one storage."""
    if 0 in shape:
        return torch.empty(shape, dtype=dtype)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
    return read_bytes(path, offset, span * dtype.itemsize).view(dtype).as_strided(shape, stride).contiguous()


def _repacked(path: Path) -> UserError:
    return UserError(
        f"{path} is not laid out as PyTorch writes a file, so it is damaged or was unzipped and zipped again. "
        "Download it again, or save it again with `torch.save(torch.load(OLD, weights_only=True), NEW)`."
    )
