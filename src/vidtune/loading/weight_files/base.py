"""The one form in which every kind of weight file is read."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vidtune.errors import UserError

Shape = tuple[int, ...]

# A message gives at most this many names from a list.
_NAMES_SHOWN = 6


class LazyTensor(NamedTuple):
    """A tensor that has not been read yet. `read` returns a new copy each time."""

    shape: Shape
    dtype: torch.dtype
    read: Callable[[], torch.Tensor]


@dataclass(frozen=True, eq=False)
class WeightFile(Mapping[str, torch.Tensor]):
    """The tensors of a file, or of a folder of shards, under the names that they are stored with.

    Each tensor is read when it is looked up, and none is kept. It is whole, on the CPU and dequantized, and the caller
    may change it. Several threads may look tensors up at once.

    Attributes:
        path: The file or folder, for messages.
        shapes: The shape of every tensor, by name. Quantization scales and markers are not listed.
        read: Reads the tensor with the given name.
        files: Every file that the tensors are read from, in a fixed order.
        metadata: The text entries of the file's header.
        quantization: The name of the lossy format in which any tensors are stored, such as "scaled fp8", or None.
        partial: Whether this is a trainer's checkpoint, which may leave out the weights that were frozen.
        notes: Sentences for the user, which name anything in the file that is not among its tensors.
        dtypes: The dtype in which every tensor is returned, by name.
    """

    path: Path
    shapes: Mapping[str, Shape]
    read: Callable[[str], torch.Tensor]
    files: list[Path]
    metadata: Mapping[str, str] = field(default_factory=dict)
    quantization: str | None = None
    partial: bool = False
    notes: list[str] = field(default_factory=list)
    dtypes: Mapping[str, torch.dtype] = field(default_factory=dict)

    @classmethod
    def of(cls, path: Path, tensors: Mapping[str, LazyTensor], files: list[Path], **fields: Any) -> "WeightFile":
        """Make one from its tensors. `fields` are the optional attributes."""
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        dtypes = {name: tensor.dtype for name, tensor in tensors.items()}
        return cls(path, shapes, lambda name: tensors[name].read(), files, dtypes=dtypes, **fields)

    def lazy_tensors(self) -> dict[str, LazyTensor]:
        """Return the tensors without reading them, as `of` takes them."""
        return {
            name: LazyTensor(self.shapes[name], self.dtypes[name], functools.partial(self.read, name)) for name in self
        }

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.shapes:
            raise KeyError(name)
        return self.read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


def read_bytes(path: Path, offset: int, length: int) -> torch.Tensor:
    """Read a part of a file into a new uint8 tensor.

    The readers use this in place of a memory map. Mapped pages count as the process's memory, and Linux refuses the
    writable map that torch makes if the file is larger than the machine's memory.
    """
    data = torch.empty(length, dtype=torch.uint8)
    try:
        with path.open("rb") as file:
            file.seek(offset)
            count = file.readinto(data.numpy().data)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if count < length:
        raise damaged(path, f"it ends before byte {offset + length:,}")
    return data


def damaged(path: Path, reason: object) -> UserError:
    """Return the error for a file that starts as its format should, but does not go on that way."""
    return UserError(f"{path} is damaged or cut off ({reason}). Download or copy it again.")


def join_names(names: Iterable[object]) -> str:
    """Join names with commas for a message, and count those past the first few."""
    texts = [str(name) for name in names]
    shown = ", ".join(texts[:_NAMES_SHOWN])
    return f"{shown} and {len(texts) - _NAMES_SHOWN} more" if len(texts) > _NAMES_SHOWN else shown
