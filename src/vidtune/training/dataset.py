"""Wires the data side to a model, for the verbs that need samples."""

import dataclasses
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from vidtune.config.schema import Config, DataConfig
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Cache, Memo, stable_hash
from vidtune.data.datasets import DRAWS_SURVEYED, Datasets, describe_data
from vidtune.data.items import DatasetItem
from vidtune.data.order import Choices, Order, SampleSpec
from vidtune.data.store import SampleStore
from vidtune.data.streams.dataset import Places, StreamOrder
from vidtune.denoiser.batch import MicroBatch, group_by_bucket
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.objectives import TimestepSampler
from vidtune.training.dataloader import Feeder, split_batch
from vidtune.types import Bucket, Tensors
from vidtune.utils import console
from vidtune.utils.prefetch import prefetch

POSITION_VERSION = 1


def buckets_for(data: DataConfig, adapter: Adapter) -> Buckets:
    # A single frame that the model is given clean would leave it nothing to learn.
    return Buckets(data, adapter.geometry(), stills=not adapter.given_frames)


def _size(bucket: Bucket) -> tuple[int, ...]:
    return math.prod(bucket), *bucket


class Dataset:
    def __init__(self, config: Config, adapter: Adapter, dist: DistContext) -> None:
        self._config, self._dist = config, dist
        data, train = config.data, config.train
        self.encoder = ModelEncoder(adapter, config, dist.device)
        cache = Cache(Path(str(data.cache_dir))) if data.cache else None
        self._memo = memo = Memo(cache.folder / "memo" if cache else None)
        self.sources = sources = Datasets.open(data, buckets_for(data, adapter), memo, lambda: self.store.identity)
        # A stream is too large to keep: its cache is a set of pre-encoded shards.
        keep = cache if sources.catalogues and not data.shards_out else None
        self.store: SampleStore = SampleStore(self.encoder, keep, memo, self._fail)
        dropout = adapter.condition_dropout if train.condition_dropout is None else train.condition_dropout
        self.choices = Choices(train.seed, train.batch_size, data.variants, dropout, sources.weights)
        self.order = Order(sources.catalogues, self.choices)
        self._step, self._places, self._cuts_said = 0, Places(), 0

    def describe(self) -> None:
        describe_data(self._config, self.sources, self.order, self.choices, "text" in self.encoder.stages)

    def largest_bucket(self) -> Bucket:
        """Of those that the run can draw, or of all if only reading a large dataset could tell."""
        train, catalogues, buckets = self._config.train, self.sources.catalogues, self.sources.buckets.all
        if catalogues and train.steps * train.batch_size <= DRAWS_SURVEYED:
            buckets = [draw.item.bucket for draw in self._draws(0)]
        elif catalogues and sum(len(one.listing.entries) for one in catalogues) <= DRAWS_SURVEYED:
            usable = (verdict for one in catalogues for verdict in one.usable(range(len(one.listing.entries))))
            buckets = [verdict.item.bucket for verdict in usable if verdict.item]
        return max(buckets, key=_size)

    def lacks_entries(self, done: int = 0) -> bool:
        """Whether `encode` would run an encoder on any rank. All ranks must ask."""
        return any(self._dist.all_gather(bool(self.store.cache) and self.store.lacks(self._draws(done))))

    def encode(self, done: int = 0) -> int:
        """Fills the cache with what the run will draw, if it uses one. Returns the number of new entries."""
        if out := self._config.data.shards_out:
            raise UserError(
                f"data.shards_out is for `vidtune cache`. To train on its shards: data=webdataset data.path={out}"
            )
        if not self.store.cache:
            return 0
        dist, encoded = self._dist, 0
        # All ranks share the work. If nodes turn out to have a cache each, a node's ranks then make up what it lacks.
        for share in dict.fromkeys([(dist.rank, dist.world_size), (dist.local_rank, dist.local_world_size)]):
            encoded += sum(dist.all_gather(self.store.fill(self._draws(done), *share)))
        console.say(f"Cache: {encoded} new entries in {self.store.cache.folder}")
        self._report_cuts()
        return encoded

    def held_out(self, count: int) -> dict[int, tuple[DatasetItem, Tensors]]:
        """This replica's share of up to `count` held-out clips, by place: each one's first window and first caption."""
        config, dist, encoder = self._config, self._dist, self.encoder
        items = list(enumerate(self.sources.held_out(count)))[dist.dp_rank :: dist.dp_size]
        draws = [SampleSpec(item, 0, 0, (*item.entry.captions, "")[0]) for _, item in items]
        raw = all(draw.item.encoded is None for draw in draws)
        if raw and config.train.condition_noise is not None:
            # The family's own noise, so that runs which differ in theirs are given the same test.
            usual = dataclasses.replace(config, train=dataclasses.replace(config.train, condition_noise=None))
            encoder = ModelEncoder(encoder.adapter, usual, dist.device)
        broken: dict[str, str] = {}

        def skip(draw: SampleSpec, reason: str) -> None:
            broken[str(draw.item.entry.path)] = reason

        store = SampleStore(encoder, self.store.cache if raw else None, self._memo, skip)
        if store.cache and draws:
            store.fill(draws)
        samples = [store.finish(fetched) for fetched in prefetch(store.fetch, draws, ahead=2)]
        encoder.release()
        for name, reason in {name: why for some in dist.all_gather(broken) for name, why in some.items()}.items():
            console.warn(f"skipping the held-out {name}: {reason}.")
        return {place: (item, sample) for (place, item), sample in zip(items, samples, strict=True) if sample}

    def batches(self, levels: TimestepSampler, position: Mapping[str, Any] | None = None) -> Iterator[list[MicroBatch]]:
        """This rank's micro-batches for each step of the run, or for those after a `position()`.

        Every rank gets the same number in a step. All ranks must iterate together.
        """
        train, dist = self._config.train, self._dist
        self._step, start = (0, {}) if position is None else self._resumed(position)
        feeder = Feeder(self.store, self.encoder.adapter, levels, train.batch_size, dist)
        if self.sources.streams:
            return self._streamed(feeder, start)
        steps = itertools.islice(self.order.steps(train.steps), self._step, None)
        return self._counted(
            feeder.feed(split_batch(draws, train.micro_batch, dist.dp_size)[dist.dp_rank] for draws in steps)
        )

    def position(self) -> dict[str, Any]:
        """Where the data stands after the last step handed out, as JSON. It fits any hardware. All ranks must ask."""
        lanes = {name: list(place) for some in self._dist.all_gather(self._places) for name, place in some.items()}
        return {"version": POSITION_VERSION, "step": self._step, "order": self._order_key(), "lanes": lanes}

    def skipped(self) -> dict[str, str]:
        """The reason for each clip that any rank has skipped. All ranks must ask."""
        sources, dist = self.sources, self._dist
        gathered = dist.all_gather({name: why for source in sources.all for name, why in source.skips.reasons.items()})
        reasons = {name: reason for some in gathered for name, reason in some.items()}
        for name, reason in itertools.islice(reasons.items(), 1):
            console.warn(f"{len(reasons)} clips were skipped, such as {name}: {reason}.")
        counts = dist.all_gather([(stream.absent, stream.uncaptioned) for stream in sources.streams])[:: dist.cp_size]
        absent, uncaptioned = (sum(pair[column] for some in counts for pair in some) for column in (0, 1))
        if absent:
            console.say(f"Data: {absent} of the rows read had never been downloaded.")
        if uncaptioned and "text" in self.encoder.stages:
            console.warn(f"{uncaptioned} of the clips read were without a caption, and had no text.")
        self._report_cuts()
        sources.warn()
        return reasons

    def _draws(self, done: int) -> Iterator[SampleSpec]:
        """Of the steps after the first `done`."""
        return itertools.chain.from_iterable(itertools.islice(self.order.steps(self._config.train.steps), done, None))

    def _counted(self, steps: Iterator[list[MicroBatch]]) -> Iterator[list[MicroBatch]]:
        for batches in steps:
            self._step += 1
            yield batches

    def _streamed(self, feeder: Feeder, start: Mapping[str, list[int]]) -> Iterator[list[MicroBatch]]:
        train, dist = self._config.train, self._dist
        steps, positions = (
            range(self._step + 1, train.steps + 1),
            range(dist.dp_rank, train.batch_size, dist.dp_size),
        )
        reader = StreamOrder(self.sources.streams, self.choices).steps(steps, positions, start)
        places = deque[Places]()

        def read(_: int) -> list[list[SampleSpec]]:
            draws, after = next(reader)
            places.append(after)
            return group_by_bucket(draws, train.micro_batch)

        with closing(reader), closing(prefetch(read, steps, ahead=2, threads=1)) as groups:
            for batches in self._counted(feeder.feed(groups)):
                self._places = places.popleft()
                # A rank knows only its own buckets, which decide the count unless clips go one at a time.
                most = math.ceil(train.batch_size / dist.dp_size)
                yield feeder.padded(batches, most if train.micro_batch == 1 else max(dist.all_gather(len(batches))))

    def _order_key(self) -> str | None:
        """What a lane's place is counted in. A listed dataset's position is just its step."""
        train, streams = self._config.train, self.sources.streams
        shards = [len(stream.addresses) for stream in streams]
        return stable_hash(train.seed, train.batch_size, self._config.data.shuffle_buffer, shards) if streams else None

    def _resumed(self, position: Mapping[str, Any]) -> tuple[int, Mapping[str, list[int]]]:
        if position.get("version") != POSITION_VERSION:
            raise UserError(f"The stored data position has format {position.get('version')}. Upgrade vidtune.")
        if position["order"] != self._order_key():
            raise UserError(
                "The data cannot go on from where it stopped: train.seed, train.batch_size, data.shuffle_buffer "
                "or the number of shards has changed. Restore it, or start a new run."
            )
        self._places = dict(position["lanes"])
        return position["step"], position["lanes"]

    def _fail(self, draw: SampleSpec, reason: str) -> None:
        self.sources.all[draw.dataset].skips.fail(draw.item.entry.path, reason)

    def _report_cuts(self) -> None:
        cuts = self._dist.all_gather((self.encoder.cuts, self.encoder.first_cut))[:: self._dist.cp_size]
        if (total := sum(count for count, _ in cuts)) > self._cuts_said:
            self._cuts_said, example = total, next(caption for count, caption in cuts if count)
            console.warn(f"{total} captions were truncated to what the text encoder reads, such as {example[:60]!r}….")
