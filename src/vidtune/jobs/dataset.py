"""Wires the data side to a model, for the verbs that need samples."""

import dataclasses
import itertools
import math
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from vidtune import console
from vidtune.backends.world import World
from vidtune.config.data import DataConfig
from vidtune.config.schema import Config
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Cache
from vidtune.data.items import Item
from vidtune.data.memo import Memo, key_of
from vidtune.data.opening import Sources
from vidtune.data.order import Choices, Draw, Order
from vidtune.data.prefetch import prefetch
from vidtune.data.store import SampleStore
from vidtune.data.streams.lanes import Places, StreamOrder
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.objectives import Levels
from vidtune.samples import Bucket, Tensors
from vidtune.training.batches import Feeder, MicroBatch, same_shape, split

POSITION_VERSION = 1
# The summary describes this many draws, so that a large dataset is not opened whole before the first step.
_DRAWS_SURVEYED = 2000
_SAMPLES_PEEKED = 16


def buckets_for(data: DataConfig, adapter: Adapter) -> Buckets:
    # A single frame that the model is given clean would leave it nothing to learn.
    return Buckets(data, adapter.geometry(), stills=not adapter.given_frames)


def _size(bucket: Bucket) -> tuple[int, ...]:
    return math.prod(bucket), *bucket


class Dataset:
    def __init__(self, config: Config, adapter: Adapter, world: World) -> None:
        self._config, self._world = config, world
        data, train = config.data, config.train
        self.encoder = ModelEncoder(adapter, config, world.device)
        cache = Cache(Path(str(data.cache_dir))) if data.cache else None
        self._memo = memo = Memo(cache.folder / "memo" if cache else None)
        self.sources = sources = Sources(data, buckets_for(data, adapter), memo, lambda: self.store.identity)
        # A stream is too large to keep: its cache is a set of pre-encoded shards.
        keep = cache if sources.catalogues and not data.shards_out else None
        self.store: SampleStore = SampleStore(self.encoder, keep, memo, self._fail)
        dropout = adapter.condition_dropout if train.condition_dropout is None else train.condition_dropout
        self.choices = Choices(train.seed, train.batch_size, data.variants, dropout, sources.weights)
        self.order = Order(sources.catalogues, self.choices)
        self._step, self._places, self._cuts_said = 0, Places(), 0

    def describe(self) -> None:
        sources, fps = self.sources, self._config.data.fps
        for source, weight in zip(sources.all, sources.weights, strict=True):
            share = f", {weight / sum(sources.weights):.0%} of draws" * (len(sources.all) > 1)
            console.say(f"Source: {source.layout}{share}")
        manner = f"at {f'{fps:g}' if fps else 'their own'} fps, with {self.choices.dropout:.0%} of conditions dropped"
        if sources.streams:
            self._describe_streams(manner)
        else:
            self._describe_listings(manner)
        sources.warn()

    def largest_bucket(self) -> Bucket:
        """Of those that the run can draw, or of all if only reading a large dataset could tell."""
        train, catalogues, buckets = self._config.train, self.sources.catalogues, self.sources.buckets.all
        if catalogues and train.steps * train.batch_size <= _DRAWS_SURVEYED:
            buckets = [draw.item.bucket for draw in self._draws(0)]
        elif catalogues and sum(len(one.listing.entries) for one in catalogues) <= _DRAWS_SURVEYED:
            usable = (verdict for one in catalogues for verdict in one.usable(range(len(one.listing.entries))))
            buckets = [verdict.item.bucket for verdict in usable if verdict.item]
        return max(buckets, key=_size)

    def lacks_entries(self, done: int = 0) -> bool:
        """Whether `encode` would run an encoder on any rank. All ranks must ask."""
        return any(self._world.gather(bool(self.store.cache) and self.store.lacks(self._draws(done))))

    def encode(self, done: int = 0) -> int:
        """Fills the cache with what the run will draw, if it uses one. Returns the number of new entries."""
        if out := self._config.data.shards_out:
            raise UserError(
                f"data.shards_out is for `vidtune cache`. To train on its shards: data=webdataset data.path={out}"
            )
        if not self.store.cache:
            return 0
        world, encoded = self._world, 0
        # All ranks share the work. If nodes turn out to have a cache each, a node's ranks then make up what it lacks.
        for share in dict.fromkeys([(world.rank, world.ranks), (world.local_rank, world.local_ranks)]):
            encoded += sum(world.gather(self.store.fill(self._draws(done), *share)))
        console.say(f"Cache: {encoded} new entries in {self.store.cache.folder}")
        self._report_cuts()
        return encoded

    def held_out(self, count: int) -> dict[int, tuple[Item, Tensors]]:
        """This replica's share of up to `count` held-out clips, by place: each one's first window and first caption."""
        config, world, encoder = self._config, self._world, self.encoder
        items = list(enumerate(self.sources.held_out(count)))[world.replica :: world.replicas]
        draws = [Draw(item, 0, 0, (*item.entry.captions, "")[0]) for _, item in items]
        raw = all(draw.item.encoded is None for draw in draws)
        if raw and config.train.condition_noise is not None:
            # The family's own noise, so that runs which differ in theirs are given the same test.
            usual = dataclasses.replace(config, train=dataclasses.replace(config.train, condition_noise=None))
            encoder = ModelEncoder(encoder.adapter, usual, world.device)
        broken: dict[str, str] = {}

        def skip(draw: Draw, reason: str) -> None:
            broken[str(draw.item.entry.path)] = reason

        store = SampleStore(encoder, self.store.cache if raw else None, self._memo, skip)
        if store.cache and draws:
            store.fill(draws)
        samples = [store.finish(fetched) for fetched in prefetch(store.fetch, draws, ahead=2)]
        encoder.release()
        for name, reason in {name: why for some in world.gather(broken) for name, why in some.items()}.items():
            console.warn(f"skipping the held-out {name}: {reason}.")
        return {place: (item, sample) for (place, item), sample in zip(items, samples, strict=True) if sample}

    def batches(self, levels: Levels, position: Mapping[str, Any] | None = None) -> Iterator[list[MicroBatch]]:
        """This rank's micro-batches for each step of the run, or for those after a `position()`.

        Every rank gets the same number in a step. All ranks must iterate together.
        """
        train, world = self._config.train, self._world
        self._step, start = (0, {}) if position is None else self._resumed(position)
        feeder = Feeder(self.store, self.encoder.adapter, levels, train.batch_size, world)
        if self.sources.streams:
            return self._streamed(feeder, start)
        steps = itertools.islice(self.order.steps(train.steps), self._step, None)
        return self._counted(
            feeder.feed(split(draws, train.micro_batch, world.replicas)[world.replica] for draws in steps)
        )

    def position(self) -> dict[str, Any]:
        """Where the data stands after the last step handed out, as JSON. It fits any hardware. All ranks must ask."""
        lanes = {name: list(place) for some in self._world.gather(self._places) for name, place in some.items()}
        return {"version": POSITION_VERSION, "step": self._step, "order": self._order_key(), "lanes": lanes}

    def skipped(self) -> dict[str, str]:
        """The reason for each clip that any rank has skipped. All ranks must ask."""
        sources, world = self.sources, self._world
        gathered = world.gather({name: why for source in sources.all for name, why in source.skips.reasons.items()})
        reasons = {name: reason for some in gathered for name, reason in some.items()}
        for name, reason in itertools.islice(reasons.items(), 1):
            console.warn(f"{len(reasons)} clips were skipped, such as {name}: {reason}.")
        counts = world.gather([(stream.absent, stream.uncaptioned) for stream in sources.streams])[:: world.team]
        absent, uncaptioned = (sum(pair[column] for some in counts for pair in some) for column in (0, 1))
        if absent:
            console.say(f"Data: {absent} of the rows read had never been downloaded.")
        if uncaptioned and "text" in self.encoder.stages:
            console.warn(f"{uncaptioned} of the clips read were without a caption, and had no text.")
        self._report_cuts()
        sources.warn()
        return reasons

    def _draws(self, done: int) -> Iterator[Draw]:
        """Of the steps after the first `done`."""
        return itertools.chain.from_iterable(itertools.islice(self.order.steps(self._config.train.steps), done, None))

    def _counted(self, steps: Iterator[list[MicroBatch]]) -> Iterator[list[MicroBatch]]:
        for batches in steps:
            self._step += 1
            yield batches

    def _streamed(self, feeder: Feeder, start: Mapping[str, list[int]]) -> Iterator[list[MicroBatch]]:
        train, world = self._config.train, self._world
        steps, positions = (
            range(self._step + 1, train.steps + 1),
            range(world.replica, train.batch_size, world.replicas),
        )
        reader = StreamOrder(self.sources.streams, self.choices).steps(steps, positions, start)
        places = deque[Places]()

        def read(_: int) -> list[list[Draw]]:
            draws, after = next(reader)
            places.append(after)
            return same_shape(draws, train.micro_batch)

        with closing(reader), closing(prefetch(read, steps, ahead=2, threads=1)) as groups:
            for batches in self._counted(feeder.feed(groups)):
                self._places = places.popleft()
                # A rank knows only its own buckets, which decide the count unless clips go one at a time.
                most = math.ceil(train.batch_size / world.replicas)
                yield feeder.padded(batches, most if train.micro_batch == 1 else max(world.gather(len(batches))))

    def _order_key(self) -> str | None:
        """What a lane's place is counted in. A listed dataset's position is just its step."""
        train, streams = self._config.train, self.sources.streams
        shards = [len(stream.addresses) for stream in streams]
        return key_of(train.seed, train.batch_size, self._config.data.shuffle_buffer, shards) if streams else None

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

    def _fail(self, draw: Draw, reason: str) -> None:
        self.sources.all[draw.dataset].skips.fail(draw.item.entry.path, reason)

    def _report_cuts(self) -> None:
        cuts = self._world.gather((self.encoder.cuts, self.encoder.first_cut))[:: self._world.team]
        if (total := sum(count for count, _ in cuts)) > self._cuts_said:
            self._cuts_said, example = total, next(caption for count, caption in cuts if count)
            console.warn(f"{total} captions were truncated to what the text encoder reads, such as {example[:60]!r}….")

    def _describe_streams(self, manner: str) -> None:
        """Reads a few samples, so that a wrong address or missing captions show before any weight is loaded."""
        for stream in self.sources.streams:
            found = [one for one in itertools.islice(stream.verdicts(stream.addresses[0]), _SAMPLES_PEEKED) if one.item]
            if found and "text" in self.encoder.stages and not any(one.entry.captions for one in found):
                raise UserError(
                    f"None of the first clips in {stream.layout} has a caption. Expected 0001.txt beside 0001.mp4.\n"
                    "Name another member with data.caption_suffix, or a field of the .json with data.caption_column."
                )
        console.say(f"Data: {sum(len(stream.addresses) for stream in self.sources.streams)} shards, streamed {manner}")

    def _describe_listings(self, manner: str) -> None:
        catalogues = self.sources.catalogues
        steps = min(self._config.train.steps, math.ceil(_DRAWS_SURVEYED / self.choices.batch_size))
        items = {draw.item.entry.path: draw.item for batch in self.order.steps(steps) for draw in batch}
        uncaptioned = [path for path, item in items.items() if not item.entry.captions]
        if uncaptioned and "text" in self.encoder.stages:
            if len(uncaptioned) == len(items) and not any(
                e.captions for one in catalogues for e in one.listing.entries
            ):
                raise UserError(
                    f"No video has a caption. Write one in {Path(str(uncaptioned[0])).with_suffix('.txt')} and so on, "
                    "or set data.caption_column, data.caption_suffix or data.trigger.\n"
                    "An empty file trains with no text."
                )
            console.warn(f"{len(uncaptioned)} without a caption will train with no text, such as {uncaptioned[0]}.")
        total, skipped = (
            sum(len(one.listing.entries) for one in catalogues),
            sum(one.skips.skipped for one in catalogues),
        )
        console.say(f"Data: {total} videos, {skipped} skipped, {len(items)} drawn in {steps} steps; {manner}")
        if absent := sum(len(one.listing.absent) for one in catalogues):
            console.say(f"Data: {absent} more rows have no video on disk.")
        console.table(("bucket (F×H×W)", "videos"), Counter(item.bucket for item in items.values()).most_common())
