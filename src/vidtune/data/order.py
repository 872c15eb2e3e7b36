"""Which sample stands at each position of each step. It follows from the seed, never from the hardware."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from vidtune import randomness
from vidtune.data.catalogue import Catalogue
from vidtune.data.items import Item


@dataclass(frozen=True)
class Draw:
    item: Item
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


def window_start(item: Item, variant: int, variants: int) -> int:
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

    def draw(self, item: Item, step: int, position: int, dataset: int) -> Draw:
        key = (self.seed, step, position)
        variant = int(randomness.chance(*key, "variant") * self.variants)
        dropped = randomness.chance(*key, "dropout") < self.dropout
        captions = ("",) if dropped else item.entry.captions or ("",)
        caption = captions[int(randomness.chance(*key, "caption") * len(captions))]
        return Draw(item, variant, window_start(item, variant, self.variants), caption, dropped, key, dataset)


@dataclass(frozen=True)
class Order:
    catalogues: Sequence[Catalogue]
    choices: Choices

    def steps(self, count: int) -> Iterator[list[Draw]]:
        """The global batches of steps 1 to `count`. A batch may span two epochs."""
        choices = self.choices
        items = [catalogue.epochs(*choices.order_key(number)) for number, catalogue in enumerate(self.catalogues)]
        for step in range(1, count + 1):
            chosen = (choices.dataset(step, position) for position in range(choices.batch_size))
            yield [choices.draw(next(items[number]), step, position, number) for position, number in enumerate(chosen)]
