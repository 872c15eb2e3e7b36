"""Finds the file that a manifest's row means."""

import os
import threading
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any, overload

from vidtune.config.validate_data import is_url
from vidtune.data.video import Media


@dataclass(frozen=True)
class DatasetEntry:
    path: Media
    # Giving no caption is not the same as giving an empty one.
    captions: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # Why it is unusable, if the source can already tell.
    problem: str | None = None
    # Whether the dataset itself says that it was never downloaded. That is normal, and no sign of damage.
    absent: bool = False


class Lazy(Sequence[DatasetEntry]):
    """Entries that are made when asked for, so that a run pays only for those it draws."""

    def __init__(self, count: int, make: Callable[[int], DatasetEntry]) -> None:
        self._indices, self._make = range(count), make

    def __len__(self) -> int:
        return len(self._indices)

    @overload
    def __getitem__(self, index: int) -> DatasetEntry: ...
    @overload
    def __getitem__(self, index: slice) -> list[DatasetEntry]: ...
    def __getitem__(self, index: int | slice) -> DatasetEntry | list[DatasetEntry]:
        if isinstance(index, slice):
            return [self._make(number) for number in self._indices[index]]
        return self._make(self._indices[index])


@dataclass(frozen=True)
class Listing:
    # How the dataset was understood, in a few words.
    layout: str
    entries: Sequence[DatasetEntry]
    absent: Sequence[DatasetEntry] = ()
    notices: Sequence[str] = ()


def captions_in(value: object) -> tuple[str, ...]:
    """The captions in a manifest's cell: none, one, or a list of them."""
    values = value if isinstance(value, list) else [value]
    texts = (str(one) for one in values if isinstance(one, str | int | float) and one == one)  # NaN is an empty cell.
    return tuple(filter(None, (text.replace("\r\n", "\n").replace("\0", "").strip() for text in texts)))


def walk(root: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its file names, in a fixed order. Links are followed once, and hidden names left out."""
    visited = set()
    for folder, children, files in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in visited:
            children.clear()
            continue
        visited.add(real)
        children[:] = sorted(name for name in children if not name.startswith(".") and name != "__MACOSX")
        yield Path(folder), sorted(name for name in files if not name.startswith("."))


def folded(name: str) -> str:
    """Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()


class Locator:
    def __init__(self, base: Path, moved: bool) -> None:
        """`moved` says that the user named `base`, so absolute paths from another machine are looked for there."""
        self._base, self._moved = base, moved
        self._by_name: dict[str, list[Path]] | None = None
        self._lock = threading.Lock()

    def find(self, text: str) -> tuple[Path, str | None]:
        """The path, and what is wrong with it, if anything."""
        if is_url(text):
            return Path(text), "it is a URL, and nothing is downloaded. List a local file"
        if "\0" in text:
            return Path(text.replace("\0", "")), "its name is not a path"
        given = PurePosixPath(text.replace("\\", "/"))
        path = self._base / os.path.expanduser(given)  # noqa: PTH111 (pathlib raises for an unknown ~name)
        if os.path.exists(path):  # noqa: PTH110 (pathlib raises for an overlong name)
            return path, None
        is_absolute = given.is_absolute() or bool(PureWindowsPath(text).drive)
        matches = self._matches(given, is_absolute) if self._moved or not is_absolute else []
        if len(matches) == 1:
            return matches[0], None
        if matches:
            return path, f"it could be {matches[0]} or {matches[1]}. Put its folder in the manifest"
        return path, "it does not exist. If the paths start from another folder, set data.root"

    def _matches(self, given: PurePosixPath, is_absolute: bool) -> list[Path]:
        """The files under the base whose paths end as `given` does, or as its part below the base might."""
        wanted = [folded(part) for part in given.parts]

        def agrees(path: Path) -> bool:
            parts = [folded(part) for part in path.relative_to(self._base).parts]
            return wanted[-len(parts) :] == parts if is_absolute else parts[-len(wanted) :] == wanted

        return list(filter(agrees, self._index().get(folded(given.name), [])))

    def _index(self) -> dict[str, list[Path]]:
        with self._lock:
            if self._by_name is None:
                self._by_name = {}
                for folder, files in walk(self._base):
                    for name in files:
                        self._by_name.setdefault(folded(name), []).append(folder / name)
            return self._by_name
