"""Hashes that tell whether a dataset is still the one that a run trained on. Both survive moving the dataset."""

import itertools
import math
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from vidtune.config.validate_data import is_url
from vidtune.data.cache import stable_hash
from vidtune.data.ranks import map_over_ranks
from vidtune.data.sources import DatasetEntry, Listing, TarShards
from vidtune.data.video import UnusableVideo, frame_files
from vidtune.types import Input

_NAMES_HASHED = 64
# So that a job starts quickly, only this many files of a dataset are looked into, and only this far at each end.
_FILES_SAMPLED = 2000
_BYTES_SAMPLED = 8192


def fingerprint_names(sources: Sequence[Listing | TarShards]) -> str:
    """Hash the number of clips and the first file names. Checkpoints store this, so it must never change.

    A clip's name is followed by the names of its inputs, if it has any.
    """
    clips = [
        (len(source.entries), list(map(_label, itertools.islice(source.entries, _NAMES_HASHED))))
        for source in sources
        if isinstance(source, Listing)
    ]
    tar_shards = [list(map(_shard_name, source.addresses)) for source in sources if isinstance(source, TarShards)]
    return stable_hash(clips, tar_shards)


def summarize_contents(
    sources: Sequence[Listing | TarShards], declared: Mapping[str, Input] | None = None
) -> dict[str, Any]:
    """Return what result.json records as `dataset`.

    That is the number of clips or tar shards as `files`, and a hash of their names, captions and bytes as `contents`.
    If the model has `declared` any inputs, `inputs` has the kind of each, with which their files can be found again.
    """
    counts = [len(source.entries if isinstance(source, Listing) else source.addresses) for source in sources]
    summary = {"files": sum(counts), "contents": stable_hash(counts, list(map(_hash_sample, sources, counts)))}
    return summary | {"inputs": {name: one.kind for name, one in declared.items()}} if declared else summary


def _hash_sample(source: Listing | TarShards, count: int) -> str:
    def hash_one(index: int) -> str:
        if isinstance(source, TarShards):
            address = source.addresses[index]
            return stable_hash(_shard_name(address), None if is_url(address) else _glance_at(Path(address)))
        entry = source.entries[index]
        described = [_name(entry.path), entry.captions, _glance_at(Path(str(entry.path)))]
        # A clip that says nothing more about itself must hash as it always has, since result.json stores the hash.
        if entry != DatasetEntry(entry.path, entry.captions, entry.metadata, entry.problem, entry.absent):
            described += [repr(entry.span), entry.crop, float(entry.repeats), entry.split, entry.group]
        for name, files in sorted(entry.inputs.items()):
            described += [name, [_glance_at(Path(str(file))) for file in files]]
        return stable_hash(*described)

    evenly_spaced = range(0, count, math.ceil(count / _FILES_SAMPLED))
    return stable_hash(map_over_ranks(hash_one, evenly_spaced, ranks=None))


def _glance_at(path: Path) -> object:
    """Return a file's size and the bytes at its ends, the sizes of a folder's frames, or None if it cannot be read."""
    try:
        if not path.is_file():
            return [frame.stat().st_size for frame in frame_files(path)]
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(_BYTES_SAMPLED)
            file.seek(max(0, size - _BYTES_SAMPLED))
            return [size, start.hex(), file.read(_BYTES_SAMPLED).hex()]
    except (OSError, UnusableVideo):
        return None


def _label(entry: DatasetEntry) -> str:
    return "/".join([_name(entry.path), *sorted(entry.inputs)])


def _name(path: object) -> str:
    return PurePosixPath(str(path)).name


def _shard_name(address: str) -> str:
    # A URL's query is left out, since it may hold a token that expires.
    return _name(address.partition("?")[0])
