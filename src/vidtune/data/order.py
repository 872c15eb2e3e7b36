"""Which sample stands at each position of each global batch. This follows from the seed, never from the hardware.

`Order` picks the clips of map datasets, and `streams.dataset.StreamOrder` those of tar shards. Both leave the other
choices (dataset, window, caption and condition dropout) to `Choices`.
"""

import bisect
import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vidtune.data.items import DatasetItem
from vidtune.data.map_dataset import EpochPosition, MapDataset
from vidtune.utils import randomness

# Clips are regrouped by length within this many steps.
_STEPS_GROUPED = 8
# A run that draws each variant and caption this many times on average leaves out fewer than 2% of them.
_DRAWS_TO_COVER = 4


@dataclass(frozen=True)
class SampleSpec:
    """One draw from the data. It says which sample to train on, and `SampleStore` turns it into tensors.

    Attributes:
        item: The clip.
        variant: One of the clip's `data.variants` variants. A variant fixes the window and any random conditioning,
            such as an inpainting mask, so that both can be cached.
        start: The window's first frame, counted at the item's fps.
        caption: The one of the clip's captions that is used.
        dropped: Whether condition dropout chose this sample. It then trains the unconditional branch, and its caption
            is empty.
        key: `(seed, step, position in the global batch)`, which seeds the sample's noise and noise level.
        dataset: The index of the clip's dataset in `data.mix`.
        epoch: The epoch of the first dataset in which the sample's step begins, counted from 1. It is None in a stream.
    """

    item: DatasetItem
    variant: int
    start: int
    caption: str
    dropped: bool = False
    key: tuple[int, int, int] = (0, 0, 0)
    dataset: int = 0
    epoch: int | None = dataclasses.field(default=None, compare=False)


def window_start(item: DatasetItem, variant: int, variants: int) -> int:
    """Return the first frame of a variant's window. The windows are spread evenly from the clip's start to its end."""
    return round((item.frames - item.bucket.frames) * variant / max(1, variants - 1))


@dataclass(frozen=True)
class Choices:
    """The random choices at each position of each step, other than the choice of clip.

    Each is seeded by its step and position, so any rank can make it without making those before it. Steps count from
    1, and positions in the global batch from 0.

    Attributes:
        seed: The run's seed.
        batch_size: The size of the global batch.
        variants: The number of variants of each clip.
        dropout: The probability of condition dropout.
        weights: The sampling weight of each dataset.
    """

    seed: int
    batch_size: int
    variants: int
    dropout: float
    weights: Sequence[float]

    def dataset(self, step: int, position: int) -> int:
        """Return the index of the dataset that supplies the clip at a position."""
        bounds = list(itertools.accumulate(self.weights))
        uniform = randomness.uniform(self.seed, (step - 1) * self.batch_size + position, "dataset")
        return bisect.bisect_left(bounds, uniform * bounds[-1])

    def order_key(self, dataset: int) -> tuple[int, ...]:
        """Return the key that seeds a dataset's shuffling.

        The first dataset has the key that it would have alone, so appending a dataset to a mix leaves the order within
        the others as it was.
        """
        return (self.seed, dataset) if dataset else (self.seed,)

    def draw(self, item: DatasetItem, step: int, position: int, dataset: int) -> SampleSpec:
        """Choose the variant, the caption and the condition dropout for the clip at a position."""
        key = (self.seed, step, position)
        variant = int(randomness.uniform(*key, "variant") * self.variants)
        dropped = randomness.uniform(*key, "dropout") < self.dropout
        captions = item.entry.captions
        caption = ""
        if captions and not dropped:
            caption = captions[int(randomness.uniform(*key, "caption") * len(captions))]
        return SampleSpec(item, variant, window_start(item, variant, self.variants), caption, dropped, key, dataset)


class _Pick(NamedTuple):
    """A clip that has been taken from a dataset, and has no position yet."""

    dataset: int
    epoch: int
    item: DatasetItem


class OrderPosition(NamedTuple):
    """A point from which the order can go on without the earlier steps being replayed. Checkpoints store one.

    Attributes:
        step: The number of steps before it. Since clips are regrouped within eight steps, it is a multiple of eight.
        datasets: How far those steps had read each dataset.
    """

    step: int
    datasets: tuple[EpochPosition, ...]


