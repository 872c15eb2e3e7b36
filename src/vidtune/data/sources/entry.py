"""What a source lists, before any video has been opened."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, overload

from vidtune.data.video import Media


@dataclass(frozen=True)
class Entry:
    path: Media
    # Giving no caption is not the same as giving an empty one.
    captions: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # Why it is unusable, if the source can already tell.
    problem: str | None = None
    # Whether the dataset itself says that it was never downloaded. That is normal, and no sign of damage.
    absent: bool = False


class Lazy(Sequence[Entry]):
    """Entries that are made when asked for, so that a run pays only for those it draws."""

    def __init__(self, count: int, make: Callable[[int], Entry]) -> None:
        self._indices, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> Entry: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entry]: ...
    def __getitem__(self, index: int | slice) -> Entry | list[Entry]:
        if isinstance(index, slice):
            return [self._make(number) for number in self._indices[index]]
        return self._make(self._indices[index])


@dataclass(frozen=True)
class Listing:
    # How the dataset was understood, in a few words.
    layout: str
    entries: Sequence[Entry]
    absent: Sequence[Entry] = ()
    notices: Sequence[str] = ()


def captions_in(value: object) -> tuple[str, ...]:
    """The captions in a manifest's cell: none, one, or a list of them."""
    values = value if isinstance(value, list) else [value]
    texts = (str(one) for one in values if isinstance(one, str | int | float) and one == one)  # NaN is an empty cell.
    return tuple(filter(None, (text.replace("\r\n", "\n").replace("\0", "").strip() for text in texts)))
