"""The WebVid layout: CSV files of video ids, joined with whichever of their videos are on disk.

Panda-70M, Koala-36M and TaiChi are listed in the same way. These have up to tens of millions of rows, so the rows are
never all held as Python objects: they stay in `webvid_index`, and the join compares hashes in NumPy arrays. The folders
are listed, but no video is opened.
"""

from array import array
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from vidtune.config.schema import DataConfig
from vidtune.data.sources.columns import caption_column, is_named_by_id, is_webvid, refuse_twins
from vidtune.data.sources.conventions import Conventions, unused_columns
from vidtune.data.sources.entry import DatasetEntry, LazyEntries, Listing, captions_in, walk
from vidtune.data.sources.tables import (
    DELIMITED_SUFFIXES,
    Table,
    find_column,
    find_columns,
    normalize_column,
)
from vidtune.data.sources.webvid_index import (
    CAPTION,
    ID,
    PAGE,
    IndexRows,
    IndexTable,
    has_other_columns,
    load_index,
    read_head,
)
from vidtune.data.video import VIDEO_SUFFIXES
from vidtune.errors import UserError
from vidtune.utils.text import Decoder

EXPECTED_LAYOUT = (
    "Expected a CSV with the columns videoid and name (such as results_2M_train.csv) beside "
    "videos/<page_dir>/<videoid>.mp4 or <videoid>.mp4, or video2dataset's shards (00000.tar, …).\n"
    "Set data.path or WEBVID_ROOT to your copy. Nothing is downloaded."
)


def find_tables(path: Path, config: DataConfig) -> list[Path]:
    """Return the WebVid CSV files at or under `path`. Validation files count only if there is nothing else."""
    files = [path] if path.is_file() else sorted([*path.glob("*"), *path.glob("metadata/*"), *path.glob("data/*")])
    files = [file for file in files if file.suffix.lower() in DELIMITED_SUFFIXES and not file.name.startswith(".")]
    if not config.path_column:
        files = [file for file in files if is_named_by_id(read_head(file, config), config)]
    elif config.source != "webvid":
        # Under data=webvid that key names the column of ids. Elsewhere it names the paths of an ordinary manifest.
        return []
    return [file for file in files if "val" not in file.stem.lower().split("_")] or files


def read_webvid(tables: list[Path], root: Path, config: DataConfig, decoder: Decoder) -> Listing:
    """List the rows of the CSV files `tables`. Those with no video under `root` are listed as absent."""
    headers = [read_head(table, config).columns for table in tables]
    whole = config.conventions and any(map(has_other_columns, headers))
    index = pa.concat_tables((load_index(table, config, decoder, whole) for table in tables), promote_options="default")
    of_webvid = config.source == "webvid" or is_webvid(headers[0])
    join = _join(index, root, tables, of_webvid)

    # The first three columns are the index's own, and have no names here, so that no search by name finds them.
    columns = ["", "", "", *(name.removeprefix("+") for name in index.column_names[CAPTION + 1 :])]
    table = IndexTable(columns, IndexRows(index, join.present))
    absent_rows = IndexRows(index, join.absent)
    conventions = Conventions.detect(table, config, tables[0])
    taken = [*find_columns(columns, [config.path_column or "videoid"]), *conventions.columns]
    caption = _caption_column(table, taken, of_webvid, config, tables[0]) if whole else CAPTION
    refuse_twins(table, taken, tables[0])
    metadata_keys = [normalize_column(name) for name in columns]

    def make_entry(number: int) -> DatasetEntry:
        row = table.rows[number]
        folder, suffix = join.locations[join.location_indices[number]]
        # Several folders may have a video of this name, in which case the row's own page is the right one.
        name = f"{row[ID]}{suffix}"
        in_own_page = folder.parent / str(row[PAGE]) / name
        path = in_own_page if row[PAGE] and in_own_page.is_file() else folder / name
        problem = None
        if join.is_ambiguous[number] and config.conventions and not of_webvid:
            problem = f"several videos under {root} are named {row[ID]}. Set data.root to the folder of the right one"
        metadata = {key: cell for key, cell in zip(metadata_keys, row, strict=True) if key and cell}
        return DatasetEntry(path, () if caption is None else captions_in(row[caption]), metadata, problem)

    def make_absent(number: int) -> DatasetEntry:
        row = absent_rows[number]
        path = root / "videos" / str(row[PAGE]) / f"{row[ID]}.mp4"
        captions = () if caption is None else captions_in(row[caption])
        return DatasetEntry(path, captions, problem="it was not downloaded", absent=True)

    names = ", ".join(table.name for table in tables[:4]) + (", …" if len(tables) > 4 else "")
    roles = conventions.describe()
    if whole:
        roles.insert(0, "no captions" if caption is None else f"captions in {columns[caption]}")
    notices = []
    if join.unlisted:
        notices.append(f"{join.unlisted} videos in {root} have no row of their own, and are left out.")
    used = [columns[index] for index in (*taken, caption) if index is not None] if whole else ["name"]
    used += [config.path_column or "videoid", "page_dir", config.caption_column or ""]
    header = Table(headers[0], [])
    listing = Listing(
        layout=f"{'WebVid' if of_webvid else 'videos named by id'} in {root} ({', '.join([names, *roles])})",
        entries=LazyEntries(len(table.rows), make_entry),
        absent=LazyEntries(len(absent_rows), make_absent),
        notices=notices,
        manifest=str(tables[0]),
        unused_columns=unused_columns(header, find_columns(header.columns, used)) if config.conventions else {},
    )
    return conventions.apply(listing, caption)