@dataclass
class Order:
    """The order in which the clips of map datasets are trained on. Every rank computes all of it.

    Attributes:
        map_datasets: The datasets, in the order of `data.mix`.
        choices: The random choices other than that of the clip.
        resumed_at: The position in the checkpoint that the job resumes from, if it has one.
    """

    map_datasets: Sequence[MapDataset]
    choices: Choices
    resumed_at: OrderPosition | None = None

    def steps(self, count: int, after: int = 0) -> Iterator[list[SampleSpec]]:
        """Yield the global batches of steps `after + 1` to `count`. A batch may span two epochs."""
        return (specs for specs, _ in self.steps_with_positions(count, after))

    def steps_with_positions(self, count: int, after: int) -> Iterator[tuple[list[SampleSpec], OrderPosition]]:
        """Yield what `steps` does, and with each batch the position for a checkpoint of its step to store."""
        start = self._position_near(after)
        for step, (picks, epoch, position) in zip(range(start.step + 1, count + 1), self._batches(start), strict=False):
            if step > after:
                specs = [self.choices.draw(pick.item, step, index, pick.dataset) for index, pick in enumerate(picks)]
                yield [dataclasses.replace(spec, epoch=epoch + 1) for spec in specs], position

    def samples_to_cache(self, count: int, after: int) -> list[SampleSpec]:
        """Return samples that between them have every window and caption of steps `after + 1` to `count`.

        A short run gets those that it draws. A run that would draw nearly all of them gets them all, without its steps
        being gone through. So the time that this takes is bounded by the size of the dataset, however long the run is.
        """
        if every_sample := self._every_sample(draws=(count - after) * self.choices.batch_size):
            return every_sample
        distinct: dict[tuple[int, int, str], SampleSpec] = {}
        for spec in itertools.chain.from_iterable(self.steps(count, after)):
            distinct.setdefault((id(spec.item), spec.variant, spec.caption), spec)
        return list(distinct.values())

    def _every_sample(self, draws: int) -> list[SampleSpec] | None:
        """Return each variant and caption of every training clip, or None if `draws` are too few to cover them."""
        choices = self.choices
        draws_per_clip = [
            draws * weight / sum(choices.weights) * dataset.smallest_share
            for dataset, weight in zip(self.map_datasets, choices.weights, strict=True)
        ]
        if min(draws_per_clip) < _DRAWS_TO_COVER * choices.variants:
            return None
        specs = []
        for index, dataset in enumerate(self.map_datasets):
            for item in itertools.filterfalse(dataset.holds_out, dataset.usable_items()):
                captions = item.entry.captions or ("",)
                if draws_per_clip[index] < _DRAWS_TO_COVER * len(captions):
                    return None
                # Windows and captions are cached separately, so their combinations need not be listed.
                for number in range(max(choices.variants, len(captions))):
                    variant = number % choices.variants
                    start = window_start(item, variant, choices.variants)
                    specs.append(SampleSpec(item, variant, start, captions[number % len(captions)], dataset=index))
        if specs and choices.dropout:
            specs.append(dataclasses.replace(specs[0], caption="", dropped=True))
        return specs

    def _position_near(self, step: int) -> OrderPosition:
        """Return a position that is at most eight steps before `step`."""
        stored, choices = self.resumed_at, self.choices
        if stored and 0 <= step - stored.step <= _STEPS_GROUPED and len(stored.datasets) == len(self.map_datasets):
            return stored
        # A new run has no stored position, and nor have the checkpoints of earlier versions.
        steps_before = step - step % _STEPS_GROUPED
        if len(self.map_datasets) == 1:
            clips_taken = Counter({0: steps_before * choices.batch_size})
        else:
            earlier_steps, places = range(1, steps_before + 1), range(choices.batch_size)
            clips_taken = Counter(choices.dataset(earlier, place) for earlier in earlier_steps for place in places)
        positions = tuple(
            dataset.position_after(choices.order_key(index), clips_taken[index])
            for index, dataset in enumerate(self.map_datasets)
        )
        return OrderPosition(steps_before, positions)

    def _batches(self, start: OrderPosition) -> Iterator[tuple[list[_Pick], int, OrderPosition]]:
        """Yield the clips of each step after `start` without end, with its epoch and the latest position before it."""
        choices = self.choices
        read_to = list(start.datasets)
        shuffled = [
            dataset.epochs(choices.order_key(index), read_to[index]) for index, dataset in enumerate(self.map_datasets)
        ]

        def pick(step: int, position: int) -> _Pick:
            dataset = choices.dataset(step, position)
            read_to[dataset], item = next(shuffled[dataset])
            return _Pick(dataset, read_to[dataset].epoch, item)

        for first_step in itertools.count(start.step + 1, _STEPS_GROUPED):
            before = OrderPosition(first_step - 1, tuple(read_to))
            batches, epochs = [], []
            for step in range(first_step, first_step + _STEPS_GROUPED):
                batches.append([pick(step, position) for position in range(choices.batch_size)])
                epochs.append(next((taken.epoch for taken in batches[-1] if taken.dataset == 0), read_to[0].epoch))
            spans = (_regroup_by_length(span, choices.seed, first_step) for span in _split_at_epochs(batches))
            for batch, epoch in zip(itertools.chain.from_iterable(spans), epochs, strict=True):
                yield batch, epoch, before


def _split_at_epochs(batches: list[list[_Pick]]) -> Iterator[list[list[_Pick]]]:
    """Split batches into consecutive spans, within which clips can change places without leaving their epoch."""
    span: list[list[_Pick]] = []
    for batch in batches:
        epochs = {(pick.dataset, pick.epoch) for pick in itertools.chain(*span, batch)}
        datasets = {dataset for dataset, _ in epochs}
        if span and len(epochs) > len(datasets):  # With this batch, some dataset would have two epochs in the span.
            yield span
            span = []
        span.append(batch)
    yield span


def _regroup_by_length(batches: list[list[_Pick]], seed: int, first_step: int) -> list[list[_Pick]]:
    """Deal the clips into new batches of similar length, and shuffle those batches.

    Buckets share an area, so clips of similar length have similar token counts, and no rank waits long for another.
    """
    picks = list(itertools.chain.from_iterable(batches))
    if len(batches) == 1 or len({pick.item.bucket.frames for pick in picks}) == 1:
        return batches
    picks.sort(key=lambda pick: pick.item.bucket.frames)
    size = len(batches[0])
    starts = sorted(range(0, len(picks), size), key=lambda at: randomness.uniform(seed, first_step, "grouping", at))
    return [picks[start : start + size] for start in starts]
