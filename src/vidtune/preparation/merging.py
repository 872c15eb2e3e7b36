"""Brings the rows of the manifest up to date with the footage, and keeps what the user has edited in them.

The manifest is the only copy of those edits. They show as differences from what the `State` says was written.
"""

import bisect
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from vidtune.preparation.clips import Clip
from vidtune.preparation.duplicates import connected_groups, similar_pairs
from vidtune.preparation.footage import SourceFile
from vidtune.preparation.manifest import Manifest, Row, clip_name, file_name, flags_of, has_caption, seconds_of
from vidtune.preparation.state import ListedFile, State
from vidtune.utils import console

# Groups whose names begin in another way are the user's.
_GROUP_PREFIX = "copies of "
# Any other column came with the file, or is the user's.
_OWN_COLUMNS = ("video", "start", "end", "caption", "captioner", "crop", "group", "flags", "scores")


def update_manifest(manifest: Manifest, files: Sequence[SourceFile], state: State) -> list[Row]:
    """Add the clips of the new and changed ones among `files`, which have all been analyzed, and return every row."""
    if not manifest.path.exists():
        state.listed.clear()  # Deleting the whole file asks for a fresh one.
    merger = _Merger(manifest, state)
    for file in files:
        merger.add(file)
    if merger.set_aside_missing_files():
        merger.save()  # The state must have these rows before the manifest loses them.
    merger.drop_missing_files()
    merger.group_duplicates()
    merger.save()
    return merger.rows


def is_row_of(row: Row, clip: Clip) -> bool:
    """Return whether a row has a clip's range and crop."""
    return (row.get("start"), row.get("end"), row.get("crop")) == (clip.start, clip.end, clip.crop)


def clip_under(row: Row, clips: Sequence[Clip]) -> Clip:
    """Return the one of a file's clips that holds the middle of a row's range."""
    middle = sum(seconds_of(row)) / 2
    return clips[max(0, bisect.bisect(clips, middle, key=lambda clip: clip.start or 0) - 1)]


