"""Converts a CSV file of video ids to a memory-mapped Arrow file, once, which ranks and later runs then share."""

import bisect
import csv
import io
import itertools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from vidtune.config.schema import DataConfig
from vidtune.data.cache import stable_hash, version_of
from vidtune.data.sources.columns import refuse_twins
from vidtune.data.sources.tables import (
    CAPTION_COLUMNS,
    HEAD_CHARACTERS,
    CsvHeader,
    Table,
    find_column,
    find_columns,
    require_column,
    sniff_header,
)
from vidtune.errors import UserError
from vidtune.utils.files import atomic, require_space
from vidtune.utils.text import Decoder

INDEX_VERSION = 1
# The columns with which every index starts. They are empty if the CSV file has no such column.
ID, PAGE, CAPTION = range(3)
_FIRST_COLUMNS = ("id", "page", "caption")
_WEBVID_COLUMNS = ("videoid", "name", "page_idx", "page_dir", "duration", "contentUrl")
# These are long, and say nothing about a clip that is on disk.
_NEVER_INDEXED = ("page_idx", "contentUrl", "url")


class IndexRows(Sequence[Any]):
    """Some rows of an index, by their sorted numbers. Each becomes Python objects only when it is asked for."""

    def __init__(self, index: pa.Table, numbers: np.ndarray) -> None:
        self._batches = [batch.columns for batch in index.to_batches()]
        self._starts = [0, *itertools.accumulate(len(columns[ID]) for columns in self._batches)]
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: Any) -> list[str | None]:
        number = int(self._numbers[position])
        batch = bisect.bisect_right(self._starts, number) - 1
        return [column[number - self._starts[batch]].as_py() for column in self._batches[batch]]

    def cells(self, column: int) -> Iterator[str | None]:
        """Yield each row's cell in one column, converting a batch at a time."""
        for columns, (start, end) in zip(self._batches, itertools.pairwise(self._starts), strict=True):
            first, stop = np.searchsorted(self._numbers, (start, end))
            yield from columns[column].take(self._numbers[first:stop] - start).to_pylist()


class IndexTable(Table):
    """A table whose rows are `IndexRows`."""

    rows: IndexRows

    def cells(self, column: int) -> Iterator[Any]:
        """Yield every row's cell in one column, without converting the other columns."""
        return self.rows.cells(column)


def read_head(path: Path, config: DataConfig) -> Table:
    """Return the columns and the first rows of a CSV file, with only their ASCII characters, whatever its encoding."""
    head = _head_text(path, None)
    header = sniff_header(head, config)
    lines = itertools.islice(io.StringIO(head), header.lines, None)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True)
    return Table(header.columns, [row for row in rows if len(row) == len(header.columns)])


def has_other_columns(columns: Sequence[str]) -> bool:
    """Return whether a CSV file has any column that WebVid's have not."""
    return len(find_columns(columns, _WEBVID_COLUMNS)) < len(list(filter(None, columns)))


def load_index(path: Path, config: DataConfig, decoder: Decoder, whole: bool) -> pa.Table:
    """Return the id, page and caption of a CSV file's rows. They are converted to Arrow unless the cache has them.

    With `whole`, the caption is left empty and the file's other columns follow. Each is named `+` and its own name.
    """
    encoding = decoder.encoding_of(path)
    key = stable_hash(version_of(path), encoding, config.path_column, config.caption_column, *["whole"] * whole)
    # With data.cache=false the index is deleted on return, and the memory map keeps its content readable.
    with tempfile.TemporaryDirectory(prefix="vidtune-") as scratch:
        index = Path(str(config.cache_dir) if config.cache else scratch, f"webvid-v{INDEX_VERSION}", f"{key}.arrow")
        try:
            return _memory_map(index)
        except (OSError, pa.ArrowException):
            size = path.stat().st_size // (1 if whole else 2)
            require_space(index.parent, size, f"The index of {path.name}", "Set data.cache_dir.")
        header = sniff_header(_head_text(path, encoding), config)
        kept = _columns_to_keep(header.columns, config, path, whole)
        schema = pa.schema([(name, pa.string()) for name in kept])
        with atomic(index) as temporary, pa.ipc.new_file(str(temporary), schema) as writer:
            for columns in _read_csv(path, encoding, header, list(kept.values())):
                writer.write_batch(_clean_rows(columns, schema))
        return _memory_map(index)


