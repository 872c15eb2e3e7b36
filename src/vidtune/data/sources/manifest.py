"""Datasets that a file lists: tables, and CogVideoX's line-paired text files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vidtune.config.schema import DataConfig
from vidtune.data.sources.entry import DatasetEntry, Lazy, Listing, Locator, captions_in
from vidtune.data.sources.tables import Roles, plain, read_table
from vidtune.data.sources.text import Decoder
from vidtune.errors import UserError

TABLES = (".csv", ".tsv", ".jsonl", ".json", ".parquet")
_VIDEO_LISTS = ("videos.txt", "video.txt")
_PROMPT_LISTS = ("prompts.txt", "prompt.txt", "captions.txt", "caption.txt")
_USUAL_NAMES = (*(f"metadata{suffix}" for suffix in TABLES), "captions.json")


def find_manifest(folder: Path, any_name: bool) -> Path | None:
    """The manifest that trainers keep in a dataset's folder, or in its train/ split."""
    for place in filter(Path.is_dir, (folder, folder / "train")):
        files = _files(place)
        found = [files[name] for name in _USUAL_NAMES if name in files]
        if any(name in files for name in _PROMPT_LISTS):
            found += [files[name] for name in _VIDEO_LISTS if name in files]
        if any_name and not found:
            found = [path for path in files.values() if path.suffix.lower() in TABLES]
        if len(found) > 1:
            names = ", ".join(path.name for path in found[:5])
            raise UserError(f"{place} holds several manifests ({names}). Choose one: data=manifest data.path=FILE.")
        if found:
            return found[0]
    return None


def read_manifest(path: Path, config: DataConfig, decoder: Decoder) -> Listing:
    if config.caption_suffix:
        raise UserError(f"data.caption_suffix has no effect, since the captions come from {path}. Remove it.")
    locator = Locator(Path(config.root or path.parent), moved=config.root is not None)
    if path.name.lower() in (*_VIDEO_LISTS, *_PROMPT_LISTS):
        refuse_columns(config, f"{path} has no columns", "path_column", "caption_column")
        return _paired_lists(path.parent, locator, decoder)
    table = read_table(path, config, decoder)
    if not table.rows:
        raise UserError(f"{path} lists no clips. It needs a header such as video,caption and a row for each clip.")
    roles, keys = Roles.of(table.columns, table.rows, config, path), list(map(plain, table.columns))

    def entry(index: int) -> DatasetEntry:
        row = table.rows[index]
        captions = () if roles.caption is None else captions_in(row[roles.caption])
        if not (name := _first_filled(row, roles.media)):
            return DatasetEntry(Path(f"{path}, clip {index + 1}"), captions, problem="its row names no file")
        media, problem = locator.find(name)
        metadata = {key: cell for key, cell in zip(keys, row, strict=True) if cell not in (None, "")}
        return DatasetEntry(media, captions, metadata, problem)

    paths = " or ".join(table.columns[index] for index in roles.media)
    captions = "no captions" if roles.caption is None else f"captions in {table.columns[roles.caption]}"
    notices = [f"{path}: the column {table.columns[index]} is not used." for index in roles.unused]
    if roles.caption is None and len(table.columns) > len(roles.media) + len(roles.unused):
        notices.append(f"{path}: set data.caption_column if one of {', '.join(table.columns)} holds captions.")
    return Listing(f"{path} (paths in {paths}, {captions})", Lazy(len(table.rows), entry), notices=notices)


def refuse_columns(config: DataConfig, reason: str, *keys: str) -> None:
    for key in keys:
        if (value := getattr(config, key)) is not None:
            raise UserError(f"data.{key}={value} has no effect: {reason}. Remove it.")


def _first_filled(row: Sequence[Any], columns: list[int]) -> str | None:
    return next((row[index].strip() for index in columns if isinstance(row[index], str) and row[index].strip()), None)


def _files(folder: Path) -> dict[str, Path]:
    return {path.name.lower(): path for path in sorted(folder.iterdir()) if not path.name.startswith(".")}


def _paired_lists(folder: Path, locator: Locator, decoder: Decoder) -> Listing:
    files = _files(folder)
    videos, prompts = (next(filter(None, map(files.get, names)), None) for names in (_VIDEO_LISTS, _PROMPT_LISTS))
    if videos is None or prompts is None:
        raise UserError(f"{folder} needs both videos.txt and prompts.txt, with a line in each for every clip.")
    names, captions = ([line.strip() for line in decoder.read(path).split("\n")] for path in (videos, prompts))
    names, captions = list(filter(None, names)), list(filter(None, captions))
    if len(names) != len(captions) or not names:
        raise UserError(
            f"{videos} has {len(names)} lines and {prompts.name} has {len(captions)}, blank ones aside.\n"
            "They are paired by line, so give every video exactly one line of caption."
        )

    def entry(index: int) -> DatasetEntry:
        media, problem = locator.find(names[index].strip('"'))  # Windows' "Copy as path" adds quotes.
        return DatasetEntry(media, (captions[index],), problem=problem)

    unused = [files["images.txt"]] if "images.txt" in files else []
    notices = [f"{path} is not used: image-to-video models are given each window's first frame." for path in unused]
    return Listing(f"{videos} and {prompts.name}", Lazy(len(names), entry), notices=notices)
