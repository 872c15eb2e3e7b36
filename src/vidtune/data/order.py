"""Which sample stands at each position of each step. It follows from the seed, never from the hardware."""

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
    item: DatasetItem
    # Which of the item's variants: a variant fixes the window and any random conditioning.
    variant: int
    # The window's first frame, counted at the item's fps.
    start: int
    caption: str
    # Whether it trains the unconditional branch, and so has the empty caption.
    dropped: bool = False
    # (seed, step, position in the global batch), from which the rest of its randomness follows.
    key: tuple[int, int, int] = (0, 0, 0)
    # Which of the mixed datasets it comes from.
    dataset: int = 0


def window_start(item: DatasetItem, variant: int, variants: int) -> int:
    """The variants' windows are spread evenly from the video's start to its end."""
    return round((item.frames - item.bucket.frames) * variant / max(1, variants - 1))


@dataclass(frozen=True)
class Choices:
    """The keyed choices behind each position of each step, other than that of the clip."""

    seed: int
    batch_size: int
    variants: int
    dropout: float
    weights: Sequence[float]

    def dataset(self, step: int, position: int) -> int:
        bounds = list(itertools.accumulate(self.weights))
        chance = randomness.chance(self.seed, (step - 1) * self.batch_size + position, "dataset")
        return bisect.bisect_left(bounds, chance * bounds[-1])

    def order_key(self, dataset: int) -> tuple[int, ...]:
        """Adding a dataset to a mix leaves the order within the others as it was."""
        return (self.seed, dataset) if dataset else (self.seed,)

    def draw(self, item: DatasetItem, step: int, position: int, dataset: int) -> SampleSpec:
        key = (self.seed, step, position)
        variant = int(randomness.chance(*key, "variant") * self.variants)
        dropped = randomness.chance(*key, "dropout") < self.dropout
        captions = ("",) if dropped else item.entry.captions or ("",)
        caption = captions[int(randomness.chance(*key, "caption") * len(captions))]
        return SampleSpec(item, variant, window_start(item, variant, self.variants), caption, dropped, key, dataset)


class _Pick(NamedTuple):
    dataset: int
    epoch: int
    item: DatasetItem


@dataclass(frozen=True)
class Order:
    catalogues: Sequence[MapDataset]
    choices: Choices

    def steps(self, count: int) -> Iterator[list[SampleSpec]]:
        """The global batches of steps 1 to `count`. A batch may span two epochs."""
        for step, picks in enumerate(itertools.islice(self._batches(), count), start=1):
            yield [self.choices.draw(pick.item, step, position, pick.dataset) for position, pick in enumerate(picks)]

    def _batches(self) -> Iterator[list[_Pick]]:
        choices, size = self.choices, self.choices.batch_size
        items = [catalogue.epochs(*choices.order_key(number)) for number, catalogue in enumerate(self.catalogues)]
        for first in itertools.count(1, _STEPS_GROUPED):
            places = itertools.product(range(first, first + _STEPS_GROUPED), range(size))
            picks = [_Pick(number, *next(items[number])) for number in itertools.starmap(choices.dataset, places)]
            for run in _within_epochs([picks[start : start + size] for start in range(0, len(picks), size)]):
                yield from _by_length(run, choices.seed, first)


def _within_epochs(batches: list[list[_Pick]]) -> Iterator[list[list[_Pick]]]:
    """Runs of batches among which clips can change places and stay in their epoch."""
    run: list[list[_Pick]] = []
    for batch in batches:
        epochs = {(pick.dataset, pick.epoch) for picks in (*run, batch) for pick in picks}
        if run and len(epochs) > len({dataset for dataset, _ in epochs}):
            yield run
            run = []
        run.append(batch)
    yield run


def _by_length(batches: list[list[_Pick]], *key: object) -> list[list[_Pick]]:
    """Buckets share an area, so clips of like length have like token counts, and no rank waits for another's."""
    picks, size = [pick for batch in batches for pick in batch], len(batches[0])
    if len(batches) == 1 or len({pick.item.bucket.frames for pick in picks}) == 1:
        return batches
    picks.sort(key=lambda pick: pick.item.bucket.frames)
    starts = sorted(range(0, len(picks), size), key=lambda start: randomness.chance(*key, "grouping", start))
    return [picks[start : start + size] for start in starts]
