"""Wires the data side to a model, for the verbs that need samples."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from vidtune import console
from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Cache
from vidtune.data.catalogue import Catalogue
from vidtune.data.memo import Memo
from vidtune.data.order import Order
from vidtune.data.sources import open_source
from vidtune.data.store import SampleStore
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.objectives import Levels
from vidtune.training.batches import Feeder, MicroBatch

# The summary describes this many draws, so that a large dataset is not opened whole before the first step.
_DRAWS_SURVEYED = 2000


class Dataset:
    def __init__(self, config: Config, adapter: Adapter, world: World) -> None:
        self._config, self._world = config, world
        data, train = config.data, config.train
        self.encoder = ModelEncoder(adapter, config, world.device)
        self._cache = Cache(Path(str(data.cache_dir))) if data.cache else None
        self._memo = Memo(self._cache.folder / "memo" if self._cache else None)
        buckets = Buckets(data, adapter.geometry())
        for notice in buckets.notices:
            console.warn(notice)
        self.catalogue = Catalogue(open_source(data), buckets, data.fps, self._memo)
        dropout = adapter.condition_dropout if train.condition_dropout is None else train.condition_dropout
        self.order = Order(self.catalogue, train.seed, train.batch_size, data.variants, dropout)

    def describe(self) -> None:
        steps = min(self._config.train.steps, -(-_DRAWS_SURVEYED // self.order.batch_size))
        items = {draw.item.entry.path: draw.item for batch in self.order.steps(steps) for draw in batch}
        uncaptioned = [path for path, item in items.items() if item.entry.caption is None]
        if uncaptioned and "text" in self.encoder.stages:
            if all(entry.caption is None for entry in self.catalogue.entries):
                raise UserError(
                    f"No video has a caption. Write one in {uncaptioned[0].with_suffix('.txt')}, and so on.\n"
                    "An empty file trains with no text."
                )
            console.warn(f"{len(uncaptioned)} without a caption will train with no text, such as {uncaptioned[0]}.")
        fps, total = self._config.data.fps, len(self.catalogue.entries)
        console.say(
            f"Data: {total} videos, {len(self.catalogue.skipped)} skipped, {len(items)} drawn in {steps} steps; "
            f"at {f'{fps:g}' if fps else 'their own'} fps, with {self.order.dropout:.0%} of conditions dropped"
        )
        counts = Counter(item.bucket for item in items.values())
        console.table(("bucket (F×H×W)", "videos"), counts.most_common())

    @functools.cached_property
    def store(self) -> SampleStore:
        return SampleStore(self.encoder, self._cache, self._memo, self.catalogue.skip)

    def encode(self) -> int:
        """Fills the cache with what the run will draw, if it uses one. Returns the number of new entries."""
        if not self._cache:
            return 0
        world, draws = self._world, itertools.chain.from_iterable(self.order.steps(self._config.train.steps))
        encoded = sum(world.gather(self.store.fill(draws, world.rank, world.ranks)))
        console.say(f"Cache: {encoded} new entries in {self._cache.folder}")
        return encoded

    def batches(self, levels: Levels) -> Iterator[list[MicroBatch]]:
        """This rank's micro-batches for each step of the run. Every rank gets the same number in a step."""
        train = self._config.train
        feeder = Feeder(self.store, self.encoder.adapter, levels, train.micro_batch, self._world)
        return feeder.feed(self.order.steps(train.steps))

    def skipped(self) -> dict[str, str]:
        """The reason for each clip that any rank has skipped. All ranks must ask."""
        gathered = self._world.gather(self.catalogue.skipped)
        return {str(path): reason for some in gathered for path, reason in some.items()}
