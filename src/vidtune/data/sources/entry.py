"""What a source returns, which is a `Listing` of `DatasetEntry`, and the helpers that all sources share."""

import math
import os
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, overload

from vidtune.data.sources.own_output import own_names
from vidtune.data.video import Crop, Media


@dataclass(frozen=True)
class Span:
    """A range of a video as its dataset gives it.

    It is compared with the file when that is probed. A file that is as long as its range was already cut from a longer
    video, so all of it is used.

    Attributes:
        start: Where the clip begins, counted from the file's first frame.
        end: Where it ends, which is excluded, or None for the end of the file.
        unit: What both count. Frames are the file's own, counted from 0. None means that the dataset does not say,
            and then the range is used only if one of the two units fits the file.
    """

    start: float
    end: float | None
    unit: Literal["seconds", "frames"] | None = "seconds"


@dataclass(frozen=True)
class DatasetEntry:
    """A clip as its dataset lists it. Its file has not been opened, and may be missing or damaged.

    Attributes:
        path: A video, a still image or a folder of frames.
        captions: Its alternative captions. `()` means that it has none, which is reported, and `("",)` that it was
            given an empty one on purpose.
        metadata: Its row in the manifest, or the content of its .json file.
        problem: Why it is unusable, if the source can already tell. It is worded to follow the clip's name.
        absent: Whether the dataset itself leaves it out, as `Listing.absent` explains. That is no sign of damage.
        span: The part of the file that is the clip, or None for the whole file.
        crop: The part of the picture that is the clip, or None for the whole picture.
        crop_reference: The width and height of the picture in which `crop` was measured, if not the file's own.
        repeats: How many times it is drawn in an epoch. It may be a fraction.
        split: The side of the held-out split on which the dataset itself puts it, or None to let `data.holdout` decide.
        group: A name that it shares with its near-duplicates, which all stay on one side of the held-out split.
        inputs: The files of each named input that it has, such as `control`. Only images can be several.
    """

    path: Media
    captions: tuple[str, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None
    absent: bool = False
    span: Span | None = None
    crop: Crop | None = None
    repeats: float = 1
    split: Literal["train", "held_out"] | None = None
    group: str | None = None
    crop_reference: tuple[int, int] | None = None
    inputs: Mapping[str, tuple[Media, ...]] = field(default_factory=dict)

    @property
    def name(self) -> str:
        """What to call the clip in a message: its path, and its range if it has one."""
        if self.span is None:
            return str(self.path)
        end = "end" if self.span.end is None else f"{self.span.end:.10g}"
        unit = {"seconds": " s", "frames": " frames", None: ""}[self.span.unit]
        return f"{self.path} [{self.span.start:.10g}-{end}{unit}]"


@dataclass(frozen=True)
class Listing:
    """The clips of a dataset of files.

    Attributes:
        layout: A few words for messages, on where the dataset is and how it was understood.
        entries: The clips, in a fixed order.
        absent: The rows that the dataset itself leaves out: those whose videos were never downloaded, and those of
            its test split. They are not in `entries`.
        notices: Warnings about what was left out or guessed, for the caller to print.
        manifest: The file that lists the clips, if there is one.
        unused_columns: The columns of its manifest that the source made no use of. Each is given as its key in an
            entry's `metadata`, with its name as it is written.
        repeats: The `repeats` of each entry, or None if all are 1.
        held_out: The indices of the entries whose `split` is "held_out".

    The last two let a run start without building every entry. A source must give them only with `LazyEntries`.
    """

    layout: str
    entries: Sequence[DatasetEntry]
    absent: Sequence[DatasetEntry] = ()
    notices: Sequence[str] = ()
    manifest: str | None = None
    unused_columns: Mapping[str, str] = field(default_factory=dict)
    repeats: Sequence[float] | None = None
    held_out: Sequence[int] = ()

    def __post_init__(self) -> None:
        if isinstance(self.entries, LazyEntries):
            return
        repeats = [entry.repeats for entry in self.entries]
        held_out = [index for index, entry in enumerate(self.entries) if entry.split == "held_out"]
        object.__setattr__(self, "repeats", repeats if any(count != 1 for count in repeats) else None)
        object.__setattr__(self, "held_out", held_out)

    def unused_columns_notice(self, metadata_keys: Sequence[str]) -> list[str]:
        """Return one notice of the columns that neither the source nor the model reads, or none if there are none."""
        names = [name for key, name in self.unused_columns.items() if key not in metadata_keys]
        if not names:
            return []
        columns = f"the column {names[0]} is" if len(names) == 1 else f"the columns {', '.join(names)} are"
        return [f"{self.manifest or self.layout}: {columns} not used."]


class LazyEntries(Sequence[DatasetEntry]):
    """A sequence that calls `make(index)` on each access, so that a run pays only for the entries that it draws."""

    def __init__(self, count: int, make: Callable[[int], DatasetEntry]) -> None:
        self._indices = range(count)
        self._make = make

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


def captions_in(cell: object) -> tuple[str, ...]:
    """Return the captions in a manifest's cell, which holds none, one or a list. Blank ones are dropped."""
    captions = []
    for value in cell if isinstance(cell, list) else [cell]:
        if not isinstance(value, str | int | float):
            continue
        if isinstance(value, float) and math.isnan(value):  # NaN is an empty cell.
            continue
        if caption := str(value).replace("\r\n", "\n").replace("\0", "").strip():
            captions.append(caption)
    return tuple(captions)


def walk(root: Path, own_output: list[Path] | None = None) -> Iterator[tuple[Path, list[str]]]:
    """Yield each folder under `root` with the names of its files, in sorted order.

    Links are followed, but no folder is visited twice. Hidden files and folders are left out. So is what vidtune
    itself wrote, whose paths are appended to `own_output`.
    """
    visited = set()
    for folder, children, files in os.walk(root, followlinks=True):
        real_path = os.path.realpath(folder)
        if real_path in visited:
            children.clear()
            continue
        visited.add(real_path)
        own = own_names(Path(folder), [*children, *files])
        if own_output is not None:
            own_output += [Path(folder, name) for name in sorted(own)]
        children[:] = sorted(name for name in set(children) - own if not name.startswith(".") and name != "__MACOSX")
        yield Path(folder), sorted(name for name in files if not name.startswith(".") and name not in own)


def fold_name(name: str) -> str:
    """Normalize a file name for comparison. Windows ignores case, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", name).casefold()
