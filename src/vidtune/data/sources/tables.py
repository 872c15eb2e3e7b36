"""Tells a layout by its columns."""

import csv
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from vidtune.config.schema import DataConfig
from vidtune.data.sources.text import Decoder
from vidtune.data.video import MEDIA_SUFFIXES
from vidtune.errors import UserError, suggest

DELIMITED = (".csv", ".tsv")
HEAD_CHARACTERS = 2**16
_TITLE_ROWS = 30
# Larger than any caption that is accepted, so that an overlong one costs its row and not the file.
csv.field_size_limit(2**24)


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[Sequence[Any]]


class Dialect(NamedTuple):
    delimiter: str
    columns: list[str]
    # The lines up to and including the header.
    head_lines: int


def read_table(path: Path, config: DataConfig, decoder: Decoder) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _parquet(path)
    if suffix in (".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".pt", ".toml", ".yaml", ".yml", ".tar"):
        way_out = "Use data=webdataset." if suffix == ".tar" else "Give a CSV, JSON, JSONL or Parquet list of clips."
        raise UserError(f"{path} is a {suffix} file, which is not read as a manifest. {way_out}")
    text = decoder.read(path)
    if not text.strip():
        raise UserError(f"{path} is empty. It should list a clip on each row.")
    is_json = suffix in (".json", ".jsonl", ".ndjson") or (suffix not in DELIMITED and text.lstrip()[0] in "[{")
    return _from_records(_json_records(text, path), path) if is_json else _delimited(text, path, config)


def sniff(head: str, config: DataConfig) -> Dialect:
    """The header is the early row with the most known column names, under whichever delimiter gives it those."""
    found: list[tuple[tuple[int, bool, int, int], Dialect]] = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        for cells in itertools.islice(filter(_filled, reader), _TITLE_ROWS):
            names = [cell.strip() for cell in cells]
            if any(Path(name).suffix.lower() in MEDIA_SUFFIXES for name in names) and found and reader.line_num > 1:
                break
            rank = header_score(names, config), len(names) > 1, -reader.line_num, len(names)
            found.append((rank, Dialect(delimiter, names, reader.line_num)))
    return max(found, key=lambda pair: pair[0])[1] if found else Dialect(",", [], 0)


def _filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _delimited(text: str, path: Path, config: DataConfig) -> Table:
    delimiter, columns, head_lines = sniff(text[:HEAD_CHARACTERS], config)
    lines = itertools.islice(io.StringIO(text), head_lines, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    width = max((index + 1 for index, name in enumerate(columns) if name), default=0)
    rows: list[Sequence[Any]] = []
    line = head_lines + 1
    try:
        for cells in reader:
            if _filled(cells[len(columns) :]):
                raise UserError(
                    f"{path}, line {line}, has {len(cells)} cells under a header of {width}. "
                    f"Put double quotes around any caption that holds {delimiter!r}."
                )
            # Joined exports repeat their header.
            if _filled(cells) and [cell.strip() for cell in cells] != columns and not _is_comment(cells):
                rows.append(cells + [None] * (len(columns) - len(cells)))
            line = head_lines + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}, has a quote out of place ({error}). Write a quote inside a caption as "".'
        ) from error
    return Table(columns, rows)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") and not any(Path(cell).suffix.lower() in MEDIA_SUFFIXES for cell in cells)


def _json_values(text: str, path: Path) -> Iterator[Any]:
    """One value, or one after another as in JSONL."""
    parser, position = json.JSONDecoder(strict=False), 0
    while True:
        while position < len(text) and text[position].isspace():
            position += 1
        if position == len(text):
            return
        try:
            value, position = parser.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}. Mend that place.") from error
        yield value


