"""Gives each listed clip the files of its named inputs, such as a control video or a mask.

An input comes from where `data.inputs` says, or else from a column of its name, or else from a folder of its name. An
empty cell is a choice, so its clip trains without an optional input. A file that is absent from a folder may be an
accident, so its clip is skipped.
"""

import dataclasses
import functools
import itertools
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from vidtune.config.schema import DataConfig
from vidtune.config.text_values import shell_override
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing, fold_name
from vidtune.data.sources.folder import read_folder
from vidtune.data.sources.input_columns import InputColumns
from vidtune.data.sources.input_folders import InputFolders, Tree
from vidtune.data.sources.input_names import advice_on, input_called, resembles
from vidtune.data.video import UnusableVideo, frame_files
from vidtune.errors import UserError
from vidtune.utils.text import Decoder

if TYPE_CHECKING:  # It needs torch, which listing a folder does not.
    from vidtune.types import Input

# What a dataset has is judged by this many clips, spread over it. More are searched before anything is refused.
_CLIPS_SAMPLED = 64
_CLIPS_SEARCHED = 20_000


@dataclass(frozen=True)
class InputSearch:
    """Which inputs to look for in one dataset.

    Attributes:
        config: The dataset's settings.
        takes: The inputs that the model takes, the loss mask among them. If there are none, nothing is looked for.
        hints: For an input that the model does not take, a sentence on how it would.
        guesses_folders: Whether a folder counts because of its name alone.
        fallbacks: The inputs that a clip may lack although others in its folder have them, each with the file that
            stands in for it, if there is one.
    """

    config: DataConfig
    takes: "Mapping[str, Input]" = field(default_factory=dict)
    hints: Mapping[str, str] = field(default_factory=dict)
    guesses_folders: bool = True
    fallbacks: Mapping[str, Path | None] = field(default_factory=dict)

    def list_folder(self, root: Path, decoder: Decoder, only: Set[str] | None = None) -> Listing:
        """Do what `read_folder` does, but list the files of inputs with their clips, and not as clips."""
        if not self.takes:
            return read_folder(root, self.config, decoder, only)
        finder = _Finder(self, root, in_manifest=False)
        return finder.attach(read_folder(root, self.config, decoder, only, finder.holds))

    def attach(self, listing: Listing, manifest: Path) -> Listing:
        """Return the listing of a manifest with the files of each clip's inputs."""
        if not self.takes:
            return listing
        return _Finder(self, Path(self.config.root or manifest.parent), in_manifest=True).attach(listing)


