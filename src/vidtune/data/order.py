"""Which sample stands at each position of each step. It follows from the seed, never from the hardware."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from vidtune import randomness
from vidtune.data.catalogue import Catalogue, Item
from vidtune.errors import UserError

_INSPECTED_TOGETHER = 64


@dataclass(frozen=True)
class Draw:
    item: Item
    # Which of the item's variants: a variant fixes the window and any random conditioning.
    variant: int
    # The window's first frame, counted at the item's fps.
    start: int
    # Whether it trains the unconditional branch.
    dropped: bool
    # (seed, step, position in the global batch), from which the rest of its randomness follows.
    key: tuple[int, int, int]

    @property
    def caption(self) -> str:
        return "" if self.dropped else self.item.entry.caption or ""


@dataclass(frozen=True)
class Order:
    catalogue: Catalogue
    seed: int
    batch_size: int
    variants: int
    dropout: float

    def steps(self, count: int) -> Iterator[list[Draw]]:
        """The global batches of steps 1 to `count`. A batch may span two epochs."""
        items = self._items()
        for step in range(1, count + 1):
            yield [self._draw(next(items), (self.seed, step, position)) for position in range(self.batch_size)]

    def _items(self) -> Iterator[Item]:
        catalogue = self.catalogue
        for epoch in itertools.count():
            shuffled = torch.randperm(len(catalogue.entries), generator=randomness.generator(self.seed, "epoch", epoch))
            usable = 0
            for start in range(0, len(shuffled), _INSPECTED_TOGETHER):
                items = catalogue.items(shuffled[start : start + _INSPECTED_TOGETHER].tolist())
                usable += len(items)
                yield from items
            if not usable:
                path, reason = next(iter(catalogue.skipped.items()))
                raise UserError(
                    f"None of the {len(catalogue.entries)} videos is usable. For one, {path}: {reason}.\n"
                    "If they are too short, lower data.frames or raise data.fps."
                )

    def _draw(self, item: Item, key: tuple[int, int, int]) -> Draw:
        variant = int(randomness.chance(*key, "variant") * self.variants)
        # The variants' windows are spread evenly from the video's start to its end.
        start = round((item.frames - item.bucket.frames) * variant / max(1, self.variants - 1))
        return Draw(item, variant, start, randomness.chance(*key, "dropout") < self.dropout, key)
