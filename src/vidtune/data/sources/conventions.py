"""Applies what a manifest's rows say besides a path: ranges, crops, splits, repeats, groups and lists of captions.

Only the columns that decide the length of an epoch are read for every row. The rest wait until an entry is asked for.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from vidtune.config.schema import DataConfig
from vidtune.data.sources.cells import all_captions_in, is_blank, list_in, name_in, number_in, quoted
from vidtune.data.sources.crops import CropColumns
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing, Span, captions_in
from vidtune.data.sources.ranges import RangeColumns, count_pairs, find_ranges
from vidtune.data.sources.tables import Table, find_column, find_columns, normalize_column
from vidtune.errors import UserError

MAX_REPEATS = 10_000
# `vidtune prepare` writes these for people to read.
_PREPARE_COLUMNS = ("flags", "scores", "captioner")
_SPLIT_COLUMNS = ("split", "data_split", "dataset_split", "split_name", "partition", "subset", "set", "phase")
_REPEAT_COLUMNS = ("repeats", "repeat", "num_repeats", "num_repeat", "n_repeats", "repeat_count")
_GROUP_COLUMNS = ("group", "group_id")

_UNSTATED, _TRAIN, _HELD_OUT, _TEST = range(4)
_SPLIT_NAMES = {
    _TRAIN: r"(train(ing|val)?|trn)([\W_]?set)?",
    _HELD_OUT: r"(val(id|idate|idation)?|dev|eval(uation)?|h[eo]ld[\W_]?out)([\W_]?set)?",
    _TEST: r"test(ing)?([\W_]?set)?",
}


@dataclass(frozen=True)
class Conventions:
    """The columns of a table that say how its clips are used. Each is given by its index, or is None."""

    table: Table
    manifest: Path
    enabled: bool = False
    ranges: Sequence[RangeColumns] = ()
    crops: CropColumns | None = None
    split: int | None = None
    repeats: int | None = None
    group: int | None = None
    notes: Sequence[int] = ()

    @classmethod
    def detect(cls, table: Table, config: DataConfig, manifest: Path) -> Self:
        """Recognize the columns by their names and a sample of their cells. With `data.conventions=false` none is."""
        if not config.conventions:
            return cls(table, manifest)
        columns = table.columns
        notes = find_columns(columns, _PREPARE_COLUMNS) if len(find_columns(columns, ("start", "end"))) == 2 else []
        return cls(
            table,
            manifest,
            enabled=True,
            ranges=find_ranges(table, config, manifest, in_seconds=bool(notes)),
            crops=CropColumns.find(table, manifest),
            # A validation set is used whole, whatever its rows call themselves.
            split=None if config.path == config.holdout_path else _split_column(table),
            repeats=_repeats_column(table),
            group=next(iter(find_columns(columns, _GROUP_COLUMNS)), None),
            notes=notes,
        )

    @property
    def columns(self) -> list[int]:
        """The index of every column that has been recognized."""
        return [*(index for indices in self._roles.values() for index in indices), *self.notes]

    @property
    def _roles(self) -> dict[str, list[int]]:
        single = {"splits": self.split, "repeats": self.repeats, "groups": self.group}
        return {
            "ranges": [index for ranges in self.ranges for index in ranges.columns],
            "crops": [*self.crops.cells, *self.crops.size] if self.crops else [],
            **{role: [] if index is None else [index] for role, index in single.items()},
        }

    def describe(self) -> list[str]:
        """Return a few words on each role that some column has, such as "splits in partition"."""
        names = self.table.columns
        return [f"{role} in {'/'.join(names[i] for i in indices)}" for role, indices in self._roles.items() if indices]

    def apply(self, listing: Listing, caption: int | None) -> Listing:
        """Return `listing`, which has a plain entry for each row of the table, with what the rows say of their clips.

        A row with a list of ranges gives an entry for each. Test rows and rows with 0 repeats move to `absent`.
        """
        if not self.enabled:
            return listing
        if not any(self._roles.values()):
            # Nothing is kept for each row here, since WebVid has ten million.
            entries = LazyEntries(len(listing.entries), lambda row: self._entry(listing, caption, row, 0))
            return dataclasses.replace(listing, entries=entries)

        splits = self._read_column(self.split, self._split_of, np.int8, _UNSTATED)
        repeats = self._read_column(self.repeats, self._repeats_of, np.float64, 1)
        counts = self._read_column(self.ranges[0].pairs if self.ranges else None, count_pairs, np.int32, 1)
        is_kept = (splits != _TEST) & (repeats > 0)
        if not is_kept.any():
            raise UserError(
                f"Every row of {self.manifest} is in the test split or has 0 repeats, so nothing would train.\n"
                "Give the manifest of the training split, or set data.conventions=false."
            )
        rows = np.repeat(np.flatnonzero(is_kept), counts[is_kept])  # The row of each entry.
        left_out = np.flatnonzero(~is_kept)

        def make_entry(index: int) -> DatasetEntry:
            row = int(rows[index])
            entry = self._entry(listing, caption, row, index - int(np.searchsorted(rows, row)))
            split = {_TRAIN: "train", _HELD_OUT: "held_out"}.get(int(splits[row]))
            return dataclasses.replace(entry, repeats=float(repeats[row]), split=split)  # type: ignore[arg-type]

        def make_absent(index: int) -> DatasetEntry:
            if index >= len(left_out):
                return listing.absent[index - len(left_out)]
            row = int(left_out[index])
            reason = "it is in the test split, which never trains" if splits[row] == _TEST else "it has 0 repeats"
            return dataclasses.replace(self._entry(listing, caption, row, 0), problem=reason, absent=True)

        notices = list(listing.notices)
        if tests := np.count_nonzero(splits == _TEST):
            notices.append(f"{self.manifest}: the test split never trains, so {tests} of its rows are left out.")
        if zeros := np.count_nonzero((splits != _TEST) & (repeats == 0)):
            notices.append(f"{self.manifest}: {zeros} of its rows have 0 repeats, and are left out.")
        return dataclasses.replace(
            listing,
            entries=LazyEntries(len(rows), make_entry),
            absent=LazyEntries(len(left_out) + len(listing.absent), make_absent),
            notices=notices,
            repeats=repeats[rows] if (repeats[is_kept] != 1).any() else None,  # type: ignore[arg-type]
            held_out=np.flatnonzero(splits[rows] == _HELD_OUT),  # type: ignore[arg-type]
        )

    def _read_column(self, column: int | None, read: Callable[[Any], Any], dtype: type, default: int) -> np.ndarray:
        count = len(self.table.rows)
        if column is None:
            return np.broadcast_to(np.array(default, dtype), count)
        return np.fromiter(map(read, self.table.cells(column)), dtype, count)

    def _split_of(self, cell: object) -> int:
        split = _split_named(str(cell))
        if split is None:
            raise UserError(
                f"{self.manifest} has the split {quoted(cell)}, which is not train, val or test.\n"
                "Write one of those, rename the column, or set data.conventions=false to train on every row."
            )
        return split

    def _repeats_of(self, cell: object) -> float:
        repeats = _repeats_in(str(cell))
        if repeats is None:
            raise UserError(
                f"{self.manifest} has a row with {quoted(cell)} repeats. Write a number from 0 to {MAX_REPEATS:,}."
            )
        return repeats

    def _entry(self, listing: Listing, caption: int | None, row_index: int, part: int) -> DatasetEntry:
        """Return the entry for one of a row's ranges, which `part` counts from 0."""
        entry, row = listing.entries[row_index], self.table.rows[row_index]
        cell = None if caption is None else row[caption]
        group = None if self.group is None or is_blank(row[self.group]) else name_in(row[self.group]) or None
        entry = dataclasses.replace(entry, captions=all_captions_in(cell), group=group)
        try:
            spans = self._spans(row)
            if spans:
                entry = dataclasses.replace(entry, span=spans[part])
            if len(spans) > 1:
                entry = dataclasses.replace(entry, captions=_captions_of_range(cell, part, len(spans)))
            if self.crops and (crop := self.crops.crop(row)):
                entry = dataclasses.replace(entry, crop=crop, crop_reference=self.crops.reference(row))
        except ValueError as error:
            return dataclasses.replace(entry, problem=entry.problem or str(error))
        return entry

    def _spans(self, row: Sequence[Any]) -> list[Span]:
        return next(filter(None, (ranges.spans(row) for ranges in self.ranges)), [])


