"""Reads a manifest's table from CSV, TSV, JSON, JSONL or Parquet, and finds its columns by name."""

import csv
import functools
import io
import itertools
import json
import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from vidtune.config.schema import DataConfig
from vidtune.data.sources.cells import is_blank
from vidtune.data.video import MEDIA_SUFFIXES
from vidtune.errors import UserError, suggest
from vidtune.utils.text import Decoder

DELIMITED_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_REFUSED_SUFFIXES = (".xlsx", ".xls", ".ods", ".pkl", ".pickle", ".pt", ".toml", ".yaml", ".yml", ".tar")
# A CSV file's header is looked for within this many characters and rows, since a title may stand above it.
HEAD_CHARACTERS = 2**16
_HEAD_ROWS = 30
# The file is in memory already, so no cell is too long to parse. An overlong caption then costs only its own row.
csv.field_size_limit(2**31 - 1)

# The column names that other trainers use, in order of preference.
_VIDEO_COLUMNS = (
    "video",
    "video_path",
    "file_path",
    "file_name",
    "video_file_name",
    "filename",
    "filepath",
    "path",
    "file",
)
MEDIA_COLUMNS = (*_VIDEO_COLUMNS, "image", "image_path", "image_file_name")
CAPTION_COLUMNS = ("caption", "captions", "prompt", "prompts", "text", "description", "cap")
# What a column holds is judged by this many rows, spread over the table.
_SAMPLE_ROWS = 1000


class NotAManifest(UserError):
    """Raised for a table that has no column of paths, such as an unrelated file that is called metadata.csv."""


