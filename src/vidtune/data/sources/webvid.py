"""The WebVid layout: its CSV files, joined with whichever of their videos are on disk.

WebVid has ten million rows, so they are never all held as Python objects. Each CSV file is converted once to a
memory-mapped Arrow file, which ranks and later runs share, and the join compares hashes in NumPy arrays. The folders
are listed, but no video is opened.
"""

import tempfile
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from vidtune.config.schema import DataConfig
from vidtune.data.cache import stable_hash, version_of
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing, captions_in, walk
from vidtune.data.sources.tables import (
    CAPTION_COLUMNS,
    DELIMITED_SUFFIXES,
    HEAD_CHARACTERS,
    CsvHeader,
    find_column,
    is_webvid,
    require_column,
    sniff_header,
)
from vidtune.data.video import VIDEO_SUFFIXES
from vidtune.errors import UserError
from vidtune.utils.files import atomic, require_space
from vidtune.utils.text import Decoder

EXPECTED_LAYOUT = (
    "Expected a CSV with the columns videoid and name (such as results_2M_train.csv) beside "
    "videos/<page_dir>/<videoid>.mp4 or <videoid>.mp4, or video2dataset's shards (00000.tar, …).\n"
    "Set data.path or WEBVID_ROOT to your copy. Nothing is downloaded."
)
INDEX_VERSION = 1
_INDEX_SCHEMA = pa.schema([(name, pa.string()) for name in ("id", "page", "caption")])


def find_tables(path: Path, config: DataConfig) -> list[Path]:
    """Return the WebVid CSV files at or under `path`. Validation files count only if there is nothing else."""
    files = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("metadata/*"), *path.glob("data/*")])
    files = [file for file in files if file.suffix.lower() in DELIMITED_SUFFIXES and not file.name.startswith(".")]
    if not config.path_column:
        files = [file for file in files if is_webvid(_read_header(file, config).columns)]
    elif config.source != "webvid":
        # Under data=webvid that key names the column of ids. Elsewhere it names the paths of an ordinary manifest.
        return []
    return [file for file in files if "val" not in file.stem.lower().split("_")] or files


def read_webvid(tables: list[Path], root: Path, config: DataConfig, decoder: Decoder) -> Listing:
    """List the rows of the CSV files `tables`. Those with no video under `root` are listed as absent."""
    rows = pa.concat_tables(_load_index(table, config, decoder) for table in tables)
    videos = _list_videos(root)
    video_count = len(videos.stem_hashes)
    if not video_count:
        raise UserError(f"{root} has none of the videos that {tables[0].name} lists. {EXPECTED_LAYOUT}")

    # Each row's id is looked up among the names of the videos.
    id_hashes = _hash_column(rows["id"])
    nearest = np.searchsorted(videos.stem_hashes, id_hashes).clip(max=video_count - 1)
    has_video = videos.stem_hashes[nearest] == id_hashes
    location_of_row = videos.location_indices[nearest]
    unlisted = video_count - np.count_nonzero(np.bincount(nearest[has_video]))
    del nearest

    if len(tables) > 1:
        # The 10M file repeats the 2M one, and people keep both. Only the first row for each id and page is kept.
        kept = np.sort(np.unique(id_hashes ^ (_hash_column(rows["page"]) * 31), return_index=True)[1])
        present = kept[has_video[kept]]
        absent = kept[~has_video[kept]]
    else:
        present = np.flatnonzero(has_video)
        absent = np.flatnonzero(~has_video)
    if not len(present):
        raise UserError(
            f"None of the {video_count} videos in {root} is named after a row of {tables[0]}. {EXPECTED_LAYOUT}"
        )
    locations = videos.locations  # The listing keeps this, and not the arrays beside it.

    def make_entry(row: int) -> DatasetEntry:
        video_id, page, caption = rows.slice(row, 1).to_pylist()[0].values()
        if not has_video[row]:
            path = root / "videos" / page / f"{video_id}.mp4"
            return DatasetEntry(path, captions_in(caption), problem="it was not downloaded", absent=True)
        folder, suffix = locations[location_of_row[row]]
        # Several folders may have a video of this name, in which case the row's own page is the right one.
        in_own_page = folder.parent / page / (video_id + suffix)
        path = in_own_page if page and in_own_page.is_file() else folder / (video_id + suffix)
        return DatasetEntry(path, captions_in(caption))

    names = ", ".join(table.name for table in tables[:4])
    if len(tables) > 4:
        names += ", …"
    notices = []
    if unlisted:
        notices.append(f"{unlisted} videos in {root} have no row of their own, and are left out.")
    return Listing(
        layout=f"WebVid in {root} ({names})",
        entries=LazyEntries(len(present), lambda index: make_entry(int(present[index]))),
        absent=LazyEntries(len(absent), lambda index: make_entry(int(absent[index]))),
        notices=notices,
    )