def _memory_map(index: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(index))).read_all()


def _head_text(path: Path, encoding: str | None) -> str:
    with path.open("rb") as file:
        start = file.read(HEAD_CHARACTERS)
    head = start.decode(encoding or "ascii", "ignore").replace("\0", "").replace("\ufeff", "")
    return head.replace("\r\n", "\n").replace("\r", "\n")


def _columns_to_keep(columns: list[str], config: DataConfig, path: Path, whole: bool) -> dict[str, int | None]:
    """Return the name of each column of the index, with its place in the CSV file if it has one."""
    video_id = require_column(columns, "path_column", config.path_column or "videoid", path)
    page = find_column(columns, "page_dir")
    if whole:
        dropped = {page, *find_columns(columns, _NEVER_INDEXED)}
        others = [index for index, name in enumerate(columns) if name and index not in dropped]
        refuse_twins(Table(columns, []), others, path)
        first = dict(zip(_FIRST_COLUMNS, (video_id, page, None), strict=True))
        return first | {f"+{columns[index]}": index for index in others}
    if config.caption_column:
        caption: int | None = require_column(columns, "caption_column", config.caption_column, path)
    else:
        caption = next(iter(find_columns(columns, ("name", *CAPTION_COLUMNS))), None)
    return dict(zip(_FIRST_COLUMNS, (video_id, page, caption), strict=True))


def _read_csv(path: Path, encoding: str, header: CsvHeader, wanted: list[int | None]) -> Iterator[list[pa.Array]]:
    """Yield the `wanted` columns of a CSV file, a batch of rows at a time. None stands for a column of empty cells."""
    delimiter, columns, header_lines = header
    # Arrow skips the header, and is told to call each column by its index.
    names = [str(index) for index in range(len(columns))]
    # One column may have two roles, and Arrow must be asked for it only once.
    used = [names[index] for index in dict.fromkeys(wanted) if index is not None]
    read = pyarrow.csv.ReadOptions(use_threads=False, skip_rows=header_lines, column_names=names, encoding=encoding)
    parse = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        # A row with the wrong number of cells is an error, unless it is blank.
        invalid_row_handler=lambda row: "error" if row.text.strip(f" \t\x1a{delimiter}") else "skip",
    )
    convert = pyarrow.csv.ConvertOptions(include_columns=used, column_types=dict.fromkeys(used, pa.string()))
    try:
        with pa.OSFile(str(path)) as file:
            for batch in pyarrow.csv.open_csv(file, read, parse, convert):
                yield [pa.repeat("", len(batch)) if index is None else batch[names[index]] for index in wanted]
    except (pa.ArrowInvalid, UnicodeError) as error:
        if "straddling object" in str(error):  # These are Arrow's words for a row that outlasts a whole block.
            raise UserError(
                f"{path} has a row that is over the limit of {read.block_size >> 20} MiB. "
                "Shorten its caption, or close the quote that is left open."
            ) from error
        raise UserError(
            f"{path} cannot be read: {str(error)[:300]}\n"
            f"Each row needs every column, and double quotes around a caption that holds {delimiter!r}."
        ) from error


def _clean_rows(columns: list[pa.Array], schema: pa.Schema) -> pa.RecordBatch:
    """Trim the cells, and drop the rows that have neither an id nor a caption."""
    ids, pages, captions, *others = (pc.utf8_trim_whitespace(column) for column in columns)
    # A spreadsheet, or pandas with one empty cell, turns 4417 into 4417.0.
    if pc.any(pc.match_substring(ids, ".")).as_py():
        ids = pc.replace_substring_regex(ids, r"^(\d+)\.0+$", r"\1")
    filled = pc.or_(pc.not_equal(ids, ""), pc.not_equal(captions, ""))
    return pa.record_batch([ids, pages, captions, *others], schema=schema).filter(filled)
