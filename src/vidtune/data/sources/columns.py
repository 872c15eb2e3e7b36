"""Works out which columns of a manifest hold the paths and the captions, and refuses where a guess could be wrong."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import is_url
from vidtune.data.sources.cells import all_captions_in, name_in
from vidtune.data.sources.tables import (
    CAPTION_COLUMNS,
    MEDIA_COLUMNS,
    NotAManifest,
    Table,
    find_column,
    find_columns,
    hub_media_columns,
    is_media_name,
    normalize_column,
    require_column,
)
from vidtune.data.video import MEDIA_SUFFIXES, VIDEO_SUFFIXES
from vidtune.errors import UserError

# These may hold words, but are never taken for captions.
_NON_CAPTION_COLUMNS = ("type", "id", "split", "url", "duration", "resolution")
_CAPTION_HINT = re.compile("caption|prompt|text|desc")
_ABOUT_CAPTIONS = re.compile(
    r"negative|captioner|context|^(has|is)_|(^|_)(id|url|path|file|model|source|type|lang|language|status|version)$"
)
# Chinese and Japanese have no spaces, so each of their characters counts as a word.
_WORD = re.compile(r"[\u3040-\u9fff]|(?<!\S)[^\W\d_]+")
# Columns of named inputs, which never hold the clips or the captions.
_CONDITION_COLUMN = re.compile(r"control|reference|vace|mask|input_image|end_image")
# Columns of other files that come with a clip. One of them holds the paths only if no other column names a file.
_COMPANION_COLUMN = re.compile(r"(^|_)(ref|source|src|original|raw|face|background|object|depth|pose|preview)(_|$)")
# Beside a `video_id`, one of these may name the clip, while the id names the longer video that it was cut from.
_CLIP_NAME_COLUMN = re.compile(r"index|idx|id|key|(clip|scene|segment|shot)(_?(id|name|index|idx))?|.*(path|file)")


def is_named_by_id(table: Table, config: DataConfig) -> bool:
    """Return whether each row's file is named after its `videoid`, as WebVid's and Panda-70M's are."""
    columns = table.columns
    if find_column(columns, "videoid") is None or find_columns(columns, MEDIA_COLUMNS):
        return False
    if not config.conventions or config.source == "webvid" or is_webvid(columns):
        return True
    return not _columns_of_files(table, VIDEO_SUFFIXES) and not _clip_name_columns(table)


def is_webvid(columns: Sequence[str]) -> bool:
    """Return whether a table has the columns that only WebVid has."""
    return bool(find_columns(columns, ("page_dir", "contentUrl")))


def path_columns(table: Table, config: DataConfig, manifest: Path) -> list[int]:
    """Return the columns of paths, in order of preference. Each row takes the first of them that it fills.

    Raises `NotAManifest` if there is none.
    """
    columns = table.columns
    if config.path_column:
        return [require_column(columns, "path_column", config.path_column, manifest)]
    named = find_columns(columns, MEDIA_COLUMNS)
    named = named or [index for index in hub_media_columns(columns) if not _is_condition(columns[index])]
    if config.conventions:
        named = _confirmed(table, named, manifest) if named else _columns_by_content(table, config, manifest)
    if not named:
        raise NotAManifest(
            f"{manifest} has no column of paths. Its columns are: {', '.join(columns)[:300]}.\n"
            "Name one with data.path_column, or add a header row such as video,caption."
        )
    return named


def caption_column(table: Table, taken: Collection[int], config: DataConfig, manifest: Path) -> int | None:
    """Return the column of captions, if there is one. A guess is never one of the `taken` columns."""
    columns = table.columns
    if config.caption_column:
        return require_column(columns, "caption_column", config.caption_column, manifest)
    known = find_columns(columns, CAPTION_COLUMNS)
    if known and not config.conventions:
        return known[0]
    of_words = columns_of_words(table, taken, config)
    hinted = [index for index in of_words if _CAPTION_HINT.search(normalize_column(columns[index]))]
    if known:
        rivals = [index for index in of_words if index != known[0] and _is_rival(table, index, known[0])]
        if rivals:
            raise _which_column(table, [known[0], *rivals], "captions", "caption_column", manifest)
        return known[0]
    if len(hinted) > 1 and config.conventions:
        raise _which_column(table, hinted, "captions", "caption_column", manifest)
    # The Hugging Face layout fixes no name for it, so a column of words is taken if it is the only likely one.
    likely = hinted or of_words
    return likely[0] if len(likely) == 1 else None


