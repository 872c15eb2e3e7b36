"""The streaming dataset, and the order in which its clips are trained on.

Each position of the global batch reads a *substream* of its own: an endless, shuffled sequence of clips from its share
of the tar shards. With a batch size of 8 there are 8 substreams, and each gives one clip to every step. A data-parallel
rank reads only the substreams of its own positions. So no rank waits for another's tar shards, none runs out of data,
and the order does not depend on the number of ranks. Checkpoints store how far each substream has come, under the key
`lanes`.

A substream reads one *unit* after another. A unit is a whole tar shard, or every n-th sample of one if there are fewer
tar shards than substreams. An epoch is a shuffled list of all the units, and the substreams take the units of one epoch
after another in turn. Within a unit, samples are read and shuffled a *block* at a time, and `data.shuffle_buffer` is
the size of all the substreams' blocks together.
"""

import functools
import itertools
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from vidtune.data.holdout import HoldoutSplit
from vidtune.data.items import DatasetItem, Prober, ProbeResult, SkipLog
from vidtune.data.order import Choices, SampleSpec
from vidtune.data.sources import Decoder, TarShards
from vidtune.data.sources.tar_shards import redact_url
from vidtune.data.streams import encoded
from vidtune.data.streams.members import sort_members, unused_notice
from vidtune.data.streams.tar import TarSample, entries_of, read_samples
from vidtune.utils import randomness

# Validation clips are looked for from the start of a stream, so the search has to end somewhere.
_SAMPLES_SEARCHED = 5000
_CLIPS_PEEKED = 16
# A block ends early once it holds this many bytes for each sample that it may hold. That bounds the memory of a block
# of large samples, as data.shuffle_buffer does that of a block of small ones.
BYTES_PER_SAMPLE = 32 * 2**20


class UnprobedSample(NamedTuple):
    """A sample of a tar shard that has been read into memory. Probing is put off, since it may be passed over.

    Attributes:
        size: Its size in bytes.
        probe: Returns a result for each clip in the sample. There is usually one.
    """

    size: int
    probe: Callable[[], list[ProbeResult]]


