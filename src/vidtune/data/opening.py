"""Opens the configured datasets."""

import dataclasses
import functools
import heapq
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from vidtune import console
from vidtune.config.data import DataConfig, datasets
from vidtune.data.buckets import Buckets
from vidtune.data.catalogue import Catalogue
from vidtune.data.items import Inspector, Item
from vidtune.data.memo import Memo, key_of
from vidtune.data.sources import Decoder, Listing, open_source
from vidtune.data.streams.stream import Stream
from vidtune.errors import UserError

Identity = Callable[[], Mapping[str, str]]


class Sources:
    def __init__(self, data: DataConfig, buckets: Buckets, memo: Memo, identity: Identity) -> None:
        """`identity` is that of each stage's encoders, and is asked for only if pre-encoded shards are met."""
        self.buckets = buckets
        self._memo, self._identity, self._said = memo, identity, set[str]()
        self._decoders: list[Decoder] = []
        self.weights = [weight for _, weight in datasets(data)]
        self.all = [self._open(config) for config, _ in datasets(data)]
        self.catalogues = [source for source in self.all if isinstance(source, Catalogue)]
        self.streams = [source for source in self.all if isinstance(source, Stream)]
        if self.catalogues and self.streams:
            raise UserError(
                f"data.mix cannot mix shards ({self.streams[0].layout}) with files ({self.catalogues[0].layout}).\n"
                "Turn the files into shards with `vidtune cache data.shards_out=DIR`, and mix those."
            )
        own = dataclasses.replace(data, mix=None, path=data.holdout_path)
        self._apart = self._open(own) if data.holdout_path else None
        if not self.streams:
            _refuse_stream_keys(data)
        self.warn()

    def held_out(self, count: int) -> list[Item]:
        """Up to `count` videos that never train, from each dataset by its weight. The same ones in every run."""
        if self._apart:
            return _blend([self._apart.examples(held_out=False)], [1], count)
        return _blend([source.examples(held_out=True) for source in self.all], self.weights, count)

    def examples(self, count: int) -> list[Item]:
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
            "bucket table (data.size, data.frames, data.buckets)": key_of(self.buckets.all, self.buckets.stills),
            **{f"data.{key}": getattr(data, key) for key in ("fps", "variants", "trigger")},
        }

    def _open(self, data: DataConfig) -> Catalogue | Stream:
        self._decoders.append(decoder := Decoder(data.encoding))
        found = open_source(data, decoder)
        if isinstance(found, Listing):
            return Catalogue(found, Inspector(data, self.buckets, self._memo))
        # A stream's clips pass too seldom for notes about them to pay.
        return Stream(found, Inspector(data, self.buckets, Memo(None)), decoder, functools.partial(self.settings, data))


def _blend(datasets: Sequence[Iterator[Item]], weights: Sequence[float], count: int) -> list[Item]:
    def turns(items: Iterator[Item], weight: float) -> Iterator[tuple[float, Item]]:
        return (((number + 0.5) / weight, item) for number, item in enumerate(items))

    distinct: dict[str, Item] = {}
    merged = heapq.merge(*map(turns, datasets, weights), key=lambda turn: turn[0])
    while len(distinct) < count and (turn := next(merged, None)):
        distinct.setdefault(turn[1].digest, turn[1])
    return list(distinct.values())


def _refuse_stream_keys(data: DataConfig) -> None:
    for key in ("shuffle_buffer", "retries"):
        if getattr(data, key) != getattr(DataConfig, key):
            raise UserError(f"data.{key}={getattr(data, key)} has no effect on data that is not in shards. Remove it.")