def columns_of_words(table: Table, taken: Collection[int], config: DataConfig) -> list[int]:
    """Return the columns that could hold captions, apart from those that are `taken`."""
    found = []
    for index, name in enumerate(map(normalize_column, table.columns)):
        if not table.columns[index] or index in taken or name in _NON_CAPTION_COLUMNS or _is_condition(name):
            continue
        cells = table.sample(index) if config.conventions else table.cells(index)
        if not any(isinstance(cell, str | list) and re.search(r"[^\W\d]", str(cell)) for cell in cells):
            continue
        if not config.conventions or not (_ABOUT_CAPTIONS.search(name) or _holds(table, index, MEDIA_SUFFIXES)):
            found.append(index)
    return found


def refuse_twins(table: Table, used: Collection[int], manifest: Path) -> None:
    """Raise `UserError` if another column has the name of one that is used."""
    normalized = [normalize_column(name) for name in table.columns]
    for index in used:
        if normalized.count(normalized[index]) > 1:
            raise UserError(f"{manifest} has two columns named {table.columns[index]}. Rename or remove one.")


def _is_rival(table: Table, other: int, usual: int) -> bool:
    """Return whether a column may hold the captions in place of the one that has a usual name.

    A captioner's output often keeps the instruction that it was given, in `prompt`, beside what it answered.
    """
    name, usual_name = normalize_column(table.columns[other]), normalize_column(table.columns[usual])
    if "caption" in name and not usual_name.startswith("cap"):
        return True
    texts, usual_texts = ({all_captions_in(cell) for cell in table.sample(index)} for index in (other, usual))
    sentences = sum(len(_WORD.findall(" ".join(captions))) >= 3 for captions in texts)
    is_prose = _CAPTION_HINT.search(name) or 2 * sentences >= len(texts)
    # The usual column says the same of every clip, or nothing, while the other tells them apart.
    return bool(is_prose) and len(usual_texts) <= 1 and len(texts) > len(usual_texts)


def _confirmed(table: Table, named: list[int], manifest: Path) -> list[int]:
    """Return the columns that have the usual names of paths, unless another one is as likely to hold the clips."""
    first = next((index for index in named if table.sample(index)), named[0])
    has_videos = _holds(table, first, VIDEO_SUFFIXES)
    for index in _columns_of_files(table, VIDEO_SUFFIXES):
        name = normalize_column(table.columns[index])
        is_rival = re.search("clip|segment", name) if has_videos else not _COMPANION_COLUMN.search(name)
        if index != first and is_rival and any(row[first] and row[index] for row in table.sample_rows):
            raise _which_column(table, [first, index], "clips", "path_column", manifest)
    return named


def _columns_by_content(table: Table, config: DataConfig, manifest: Path) -> list[int]:
    """Return the column whose cells name the clips, in a table that has none of the usual names."""
    if any(map(is_media_name, table.columns)):
        return []  # There is no header, and the first clip must not be taken for one.
    video_id = find_column(table.columns, "videoid")
    found = _columns_of_files(table, VIDEO_SUFFIXES)
    # A folder's metadata.json may be about anything, and may name a thumbnail.
    if not found and video_id is None and config.source != "folder":
        found = _columns_of_files(table, MEDIA_SUFFIXES)
    found = [index for index in found if not _COMPANION_COLUMN.search(normalize_column(table.columns[index]))] or found
    if len(found) > 1:
        raise _which_column(table, found, "clips", "path_column", manifest)
    if found or video_id is None:
        return found
    if others := _clip_name_columns(table):
        names = " or ".join(table.columns[index] for index in [*others, video_id])
        raise UserError(
            f"{manifest} does not say whether its files are named after {names}. "
            f"Its columns are: {', '.join(table.columns)[:300]}.\n"
            "Name the column of files with data.path_column, and that of captions with data.caption_column."
        )
    return [video_id]


def _which_column(table: Table, indices: Sequence[int], what: str, key: str, manifest: Path) -> UserError:
    names = [table.columns[index] for index in indices]
    return UserError(
        f"{manifest} could have its {what} in {' or '.join(names)}. Choose one, as in data.{key}={names[-1]}."
    )


def _columns_of_files(table: Table, suffixes: Collection[str]) -> list[int]:
    candidates = (index for index, name in enumerate(table.columns) if not _is_condition(name))
    return [index for index in candidates if _holds(table, index, suffixes)]


def _clip_name_columns(table: Table) -> list[int]:
    names = enumerate(map(normalize_column, table.columns))
    return [index for index, name in names if _CLIP_NAME_COLUMN.fullmatch(name) and not _is_condition(name)]


def _holds(table: Table, column: int, suffixes: Collection[str]) -> bool:
    """Return whether at least half of a column's filled cells name local files with one of these suffixes."""
    names = [name_in(cell).lower() for cell in table.sample(column)]
    endings = tuple(suffixes)
    return 2 * sum(name.endswith(endings) and not is_url(name) for name in names) >= len(names) > 0


def _is_condition(name: str) -> bool:
    return bool(_CONDITION_COLUMN.search(normalize_column(name)))