class _Merger:
    """The rows of a manifest while they are being updated. It changes `state.listed` to match."""

    def __init__(self, manifest: Manifest, state: State) -> None:
        self._manifest = manifest
        self._state = state
        self._by_file: dict[str, list[Row]] = defaultdict(list)
        self._rows = manifest.read()
        self._dropped: set[int] = set()
        self._clips: dict[str, list[Clip]] = {}
        for row in self._rows:
            self._by_file[file_name(row)].append(row)
            # From here on, a row names a captioner only if its caption is as that model wrote it.
            if not state.is_model_caption(row.get("caption")):
                row.pop("captioner", None)
        # The names of the files that are not where they were, by their signatures, which exact copies share.
        self._gone: dict[str, list[str]] = defaultdict(list)
        for name in self._missing_files():
            self._gone[state.listed[name].signature].append(name)

    @property
    def rows(self) -> list[Row]:
        """The rows in the user's order, followed by the new ones."""
        return [row for row in self._rows if id(row) not in self._dropped]

    def save(self) -> None:
        """Write the manifest and then the state, so that a kill cannot make new rows look as if they were deleted."""
        self._manifest.write(self.rows)
        self._state.save()

    def add(self, file: SourceFile) -> None:
        """Give a new or changed file its rows, or else pass on a change to the caption or columns that came with it."""
        if file.name not in self._state.listed and (old_names := self._gone.get(file.signature)):
            old_name = max(old_names, key=lambda name: _shared_ending(name, file.name))
            old_names.remove(old_name)
            self._rename(old_name, file.name)
        before = self._state.listed.get(file.name)
        now = self._state.listed[file.name] = ListedFile(file.signature, file.caption, file.columns, [])
        if before is None or before.signature != now.signature:
            self._drop(file.name, self._unedited(file.name, before or now))
            for row in self._by_file[file.name] if before else []:
                _set_flag(row, "changed", "Its file was replaced after this row was edited. Check the row.")
            self._add_rows(file)
            return
        for row in _without_ranges_of(before.set_aside, self._by_file[file.name]):
            self._append(row | {"video": file.name})
        for row in self._by_file[file.name]:
            _pass_on_changes(row, before, now)

    def set_aside_missing_files(self) -> bool:
        """Copy the unedited rows of the files that are gone to the state, and return whether there were any.

        A disk may only be unmounted. When its files return, so do their captions, and the deleted rows do not.
        """
        names = []
        for name in self._missing_files():
            listed = self._state.listed[name]
            if rows := self._unedited(name, listed):
                listed.set_aside.extend(_without_ranges_of(rows, listed.set_aside))
                names.append(name)
        if names:
            console.warn(
                f"{len(names)} files are gone, such as {console.printable(names[0])}. Until they return, the manifest "
                "has only those of their rows that you edited."
            )
        return bool(names)

    def drop_missing_files(self) -> None:
        """Drop the unedited rows of the files that are gone, and flag the others."""
        for name in self._missing_files():
            self._drop(name, self._unedited(name, self._state.listed[name]))
        for name, rows in self._by_file.items():
            reason = None if self._exists(name) else "Its file is not there, so training skips it."
            for row in rows:
                _set_flag(row, "missing", reason)

    def group_duplicates(self) -> None:
        """Flag each clip that repeats an earlier one of another file, and put all the rows of such files in a group.

        The group takes whole files, since the clips of one file must also stay on one side of the held-out split.
        """
        rows = self.rows
        hashed = [(row, found) for row in rows if (found := self._perceptual_hash(row))]
        # A file goes by its place in the manifest, so the name of a group stays the same when files are added.
        names = list(dict.fromkeys(map(file_name, rows)))
        places = {name: place for place, name in enumerate(names)}
        originals: dict[int, Row] = {}
        links = set()
        for earlier, later in similar_pairs([found for _, found in hashed]):
            original, copy = hashed[earlier][0], hashed[later][0]
            if file_name(original) != file_name(copy):
                originals.setdefault(id(copy), original)
                links.add((places[file_name(original)], places[file_name(copy)]))
        first_files = connected_groups(links)
        for row in rows:
            repeated = originals.get(id(row))
            _set_flag(row, "duplicate", f"It looks the same as {clip_name(repeated)}." if repeated else None)
            if not _has_own_group(row):
                first = first_files.get(places[file_name(row)])
                if first is None:
                    row.pop("group", None)
                else:
                    row["group"] = _GROUP_PREFIX + names[first]

    def _missing_files(self) -> list[str]:
        return [name for name in self._state.listed if not self._exists(name)]

    def _exists(self, name: str) -> bool:
        return os.path.exists(self._manifest.file_of({"video": name}))  # noqa: PTH110 (pathlib raises for a long name)

    def _clips_of(self, signature: str) -> list[Clip]:
        if signature not in self._clips:
            self._clips[signature] = self._state.clips(signature) or []
        return self._clips[signature]

    def _perceptual_hash(self, row: Row) -> str | None:
        listed = self._state.listed.get(file_name(row))
        clips = self._clips_of(listed.signature) if listed and "missing" not in flags_of(row) else []
        return clip_under(row, clips).perceptual_hash if clips else None

    def _rename(self, old_name: str, name: str) -> None:
        self._state.listed[name] = self._state.listed.pop(old_name)
        for row in self._by_file.pop(old_name, []):
            row["video"] = name
            self._by_file[name].append(row)

    def _unedited(self, name: str, listed: ListedFile) -> list[Row]:
        """Return those rows of a file that hold nothing of the user's."""
        clips = self._clips_of(listed.signature)
        return [
            row
            for row in self._by_file[name]
            if clips and is_row_of(row, clip_under(row, clips)) and not _has_edited_columns(row, listed)
        ]

    def _drop(self, name: str, rows: Sequence[Row]) -> None:
        self._dropped.update(map(id, rows))
        self._by_file[name] = [row for row in self._by_file[name] if id(row) not in self._dropped]

    def _append(self, row: Row) -> None:
        self._rows.append(row)
        self._by_file[file_name(row)].append(row)

    def _add_rows(self, file: SourceFile) -> None:
        """Add a row for each clip of a file that none of its rows overlaps."""
        taken = [seconds_of(row) for row in self._by_file[file.name]]
        for clip in self._clips_of(file.signature):
            columns: Row = {"video": file.name, "start": clip.start, "end": clip.end, "caption": file.caption}
            columns |= {"crop": clip.crop, **file.columns, "flags": dict(clip.flags), "scores": clip.scores}
            row = {key: value for key, value in columns.items() if value is not None}
            start, end = seconds_of(row)
            if not any(start < taken_end and taken_start < end for taken_start, taken_end in taken):
                self._append(row)


def _shared_ending(first: str, second: str) -> int:
    """Return how many parts two paths share, when they are aligned at their ends."""
    pairs = zip(reversed(Path(first).parts), reversed(Path(second).parts), strict=False)
    return sum(ours == theirs for ours, theirs in pairs)


def _without_ranges_of(rows: Sequence[Row], others: Sequence[Row]) -> list[Row]:
    taken = set(map(seconds_of, others))
    return [row for row in rows if seconds_of(row) not in taken]


def _pass_on_changes(row: Row, before: ListedFile, now: ListedFile) -> None:
    """Give a row the caption, the repeats and the split that now come with its file, unless the user has set them."""
    is_replaceable = not _has_edited_caption(row, before) and (now.caption or "captioner" not in row)
    if now.caption != before.caption and is_replaceable:
        row["caption"] = now.caption
        row.pop("captioner", None)
    for key in before.columns | now.columns:
        if row.get(key) == before.columns.get(key):
            if key in now.columns:
                row[key] = now.columns[key]
            else:
                del row[key]


def _has_edited_columns(row: Row, listed: ListedFile) -> bool:
    others = {key: value for key, value in row.items() if key not in _OWN_COLUMNS}
    return _has_edited_caption(row, listed) or _has_own_group(row) or others != listed.columns


def _has_own_group(row: Row) -> bool:
    return not str(row.get("group") or _GROUP_PREFIX).startswith(_GROUP_PREFIX)


def _has_edited_caption(row: Row, listed: ListedFile) -> bool:
    return has_caption(row) and "captioner" not in row and row["caption"] != listed.caption


def _set_flag(row: Row, name: str, reason: str | None) -> None:
    """Give a row a flag, or take it away if `reason` is None."""
    if reason:
        row["flags"] = flags_of(row) | {name: reason}
    else:
        flags_of(row).pop(name, None)