def unused_columns(table: Table, used: Iterable[int | None]) -> dict[str, str]:
    """Return the columns that are not among `used`, as `Listing.unused_columns` holds them."""
    taken = set(used)
    return {normalize_column(name): name for index, name in enumerate(table.columns) if name and index not in taken}


def _captions_of_range(cell: object, part: int, ranges: int) -> tuple[str, ...]:
    """Return the caption of one of a row's ranges. A list has one for each range, and a single caption is shared."""
    captions = list_in(cell)
    if captions is None and re.search(r"""\[\s*['"]""", str(cell)):
        raise ValueError(f"its row has {ranges} ranges, and its list of captions {quoted(cell)} cannot be read")
    if not captions:
        return all_captions_in(cell)
    if len(captions) != ranges:
        raise ValueError(f"its row has {ranges} ranges and {len(captions)} captions. Give one for each")
    return captions_in(captions[part])


def _split_column(table: Table) -> int | None:
    """Return the column of splits. The less its name says, the more its cells must."""
    for index in find_columns(table.columns, _SPLIT_COLUMNS):
        cells = list(map(str, table.sample(index)))
        # A `set` may also hold "train station" and "beach".
        if any(_split_named(cell, exactly=True) for cell in cells) or (cells and all(map(_split_named, cells))):
            return index
    if (named := find_column(table.columns, "split")) is not None:
        return named
    for index in range(len(table.columns)):
        splits = {_split_named(str(row[index]), exactly=True) for row in table.sample_rows}
        if None not in splits and _TRAIN in splits and splits & {_HELD_OUT, _TEST}:
            return index
    return None


def _repeats_column(table: Table) -> int | None:
    """Return the column of repeats. A `repeat` that only says yes or no tells whether the clip is a loop or a copy."""
    for index in find_columns(table.columns, _REPEAT_COLUMNS):
        values = {name_in(str(cell)).lower() for cell in table.sample(index)}
        if normalize_column(table.columns[index]) != "repeat" or not values <= {"0", "1", "true", "false", "yes", "no"}:
            return index
    return None


@functools.lru_cache(maxsize=1024)
def _split_named(text: str, exactly: bool = False) -> int | None:
    """Return the split that a cell names. Unless `exactly` is set, more may follow the name, as in `test_unseen`."""
    if is_blank(text):
        return _UNSTATED
    name, ending = name_in(text).lower(), "" if exactly else r"([\W_\d].*)?"
    return next((split for split, names in _SPLIT_NAMES.items() if re.fullmatch(names + ending, name)), None)


@functools.lru_cache(maxsize=1024)
def _repeats_in(text: str) -> float | None:
    try:
        repeats = 1 if is_blank(text) else number_in(text)
    except ValueError:
        return None
    return repeats if 0 <= repeats <= MAX_REPEATS else None
