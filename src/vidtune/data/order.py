"""Which sample stands at each position of each global batch. This follows from the seed, never from the hardware.

`Order` picks the clips of map datasets, and `streams.dataset.StreamOrder` those of tar shards. Both leave the other
choices (dataset, window, caption and condition dropout) to `Choices`.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vidtune.data.items import DatasetItem
from vidtune.data.map_dataset import MapDataset
from vidtune.utils import randomness

# Clips are regrouped by length within this many steps.
_STEPS_GROUPED = 8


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
    """

    item: DatasetItem
    variant: int
    start: int
    caption: str
    dropped: bool = False
    key: tuple[int, int, int] = (0, 0, 0)
    dataset: int = 0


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


@dataclass(frozen=True)
class Order:
    """The order in which the clips of map datasets are trained on. Every rank computes all of it."""

    map_datasets: Sequence[MapDataset]
    choices: Choices

    def steps(self, count: int) -> Iterator[list[SampleSpec]]:
        """Yield the global batches of steps 1 to `count`. A batch may span two epochs."""
        for step, picks in enumerate(itertools.islice(self._batches(), count), start=1):
            yield [self.choices.draw(pick.item, step, position, pick.dataset) for position, pick in enumerate(picks)]

    def _batches(self) -> Iterator[list[_Pick]]:
        """Yield the clips of each global batch, without end."""
        choices = self.choices
        shuffled = [dataset.epochs(*choices.order_key(index)) for index, dataset in enumerate(self.map_datasets)]

        def pick(step: int, position: int) -> _Pick:
            dataset = choices.dataset(step, position)
            epoch, item = next(shuffled[dataset])
            return _Pick(dataset, epoch, item)

        for first_step in itertools.count(1, _STEPS_GROUPED):
            batches = []
            for step in range(first_step, first_step + _STEPS_GROUPED):
                batches.append([pick(step, position) for position in range(choices.batch_size)])
            for span in _split_at_epochs(batches):
                yield from _regroup_by_length(span, choices.seed, first_step)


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
