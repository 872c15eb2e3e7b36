"""The order of streamed samples.

Each position of the global batch is fed by a lane of its own, and a replica reads only the lanes of its positions.
So no rank waits for another's shards, none runs dry, and the order does not depend on how many ranks there are.

An epoch is a shuffled list of units, and lanes take the units of one epoch after another in turn. A unit is a shard,
or every n-th sample of one when there are fewer shards than lanes. It is shuffled a block at a time.
"""

import functools
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vidtune import randomness
from vidtune.data.items import Item
from vidtune.data.order import Choices, Draw
from vidtune.data.streams.stream import Sample, Stream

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
    stream: Stream
    key: tuple[int, ...]
    number: int
    lanes: int
    block: int

    def items(self, place: Place) -> Generator[tuple[Item, Place], None, None]:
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

    def _unit(self, samples: Iterator[Sample], place: Place, first_pass: bool) -> Iterator[tuple[Item, Place]]:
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
    streams: Sequence[Stream]
    choices: Choices

    def steps(
        self, steps: range, positions: range, start: Mapping[str, Sequence[int]]
    ) -> Generator[tuple[list[Draw], Places], None, None]:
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