@dataclass(frozen=True)
class Table:
    """The column names of a manifest, and its rows. Each row has a cell for every column, which may be None."""

    columns: list[str]
    rows: Sequence[Sequence[Any]]
    _samples: dict[int, list[Any]] = field(default_factory=dict, init=False, repr=False)

    def cells(self, column: int) -> Iterator[Any]:
        """Yield every row's cell in one column."""
        return map(operator.itemgetter(column), self.rows)

    @functools.cached_property
    def sample_rows(self) -> list[Sequence[Any]]:
        """Some rows that are evenly spread over the table, or all of them if it is small."""
        count = len(self.rows)
        return [self.rows[index] for index in range(0, count, max(1, count // _SAMPLE_ROWS))]

    def sample(self, column: int) -> list[Any]:
        """Return some of a column's filled cells. The list is empty only if the whole column is blank."""
        if column not in self._samples:
            cells = [row[column] for row in self.sample_rows if not is_blank(row[column])]
            filled = itertools.filterfalse(is_blank, self.cells(column))
            self._samples[column] = cells or list(itertools.islice(filled, _SAMPLE_ROWS))
        return self._samples[column]


def read_table(path: Path, config: DataConfig, decoder: Decoder) -> Table:
    """Read a whole manifest into memory. Its suffix decides the format, or else its first character."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    if suffix in _REFUSED_SUFFIXES:
        advice = "Use data=webdataset." if suffix == ".tar" else "Give a CSV, JSON, JSONL or Parquet list of clips."
        raise UserError(f"{path} is a {suffix} file, which is not read as a manifest. {advice}")
    text = decoder.read(path)
    if not text.strip():
        raise UserError(f"{path} is empty. It should list a clip on each row.")
    if suffix in _JSON_SUFFIXES or (suffix not in DELIMITED_SUFFIXES and text.lstrip()[0] in "[{"):
        return _parse_json(text, path)
    return _parse_csv(text, path, config)


# CSV and TSV.


class CsvHeader(NamedTuple):
    """The delimiter of a CSV file, its column names, and the number of lines up to and including its header."""

    delimiter: str
    columns: list[str]
    lines: int


def sniff_header(head: str, config: DataConfig) -> CsvHeader:
    """Find the header in the start of a CSV file, by trying each delimiter on each of the first rows.

    The row with the most known column names wins. Ties go to a row of several cells, then to the earliest row, and then
    to the widest.
    """
    candidates: list[tuple[tuple[int, bool, int, int], CsvHeader]] = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(head), delimiter=delimiter, skipinitialspace=True)
        for cells in itertools.islice(filter(_is_filled, reader), _HEAD_ROWS):
            names = [cell.strip() for cell in cells]
            if any(map(is_media_name, names)) and candidates and reader.line_num > 1:
                break  # The rows of clips have begun.
            score = (_count_known_columns(names, config), len(names) > 1, -reader.line_num, len(names))
            candidates.append((score, CsvHeader(delimiter, names, reader.line_num)))
    if not candidates:
        return CsvHeader(",", [], 0)
    _, header = max(candidates, key=lambda candidate: candidate[0])
    return header


def _parse_csv(text: str, path: Path, config: DataConfig) -> Table:
    header = sniff_header(text[:HEAD_CHARACTERS], config)
    columns = header.columns
    lines = itertools.islice(io.StringIO(_without_padding(text, header.delimiter)), header.lines, None)
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    rows: list[Sequence[Any]] = []
    line = header.lines + 1  # The line on which the next row starts.
    try:
        for cells in reader:
            if _is_filled(cells[len(columns) :]):
                width = max((index + 1 for index, name in enumerate(columns) if name), default=0)
                raise UserError(
                    f"{path}, line {line}, has {len(cells)} cells under a header of {width}. "
                    f"Put double quotes around any caption that holds {header.delimiter!r}."
                )
            repeats_header = [cell.strip() for cell in cells] == columns  # Files that were joined have several.
            if _is_filled(cells) and not repeats_header and not _is_comment(cells):
                rows.append(cells + [None] * (len(columns) - len(cells)))
            line = header.lines + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}, has a quote out of place ({error}). Write a quote inside a caption as "".'
        ) from error
    return Table(columns, rows)


def _without_padding(text: str, delimiter: str) -> str:
    """Remove the blanks after each quoted cell, which a strict reader takes for a quote out of place."""
    between, blanks = re.escape(delimiter), " " if delimiter == "\t" else "[ \t]"
    if not re.search(rf'"{blanks}+(?:{between}|$)', text, re.MULTILINE):
        return text
    return re.sub(rf'((?:^|{between}) *+"(?:[^"]++|"")*+"){blanks}*+', r"\1", text, flags=re.MULTILINE)


def _is_filled(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _is_comment(cells: list[str]) -> bool:
    return cells[0].startswith("# ") and not any(map(is_media_name, cells))


def is_media_name(text: str) -> bool:
    """Return whether the text ends like the name of a video or a still."""
    return Path(text).suffix.lower() in MEDIA_SUFFIXES


# JSON, JSONL and Parquet.


def _parse_json(text: str, path: Path) -> Table:
    """Return a table whose columns are all the objects' keys, normalized."""
    objects = _json_objects(text, path)
    column_of: dict[str, str] = {}
    for number, fields in enumerate(objects, start=1):
        if not isinstance(fields, dict):
            raise UserError(f'{path}: item {number} is not an object such as {{"video": "a.mp4", "caption": "…"}}.')
        for key in fields:
            if key not in column_of:
                column_of[key] = normalize_column(key)
    columns = list(dict.fromkeys(column_of.values()))
    rows: list[Sequence[Any]] = []
    for fields in objects:
        if fields:
            by_column = {column_of[key]: value for key, value in fields.items()}
            rows.append(tuple(map(by_column.get, columns)))
    return Table(columns, rows)


def _json_objects(text: str, path: Path) -> list[Any]:
    """Return one value for each clip, however the file arranges them."""
    values = list(_json_values(text, path))
    if len(values) > 1 or not isinstance(values[0], list | dict):  # JSONL.
        return values
    document = values[0]
    if isinstance(document, list):  # [{"video": "a.mp4", ...}, ...]
        return document
    lists = [value for value in document.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    # The one line of a JSONL file may have a list of its own, as in {"video": "a.mp4", "segments": [{...}]}.
    if len(lists) == 1 and (_names_a_file(lists[0][0]) or not _names_a_file(document)):
        return lists[0]  # {"clips": [{"video": "a.mp4", ...}, ...]}
    if any(map(is_media_name, document)) or path.name.lower() == "captions.json":  # {"a.mp4": "a kite", ...}
        objects = []
        for name, value in document.items():
            fields = value if isinstance(value, dict) else {"caption": value}
            objects.append({"video": name} | fields)
        return objects
    return values  # JSONL with a single line.


def _names_a_file(fields: dict[str, Any]) -> bool:
    return bool(find_columns(list(fields), MEDIA_COLUMNS)) or any(is_media_name(str(cell)) for cell in fields.values())


def _json_values(text: str, path: Path) -> Iterator[Any]:
    """Yield the one value of a JSON file, or one value after another as in JSONL."""
    parser = json.JSONDecoder(strict=False)
    position = 0
    while True:
        while position < len(text) and text[position].isspace():
            position += 1
        if position == len(text):
            return
        try:
            value, position = parser.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path} is not valid JSON: {error}. Fix that place.") from error
        yield value


def _read_parquet(path: Path) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with path.open("rb") as file:
            table = pyarrow.parquet.ParquetFile(file).read()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{path} is not a whole Parquet file ({error}). Export or download it again.") from error
    columns = [column.to_pylist() for column in table.columns]
    return Table(table.column_names, list(zip(*columns, strict=True)))


# The names of columns.


def normalize_column(name: object) -> str:
    """Return a column's name in snake case, so that `File Name`, `fileName` and `FILE-NAME` are one column."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", str(name))
    words = words.strip().strip("#*:").strip()
    return re.sub(r"[\s_-]+", "_", words).lower()


def find_column(columns: Sequence[str], name: str) -> int | None:
    """Return the index of the first column called `name`, ignoring case and separators, or None if there is none."""
    squeezed = [normalize_column(column).replace("_", "") for column in columns]
    wanted = normalize_column(name).replace("_", "")
    return squeezed.index(wanted) if wanted in squeezed else None


def require_column(columns: Sequence[str], key: str, name: str, manifest: Path) -> int:
    """Return the index of the column `name`, which the config gives as `data.<key>`, or raise `UserError`."""
    index = find_column(columns, name)
    if index is None:
        raise UserError(f"data.{key}={name} is not a column of {manifest}. {suggest(name, columns)}")
    return index


def _count_known_columns(cells: Sequence[str], config: DataConfig) -> int:
    """Return how many cells of a row name a column that vidtune can use."""
    configured = [name for name in (config.path_column, config.caption_column) if name]
    known = find_columns(cells, (*configured, *MEDIA_COLUMNS, *CAPTION_COLUMNS, "videoid", "name"))
    return len({*known, *hub_media_columns(cells)})


def find_columns(columns: Sequence[str], names: Iterable[str]) -> list[int]:
    """Return the distinct indices of those of `names` that are columns, in the order of `names`."""
    indices = [find_column(columns, name) for name in names]
    return list(dict.fromkeys(index for index in indices if index is not None))


def hub_media_columns(columns: Sequence[str]) -> list[int]:
    """Return the columns that end in `_file_name`, which is how the Hugging Face layout marks a column of paths."""
    return [index for index, name in enumerate(columns) if normalize_column(name).endswith("_file_name")]
