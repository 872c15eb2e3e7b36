"""WebVid's CSV files, joined with whichever of their videos are on disk.

The rows go into a memory-mapped Arrow file, which ranks and later runs share. Folders are listed; no video is opened.
"""

import tempfile
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from vidtune.config.schema import DataConfig
from vidtune.data.cache import stable_hash, version_of
from vidtune.data.sources.entry import DatasetEntry, Lazy, Listing, captions_in, walk
from vidtune.data.sources.tables import CAPTIONS, DELIMITED, HEAD_CHARACTERS, Dialect, find, is_webvid, require, sniff
from vidtune.data.sources.text import Decoder
from vidtune.data.video import VIDEO_SUFFIXES
from vidtune.errors import UserError
from vidtune.utils.files import atomic, require_space

INDEX_VERSION = 1
_SCHEMA = pa.schema([(name, pa.string()) for name in ("id", "page", "caption")])
EXPECTED = (
    "Expected a CSV with the columns videoid and name (such as results_2M_train.csv) beside "
    "videos/<page_dir>/<videoid>.mp4 or <videoid>.mp4, or video2dataset's shards (00000.tar, …).\n"
    "Set data.path or WEBVID_ROOT to your copy. Nothing is downloaded."
)


def find_tables(path: Path, config: DataConfig) -> list[Path]:
    """The WebVid CSV files at or under `path`. Validation files count only when there is nothing else."""
    files = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("metadata/*"), *path.glob("data/*")])
    files = [file for file in files if file.suffix.lower() in DELIMITED and not file.name.startswith(".")]
    if not (config.source == "webvid" and config.path_column):
        files = [file for file in files if not config.path_column and is_webvid(_peek(file, config).columns)]
    return [file for file in files if "val" not in file.stem.lower().split("_")] or files


def read_webvid(tables: list[Path], root: Path, config: DataConfig, decoder: Decoder) -> Listing:
    rows = pa.concat_tables(_indexed(table, config, decoder) for table in tables)
    places, stems, place_of = _videos(root)
    if not len(stems):
        raise UserError(f"{root} has none of the videos that {tables[0].name} lists. {EXPECTED}")
    ids = _hashes(rows["id"])
    nearest = np.searchsorted(stems, ids).clip(max=len(stems) - 1)
    found, place = stems[nearest] == ids, place_of[nearest]
    unlisted = len(stems) - np.count_nonzero(np.bincount(nearest[found]))
    del nearest
    # The 10M file repeats the 2M one, and people keep both.
    kept = np.sort(np.unique(ids ^ _hashes(rows["page"]) * 31, return_index=True)[1]) if tables[1:] else None
    present, absent = (np.flatnonzero(mask) if kept is None else kept[mask[kept]] for mask in (found, ~found))
    if not len(present):
        raise UserError(f"None of the {len(stems)} videos in {root} is named after a row of {tables[0]}. {EXPECTED}")

    def entry(index: int) -> DatasetEntry:
        name, page, caption = rows.slice(index, 1).to_pylist()[0].values()
        if not found[index]:
            path = root / "videos" / page / f"{name}.mp4"
            return DatasetEntry(path, captions_in(caption), problem="it was not downloaded", absent=True)
        folder, suffix = places[place[index]]
        own = folder.parent / page / (name + suffix)
        return DatasetEntry(own if page and own.is_file() else folder / (name + suffix), captions_in(caption))

    return Listing(
        f"WebVid in {root} ({', '.join(table.name for table in tables[:4])}{', …' * (len(tables) > 4)})",
        Lazy(len(present), lambda index: entry(int(present[index]))),
        Lazy(len(absent), lambda index: entry(int(absent[index]))),
        [f"{unlisted} videos in {root} have no row of their own, and are left out."] * bool(unlisted),
    )