class StreamingDataset:
    """A dataset of tar shards, which hold either videos or encoded clips. Its length is not known.

    Args:
        shards: The tar shards.
        prober: Measures the videos in them.
        decoder: Decodes the caption files in them.
        settings: Returns the settings that an encoded shard must have been made with.

    Attributes:
        layout: A few words for messages, on where the dataset is.
        addresses: The path or URL of each tar shard.
        config: This dataset's `data` settings.
        inputs: The named inputs that the model takes, the loss mask among them.
        skips: The clips that this rank has skipped so far.
        absent: How many of the samples that this rank read in the first epoch had never been downloaded.
        uncaptioned: How many of the usable clips that this rank read in the first epoch had no caption.
        unused_members: The labels of the members that look like inputs and are not used, in the samples probed so far.
    """

    def __init__(
        self, shards: TarShards, prober: Prober, decoder: Decoder, settings: Callable[[], Mapping[str, Any]]
    ) -> None:
        self.layout = shards.layout
        self.addresses = shards.addresses
        self.config = prober.config
        self.inputs = prober.inputs
        self.skips = SkipLog(shards.layout, self.config.max_skipped, total=None)
        self.absent = 0
        self.uncaptioned = 0
        self.unused_members: set[str] = set()
        self._prober = prober
        self._decoder = decoder
        self._settings = settings
        self._split = HoldoutSplit.from_config(self.config)

    def samples(self, address: str) -> Generator[UnprobedSample, None, None]:
        """Yield the samples of one tar shard in their stored order. Close the generator to close the tar shard.

        Raises `UserError` for an encoded shard that was made with other settings.
        """
        with closing(read_samples(address, self.config.retries)) as stored:
            first = next(stored, None)
            if first is None:
                return
            if encoded.is_encoded(first):
                header, shared = encoded.read_header(first)
                encoded.require_settings(redact_url(address), header["settings"], self._settings())
                encoded.require_inputs(redact_url(address), header, self.config.inputs)
                for sample in stored:
                    yield UnprobedSample(sample.size, functools.partial(self._probe_encoded, sample, shared))
            else:
                for sample in itertools.chain([first], stored):
                    yield UnprobedSample(sample.size, functools.partial(self._probe_videos, sample))

    def probe_all(self, *addresses: str) -> Iterator[ProbeResult]:
        """Probe every clip of the given tar shards, or of all if none is given, in their stored order.

        This yields unusable clips too, and does not add them to `skips`.
        """
        for address in addresses or self.addresses:
            for sample in self.samples(address):
                yield from sample.probe()

    def first_clips(self) -> list[ProbeResult]:
        """Probe a few clips from the start of the first tar shard, which show how the dataset is laid out."""
        return list(itertools.islice(self.probe_all(self.addresses[0]), _CLIPS_PEEKED))

    def admit(self, result: ProbeResult, first_pass: bool = True) -> bool:
        """Count a probed clip whose turn has come, and return whether it is usable.

        `first_pass` says whether this is the first epoch. Raises `UserError` if too many clips have been skipped.
        """
        if result.entry.absent:
            if first_pass:
                self.absent += 1
            return False
        usable = result.item is not None
        if first_pass and usable and not result.entry.captions:
            self.uncaptioned += 1
        self.skips.note(result.entry.name, result.reason)
        self.skips.check()
        return usable

    @functools.cached_property
    def has_holdout(self) -> bool:
        """Whether the dataset names clips to hold out, or is large enough for a share. This reads its first samples."""
        if self._held_out_in(self.addresses[0]) is not None:
            return True
        if not self._split.share:
            return False
        samples = itertools.chain.from_iterable(map(self.samples, self.addresses))
        for count, _ in enumerate(samples, start=1):
            if self._split.applies_to(count) or count == _SAMPLES_SEARCHED:
                return True
        return False

    def _held_out_in(self, address: str) -> int | None:
        """Return how many clips of its dataset's own validation split an encoded shard has, or None without a split."""
        with closing(read_samples(address, self.config.retries)) as stored:
            first = next(stored, None)
        return encoded.read_header(first)[0].get("held_out") if first and encoded.is_encoded(first) else None

    def holds_out(self, item: DatasetItem) -> bool:
        """Return whether a clip is kept out of training, for validation."""
        entry = item.entry
        if entry.split:
            return entry.split == "held_out"
        return self._split.holds_out(entry.path, entry.group or item.file_digest or item.digest) and self.has_holdout

    def examples(self, held_out: bool) -> Iterator[DatasetItem]:
        """Yield the held-out clips, or any usable clips if `held_out` is false, in their stored order."""
        if held_out and not self.has_holdout:
            return
        addresses: Iterable[str] = self.addresses
        if held_out and self._held_out_in(self.addresses[0]) is not None:
            # A validation split often comes last, so the shards that have none of it are passed over.
            addresses = (address for address in self.addresses if self._held_out_in(address) != 0)
        results = itertools.chain.from_iterable(map(self.probe_all, addresses))
        for result in itertools.islice(results, _SAMPLES_SEARCHED):
            if result.item and (not held_out or self.holds_out(result.item)):
                yield result.item

    def notices(self, hints: Mapping[str, str]) -> list[str]:
        """Return a warning for each kind of member that has turned out to be unused, with the model's `hints`."""
        return [f"{self.layout}: {unused_notice(label, self.inputs, hints)}" for label in sorted(self.unused_members)]

    def _probe_videos(self, sample: TarSample) -> list[ProbeResult]:
        members = sort_members((f".{name}" for name in sample.fields), self.config, self.inputs)
        self.unused_members |= members.unused
        return [self._prober.probe(entry) for entry in entries_of(sample, members, self.config, self._decoder)]

    def _probe_encoded(self, sample: TarSample, shared: encoded.Packed) -> list[ProbeResult]:
        return [encoded.read_clip(sample, shared, [name for name, label in self.config.inputs.items() if not label])]


class Cursor(NamedTuple):
    """How far a substream has come. Checkpoints store it as a list, so the order of the fields must not change.

    Attributes:
        units: The number of units that the substream has finished, over all epochs.
        block_start: The number of samples of the current unit that come before the current block.
        clips_taken: The number of clips that have been taken from the current block, including any that were skipped.
    """

    units: int = 0
    block_start: int = 0
    clips_taken: int = 0


# The cursor of each substream, under the name "<index of the dataset>:<position in the global batch>".
Cursors = dict[str, Cursor]


