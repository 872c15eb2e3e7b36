"""A listed dataset. A video is opened only when the run first needs to know about it."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import PurePath

import torch

from vidtune.data.items import DatasetItem, Prober, ProbeResult, Skips, Split
from vidtune.data.sources import DatasetEntry, Listing
from vidtune.data.video import UnusableVideo
from vidtune.errors import UserError
from vidtune.utils import randomness
from vidtune.utils.prefetch import prefetch

_INSPECTED_TOGETHER = 64
_THREADS = 8
# Clips to validate on are looked for among this many rows, so that a huge listing is not walked whole.
_ROWS_SEARCHED = 20_000


class MapDataset:
    def __init__(self, listing: Listing, inspector: Prober) -> None:
        self.listing, self.layout, self._inspector = listing, listing.layout, inspector
        self.skips = Skips(listing.layout, inspector.config.max_skipped, len(listing.entries))
        self._known: dict[int, ProbeResult] = {}
        self._split = Split.of(inspector.config)
        self.spares = self._split.spares(len(listing.entries))

    def epochs(self, *key: object) -> Iterator[tuple[int, DatasetItem]]:
        """Every training clip once in each epoch, with its epoch, without end, in an order that follows from `key`."""
        for epoch in itertools.count():
            order = torch.randperm(len(self.listing.entries), generator=randomness.generator(*key, "epoch", epoch))
            drawn = False
            for start in range(0, len(order), _INSPECTED_TOGETHER):
                for verdict in self.usable(order[start : start + _INSPECTED_TOGETHER].tolist()):
                    if verdict.item and not self.holds_out(verdict.item):
                        drawn = True
                        yield epoch, verdict.item
            if not drawn:
                raise UserError(f"Every usable clip of {self.layout} is held out. Lower data.holdout, or set it to 0.")

    def holds_out(self, item: DatasetItem) -> bool:
        return self.spares and self._split.holds_out(item.entry.path, item.digest)

    def examples(self, held_out: bool) -> Iterator[DatasetItem]:
        """The held-out clips, or any, in a fixed order that mixes the rows. New rows leave the old ones in theirs."""
        if held_out and not self.spares:
            return
        entries = sorted(self.listing.entries[:_ROWS_SEARCHED], key=_rank)
        with closing(prefetch(functools.partial(self._example, held_out), entries, _THREADS)) as found:
            yield from filter(None, found)

    def _example(self, held_out: bool, entry: DatasetEntry) -> DatasetItem | None:
        try:
            # A hash costs less than a probe, and rules out most videos.
            if held_out and not self._split.holds_out(entry.path, self._inspector.memo.digest(entry.path)):
                return None
        except (OSError, UnusableVideo):
            return None  # Training reports it, when its turn comes.
        return self._inspector.inspect(entry).item

    def usable(self, indices: Iterable[int]) -> list[ProbeResult]:
        """Those of the entries that are usable. The others are reported."""
        indices = list(indices)
        if new := [index for index in indices if index not in self._known]:
            with ThreadPoolExecutor(_THREADS) as pool:
                for index, verdict in zip(new, pool.map(self._inspect, new), strict=True):
                    self.skips.note(verdict.entry.path, verdict.reason)
                    self._known[index] = verdict
        self.skips.check()
        return [self._known[index] for index in indices if self._known[index].item]

    def verdicts(self) -> Iterator[ProbeResult]:
        """Of every row, in the dataset's own order, and then of those that were never downloaded."""
        yield from prefetch(self._inspect, range(len(self.listing.entries)), _THREADS)
        yield from map(self._inspector.inspect, self.listing.absent)

    def _inspect(self, index: int) -> ProbeResult:
        return self._inspector.inspect(self.listing.entries[index])


def _rank(entry: DatasetEntry) -> float:
    """Without the folders, which differ from machine to machine."""
    return randomness.chance("example", PurePath(str(entry.path)).name)
