"""The map-style dataset, whose clips are files that can be read in any order."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import torch

from vidtune.data.items import DatasetItem, HoldoutSplit, Measurement, Prober, ProbeResult, SkipLog
from vidtune.data.ranks import THREADS, Ranks, map_over_ranks
from vidtune.data.sources import DatasetEntry, Listing
from vidtune.data.video import UnusableVideo
from vidtune.errors import UserError
from vidtune.utils import randomness
from vidtune.utils.prefetch import prefetch

# Clips are probed at least this many at a time.
_PROBE_BATCH = 64
# Validation clips are looked for among this many entries, so that a huge listing is not walked in full.
_ENTRIES_SEARCHED = 20_000


class EpochPosition(NamedTuple):
    """How far a dataset has been read. Checkpoints store it as a list, so the order of the fields must not change.

    Attributes:
        epoch: The current epoch, counted from 0.
        entries_read: The number of that epoch's shuffled entries that have been passed, usable or not.
    """

    epoch: int = 0
    entries_read: int = 0


class MapDataset:
    """A dataset of listed files, such as a folder or a manifest.

    A video is probed only when the run first needs to know about it, so that a large dataset starts quickly. The
    ranks divide the probing among them, so they must all read `epochs`, `position_after`, `usable_items` and `examples`
    in step. `ranks` is None for a process that works alone.

    Attributes:
        listing: The clips that the source lists, usable or not.
        layout: A few words for messages, on where the dataset is and how it was understood.
        skips: The clips that have been skipped so far.
    """

    def __init__(self, listing: Listing, prober: Prober, ranks: Ranks | None = None) -> None:
        self.listing = listing
        self.layout = listing.layout
        self.skips = SkipLog(listing.layout, prober.config.max_skipped, total=len(listing.entries))
        self._prober = prober
        self._ranks = ranks
        self._probe_batch = max(_PROBE_BATCH, THREADS * ranks.world_size if ranks else 0)
        self._split = HoldoutSplit.from_config(prober.config)
        self._probed: dict[int, ProbeResult] = {}

    def epochs(self, key: tuple[int, ...], start: EpochPosition) -> Iterator[tuple[EpochPosition, DatasetItem]]:
        """Yield the training clips after `start` without end, each with the position after it.

        Each epoch has every training clip once, in an order that `key` seeds.
        """
        for epoch in itertools.count(start.epoch):
            order = torch.randperm(len(self.listing.entries), generator=randomness.generator(*key, "epoch", epoch))
            first = start.entries_read if epoch == start.epoch else 0
            epoch_is_empty = first == 0
            for batch_start in range(first, len(order), self._probe_batch):
                indices = order[batch_start : batch_start + self._probe_batch].tolist()
                self._probe_new(indices, self._ranks)
                for entries_read, index in enumerate(indices, start=batch_start + 1):
                    item = self._probed[index].item
                    if item and not self.holds_out(item):
                        epoch_is_empty = False
                        yield EpochPosition(epoch, entries_read), item
            if epoch_is_empty:
                raise UserError(f"Every usable clip of {self.layout} is held out. Lower data.holdout, or set it to 0.")

    def position_after(self, key: tuple[int, ...], clips: int) -> EpochPosition:
        """Return the position of `epochs` once it has yielded that many clips. This reads at most two epochs."""
        position = EpochPosition()
        for taken, (following, _) in enumerate(itertools.islice(self.epochs(key, position), clips)):
            if following.epoch > 0:
                # The first epoch had `taken` clips, and so has every other.
                epoch, offset = divmod(clips - 1, taken)
                position, _ = next(itertools.islice(self.epochs(key, EpochPosition(epoch)), offset, None))
                break
            position = following
        return position

    def usable_items(self) -> list[DatasetItem]:
        """Probe the whole dataset, and return its usable clips, whether or not they are held out."""
        indices = range(len(self.listing.entries))
        # Probing in batches stops early on a dataset that has too many unusable clips.
        for batch in self._in_batches(indices):
            self._probe_new(batch, self._ranks)
        return [item for index in indices if (item := self._probed[index].item)]

    def usable(self, indices: Iterable[int]) -> list[ProbeResult]:
        """Probe the entries at `indices`, and return the results of those that are usable, in the same order.

        This rank probes them by itself, for work that the ranks have already divided. They are out of step afterwards.
        """
        indices = list(indices)
        self._probe_new(indices, ranks=None)
        return [self._probed[index] for index in indices if self._probed[index].item]

    def probe_all(self) -> Iterator[ProbeResult]:
        """Probe every entry in the listing's order, and then those that were never downloaded.

        This yields unusable clips too, and does not add them to `skips`.
        """
        entries = self.listing.entries
        yield from prefetch(lambda index: self._prober.probe(entries[index]), range(len(entries)), THREADS)
        yield from map(self._prober.probe, self.listing.absent)

    @property
    def has_holdout(self) -> bool:
        """Whether the dataset is large enough for clips to be held out."""
        return self._split.applies_to(len(self.listing.entries))

    def holds_out(self, item: DatasetItem) -> bool:
        """Return whether a clip is kept out of training, for validation."""
        return self.has_holdout and self._split.holds_out(item.entry.path, item.digest)

    def examples(self, held_out: bool) -> Iterator[DatasetItem]:
        """Yield the held-out clips, or any usable clips if `held_out` is false, in a fixed shuffled order.

        Adding clips to the dataset does not change the order among those that were already there.
        """
        if held_out and not self.has_holdout:
            return
        entries = self.listing.entries[:_ENTRIES_SEARCHED]

        def measure(index: int) -> Measurement | None:
            return self._measure_example(entries[index], held_out)

        for batch in self._in_batches(sorted(range(len(entries)), key=lambda index: _example_order(entries[index]))):
            new = [index for index in batch if index not in self._probed]
            measurements = dict(zip(new, map_over_ranks(measure, new, self._ranks), strict=True))
            for index in batch:
                measured = measurements.get(index)
                result = self._prober.assign_bucket(entries[index], measured) if measured else self._probed.get(index)
                if result and result.item and (not held_out or self.holds_out(result.item)):
                    yield result.item

    def _in_batches(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        return (indices[start : start + self._probe_batch] for start in range(0, len(indices), self._probe_batch))

    def _probe_new(self, indices: Iterable[int], ranks: Ranks | None) -> None:
        """Probe those entries that have not been probed. The unusable go to `skips`, which raises if there are many."""
        new = [index for index in indices if index not in self._probed]
        # Every rank makes all the entries, since a node may keep its copy of the dataset at a path of its own.
        entries = dict(zip(new, map_over_ranks(self.listing.entries.__getitem__, new, ranks=None), strict=True))
        measurements = map_over_ranks(lambda index: self._prober.measure(entries[index]), new, ranks)
        for index, measured in zip(new, measurements, strict=True):
            self._probed[index] = result = self._prober.assign_bucket(entries[index], measured)
            self.skips.note(result.entry.path, result.reason)
        if new:
            # A rank also counts the clips that only it failed to decode, so each gives its verdict and all raise.
            map_over_ranks(lambda _: self.skips.check(), range(ranks.world_size if ranks else 1), ranks)

    def _measure_example(self, entry: DatasetEntry, held_out: bool) -> Measurement | None:
        try:
            # A hash costs less than a probe, and rules out most videos.
            if held_out and not self._split.holds_out(entry.path, self._prober.memo.digest(entry.path)):
                return None
        except (OSError, UnusableVideo):
            return None  # Training reports the problem when it reaches this clip.
        return self._prober.measure(entry)


def _example_order(entry: DatasetEntry) -> float:
    """Return a random sort key. It depends on the file's name alone, since folders differ from machine to machine."""
    return randomness.uniform("example", PurePath(str(entry.path)).name)