@dataclass(frozen=True)
class StreamOrder:
    """The order in which the clips of streaming datasets are trained on. A rank computes only its own positions."""

    streams: Sequence[StreamingDataset]
    choices: Choices

    def steps(
        self, steps: range, positions: range, start: Mapping[str, Sequence[int]]
    ) -> Generator[tuple[list[SampleSpec], Cursors], None, None]:
        """Read the draws of some positions of the global batch. Close the generator to close its tar shards.

        Args:
            steps: The steps to read, counted from 1.
            positions: The positions in the global batch that this rank trains on.
            start: The cursors that were yielded with the step before `steps`. It is empty for a new run.

        Yields:
            For each step, the draws at `positions`, and the cursors of their substreams after that step.
        """
        choices = self.choices
        block_size = max(1, self.streams[0].config.shuffle_buffer // (choices.batch_size * len(self.streams)))
        cursors: Cursors = {}
        readers: dict[str, Iterator[tuple[DatasetItem, Cursor]]] = {}
        with ExitStack() as stack:
            for dataset, stream in enumerate(self.streams):
                for position in positions:
                    name = _substream_name(dataset, position)
                    cursors[name] = Cursor(*start.get(name, ()))
                    substream = Substream(stream, choices.order_key(dataset), position, choices.batch_size, block_size)
                    readers[name] = stack.enter_context(closing(substream.items(cursors[name])))
            for step in steps:
                draws = []
                for position in positions:
                    dataset = choices.dataset(step, position)
                    name = _substream_name(dataset, position)
                    item, cursors[name] = next(readers[name])
                    draws.append(choices.draw(item, step, position, dataset))
                yield draws, dict(cursors)


def _substream_name(dataset: int, position: int) -> str:
    return f"{dataset}:{position}"


@dataclass(frozen=True)
class Substream:
    """The clips that one position of the global batch reads from one dataset.

    Attributes:
        stream: The dataset.
        key: Seeds the shuffling. All the substreams of a dataset have the same key.
        position: The position in the global batch.
        batch_size: The size of the global batch, which is the number of substreams that share the dataset.
        block_size: The largest number of samples that are shuffled together.
    """

    stream: StreamingDataset
    key: tuple[int, ...]
    position: int
    batch_size: int
    block_size: int

    def items(self, cursor: Cursor) -> Generator[tuple[DatasetItem, Cursor], None, None]:
        """Yield the training clips after `cursor` without end, each with the cursor from which to resume after it.

        Raises `UserError` if the dataset has no clip to train on.
        """
        addresses = self.stream.addresses
        units_per_shard = math.ceil(self.batch_size / len(addresses))
        units_per_epoch = len(addresses) * units_per_shard
        # The units that have been read from their start since the last usable clip. Once that is all, none will come.
        empty_units: set[int] = set()
        while len(empty_units) < units_per_epoch:
            epoch, index = divmod(cursor.units * self.batch_size + self.position, units_per_epoch)
            unit = int(_permutation(units_per_epoch, *self.key, "shards", epoch)[index])
            shard, offset = divmod(unit, units_per_shard)
            if cursor.block_start == 0 and cursor.clips_taken == 0:
                empty_units.add(unit)
            with closing(self.stream.samples(addresses[shard])) as samples:
                first = offset + cursor.block_start * units_per_shard
                own_samples = itertools.islice(samples, first, None, units_per_shard)
                for item, after in self._shuffled_clips(own_samples, cursor, first_pass=epoch == 0):
                    empty_units.clear()
                    yield item, after
            cursor = Cursor(units=cursor.units + 1)
        raise self.stream.skips.nothing_left()

    def _shuffled_clips(
        self, samples: Iterator[UnprobedSample], cursor: Cursor, first_pass: bool
    ) -> Iterator[tuple[DatasetItem, Cursor]]:
        """Yield the training clips in the rest of one unit. `samples` begins with the block that `cursor` is in."""
        units, block_start, already_taken = cursor
        while block := self._next_block(samples):
            generator = randomness.generator(*self.key, "block", self.position, units, block_start)
            order = torch.randperm(len(block), generator=generator).tolist()
            results = (result for index in order for result in block[index].probe())
            for taken, result in enumerate(results, start=1):
                if taken <= already_taken or not self.stream.admit(result, first_pass):
                    continue
                if result.item and not self.stream.holds_out(result.item):
                    yield result.item, Cursor(units, block_start, taken)
            block_start += len(block)
            already_taken = 0
            block.clear()  # Frees these samples before the next block is read.

    def _next_block(self, samples: Iterator[UnprobedSample]) -> list[UnprobedSample]:
        block = []
        bytes_left = self.block_size * BYTES_PER_SAMPLE
        for sample in itertools.islice(samples, self.block_size):
            block.append(sample)
            bytes_left -= sample.size
            if bytes_left <= 0:
                break
        return block


@functools.lru_cache(maxsize=8)
def _permutation(count: int, *key: object) -> torch.Tensor:
    """Return a seeded permutation of `range(count)`. It is cached, since all substreams ask for it in each epoch."""
    return torch.randperm(count, generator=randomness.generator(*key))
