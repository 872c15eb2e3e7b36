"""The manifest layout: a table with a row for each clip, or a videos.txt and a prompts.txt that are paired by line."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vidtune.config.schema import DataConfig
from vidtune.data.sources.cells import name_in
from vidtune.data.sources.columns import caption_column, columns_of_words, path_columns, refuse_twins
from vidtune.data.sources.conventions import Conventions, unused_columns
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing, captions_in
from vidtune.data.sources.locator import FileLocator
from vidtune.data.sources.own_output import own_names
from vidtune.data.sources.tables import Table, normalize_column, read_table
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
    locator = FileLocator(path, config)
    if path.name.lower() in (*_VIDEO_LISTS, *_PROMPT_LISTS):
        refuse_keys(config, ("path_column", "caption_column", "range_unit"), f"{path} has no columns")
        return _list_paired_files(path.parent, locator, decoder)
    return _list_table(path, locator, config, decoder)


def refuse_keys(config: DataConfig, keys: Iterable[str], reason: str) -> None:
    """Raise `UserError` if any of these `data` keys is set. `reason` says why the layout would ignore them."""
    for key in keys:
        value = getattr(config, key)
        if value is not None:
            raise UserError(f"data.{key}={value} has no effect: {reason}. Remove it.")


def _list_table(path: Path, locator: FileLocator, config: DataConfig, decoder: Decoder) -> Listing:
    table = read_table(path, config, decoder)
    if not table.rows:
        raise UserError(f"{path} lists no clips. It needs a header such as video,caption and a row for each clip.")
    possible_media = path_columns(table, config, path)
    media = _ever_used(table, possible_media, config)
    conventions = Conventions.detect(table, config, path)
    taken = [*possible_media, *conventions.columns]
    caption = caption_column(table, taken, config, path)
    used = [*media, *conventions.columns, *([] if caption is None else [caption])]
    refuse_twins(table, used, path)
    metadata_keys = [normalize_column(name) for name in table.columns]

    def make_entry(index: int) -> DatasetEntry:
        row = table.rows[index]
        captions = () if caption is None else captions_in(row[caption])
        name = next(filter(None, (_file_name(row, column, config) for column in media)), None)
        if name is None:
            return DatasetEntry(Path(f"{path}, clip {index + 1}"), captions, problem="its row names no file")
        file, problem = locator.find(name)
        metadata = {key: cell for key, cell in zip(metadata_keys, row, strict=True) if cell not in (None, "")}
        return DatasetEntry(file, captions, metadata, problem)

    notices = []
    if caption is None and (of_words := columns_of_words(table, taken, config)):
        names = ", ".join(table.columns[index] for index in of_words)
        notices.append(f"{path}: set data.caption_column if one of {names} holds captions.")
    roles = [
        f"paths in {' or '.join(table.columns[index] for index in media)}",
        "no captions" if caption is None else f"captions in {table.columns[caption]}",
        *conventions.describe(),
    ]
    listing = Listing(
        f"{path} ({', '.join(roles)})",
        LazyEntries(len(table.rows), make_entry),
        notices=notices,
        manifest=str(path),
        unused_columns=unused_columns(table, used),
    )
    return conventions.apply(listing, caption)


def _ever_used(table: Table, media: list[int], config: DataConfig) -> list[int]:
    """Return the columns of paths from which some row takes its file. An `image` beside every `video` is not one."""
    if len(media) == 1:
        return media
    first_filled = {next((index for index in media if _file_name(row, index, config)), None) for row in table.rows}
    return [index for index in media if index in first_filled] or media


def _file_name(row: Sequence[Any], column: int, config: DataConfig) -> str:
    cell = row[column]
    if config.conventions:
        return name_in(cell)
    return cell.strip() if isinstance(cell, str) else ""


def _list_paired_files(folder: Path, locator: FileLocator, decoder: Decoder) -> Listing:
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
