"""The order of streamed samples.

Each position of the global batch is fed by a lane of its own, and a replica reads only the lanes of its positions.
So no rank waits for another's shards, none runs dry, and the order does not depend on how many ranks there are.

An epoch is a shuffled list of units, and lanes take the units of one epoch after another in turn. A unit is a shard,
or every n-th sample of one when there are fewer shards than lanes. It is shuffled a block at a time.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vidtune.data.items import DatasetItem, Prober, ProbeResult, Skips, Split
from vidtune.data.order import Choices, SampleSpec
from vidtune.data.sources import Decoder, TarShards
from vidtune.data.sources.tar_shards import shown
from vidtune.data.streams import encoded
from vidtune.data.streams.tar import TarSample, entries, records
from vidtune.utils import randomness

# A stream is searched from its start, so the search has to end somewhere.
_SAMPLES_SEARCHED = 5000


class Sample(NamedTuple):
    """Read, but not yet looked at."""

    size: int
    inspect: Callable[[], list[ProbeResult]]


class StreamingDataset:
    def __init__(
        self, shards: TarShards, inspector: Prober, decoder: Decoder, settings: Callable[[], Mapping[str, Any]]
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

    def holds_out(self, item: DatasetItem) -> bool:
        return self._split.holds_out(item.entry.path, item.digest) and self.spares

    def examples(self, held_out: bool) -> Iterator[DatasetItem]:
        """The held-out clips, or any, in the shards' own order."""
        if held_out and not self.spares:
            return
        for verdict in itertools.islice(self.verdicts(), _SAMPLES_SEARCHED):
            if verdict.item and (not held_out or self.holds_out(verdict.item)):
                yield verdict.item

    def samples(self, address: str) -> Generator[Sample, None, None]:
        with closing(records(address, self.config.retries)) as found:
            first = next(found, None)
            inspect: Callable[[TarSample], list[ProbeResult]] = self._raw
            if first and encoded.is_encoded(first):
                header, shared = encoded.read_header(first)
                encoded.require_settings(shown(address), header["settings"], self._settings())
                inspect, first = (lambda record: [encoded.read_clip(record, shared)]), None
            for record in itertools.chain(filter(None, [first]), found):
                yield Sample(record.size, functools.partial(inspect, record))

    def verdicts(self, *addresses: str) -> Iterator[ProbeResult]:
        """Of every sample of these shards, or of all, in their own order."""
        for address in addresses or self.addresses:
            for sample in self.samples(address):
                yield from sample.inspect()

    def admit(self, verdict: ProbeResult, first_pass: bool = True) -> bool:
        """Keeps the record of a sample that is about to be used, and says whether it can be."""
        if verdict.entry.absent:
            self.absent += first_pass
            return False
        self.uncaptioned += first_pass and verdict.item is not None and not verdict.entry.captions
        self.skips.note(verdict.entry.path, verdict.reason)
        self.skips.check()
        return verdict.item is not None

    def _raw(self, record: TarSample) -> list[ProbeResult]:
        return list(map(self._inspector.inspect, entries(record, self.config, self._decoder)))


# Bounds a block of large samples, as data.shuffle_buffer does one of small samples.
_BYTES_PER_SAMPLE = 32 * 2**20


class Place(NamedTuple):
    """How far a lane has come."""

    units: int = 0
    # The samples of the present unit that come before the present block, and the clips taken from that block.
    passed: int = 0
    taken: int = 0


# By "dataset:lane".
Places = dict[str, Place]


@dataclass(frozen=True)
class Lane:
    stream: StreamingDataset
    key: tuple[int, ...]
    number: int
    lanes: int
    block: int

    def items(self, place: Place) -> Generator[tuple[DatasetItem, Place], None, None]:
        """Without end. With each item comes the place from which to go on after it."""
        addresses = self.stream.addresses
        parts = math.ceil(self.lanes / len(addresses))
        count, barren = len(addresses) * parts, set[int]()
        while len(barren) < count:
            epoch, index = divmod(place.units * self.lanes + self.number, count)
            unit = int(_shuffled(count, *self.key, "shards", epoch)[index])
            if not (place.passed or place.taken):
                barren.add(unit)
            with closing(self.stream.samples(addresses[unit // parts])) as samples:
                own = itertools.islice(samples, unit % parts + place.passed * parts, None, parts)
                for found in self._unit(own, place, first_pass=epoch == 0):
                    barren.clear()
                    yield found
            place = Place(place.units + 1)
        raise self.stream.skips.nothing_left()

    def _unit(self, samples: Iterator[Sample], place: Place, first_pass: bool) -> Iterator[tuple[DatasetItem, Place]]:
        units, passed, already = place
        while block := self._next_block(samples):
            generator = randomness.generator(*self.key, "block", self.number, units, passed)
            order = torch.randperm(len(block), generator=generator).tolist()
            verdicts = (verdict for index in order for verdict in block[index].inspect())
            for taken, verdict in enumerate(verdicts, start=1):
                usable = taken > already and self.stream.admit(verdict, first_pass)
                if usable and verdict.item and not self.stream.holds_out(verdict.item):
                    yield verdict.item, Place(units, passed, taken)
            passed, already = passed + len(block), 0
            block.clear()

    def _next_block(self, samples: Iterator[Sample]) -> list[Sample]:
        block, room = [], self.block * _BYTES_PER_SAMPLE
        for sample in itertools.islice(samples, self.block):
            block.append(sample)
            if (room := room - sample.size) <= 0:
                break
        return block


@functools.lru_cache(maxsize=8)
def _shuffled(count: int, *key: object) -> torch.Tensor:
    return torch.randperm(count, generator=randomness.generator(*key))


@dataclass(frozen=True)
class StreamOrder:
    streams: Sequence[StreamingDataset]
    choices: Choices

    def steps(
        self, steps: range, positions: range, start: Mapping[str, Sequence[int]]
    ) -> Generator[tuple[list[SampleSpec], Places], None, None]:
        """The draws at `positions` of each step, with the places of their lanes after it."""
        choices = self.choices
        block = max(1, self.streams[0].config.shuffle_buffer // (choices.batch_size * len(self.streams)))
        places, lanes = Places(), {}
        with ExitStack() as stack:
            for (number, stream), position in itertools.product(enumerate(self.streams), positions):
                name = f"{number}:{position}"
                places[name] = Place(*start.get(name, ()))
                lane = Lane(stream, choices.order_key(number), position, choices.batch_size, block)
                lanes[name] = stack.enter_context(closing(lane.items(places[name])))
            for step in steps:
                draws = []
                for position in positions:
                    number = choices.dataset(step, position)
                    item, places[f"{number}:{position}"] = next(lanes[f"{number}:{position}"])
                    draws.append(choices.draw(item, step, position, number))
                yield draws, dict(places)
