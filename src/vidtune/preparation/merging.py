"""Brings the rows of the manifest up to date with the footage, and keeps what the user has edited in them.

The manifest is the only copy of those edits. They show as differences from what the `State` says was written.
"""

import bisect
import os
from collections import defaultdict
from collections.abc import Sequence

from vidtune.preparation.clips import Clip
from vidtune.preparation.duplicates import connected_groups, similar_pairs
from vidtune.preparation.footage import SourceFile
from vidtune.preparation.manifest import Manifest, Row, clip_name, file_name, flags_of, has_caption, seconds_of
from vidtune.preparation.state import ListedFile, State
from vidtune.utils import console

# Groups whose names begin in another way are the user's.
_GROUP_PREFIX = "copies of "


def update_manifest(manifest: Manifest, files: Sequence[SourceFile], state: State) -> list[Row]:
    """Add the clips of the new and changed ones among `files`, which have all been analyzed, and return every row."""
    if not manifest.path.exists():
        state.listed.clear()  # Deleting the whole file asks for a fresh one.
    merger = _Merger(manifest, state)
    for file in files:
        merger.add(file)
    merger.drop_missing_files()
    merger.group_duplicates()
    # In this order, a kill in between cannot make new rows look as if the user had deleted them.
    manifest.write(merger.rows)
    state.save()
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
        self._gone = {listed.signature: name for name, listed in state.listed.items() if not self._exists(name)}

    @property
    def rows(self) -> list[Row]:
        """The rows in the user's order, followed by the new ones."""
        return [row for row in self._rows if id(row) not in self._dropped]

    def add(self, file: SourceFile) -> None:
        """Give a new or changed file its rows, or else pass on a change to the caption that came with it."""
        if file.name not in self._state.listed and (old_name := self._gone.pop(file.signature, None)):
            self._rename(old_name, file.name)
        before = self._state.listed.get(file.name)
        now = self._state.listed[file.name] = ListedFile(file.signature, file.caption)
        if before is None or before.signature != now.signature:
            kept = self._drop_unedited(file.name, before or now)
            for row in kept if before else []:
                _set_flag(row, "changed", "Its file was replaced after this row was edited. Check the row.")
            self._add_rows(file, kept)
        elif before.caption != now.caption:
            for row in self._by_file[file.name]:
                if not _has_edited_caption(row, before) and (file.caption or "captioner" not in row):
                    row["caption"] = file.caption
                    row.pop("captioner", None)

    def drop_missing_files(self) -> None:
        """Forget the files that are gone. Those of their rows that the user has edited stay, with a flag."""
        gone = [name for name in self._state.listed if not self._exists(name)]
        for name in gone:
            self._drop_unedited(name, self._state.listed.pop(name))
        if gone:
            example = console.printable(gone[0])
            console.warn(f"{len(gone)} files are gone, such as {example}. Only their rows that you edited are kept.")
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
            if str(row.get("group") or _GROUP_PREFIX).startswith(_GROUP_PREFIX):
                first = first_files.get(places[file_name(row)])
                if first is None:
                    row.pop("group", None)
                else:
                    row["group"] = _GROUP_PREFIX + names[first]

    def _exists(self, name: str) -> bool:
        return os.path.exists(self._manifest.file_of({"video": name}))  # noqa: PTH110 (pathlib raises for a long name)

    def _clips_of(self, signature: str) -> list[Clip]:
        if signature not in self._clips:
            self._clips[signature] = self._state.clips(signature) or []
        return self._clips[signature]

    def _perceptual_hash(self, row: Row) -> str | None:
        listed = self._state.listed.get(file_name(row))
        clips = self._clips_of(listed.signature) if listed else []
        return clip_under(row, clips).perceptual_hash if clips else None

    def _rename(self, old_name: str, name: str) -> None:
        self._state.listed[name] = self._state.listed.pop(old_name)
        for row in self._by_file.pop(old_name, []):
            row["video"] = name
            self._by_file[name].append(row)

    def _drop_unedited(self, name: str, listed: ListedFile) -> list[Row]:
        """Drop those rows of a file whose range, crop and caption are as they were written, and return the others."""
        clips = self._clips_of(listed.signature)
        kept = []
        for row in self._by_file[name]:
            if clips and is_row_of(row, clip_under(row, clips)) and not _has_edited_caption(row, listed):
                self._dropped.add(id(row))
            else:
                kept.append(row)
        self._by_file[name] = kept
        return kept

    def _add_rows(self, file: SourceFile, kept: list[Row]) -> None:
        taken = [seconds_of(row) for row in kept]
        for clip in self._clips_of(file.signature):
            columns: Row = {"video": file.name, "start": clip.start, "end": clip.end, "caption": file.caption}
            columns |= {"crop": clip.crop, **file.columns, "flags": dict(clip.flags), "scores": clip.scores}
            row = {key: value for key, value in columns.items() if value is not None}
            start, end = seconds_of(row)
            if not any(start < taken_end and taken_start < end for taken_start, taken_end in taken):
                self._rows.append(row)
                self._by_file[file.name].append(row)


def _has_edited_caption(row: Row, listed: ListedFile) -> bool:
    return has_caption(row) and "captioner" not in row and row["caption"] != listed.caption


def _set_flag(row: Row, name: str, reason: str | None) -> None:
    """Give a row a flag, or take it away if `reason` is None."""
    if reason:
        row["flags"] = flags_of(row) | {name: reason}
    else:
        flags_of(row).pop(name, None)