class _Finder:
    """Finds the inputs of the clips in one folder or manifest."""

    def __init__(self, search: InputSearch, root: Path, in_manifest: bool) -> None:
        self._search, self._config, self._takes = search, search.config, search.takes
        self._tree = Tree(root, self._config)
        self._in_manifest = in_manifest
        self._is_holdout = self._config.path == self._config.holdout_path
        self._given = {name: label for name, label in self._config.inputs.items() if label and name in self._takes}
        if self._is_holdout and self._config.source == "folder":
            # A folder that is given by its path is the training set's, whose clips may have the same names.
            self._given = {name: Path(label).name for name, label in self._given.items()}
        self._columns: dict[str, list[str]] = {}
        self._folders = dict(self._folders_to_search())

    def holds(self, path: Path) -> bool:
        """Return whether a file or a folder of frames is an input, and so no clip."""
        return any(folders.holds(path) for folders in self._folders.values())

    def attach(self, listing: Listing) -> Listing:
        """Return `listing` with the inputs in its entries and its layout, and with notices of those not used."""
        count = len(listing.entries)
        sample = listing.entries[:: -(-count // _CLIPS_SAMPLED) or 1]
        clips = _clips_of(sample)
        table = InputColumns(listing, self._config, sample)
        self._columns = {name: keys for name in self._takes if (keys := self._columns_of(name, table))}
        places = {name: "/".join(map(table.name_of, keys)) for name, keys in self._columns.items()}
        used = {key for keys in self._columns.values() for key in keys}
        in_columns = table.sampled_files(used)
        for name, folders in list(self._folders.items()):
            found = {file for clip in clips for file in folders.files(clip)}
            # A manifest may list the files in masks/ as clips or as loss masks. Then they are not also `mask`.
            is_listed = found & in_columns or any(map(folders.holds, clips))
            if name in self._columns or (is_listed and name not in self._given):
                del self._folders[name]
                continue
            # Beside a dataset that is called cats, a folder of masks may as well belong to another.
            folders.looks_above = name in self._given or bool(found)
            is_needed = name in self._given or self._takes[name].required
            others = itertools.islice(listing.entries, _CLIPS_SEARCHED if is_needed else 0)
            searched = itertools.chain(clips, (clip for entry in others for clip in _clips_of([entry])))
            if place := next(filter(None, map(folders.place, searched)), None):
                places[name] = place

        unused = {key: name for key, name in listing.unused_columns.items() if key not in used}
        spare = self._spare_folders(clips, table) | self._spare_columns(table, unused)
        notices = [*self._require(places, spare, listing), *self._notices(spare, listing)]

        def make_entry(index: int) -> DatasetEntry:
            return self._with_inputs(listing.entries[index], table)

        layout = listing.layout
        if described := ", ".join(f"{name} in {place}" for name, place in places.items()):
            # The layout of a table ends with a bracket that lists its other columns.
            layout = f"{layout[:-1]}, {described})" if listing.manifest else f"{layout} ({described})"
        return dataclasses.replace(
            listing,
            layout=layout,
            entries=LazyEntries(count, make_entry),
            notices=[*listing.notices, *notices],
            unused_columns={key: name for key, name in unused.items() if name not in spare},
        )

    # Where each input is.

    def _is_guessed(self, name: str) -> bool:
        return self._config.conventions and name not in self._config.inputs

    def _means(self, name: str, label: str) -> bool:
        """Return whether a column or a folder holds an input by its name. Once `data.inputs` names it, it does not."""
        if self._takes[name].kind == "images":
            label = re.sub(r"[-_ ]?\d+$", "", label)
        if input_called(label, self._takes) != name:
            return False
        return not any(_is_same(given, label) for given in self._given.values())

    def _folders_to_search(self) -> Iterator[tuple[str, InputFolders]]:
        paths = {name: self._as_path(label) for name, label in self._given.items() if re.search(r"[/\\]", label)}
        for name, declared in self._takes.items():
            if name in paths:
                yield name, InputFolders(self._tree, declared.kind, paths[name], beside=False)
            elif name in self._given:
                yield name, self._labeled(declared.kind, self._given[name])
            elif self._is_guessed(name) and self._search.guesses_folders:
                # A manifest may list face_mask.mp4 as a clip, with no caption file to tell it from an input.
                means, beside = functools.partial(self._means, name), not self._in_manifest
                # Controls and references are sometimes captioned. Masks are not, unless they are what was filmed.
                yield name, InputFolders(self._tree, declared.kind, means, beside, [*paths.values()], name == "mask")

    def _labeled(self, kind: str, label: str) -> InputFolders:
        return InputFolders(self._tree, kind, functools.partial(_is_same, label), beside=True)

    def _as_path(self, label: str) -> Path:
        root = self._tree.root
        for start in (root, root.parent):
            if (path := Path(os.path.normpath(start / label.replace("\\", "/")))).is_dir():
                return path
        raise UserError(f"data.inputs names {label}, which is not a folder. Give its path from {root}, or in full.")

    def _columns_of(self, name: str, table: InputColumns) -> list[str]:
        if name in self._given:
            return [key] if (key := table.called(self._given[name])) else []
        if not self._is_guessed(name):
            return []
        keys = [key for key in table.unused if self._means(name, key) and table.holds_files(key)]
        if self._takes[name].kind == "images" or not table.overlap(keys):
            return keys
        if name in keys:
            return [name]
        names = list(map(table.name_of, keys))
        raise UserError(
            f"{table.manifest} could have its {name} in {' or '.join(names)}. "
            f"Choose one, as in {shell_override(f'data.inputs.{name}', names[0])}."
        )

    # One clip.

    def _with_inputs(self, entry: DatasetEntry, table: InputColumns) -> DatasetEntry:
        if entry.problem:
            return entry
        inputs = {}
        problem = None
        for name, declared in self._takes.items():
            try:
                files = self._files(name, entry, table)
                if declared.kind == "images":
                    files = [image for file in files for image in _images_at(name, file)]
            except UnusableVideo as error:
                problem = problem or str(error)
            else:
                inputs[name] = tuple(files)
        inputs = {name: files for name, files in inputs.items() if files}
        return dataclasses.replace(entry, inputs=inputs, problem=problem) if inputs or problem else entry

    def _files(self, name: str, entry: DatasetEntry, table: InputColumns) -> list[Path]:
        if name in self._columns:
            return [file for key in self._columns[name] for file in table.files(name, key, entry)]
        folders, clip = self._folders.get(name), Path(str(entry.path))
        if folders and (files := folders.files(clip)):
            return files
        if name in self._search.fallbacks:
            return [fallback] if (fallback := self._search.fallbacks[name]) else []
        if folders and (place := folders.place(clip)):
            reason = f"it has no {name} of its own name in {place}"
            if not self._takes[name].required:
                reason += f". Add one, move the clip to another entry of data.mix, or set data.inputs.{name}=null"
            raise UnusableVideo(reason)
        return []

    # What the user is told.

    def _spare_columns(self, table: InputColumns, unused: Mapping[str, str]) -> dict[str, str]:
        """Return "column" for the name of each unused column that looks like an input."""
        keys = unused if self._config.conventions else ()
        return {unused[key]: "column" for key in keys if resembles(key) and table.holds_files(key)}

    def _spare_folders(self, clips: Sequence[Path], table: InputColumns) -> dict[str, str]:
        """Return "folder" or "ending" for each name under which clips have files that look like an unused input."""
        if not self._config.conventions:
            return {}
        used = {file for folders in self._folders.values() for clip in clips for file in folders.files(clip)}
        used |= table.sampled_files(table.unused)  # A column that names them is used, or gets a notice of its own.
        used.update(clips)
        # A manifest's clips may lie among millions of files, which are not gone through.
        endings = () if self._in_manifest else self._tree.endings_beside(clips)
        labels = dict.fromkeys(endings, "ending") | dict.fromkeys(self._tree.folders_around(clips), "folder")
        spare = {}
        for label in sorted(filter(resembles, labels)):
            folders = self._labeled("images", label)
            owners = {file: clip for clip in clips for file in folders.files(clip)}
            if owners and used.isdisjoint(owners) and not any(map(self._tree.has_own_caption, owners, owners.values())):
                spare[label] = labels[label]
        return spare

    def _require(self, places: Collection[str], spare: Mapping[str, str], listing: Listing) -> Iterator[str]:
        """Refuse a dataset that lacks an input which the model needs or the user has named, or else yield a notice."""
        for name, declared in self._takes.items():
            if name in places:
                continue
            if name in self._given:
                missing = f"{listing.layout} has no column, folder or ending of a file's name called that"
                message = f"data.inputs.{name}={self._given[name]}: {missing}."
                if self._is_holdout and not declared.required:
                    yield f"{message} Its clips are validated on without."
                    continue
                if self._given[name] != self._config.inputs[name]:
                    raise UserError(
                        f"The clips in data.holdout_path need a {name} too, and {self._config.inputs[name]} is taken "
                        f"for that of the training clips.\nPut theirs in {self._tree.root / self._given[name]}."
                    )
                raise UserError(
                    f"{message}\nGive a folder that lies elsewhere by its path, such as ./{self._given[name]}. In an "
                    f"entry of data.mix, inputs:{{{name}:null}} does without it."
                )
            if declared.required:
                example = next((label for label in spare if resembles(label) == name), "COLUMN_OR_FOLDER")
                by_name = f"Put it in a {name}/ folder beside the clips or in a {name} column, or say"
                raise UserError(
                    f"This model needs each clip's {name} ({declared.description.rstrip('.')}), and none was found for "
                    f"{listing.layout}.\n{by_name if self._is_guessed(name) else 'Say'} where it is, as in "
                    f"{shell_override(f'data.inputs.{name}', example)}."
                )

    def _notices(self, spare: Mapping[str, str], listing: Listing) -> Iterator[str]:
        for label, what in spare.items():
            name = resembles(label)
            if name and self._config.inputs.get(name, "") is not None:
                advice = advice_on(name, label, self._takes, self._search.hints)
                yield f"{listing.manifest or self._tree.root}: the {what} {label} is not used. {advice}"


def _clips_of(entries: Sequence[DatasetEntry]) -> list[Path]:
    return [Path(str(entry.path)) for entry in entries if not entry.problem]


def _is_same(given: str, label: str) -> bool:
    """Return whether a column, a folder or an ending has the name that the user gave, in the singular or the plural."""
    return fold_name(given).removesuffix("s") == fold_name(label).removesuffix("s")


def _images_at(name: str, path: Path) -> list[Path]:
    try:
        return frame_files(path) if path.is_dir() else [path]
    except UnusableVideo as error:
        raise UnusableVideo(f"its {name} {path} is a folder with no images") from error
