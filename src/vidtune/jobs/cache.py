"""`vidtune cache`: fills the cache, or writes pre-encoded shards."""

import dataclasses
import math
from collections.abc import Iterable, Iterator
from pathlib import Path

from vidtune.config.schema import Config, LoggerConfig
from vidtune.data.cache import stable_hash, version_of
from vidtune.data.items import ProbeResult
from vidtune.data.map_dataset import MapDataset
from vidtune.data.sources.tar_shards import shown
from vidtune.data.streams import encoded
from vidtune.denoiser.precision import Precision
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.validator import Validator
from vidtune.models.factory import open_adapter
from vidtune.objectives import TimestepSampler
from vidtune.runs.folder import Run
from vidtune.training.dataset import Dataset
from vidtune.utils import console
from vidtune.utils.files import require_space

_CLIPS_PER_SHARD = 128


def run(config: Config) -> dict[str, object]:
    if not config.data.cache and not config.data.shards_out:
        raise UserError("`vidtune cache` has nothing to do with data.cache=false. Remove that override.")
    dist = DistContext.initialize()
    dataset = Dataset(config, open_adapter(config.model), dist)
    if dataset.sources.streams and not config.data.shards_out:
        raise UserError("Shards are encoded into new shards, not into data.cache_dir. Add data.shards_out=DIR.")
    dataset.describe()
    if not config.data.shards_out:
        _encode_for_validation(config, dataset, dist)
        return {"encoded": dataset.encode(), "skipped": dataset.skipped()}
    written = [count for some in dist.all_gather(ShardWriter(config, dataset).write(dist)) for count in some]
    console.say(f"Wrote {sum(written)} clips to {len(written)} new shards in {config.data.shards_out}")
    return {"encoded": sum(written), "shards": len(written), "skipped": dataset.skipped()}


def _encode_for_validation(config: Config, dataset: Dataset, dist: DistContext) -> None:
    """Getting ready to validate, as training does, leaves the held-out clips and the prompts in the cache."""
    adapter, untracked = dataset.encoder.adapter, dataclasses.replace(config, logger=LoggerConfig())
    levels = TimestepSampler(adapter.objective(), config.objective)
    Validator(untracked, Run(Path()), adapter, dist, dataset, levels, Precision()).close()


class ShardWriter:
    """Each shard is made by one rank of one machine, from its own part of the dataset. None waits for another."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self._data, self._dataset, self._source = config.data, dataset, dataset.sources.all[0]
        self._settings = dataset.sources.settings(config.data)
        self._folder = Path(str(config.data.shards_out))
        source = self._source
        if isinstance(source, MapDataset):
            self._count = math.ceil(len(source.listing.entries) / _CLIPS_PER_SHARD)
        else:
            self._count = len(source.addresses)

    def write(self, dist: DistContext) -> list[int]:
        """Returns the number of clips in each shard that was not already there."""
        ending = f"-of-{self._count:05d}.tar"
        if others := [path for path in self._folder.glob("[!.]*.tar") if not path.name.endswith(ending)]:
            raise UserError(f"{others[0]} belongs to another dataset. Give data.shards_out a folder of its own.")
        numbers = range(self._data.machine, self._count, self._data.machines)[dist.rank :: dist.world_size]
        written = []
        with console.Progress("Encoding shards", len(numbers)) as progress:
            for number in numbers:
                path, (origin, verdicts) = self._folder / f"{number:05d}{ending}", self._part(number)
                if stored := encoded.stored_header(path):
                    encoded.require_settings(str(path), stored["settings"], self._settings)
                if not stored or stored.get("origin") != origin:
                    header, shared = (
                        {"settings": self._settings, "origin": origin},
                        self._dataset.store.pack_empty_caption(),
                    )
                    written.append(encoded.write_shard(path, header, shared, self._packed(verdicts)))
                progress.advance()
        if written and not any(written) and len(written) == self._count:
            raise self._source.skips.nothing_left()
        return written

    def _part(self, number: int) -> tuple[str, Iterable[ProbeResult]]:
        """A key that changes with what the shard is made from, and its usable clips."""
        source, data = self._source, self._data
        if isinstance(source, MapDataset):
            usable = source.usable(range(len(source.listing.entries))[number * _CLIPS_PER_SHARD :][:_CLIPS_PER_SHARD])
            facts = [
                (one.item.digest, one.item.interval, one.entry.captions, str(one.entry.metadata))
                for one in usable
                if one.item
            ]
            return stable_hash(facts), usable
        address = source.addresses[number]
        version = version_of(Path(address)) if Path(address).is_file() else shown(address)
        origin = stable_hash(version, data.caption_column, data.caption_suffix, data.encoding)
        return origin, filter(source.admit, source.verdicts(address))

    def _packed(self, verdicts: Iterable[ProbeResult]) -> Iterator[tuple[ProbeResult, encoded.Packed]]:
        kept = self._dataset.encoder.metadata_keys
        for verdict in verdicts:
            assert verdict.item
            if verdict.item.encoded is not None:
                raise UserError(f"{self._source.layout} is already encoded. Train on it as it is.")
            if packed := self._dataset.store.pack_item(verdict.item, self._data.variants):
                require_space(
                    self._folder, sum(map(len, packed.values())), "The next clip", "Free some, and run again."
                )
                metadata = {key: value for key, value in verdict.entry.metadata.items() if key in kept}
                yield dataclasses.replace(verdict, entry=dataclasses.replace(verdict.entry, metadata=metadata)), packed
