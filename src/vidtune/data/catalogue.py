"""A listed dataset. A video is opened only when the run first needs to know about it."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from vidtune import randomness
from vidtune.data.items import Inspector, Item, Verdict
from vidtune.data.prefetch import prefetch
from vidtune.data.skips import Skips
from vidtune.data.sources import Listing

_INSPECTED_TOGETHER = 64
_THREADS = 8


class Catalogue:
    def __init__(self, listing: Listing, inspector: Inspector) -> None:
        self.listing, self.layout, self._inspector = listing, listing.layout, inspector
        self.skips = Skips(listing.layout, inspector.config.max_skipped, len(listing.entries))
        self._known: dict[int, Verdict] = {}

    def epochs(self, *key: object) -> Iterator[tuple[int, Item]]:
        """Every usable clip once in each epoch, with its epoch, without end, in an order that follows from `key`."""
        for epoch in itertools.count():
            order = torch.randperm(len(self.listing.entries), generator=randomness.generator(*key, "epoch", epoch))
            for start in range(0, len(order), _INSPECTED_TOGETHER):
                usable = self.usable(order[start : start + _INSPECTED_TOGETHER].tolist())
                yield from ((epoch, verdict.item) for verdict in usable if verdict.item)

    def usable(self, indices: Iterable[int]) -> list[Verdict]:
        """Those of the entries that are usable. The others are reported."""
        indices = list(indices)
        if new := [index for index in indices if index not in self._known]:
            with ThreadPoolExecutor(_THREADS) as pool:
                for index, verdict in zip(new, pool.map(self._inspect, new), strict=True):
                    self.skips.note(verdict.entry.path, verdict.reason)
                    self._known[index] = verdict
        self.skips.check()
        return [self._known[index] for index in indices if self._known[index].item]

    def verdicts(self) -> Iterator[Verdict]:
        """Of every row, in the dataset's own order, and then of those that were never downloaded."""
        yield from prefetch(self._inspect, range(len(self.listing.entries)), _THREADS)
        yield from map(self._inspector.inspect, self.listing.absent)

    def _inspect(self, index: int) -> Verdict:
        return self._inspector.inspect(self.listing.entries[index])
