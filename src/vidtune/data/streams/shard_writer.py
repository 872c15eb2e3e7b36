"""Encodes a whole dataset into pre-encoded tar shards, for `vidtune cache data.shards_out=DIR`."""

import dataclasses
import functools
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from vidtune.config.schema import DataConfig
from vidtune.data.cache import stable_hash, version_of
from vidtune.data.datasets import Datasets
from vidtune.data.items import ProbeResult
from vidtune.data.map_dataset import MapDataset
from vidtune.data.sources.tar_shards import redact_url, shards_in
from vidtune.data.store import SampleStore
from vidtune.data.streams import encoded
from vidtune.data.streams.dataset import StreamingDataset
from vidtune.data.streams.existing_shard import ExistingShard
from vidtune.errors import UserError
from vidtune.types import LOSS_MASK
from vidtune.utils import console
from vidtune.utils.console import printable
from vidtune.utils.files import require_space
from vidtune.utils.outputs import Output

_CLIPS_PER_SHARD = 128


class ShardWriter:
    """Writes one encoded shard for each tar shard of the source, or for every 128 of its files.

    Each shard is made by one rank of one machine, from its own part of the dataset, so no rank waits for another. A
    shard that is already up to date is left alone, so an interrupted job goes on where it stopped. The only file that
    is ever replaced is an encoded shard of the same dataset that is damaged or out of date.
    """

    def __init__(self, data: DataConfig, sources: Datasets, store: SampleStore) -> None:
        self._data = data
        self._settings = sources.settings(data)
        self._source = sources.all[0]
        repeats = self._source.listing.repeats if isinstance(self._source, MapDataset) else None
        if repeats is not None and min(repeats) != max(repeats):
            raise UserError(
                f"Some clips of {self._source.layout} repeat more than others, and a shard holds each clip once.\n"
                "Encode each part alone and weight the results in data.mix, or set data.conventions=false."
            )
        self._store = store
        self._folder = Path(str(data.shards_out))
        count = self._shard_count()
        self._paths = [self._folder / f"{index:05d}-of-{count:05d}.tar" for index in range(count)]

    def write(self, rank: int, world_size: int) -> list[int]:
        """Write this rank's shards, and return the number of clips in each one that was not already there."""
        own_indices = range(self._data.machine, len(self._paths), self._data.machines)[rank::world_size]
        # Whatever is refused is refused before the first clip is encoded.
        self._refuse_other_tars(own_indices)
        to_write = self._missing_or_stale(own_indices)

        clip_counts = []
        with console.Progress("Encoding shards", len(own_indices), len(own_indices) - len(to_write)) as progress:
            for index in to_write:
                clip_counts.append(self._write_shard(index))
                progress.advance()
        # Only a rank that wrote every shard can tell that the whole dataset has no usable clip.
        if clip_counts and not any(clip_counts) and len(clip_counts) == len(self._paths):
            raise self._source.skips.nothing_left()
        return clip_counts

    def _refuse_other_tars(self, own_indices: range) -> None:
        """Refuse a folder with tar shards of anything else, since training would stream those too."""
        indices = {str(path): index for index, path in enumerate(self._paths)}
        found = shards_in(self._folder, depth=1)
        if others := [name for name in found if name not in indices]:
            raise UserError(
                f"{printable(others[0])} belongs to another dataset. Give data.shards_out a folder of its own."
            )
        # The other ranks and machines check their own shards. One of those shows whose folder this is.
        if shares_of_others := [indices[name] for name in found if indices[name] not in own_indices]:
            self._examine(shares_of_others[0])

    def _missing_or_stale(self, indices: range) -> list[int]:
        existing = [index for index in indices if os.path.lexists(self._paths[index])]
        up_to_date = set()
        if existing:
            with console.Progress("Checking existing shards", len(existing)) as progress:
                for index in existing:
                    if not self._needs_writing(index):
                        up_to_date.add(index)
                    progress.advance()
        return [index for index in indices if index not in up_to_date]

    def _needs_writing(self, index: int) -> bool:
        existing = self._examine(index)
        if existing is None:
            return True
        if not existing.is_whole:
            console.warn(f"{self._paths[index]} is cut short or damaged, and will be written again.")
            return True
        return not self._is_current(existing, index)

    def _examine(self, index: int) -> ExistingShard | None:
        """Return what lies at a shard's path, if anything. Raise `UserError` unless it is a shard of this dataset."""
        path = self._paths[index]
        existing = ExistingShard.read(path)
        Output(path, "data.shards_out").require_replaceable("an encoded shard", lambda _: existing is not None)
        if existing is None:
            return None
        if existing.header:
            encoded.require_settings(str(path), existing.header["settings"], self._settings)
        if existing.clips and not self._is_current(existing, index) and not self._has_clips_of(existing, index):
            example = printable(next(iter(existing.clips)))
            raise UserError(
                f"{path} belongs to another dataset, with clips such as {example}, and is kept.\n"
                "Give data.shards_out a folder of its own, or delete the shards that you no longer want."
            )
        return existing

    def _is_current(self, existing: ExistingShard, index: int) -> bool:
        origin, _ = self._inputs_of(index)
        return existing.header is not None and existing.header.get("origin") == origin

    def _has_clips_of(self, existing: ExistingShard, index: int) -> bool:
        """Return whether a shard is of this dataset, which may have been edited or moved since.

        An edited dataset still has some of the shard's clips at their paths. A moved one has most of their contents.
        """
        source = self._source
        if isinstance(source, MapDataset):
            if not self._listed_paths.isdisjoint(existing.clips):
                return True
            _, clips = self._inputs_of(index)
        else:
            address = source.addresses[index]
            if any(name.startswith(f"{redact_url(address)}/") for name in existing.clips):
                return True
            clips = source.probe_all(address)
        digests = {clip.item.digest for clip in clips if clip.item}
        return 2 * sum(digest in digests for digest in existing.clips.values()) > len(existing.clips)

    @functools.cached_property
    def _listed_paths(self) -> set[str]:
        assert isinstance(self._source, MapDataset)
        return {str(entry.path) for entry in self._source.listing.entries}

    def _write_shard(self, index: int) -> int:
        path = self._paths[index]
        origin, clips = self._inputs_of(index)
        header: dict[str, object] = {"settings": self._settings, "origin": origin}
        if self._data.inputs:
            header["inputs"] = self._data.inputs
        if isinstance(self._source, MapDataset) and len(self._source.listing.held_out):
            clips = list(clips)
            header["held_out"] = sum(clip.entry.split == "held_out" for clip in clips)
        with Output(path, "data.shards_out").writing_file() as draft:
            count = encoded.write_shard(draft, header, self._store.pack_empty_caption(), self._encode(clips))
            # Hours may have passed since the first look, in which another job could have written here.
            existing = self._examine(index)
            if existing and existing.clips and not count:
                raise UserError(
                    f"No clip of {path} can be read from {self._source.layout} any more, so that shard is kept.\n"
                    "Restore the clips, or delete the shard."
                )
        return count

    def _shard_count(self) -> int:
        if isinstance(self._source, MapDataset):
            return math.ceil(len(self._source.listing.entries) / _CLIPS_PER_SHARD)
        return len(self._source.addresses)

    def _inputs_of(self, index: int) -> tuple[str, Iterable[ProbeResult]]:
        """Return a hash that changes with what shard `index` is made from, and the usable clips that go into it."""
        source, data = self._source, self._data
        if isinstance(source, MapDataset):
            start = index * _CLIPS_PER_SHARD
            usable = source.usable(range(len(source.listing.entries))[start : start + _CLIPS_PER_SHARD])
            clips = [source.with_split(clip) for clip in usable]
            contents: list[object] = [
                (clip.item.digest, clip.item.interval, clip.entry.captions, str(clip.entry.metadata))
                for clip in clips
                if clip.item
            ]
            contents += [(clip.entry.split, clip.entry.group) for clip in clips if clip.entry.split or clip.entry.group]
            # A clip's digest covers its other inputs.
            masks = [clip.item.inputs.get(LOSS_MASK) for clip in clips if clip.item]
            return stable_hash(contents + (masks if any(masks) else [])), clips
        address = source.addresses[index]
        version = version_of(Path(address)) if Path(address).is_file() else redact_url(address)
        origin = stable_hash(version, data.caption_column, data.caption_suffix, data.encoding, *self._streamed_inputs)
        return origin, filter(source.admit, source.probe_all(address))

    @functools.cached_property
    def _streamed_inputs(self) -> list[object]:
        """Values that say which members of a stream are inputs. There are none if its first clips have no inputs."""
        assert isinstance(self._source, StreamingDataset)
        names = sorted({name for clip in self._source.first_clips() for name in clip.entry.inputs})
        return [names, sorted(self._data.inputs.items())] if names or any(self._data.inputs.values()) else []

    def _encode(self, clips: Iterable[ProbeResult]) -> Iterator[tuple[ProbeResult, encoded.Packed]]:
        """Yield each clip that decodes, with its encoded tensors and only the metadata that the model reads."""
        used_keys = self._store.encoder.metadata_keys
        for clip in clips:
            assert clip.item
            if clip.item.encoded is not None:
                raise UserError(f"{self._source.layout} is already encoded. Train on it as it is.")
            if packed := self._store.pack_item(clip.item, self._data.variants):
                size = sum(map(len, packed.values()))
                require_space(self._folder, size, "The next clip", "Free some space there, and run again.")
                metadata = {key: value for key, value in clip.entry.metadata.items() if key in used_keys}
                yield dataclasses.replace(clip, entry=dataclasses.replace(clip.entry, metadata=metadata)), packed
