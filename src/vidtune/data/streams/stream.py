"""A streamed dataset, raw or pre-encoded."""

import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

from vidtune.data.items import Inspector, Verdict
from vidtune.data.skips import Skips
from vidtune.data.sources import Decoder, Shards
from vidtune.data.sources.shards import shown
from vidtune.data.streams import encoded
from vidtune.data.streams.records import Record, entries, records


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