def _videos(root: Path) -> tuple[list[tuple[Path, str]], np.ndarray, np.ndarray]:
    """Each (folder, suffix) in use, the sorted hashes of the videos' stems, and the place of each of those."""
    places: list[tuple[Path, str]] = []
    stems, place_of = array("q"), array("i")
    for folder, files in walk(root):
        own: dict[str, int] = {}
        for stem, dot, extension in (name.rpartition(".") for name in files):
            if extension not in own and (dot + extension).lower() in VIDEO_SUFFIXES:
                own[extension] = len(places)
                places.append((folder, dot + extension))
            if extension in own:
                stems.append(hash(stem))
                place_of.append(own[extension])
    order = np.argsort(stems, kind="stable")
    return places, np.asarray(stems)[order], np.asarray(place_of)[order]


def _hashes(column: pa.ChunkedArray) -> np.ndarray:
    """Eight bytes stand for each name, where ten million strings would take a gigabyte."""
    return np.fromiter((hash(name) for chunk in column.chunks for name in chunk.to_pylist()), np.int64, len(column))


def _peek(path: Path, config: DataConfig) -> Dialect:
    with path.open("rb") as file:
        start = file.read(HEAD_CHARACTERS)
    # The header is ASCII in any encoding, once the marks and padding of the wide ones are gone.
    return sniff(start.replace(b"\0", b"").decode("ascii", "ignore").replace("\r\n", "\n").replace("\r", "\n"), config)


def _indexed(path: Path, config: DataConfig, decoder: Decoder) -> pa.Table:
    encoding = decoder.encoding_of(path)
    key = stable_hash(version_of(path), encoding, config.path_column, config.caption_column)
    with tempfile.TemporaryDirectory(prefix="vidtune-") as scratch:
        index = Path(str(config.cache_dir) if config.cache else scratch, f"webvid-v{INDEX_VERSION}", f"{key}.arrow")
        try:
            return _mapped(index)
        except (OSError, pa.ArrowException):
            require_space(index.parent, path.stat().st_size // 2, "WebVid's index", "Set data.cache_dir.")
        with atomic(index) as draft, pa.ipc.new_file(str(draft), _SCHEMA) as writer:
            for batch in _batches(path, encoding, config):
                writer.write_batch(batch)
        return _mapped(index)


def _mapped(index: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(index))).read_all()


def _batches(path: Path, encoding: str, config: DataConfig) -> Iterator[pa.RecordBatch]:
    delimiter, columns, head_lines = _peek(path, config)
    video = require(columns, "path_column", config.path_column or "videoid", path)
    names = next(([name] for name in ("name", *CAPTIONS) if find(columns, name) is not None), ["name"])
    caption = require(columns, "caption_column", config.caption_column or names[0], path)
    wanted = [None if index is None else str(index) for index in (video, find(columns, "page_dir"), caption)]
    read = pyarrow.csv.ReadOptions(
        use_threads=False, skip_rows=head_lines, column_names=list(map(str, range(len(columns)))), encoding=encoding
    )
    parse = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        newlines_in_values=True,
        invalid_row_handler=lambda row: "error" if row.text.strip(f" \t\x1a{delimiter}") else "skip",
    )
    used = list(filter(None, wanted))
    convert = pyarrow.csv.ConvertOptions(include_columns=used, column_types=dict.fromkeys(used, pa.string()))
    try:
        with pa.OSFile(str(path)) as file:
            yield from _tidied(pyarrow.csv.open_csv(file, read, parse, convert), wanted)
    except (pa.ArrowInvalid, UnicodeError) as error:
        raise UserError(
            f"{path} cannot be read: {str(error)[:300]}\n"
            f"Each row needs every column, and double quotes around a caption that holds {delimiter!r}."
        ) from error


def _tidied(batches: Iterable[pa.RecordBatch], wanted: list[str | None]) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        cells = [pc.utf8_trim_whitespace(batch[name]) if name else pa.repeat("", len(batch)) for name in wanted]
        # A spreadsheet, or pandas with one empty cell, turns 4417 into 4417.0.
        if pc.any(pc.match_substring(cells[0], ".")).as_py():
            cells[0] = pc.replace_substring_regex(cells[0], r"^(\d+)\.0+$", r"\1")
        filled = pc.or_(pc.not_equal(cells[0], ""), pc.not_equal(cells[2], ""))
        yield pa.record_batch(cells, schema=_SCHEMA).filter(filled)
