"""The manifest layout: a table with a row for each clip, or a videos.txt and a prompts.txt that are paired by line."""

import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import is_url
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing, captions_in, fold_name, walk
from vidtune.data.sources.own_output import own_names
from vidtune.data.sources.tables import ColumnRoles, normalize_column, read_table
from vidtune.errors import UserError
from vidtune.utils.console import printable
from vidtune.utils.text import Decoder

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
_USUAL_NAMES = (*(f"metadata{suffix}" for suffix in _TABLE_SUFFIXES), "captions.json")
# The paired lists that CogVideoX's trainers use.
_VIDEO_LISTS = ("videos.txt", "video.txt")
_PROMPT_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")


def find_manifest(folder: Path, any_name: bool) -> Path | None:
    """Return the manifest in a dataset's folder or in its train/ subfolder, or None if there is none.

    The names that other trainers use come first. With `any_name`, any table counts if there is none of those. Raises
    `UserError` if there are several to choose from.
    """
    for place in (folder, folder / "train"):
        if not place.is_dir():
            continue
        files = _files_by_lower_name(place)
        found = [files[name] for name in _USUAL_NAMES if name in files]
        if any(name in files for name in _PROMPT_LISTS):
            found += [files[name] for name in _VIDEO_LISTS if name in files]
        if any_name and not found:
            found = [path for path in files.values() if path.suffix.lower() in _TABLE_SUFFIXES]
        if len(found) > 1:
            names = ", ".join(path.name for path in found[:5])
            raise UserError(
                f"{place} holds several manifests ({printable(names)}). Choose one: data=manifest data.path=FILE."
            )
        if found:
            return found[0]
    return None


def read_manifest(path: Path, config: DataConfig, decoder: Decoder) -> Listing:
    """List the clips in a manifest, in its own order. A clip's file is looked for only when its entry is asked for.

    Raises `NotAManifest` for a table that has no column of paths.
    """
    if config.caption_suffix:
        raise UserError(f"data.caption_suffix has no effect, since the captions come from {path}. Remove it.")
    locator = FileLocator(Path(config.root or path.parent), moved=config.root is not None)
    if path.name.lower() in (*_VIDEO_LISTS, *_PROMPT_LISTS):
        refuse_keys(config, ("path_column", "caption_column"), f"{path} has no columns")
        return _list_paired_files(path.parent, locator, decoder)
    return _list_table(path, locator, config, decoder)


def refuse_keys(config: DataConfig, keys: Iterable[str], reason: str) -> None:
    """Raise `UserError` if any of these `data` keys is set. `reason` says why the layout would ignore them."""
    for key in keys:
        value = getattr(config, key)
        if value is not None:
            raise UserError(f"data.{key}={value} has no effect: {reason}. Remove it.")


def _list_table(path: Path, locator: "FileLocator", config: DataConfig, decoder: Decoder) -> Listing:
    table = read_table(path, config, decoder)
    if not table.rows:
        raise UserError(f"{path} lists no clips. It needs a header such as video,caption and a row for each clip.")
    roles = ColumnRoles.detect(table, config, path)
    metadata_keys = [normalize_column(name) for name in table.columns]

    def make_entry(index: int) -> DatasetEntry:
        row = table.rows[index]
        captions = () if roles.caption is None else captions_in(row[roles.caption])
        name = _first_filled(row, roles.media)
        if name is None:
            return DatasetEntry(Path(f"{path}, clip {index + 1}"), captions, problem="its row names no file")
        media, problem = locator.find(name)
        metadata = {key: cell for key, cell in zip(metadata_keys, row, strict=True) if cell not in (None, "")}
        return DatasetEntry(media, captions, metadata, problem)

    notices = [f"{path}: the column {table.columns[index]} is not used." for index in roles.unused]
    if roles.caption is None and len(table.columns) > len(roles.media) + len(roles.unused):
        notices.append(f"{path}: set data.caption_column if one of {', '.join(table.columns)} holds captions.")
    paths = " or ".join(table.columns[index] for index in roles.media)
    captions = "no captions" if roles.caption is None else f"captions in {table.columns[roles.caption]}"
    layout = f"{path} (paths in {paths}, {captions})"
    return Listing(layout, LazyEntries(len(table.rows), make_entry), notices=notices)


def _first_filled(row: Sequence[Any], columns: list[int]) -> str | None:
    for index in columns:
        cell = row[index]
        if isinstance(cell, str) and cell.strip():
            return cell.strip()
    return None


def _list_paired_files(folder: Path, locator: "FileLocator", decoder: Decoder) -> Listing:
    files = _files_by_lower_name(folder)
    videos = next((files[name] for name in _VIDEO_LISTS if name in files), None)
    prompts = next((files[name] for name in _PROMPT_LISTS if name in files), None)
    if videos is None or prompts is None:
        raise UserError(f"{folder} needs both videos.txt and prompts.txt, with a line in each for every clip.")
    names = _filled_lines(decoder.read(videos))
    captions = _filled_lines(decoder.read(prompts))
    if len(names) != len(captions) or not names:
        raise UserError(
            f"{videos} has {len(names)} lines and {prompts.name} has {len(captions)}, blank ones aside.\n"
            "They are paired by line, so give every video exactly one line of caption."
        )

    def make_entry(index: int) -> DatasetEntry:
        media, problem = locator.find(names[index].strip('"'))  # Windows' "Copy as path" adds quotes.
        return DatasetEntry(media, (captions[index],), problem=problem)

    notices = []
    if "images.txt" in files:
        notices.append(f"{files['images.txt']} is not used: image-to-video models are given each window's first frame.")
    return Listing(f"{videos} and {prompts.name}", LazyEntries(len(names), make_entry), notices=notices)


def _filled_lines(text: str) -> list[str]:
    return [line.strip() for line in text.split("\n") if line.strip()]


def _files_by_lower_name(folder: Path) -> dict[str, Path]:
    paths = [path for path in sorted(folder.iterdir()) if not path.name.startswith(".")]
    own = own_names(folder, [path.name for path in paths])
    return {path.name.lower(): path for path in paths if path.name not in own}


class FileLocator:
    """Finds the file that a manifest's row names, even if the path was written on another system. It is thread-safe.

    A path that does not exist as written is looked for among all the files under `base`, ignoring case.

    Args:
        base: The folder from which relative paths start.
        moved: Whether the user named `base`, in which case absolute paths from another machine are looked for there.
    """

    def __init__(self, base: Path, moved: bool) -> None:
        self._base = base
        self._moved = moved
        self._by_name: dict[str, list[Path]] | None = None
        self._lock = threading.Lock()

    def find(self, text: str) -> tuple[Path, str | None]:
        """Return the path that `text` names, and the reason why it cannot be used or None."""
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
        """Return the files under the base that `given` could mean.

        The file `cats/a.mp4` matches the relative path `a.mp4`, and the absolute path `/old/disk/cats/a.mp4`.
        """
        wanted = [fold_name(part) for part in given.parts]

        def agrees(path: Path) -> bool:
            parts = [fold_name(part) for part in path.relative_to(self._base).parts]
            if is_absolute:
                return wanted[-len(parts) :] == parts
            return parts[-len(wanted) :] == wanted

        return [path for path in self._files_by_name().get(fold_name(given.name), []) if agrees(path)]

    def _files_by_name(self) -> dict[str, list[Path]]:
        """Return every file under the base by its folded name. The folders are walked only once, on first use."""
        with self._lock:
            if self._by_name is None:
                self._by_name = {}
                for folder, files in walk(self._base):
                    for name in files:
                        self._by_name.setdefault(fold_name(name), []).append(folder / name)
            return self._by_name
