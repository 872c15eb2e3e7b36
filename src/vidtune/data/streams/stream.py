"""A streamed dataset, raw or pre-encoded."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from vidtune.data.items import Inspector, Item, Verdict
from vidtune.data.skips import Skips
from vidtune.data.sources import Decoder, Shards
from vidtune.data.sources.shards import shown
from vidtune.data.split import Split
from vidtune.data.streams import encoded
from vidtune.data.streams.records import Record, entries, records

# A stream is searched from its start, so the search has to end somewhere.
_SAMPLES_SEARCHED = 5000


class Sample(NamedTuple):
    """Read, but not yet looked at."""

    size: int
    inspect: Callable[[], list[Verdict]]


class Stream:
    def __init__(
        self, shards: Shards, inspector: Inspector, decoder: Decoder, settings: Callable[[], Mapping[str, Any]]
    ) -> None:
        """`settings` gives what a pre-encoded shard must have been made with."""
        self.layout, self.addresses, self.config = shards.layout, shards.addresses, inspector.config
        self._inspector, self._decoder, self._settings = inspector, decoder, settings
        self.skips = Skips(shards.layout, self.config.max_skipped, total=None)
        # Of the samples read so far: those that were never downloaded, and those without a caption.
        self.absent = self.uncaptioned = 0
        self._split = Split.of(self.config)

    @functools.cached_property
    def spares(self) -> bool:
        """Whether it is long enough to hold clips out, which only reading its start can tell."""
        if not self._split.share:
            return False
        samples = itertools.chain.from_iterable(map(self.samples, self.addresses))
        return any(self._split.spares(count) or count == _SAMPLES_SEARCHED for count, _ in enumerate(samples, start=1))

    def holds_out(self, item: Item) -> bool:
        return self._split.holds_out(item.entry.path, item.digest) and self.spares

    def examples(self, held_out: bool) -> Iterator[Item]:
        """The held-out clips, or any, in the shards' own order."""
        if held_out and not self.spares:
            return
        for verdict in itertools.islice(self.verdicts(), _SAMPLES_SEARCHED):
            if verdict.item and (not held_out or self.holds_out(verdict.item)):
                yield verdict.item

    def samples(self, address: str) -> Generator[Sample, None, None]:
        with closing(records(address, self.config.retries)) as found:
            first = next(found, None)
            inspect: Callable[[Record], list[Verdict]] = self._raw
            if first and encoded.is_encoded(first):
                header, shared = encoded.read_header(first)
                encoded.require_settings(shown(address), header["settings"], self._settings())
                inspect, first = (lambda record: [encoded.read_clip(record, shared)]), None
            for record in itertools.chain(filter(None, [first]), found):
                yield Sample(record.size, functools.partial(inspect, record))

    def verdicts(self, *addresses: str) -> Iterator[Verdict]:
        """Of every sample of these shards, or of all, in their own order."""
        for address in addresses or self.addresses:
            for sample in self.samples(address):
                yield from sample.inspect()

    def admit(self, verdict: Verdict, first_pass: bool = True) -> bool:
        """Keeps the record of a sample that is about to be used, and says whether it can be."""
        if verdict.entry.absent:
            self.absent += first_pass
            return False
        self.uncaptioned += first_pass and verdict.item is not None and not verdict.entry.captions
        self.skips.note(verdict.entry.path, verdict.reason)
        self.skips.check()
        return verdict.item is not None

    def _raw(self, record: Record) -> list[Verdict]:
        return list(map(self._inspector.inspect, entries(record, self.config, self._decoder)))