def _json_records(text: str, path: Path) -> list[Any]:
    values = list(_json_values(text, path))
    if len(values) > 1 or not isinstance(values[0], list | dict):
        return values
    whole = values[0]
    if isinstance(whole, list):
        return whole
    lists = [value for value in whole.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if any(Path(key).suffix.lower() in MEDIA_SUFFIXES for key in whole) or path.name.lower() == "captions.json":
        return [{"video": key} | (cell if isinstance(cell, dict) else {"caption": cell}) for key, cell in whole.items()]
    return values


def _from_records(records: list[Any], path: Path) -> Table:
    names: dict[str, str] = {}
    for number, record in enumerate(records, start=1):
        if not isinstance(record, dict):
            raise UserError(f'{path}: item {number} is not an object such as {{"video": "a.mp4", "caption": "…"}}.')
        names |= {key: plain(key) for key in record if key not in names}
    columns = list(dict.fromkeys(names.values()))
    renamed = ({names[key]: value for key, value in record.items()} for record in records if record)
    return Table(columns, [tuple(map(record.get, columns)) for record in renamed])


def _parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Export or download it again.") from error
    return Table(table.column_names, list(zip(*(column.to_pylist() for column in table.columns), strict=True)))


# In order of preference. A row takes the first of the media columns that it fills.
_MEDIA = ("video", "video_path", "file_path", "file_name", "video_file_name", "filename", "filepath", "path", "file")
_STILLS = ("image", "image_path", "image_file_name")
CAPTIONS = ("caption", "captions", "prompt", "prompts", "text", "description", "cap")
_FACTS = ("type", "id", "split", "url", "duration", "resolution")
_CONDITIONS = re.compile(r"control|reference|vace|mask|input_image|end_image")


class NotAManifest(UserError):
    """A file has a manifest's name, and lists no clips."""


def plain(name: object) -> str:
    """`File Name`, `file-name` and `FILE_NAME` are one column."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name)).strip().strip("#*:").strip()).lower()


def find(columns: Sequence[str], name: str) -> int | None:
    squeezed = [plain(column).replace("_", "") for column in columns]
    wanted = plain(name).replace("_", "")
    return squeezed.index(wanted) if wanted in squeezed else None


def is_webvid(columns: Sequence[str]) -> bool:
    return find(columns, "videoid") is not None and not _present(columns, (*_MEDIA, *_STILLS))


def header_score(cells: Sequence[str], config: DataConfig) -> int:
    """How many of the cells name a column that is of use."""
    given = filter(None, (config.path_column, config.caption_column))
    known = _present(cells, (*given, *_MEDIA, *_STILLS, *CAPTIONS, "videoid", "name"))
    return len({*known, *_hub_media(cells)})


def require(columns: Sequence[str], key: str, name: str, manifest: Path) -> int:
    index = find(columns, name)
    if index is None:
        raise UserError(f"data.{key}={name} is not a column of {manifest}. {suggest(name, columns)}")
    return index


@dataclass(frozen=True)
class Roles:
    """Which columns hold what."""

    media: list[int]
    caption: int | None
    unused: list[int]

    @classmethod
    def of(
        cls, columns: Sequence[str], rows: Sequence[Sequence[object]], config: DataConfig, manifest: Path
    ) -> "Roles":
        conditions = [index for index, name in enumerate(columns) if _CONDITIONS.search(plain(name))]
        if config.path_column:
            media = [require(columns, "path_column", config.path_column, manifest)]
        else:
            named = _present(columns, (*_MEDIA, *_STILLS))
            media = named or [index for index in _hub_media(columns) if index not in conditions]
        if not media:
            raise NotAManifest(
                f"{manifest} has no column of paths known by name. Its columns are: {', '.join(columns)[:300]}.\n"
                "Name one with data.path_column, or add a header row such as video,caption."
            )
        others = [index for index, name in enumerate(columns) if name and index not in (*media, *conditions)]
        others = [index for index in others if plain(columns[index]) not in _FACTS and _has_words(rows, index)]
        caption = _caption(columns, others, config, manifest)
        for index in (*media, caption):
            if index is not None and list(map(plain, columns)).count(plain(columns[index])) > 1:
                raise UserError(f"{manifest} has two columns named {columns[index]}. Rename or remove one.")
        return cls(media, caption, [index for index in conditions if index not in (*media, caption)])


def _caption(columns: Sequence[str], others: list[int], config: DataConfig, manifest: Path) -> int | None:
    if config.caption_column:
        return require(columns, "caption_column", config.caption_column, manifest)
    if known := _present(columns, CAPTIONS):
        return known[0]
    # The Hugging Face layout fixes no name for it.
    likely = [index for index in others if re.search("caption|prompt|text|desc", plain(columns[index]))] or others
    return likely[0] if len(likely) == 1 else None


def _has_words(rows: Sequence[Sequence[object]], column: int) -> bool:
    return any(isinstance(cell := row[column], str | list) and re.search(r"[^\W\d]", str(cell)) for row in rows)


def _present(columns: Sequence[str], names: Iterable[str]) -> list[int]:
    return list(dict.fromkeys(index for name in names if (index := find(columns, name)) is not None))


def _hub_media(columns: Sequence[str]) -> list[int]:
    return [index for index, name in enumerate(columns) if plain(name).endswith("_file_name")]
