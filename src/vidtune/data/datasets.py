"""What a job says about its data before it starts, and what it refuses on that first look."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from vidtune.config.schema import Config, DataConfig
from vidtune.config.validate_data import datasets
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Memo, stable_hash
from vidtune.data.items import DatasetItem, Prober
from vidtune.data.map_dataset import MapDataset
from vidtune.data.order import Choices, Order
from vidtune.data.sources import Decoder, Listing, open_source
from vidtune.data.streams.dataset import StreamingDataset
from vidtune.errors import UserError
from vidtune.utils import console

Identity = Callable[[], Mapping[str, str]]


class Datasets:
    """The datasets of a run. Create it with `Datasets.open`."""

    def __init__(self, buckets: Buckets, memo: Memo, identity: Identity) -> None:
        self.buckets = buckets
        self._memo = memo
        self._identity = identity
        self.all: list[MapDataset | StreamingDataset] = []
        self.weights: list[float] = []
        self.catalogues: list[MapDataset] = []
        self.streams: list[StreamingDataset] = []
        self._apart: MapDataset | StreamingDataset | None = None
        self._decoders: list[Decoder] = []
        self._said: set[str] = set()

    @classmethod
    def open(cls, data: DataConfig, buckets: Buckets, memo: Memo, identity: Identity) -> "Datasets":
        """List the files or tar shards of every dataset in `data`, and print the warnings that this raises.

        `identity` returns the identity of each stage's encoders. It is called only if an encoded shard is met.
        """
        self = cls(buckets, memo, identity)
        self.weights = [weight for _, weight in datasets(data)]
        self.all = [self._open(config) for config, _ in datasets(data)]
        self.catalogues = [source for source in self.all if isinstance(source, MapDataset)]
        self.streams = [source for source in self.all if isinstance(source, StreamingDataset)]
        if self.catalogues and self.streams:
            raise UserError(
                f"data.mix cannot mix shards ({self.streams[0].layout}) with files ({self.catalogues[0].layout}).\n"
                "Turn the files into shards with `vidtune cache data.shards_out=DIR`, and mix those."
            )
        if data.holdout_path:
            self._apart = self._open(dataclasses.replace(data, mix=None, path=data.holdout_path))
        if not self.streams:
            _refuse_stream_keys(data)
        self.warn()
        return self

    def held_out(self, count: int) -> list[DatasetItem]:
        """Up to `count` videos that never train, from each dataset by its weight. The same ones in every run."""
        if self._apart:
            return _blend([self._apart.examples(held_out=False)], [1], count)
        return _blend([source.examples(held_out=True) for source in self.all], self.weights, count)

    def examples(self, count: int) -> list[DatasetItem]:
        """Videos to imitate in samples: held-out ones if there are any."""
        anyhow = [source.examples(held_out=False) for source in self.all]
        return self.held_out(count) or _blend(anyhow, self.weights, count)

    def warn(self) -> None:
        """Gives the notices that have come up since the last call."""
        notices = [*self.buckets.notices, *(text for one in self.catalogues for text in one.listing.notices)]
        for notice in (*notices, *(text for decoder in self._decoders for text in decoder.notices())):
            if notice not in self._said:
                self._said.add(notice)
                console.warn(notice)

    def settings(self, data: DataConfig) -> dict[str, Any]:
        """All that decides what a pre-encoded shard holds."""
        return {
            **{f"{stage} encoder": identity for stage, identity in self._identity().items()},
            "bucket table (data.size, data.frames, data.buckets)": stable_hash(self.buckets.all, self.buckets.stills),
            **{f"data.{key}": getattr(data, key) for key in ("fps", "variants", "trigger")},
        }

    def _open(self, data: DataConfig) -> MapDataset | StreamingDataset:
        self._decoders.append(decoder := Decoder(data.encoding))
        found = open_source(data, decoder)
        if isinstance(found, Listing):
            return MapDataset(found, Prober(data, self.buckets, self._memo))
        # A stream's clips pass too seldom for notes about them to pay.
        return StreamingDataset(
            found, Prober(data, self.buckets, Memo(None)), decoder, functools.partial(self.settings, data)
        )


def _blend(datasets: Sequence[Iterator[DatasetItem]], weights: Sequence[float], count: int) -> list[DatasetItem]:
    def turns(items: Iterator[DatasetItem], weight: float) -> Iterator[tuple[float, DatasetItem]]:
        return (((number + 0.5) / weight, item) for number, item in enumerate(items))

    distinct: dict[str, DatasetItem] = {}
    merged = heapq.merge(*map(turns, datasets, weights), key=lambda turn: turn[0])
    while len(distinct) < count and (turn := next(merged, None)):
        distinct.setdefault(turn[1].digest, turn[1])
    return list(distinct.values())


def _refuse_stream_keys(data: DataConfig) -> None:
    for key in ("shuffle_buffer", "retries"):
        if getattr(data, key) != getattr(DataConfig, key):
            raise UserError(f"data.{key}={getattr(data, key)} has no effect on data that is not in shards. Remove it.")


# The summary describes this many draws, so that a large dataset is not opened whole before the first step.
DRAWS_SURVEYED = 2000
_SAMPLES_PEEKED = 16


def describe_data(config: Config, sources: Datasets, order: Order, choices: Choices, text: bool) -> None:
    """`text` says whether the model reads captions."""
    fps = config.data.fps
    for source, weight in zip(sources.all, sources.weights, strict=True):
        share = f", {weight / sum(sources.weights):.0%} of draws" * (len(sources.all) > 1)
        console.say(f"Source: {source.layout}{share}")
    manner = f"at {f'{fps:g}' if fps else 'their own'} fps, with {choices.dropout:.0%} of conditions dropped"
    if sources.streams:
        _describe_streams(sources, text, manner)
    else:
        steps = min(config.train.steps, math.ceil(DRAWS_SURVEYED / choices.batch_size))
        _describe_listings(sources, order, steps, text, manner)
    sources.warn()


def _describe_streams(sources: Datasets, text: bool, manner: str) -> None:
    """Reads a few samples, so that a wrong address or missing captions show before any weight is loaded."""
    for stream in sources.streams:
        found = [one for one in itertools.islice(stream.verdicts(stream.addresses[0]), _SAMPLES_PEEKED) if one.item]
        if found and text and not any(one.entry.captions for one in found):
            raise UserError(
                f"None of the first clips in {stream.layout} has a caption. Expected 0001.txt beside 0001.mp4.\n"
                "Name another member with data.caption_suffix, or a field of the .json with data.caption_column."
            )
    console.say(f"Data: {sum(len(stream.addresses) for stream in sources.streams)} shards, streamed {manner}")


def _describe_listings(sources: Datasets, order: Order, steps: int, text: bool, manner: str) -> None:
    catalogues = sources.catalogues
    items = {draw.item.entry.path: draw.item for batch in order.steps(steps) for draw in batch}
    uncaptioned = [path for path, item in items.items() if not item.entry.captions]
    if uncaptioned and text:
        if len(uncaptioned) == len(items) and not any(e.captions for one in catalogues for e in one.listing.entries):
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