def _caption_column(table: Table, taken: list[int], of_webvid: bool, config: DataConfig, manifest: Path) -> int | None:
    """Return the column of captions. WebVid calls it `name`, which elsewhere is only the last resort."""
    name = find_column(table.columns, "name")
    if name is not None and of_webvid and not config.caption_column:
        return name
    found = caption_column(table, taken, config, manifest)
    return name if found is None else found


class _Join(NamedTuple):
    """Which rows of an index have a video on disk.

    Attributes:
        present: The numbers of the rows that have one, in order.
        absent: The numbers of the rows that have none.
        locations: Each (folder, suffix) that some video has.
        location_indices: The index in `locations` of the video of each row in `present`.
        is_ambiguous: Whether each row in `present` has several videos.
        unlisted: The number of videos that have no row.
    """

    present: np.ndarray
    absent: np.ndarray
    locations: list[tuple[Path, str]]
    location_indices: np.ndarray
    is_ambiguous: np.ndarray
    unlisted: int


def _join(index: pa.Table, root: Path, tables: list[Path], of_webvid: bool) -> _Join:
    """Look up each row's id among the names of the videos under `root`."""
    advice = "Set data.root to the folder of the videos, or data.path_column if another column names them."
    if of_webvid:
        advice = EXPECTED_LAYOUT
    if not len(index):
        raise UserError(f"{tables[0]} lists no clips. It needs a row for each clip under its header.")
    videos = _list_videos(root)
    video_count = len(videos.stem_hashes)
    if not video_count:
        raise UserError(f"{root} has none of the videos that {tables[0].name} lists. {advice}")

    id_hashes = _hash_column(index.column(ID))
    nearest = np.searchsorted(videos.stem_hashes, id_hashes).clip(max=video_count - 1)
    has_video = videos.stem_hashes[nearest] == id_hashes
    unlisted = video_count - int(np.count_nonzero(np.bincount(nearest[has_video])))

    if len(tables) > 1:
        # The 10M file repeats the 2M one, and people keep both. Only the first of the rows that agree is kept.
        for column in (PAGE, *range(CAPTION + 1, index.num_columns)):
            id_hashes = id_hashes * 31 ^ _hash_column(index.column(column))
        kept = np.sort(np.unique(id_hashes, return_index=True)[1])
        present = kept[has_video[kept]]
        absent = kept[~has_video[kept]]
    else:
        present = np.flatnonzero(has_video)
        absent = np.flatnonzero(~has_video)
    if not len(present):
        raise UserError(f"None of the {video_count} videos in {root} is named after a row of {tables[0]}. {advice}")
    nearest = nearest[present]
    has_namesake = np.append(videos.stem_hashes[:-1] == videos.stem_hashes[1:], False)
    return _Join(present, absent, videos.locations, videos.location_indices[nearest], has_namesake[nearest], unlisted)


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
