"""The one form in which every kind of weight file is read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import torch

Shape = tuple[int, ...]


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
    """

    path: Path
    shapes: Mapping[str, Shape]
    read: Callable[[str], torch.Tensor]
    files: list[Path]
    metadata: Mapping[str, str] = field(default_factory=dict)
    quantization: str | None = None
    partial: bool = False
    notes: list[str] = field(default_factory=list)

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
