"""Encodes a whole dataset into pre-encoded tar shards, for `vidtune cache data.shards_out=DIR`."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from vidtune.config.schema import DataConfig
from vidtune.data.cache import stable_hash, version_of
from vidtune.data.datasets import Datasets
from vidtune.data.items import ProbeResult
from vidtune.data.map_dataset import MapDataset
from vidtune.data.sources.tar_shards import redact_url
from vidtune.data.store import SampleStore
from vidtune.data.streams import encoded
from vidtune.errors import UserError
from vidtune.utils import console
from vidtune.utils.files import require_space

_CLIPS_PER_SHARD = 128


class ShardWriter:
    """Writes one encoded shard for each tar shard of the source, or for every 128 of its files.

    Each shard is made by one rank of one machine, from its own part of the dataset, so no rank waits for another. A
    shard that is already up to date is left alone, so an interrupted job goes on where it stopped.
    """

    def __init__(self, data: DataConfig, sources: Datasets, store: SampleStore) -> None:
        self._data = data
        self._sources = sources
        self._source = sources.all[0]
        self._store = store
        self._folder = Path(str(data.shards_out))

    def write(self, rank: int, world_size: int) -> list[int]:
        """Write this rank's shards, and return the number of clips in each one that was not already there."""
        settings = self._sources.settings(self._data)
        count = self._shard_count()
        ending = f"-of-{count:05d}.tar"
        if others := [path for path in self._folder.glob("[!.]*.tar") if not path.name.endswith(ending)]:
            raise UserError(f"{others[0]} belongs to another dataset. Give data.shards_out a folder of its own.")

        own_indices = range(self._data.machine, count, self._data.machines)[rank::world_size]
        clip_counts = []
        with console.Progress("Encoding shards", len(own_indices)) as progress:
            for index in own_indices:
                path = self._folder / f"{index:05d}{ending}"
                origin, clips = self._inputs_of(index)
                stored = encoded.stored_header(path)
                if stored:
                    encoded.require_settings(str(path), stored["settings"], settings)
                if not stored or stored.get("origin") != origin:
                    header = {"settings": settings, "origin": origin}
                    empty_caption = self._store.pack_empty_caption()
                    clip_counts.append(encoded.write_shard(path, header, empty_caption, self._encode(clips)))
                progress.advance()
        # Only a rank that wrote every shard can tell that the whole dataset has no usable clip.
        if clip_counts and not any(clip_counts) and len(clip_counts) == count:
            raise self._source.skips.nothing_left()
        return clip_counts

    def _shard_count(self) -> int:
        if isinstance(self._source, MapDataset):
            return math.ceil(len(self._source.listing.entries) / _CLIPS_PER_SHARD)
        return len(self._source.addresses)

    def _inputs_of(self, index: int) -> tuple[str, Iterable[ProbeResult]]:
        """Return a hash that changes with what shard `index` is made from, and the usable clips that go into it."""
        source, data = self._source, self._data
        if isinstance(source, MapDataset):
            start = index * _CLIPS_PER_SHARD
            clips = source.usable(range(len(source.listing.entries))[start : start + _CLIPS_PER_SHARD])
            contents = [
                (clip.item.digest, clip.item.interval, clip.entry.captions, str(clip.entry.metadata))
                for clip in clips
                if clip.item
            ]
            return stable_hash(contents), clips
        address = source.addresses[index]
        version = version_of(Path(address)) if Path(address).is_file() else redact_url(address)
        origin = stable_hash(version, data.caption_column, data.caption_suffix, data.encoding)
        return origin, filter(source.admit, source.probe_all(address))

    def _encode(self, clips: Iterable[ProbeResult]) -> Iterator[tuple[ProbeResult, encoded.Packed]]:
        """Yield each clip that decodes, with its encoded tensors and only the metadata that the model reads."""
        used_keys = self._store.encoder.metadata_keys
        for clip in clips:
            assert clip.item
            if clip.item.encoded is not None:
                raise UserError(f"{self._source.layout} is already encoded. Train on it as it is.")
            if packed := self._store.pack_item(clip.item, self._data.variants):
                size = sum(map(len, packed.values()))
                require_space(self._folder, size, "The next clip", "Free some, and run again.")
                metadata = {key: value for key, value in clip.entry.metadata.items() if key in used_keys}
                yield dataclasses.replace(clip, entry=dataclasses.replace(clip.entry, metadata=metadata)), packed
