"""Estimates what a job's datasets keep in host memory, and finds out whether they need the encoders.

It reads only the first samples of one tar shard, or the first lines of WebVid's CSV files, and downloads nothing. Tar
shards that are behind a URL or not on this machine are taken to hold videos of a typical size.
"""

import itertools
import math
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from vidtune.config.schema import DataConfig
from vidtune.config.validate_data import datasets, is_url
from vidtune.data.sources.tar_shards import find_shards, shards_in
from vidtune.data.streams.dataset import BYTES_PER_SAMPLE
from vidtune.data.streams.encoded import is_encoded
from vidtune.data.streams.tar import read_samples
from vidtune.errors import UserError

_SAMPLES_READ = 8
_TYPICAL_SAMPLE_BYTES = 4 * 2**20
_CSV_BYTES_READ = 2**20
# A rank keeps the number of each row of a CSV file, and needs arrays of hashes to find the rows' videos.
_KEPT_BYTES_PER_ROW = 8
_LISTING_BYTES_PER_ROW = 24
# Arrow's libraries, and the buffers that it keeps once it has converted a large CSV file.
_ARROW_BYTES = 96 * 2**20


class DataMemory(NamedTuple):
    """What the datasets mean for one rank's memory. Sizes are in bytes.

    Attributes:
        streamed: Whether the datasets are tar shards, which never use the cache.
        pre_encoded: Whether all of them are pre-encoded shards.
        encodes_while_training: Whether the encoders stay loaded beside the denoiser.
        shuffle_buffer: The samples of tar shards that wait to be shuffled.
        index_file: The memory-mapped index of WebVid's CSV files, which the ranks of a node share.
        rows: What each rank keeps beside that for the whole job.
        listing: What is needed on top of both while the rows are matched with the videos on disk.
    """

    streamed: bool
    pre_encoded: bool
    encodes_while_training: bool
    shuffle_buffer: int
    index_file: int
    rows: int
    listing: int


class _Shards(NamedTuple):
    """A dataset of tar shards, as its first one shows it. `shard_bytes` is the size of that one's samples together."""

    encoded: bool = False
    sample_bytes: float = _TYPICAL_SAMPLE_BYTES
    shard_bytes: float = math.inf
    shard_count: int = 1


def measure_data(data: DataConfig, batch_size: int, data_parallel_size: int) -> DataMemory:
    """Return what the datasets of `data` hold on one of that many ranks, with this global batch size."""
    configs = [config for config, _ in datasets(data)]
    streams = [shards for config in configs if (shards := _inspect_shards(config))]
    # Each position of the global batch shuffles a block of its own from each dataset.
    positions = math.ceil(batch_size / data_parallel_size)
    shuffle_buffer = 0.0
    for shards in streams:
        block_size = max(1, data.shuffle_buffer // (batch_size * len(streams)))
        own_part_of_shard = shards.shard_bytes / math.ceil(batch_size / shards.shard_count)
        block = min(block_size * min(shards.sample_bytes, BYTES_PER_SAMPLE), own_part_of_shard)
        shuffle_buffer += positions * max(block, shards.sample_bytes)

    tables = [] if streams else [_inspect_tables(config) for config in configs]
    rows, index = sum(rows for rows, _ in tables), sum(size for _, size in tables)
    pre_encoded = bool(streams) and all(shards.encoded for shards in streams)
    return DataMemory(
        streamed=bool(streams),
        pre_encoded=pre_encoded,
        encodes_while_training=not pre_encoded if streams else not data.cache,
        shuffle_buffer=int(shuffle_buffer),
        index_file=index,
        rows=_KEPT_BYTES_PER_ROW * rows + min(_ARROW_BYTES, index),
        listing=_LISTING_BYTES_PER_ROW * rows,
    )


def _inspect_shards(config: DataConfig) -> _Shards | None:
    """Describe a dataset's tar shards, or return None if it has another layout."""
    path = Path(str(config.path))
    if config.source == "webvid" and path.is_dir() and (addresses := shards_in(path, depth=2)):
        return _inspect_first(addresses)
    if config.source != "webdataset":
        return None
    try:
        addresses = find_shards(str(config.path)).addresses
    except UserError:
        return _Shards()  # The plan may be for another machine. Training reports the error itself.
    return _Shards() if is_url(addresses[0]) else _inspect_first(addresses)


def _inspect_first(addresses: list[str]) -> _Shards:
    with closing(read_samples(addresses[0], retries=0)) as samples:
        first = [(is_encoded(sample), sample.size) for sample in itertools.islice(samples, _SAMPLES_READ)]
    encoded = bool(first) and first[0][0]
    # A pre-encoded shard begins with its header.
    sizes = [size for _, size in first[encoded:]]
    if not sizes:
        return _Shards(encoded)
    is_compressed = not addresses[0].lower().endswith(".tar")
    shard_bytes = math.inf if is_compressed else Path(addresses[0]).stat().st_size
    return _Shards(encoded, sum(sizes) / len(sizes), shard_bytes, len(addresses))


def _inspect_tables(config: DataConfig) -> tuple[int, int]:
    """Estimate the rows of a copy of WebVid from its first lines, and the size of its index. Others have neither."""
    path = Path(str(config.path))
    if config.source != "webvid" or not path.exists():
        return 0, 0
    from vidtune.data.sources import webvid, webvid_index  # Arrow is large, and most runs do without it.

    rows = index_bytes = 0
    for table in webvid.find_tables(path, config):
        size = table.stat().st_size
        with table.open("rb") as file:
            head = file.read(_CSV_BYTES_READ)
        rows += head.count(b"\n") * size // max(1, len(head))
        # WebVid's own files are half URLs, which the index leaves out.
        is_webvid = not webvid_index.has_other_columns(webvid_index.read_head(table, config).columns)
        index_bytes += size // 2 if is_webvid else size
    return rows, index_bytes