class _VideosOnDisk(NamedTuple):
    """The videos under a folder, in a form that takes 12 bytes for each.

    Attributes:
        locations: Each (folder, suffix) that some video has.
        stem_hashes: The hash of each video's name without its suffix, as sorted int64 [videos].
        location_indices: The index in `locations` of each of those videos, as int32 [videos].
    """

    locations: list[tuple[Path, str]]
    stem_hashes: np.ndarray
    location_indices: np.ndarray


def _list_videos(root: Path) -> _VideosOnDisk:
    locations: list[tuple[Path, str]] = []
    stem_hashes = array("q")
    location_indices = array("i")
    for folder, files in walk(root):
        location_of: dict[str, int] = {}
        for name in files:
            stem, dot, extension = name.rpartition(".")
            if extension not in location_of and (dot + extension).lower() in VIDEO_SUFFIXES:
                location_of[extension] = len(locations)
                locations.append((folder, dot + extension))
            if extension in location_of:
                stem_hashes.append(hash(stem))
                location_indices.append(location_of[extension])
    order = np.argsort(stem_hashes, kind="stable")
    return _VideosOnDisk(locations, np.asarray(stem_hashes)[order], np.asarray(location_indices)[order])


def _hash_column(column: pa.ChunkedArray) -> np.ndarray:
    """Return the int64 hash of each string. Ten million Python strings would take a gigabyte."""
    return np.fromiter((hash(name) for chunk in column.chunks for name in chunk.to_pylist()), np.int64, len(column))


def _load_index(path: Path, config: DataConfig, decoder: Decoder) -> pa.Table:
    """Return the id, page and caption of a CSV file's rows. They are converted to Arrow unless the cache has them."""
    encoding = decoder.encoding_of(path)
    key = stable_hash(version_of(path), encoding, config.path_column, config.caption_column)
    # With data.cache=false the index is deleted on return, and the memory map keeps its content readable.
    with tempfile.TemporaryDirectory(prefix="vidtune-") as scratch:
        index = Path(str(config.cache_dir) if config.cache else scratch, f"webvid-v{INDEX_VERSION}", f"{key}.arrow")
        try:
            return _memory_map(index)
        except (OSError, pa.ArrowException):
            require_space(index.parent, path.stat().st_size // 2, "WebVid's index", "Set data.cache_dir.")
        with atomic(index) as temporary, pa.ipc.new_file(str(temporary), _INDEX_SCHEMA) as writer:
            for batch in _read_csv(path, encoding, config):
                writer.write_batch(batch)
        return _memory_map(index)


def _memory_map(index: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(index))).read_all()


def _read_header(path: Path, config: DataConfig) -> CsvHeader:
    with path.open("rb") as file:
        start = file.read(HEAD_CHARACTERS)
    # The header is ASCII in any encoding, once the marks and the padding of the wide encodings are gone.
    head = start.replace(b"\0", b"").decode("ascii", "ignore")
    return sniff_header(head.replace("\r\n", "\n").replace("\r", "\n"), config)


def _read_csv(path: Path, encoding: str, config: DataConfig) -> Iterator[pa.RecordBatch]:
    """Yield the rows of a CSV file a batch at a time, with the columns of `_INDEX_SCHEMA`."""
    delimiter, columns, header_lines = _read_header(path, config)
    id_column = require_column(columns, "path_column", config.path_column or "videoid", path)
    usual_caption = next(
        (name for name in ("name", *CAPTION_COLUMNS) if find_column(columns, name) is not None), "name"
    )
    caption_column = require_column(columns, "caption_column", config.caption_column or usual_caption, path)
    page_column = find_column(columns, "page_dir")

    # Arrow skips the header, and is told to call each column by its index.
    names = [str(index) for index in range(len(columns))]
    # One column may have two roles, and Arrow must be asked for it only once.
    used = [names[index] for index in dict.fromkeys((id_column, page_column, caption_column)) if index is not None]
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
                pages = pa.repeat("", len(batch)) if page_column is None else batch[names[page_column]]
                yield _clean_rows(batch[names[id_column]], pages, batch[names[caption_column]])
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


def _clean_rows(ids: pa.Array, pages: pa.Array, captions: pa.Array) -> pa.RecordBatch:
    """Trim the cells, and drop the rows that have neither an id nor a caption."""
    ids, pages, captions = (pc.utf8_trim_whitespace(column) for column in (ids, pages, captions))
    # A spreadsheet, or pandas with one empty cell, turns 4417 into 4417.0.
    if pc.any(pc.match_substring(ids, ".")).as_py():
        ids = pc.replace_substring_regex(ids, r"^(\d+)\.0+$", r"\1")
    filled = pc.or_(pc.not_equal(ids, ""), pc.not_equal(captions, ""))
    return pa.record_batch([ids, pages, captions], schema=_INDEX_SCHEMA).filter(filled)
