"""The map-style dataset, whose clips are files that can be read in any order."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import PurePath
from typing import NamedTuple

import torch

from vidtune.config.schema import DataConfig
from vidtune.data.holdout import HoldoutSplit, group_of_each_file
from vidtune.data.items import DatasetItem, Measurement, Prober, ProbeResult, SkipLog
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
# An epoch's order is held in memory, at eight bytes for each draw.
_MAX_REPEATED_DRAWS = 100_000_000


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
        self._repeats = None if listing.repeats is None else torch.tensor(listing.repeats, dtype=torch.float64)
        if self._repeats is not None and self._repeats.sum() > _MAX_REPEATED_DRAWS:
            raise UserError(
                f"The repeats in {self.layout} make an epoch of {self._repeats.sum():,.0f} clips, over the limit of "
                f"{_MAX_REPEATED_DRAWS:,}. Only their proportions matter, so divide them all by the same number."
            )

    @property
    def config(self) -> DataConfig:
        """This dataset's `data` settings."""
        return self._prober.config

    @property
    def smallest_share(self) -> float:
        """The share of the draws that goes to the clip with the fewest repeats, if every clip trains."""
        if self._repeats is None:
            return 1 / len(self.listing.entries)
        return float(self._repeats.min() / self._repeats.sum())

    def epoch_length(self) -> int:
        """Return the number of training clips in an epoch, with their repeats. This probes the whole dataset."""
        return max(1, round(sum(item.entry.repeats for item in self.usable_items() if not self.holds_out(item))))

    def epochs(self, key: tuple[int, ...], start: EpochPosition) -> Iterator[tuple[EpochPosition, DatasetItem]]:
        """Yield the training clips after `start` without end, each with the position after it.

        Each epoch has every training clip as often as its `repeats` say, in an order that `key` seeds.
        """
        for epoch in itertools.count(start.epoch):
            order = self._shuffled(key, epoch)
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
            if epoch_is_empty and not self._has_training_clips():
                advice = "Lower data.holdout, or set it to 0."
                if len(self.listing.held_out):
                    advice = "Give it a training split, or set data.conventions=false to train on every split."
                raise UserError(f"Every usable clip of {self.layout} is held out. {advice}")

    def _shuffled(self, key: tuple[int, ...], epoch: int) -> torch.Tensor:
        """Return the index of the entry at each place of an epoch."""
        generator = randomness.generator(*key, "epoch", epoch)
        if self._repeats is None:
            return torch.randperm(len(self.listing.entries), generator=generator)
        # A fraction carries over from epoch to epoch, so that a clip with 0.5 repeats is in every second one.
        phase = torch.rand(len(self._repeats), generator=randomness.generator(*key, "repeats")).double()
        counts = (phase + self._repeats * (epoch + 1)).floor() - (phase + self._repeats * epoch).floor()
        indices = torch.repeat_interleave(counts.long())
        return indices[torch.randperm(len(indices), generator=generator)]

    def _has_training_clips(self) -> bool:
        return any(item.entry.repeats > 0 and not self.holds_out(item) for item in self.usable_items())

    def position_after(self, key: tuple[int, ...], clips: int) -> EpochPosition:
        """Return the position of `epochs` once it has yielded that many clips.

        This reads at most two epochs, unless fractional repeats make the epochs differ in length.
        """
        equal_epochs = self._repeats is None or not self._repeats.frac().any()
        position = EpochPosition()
        for taken, (following, _) in enumerate(itertools.islice(self.epochs(key, position), clips)):
            if following.epoch > 0 and equal_epochs:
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

    def probed_so_far(self) -> list[ProbeResult]:
        """Return the results of the entries that have been probed for training, in the listing's order."""
        return [self._probed[index] for index in sorted(self._probed)]

    def probe_all(self) -> Iterator[ProbeResult]:
        """Probe every entry in the listing's order, and then those that were never downloaded.

        This yields unusable clips too, and does not add them to `skips`.
        """
        entries = self.listing.entries
        yield from prefetch(lambda index: self._prober.probe(entries[index]), range(len(entries)), THREADS)
        yield from map(self._prober.probe, self.listing.absent)

    @functools.cached_property
    def has_holdout(self) -> bool:
        """Whether the dataset names clips to hold out, or has enough videos for a share of them to be."""
        if len(self.listing.held_out):
            return True
        entries = self.listing.entries
        if not self._split.applies_to(len(entries)):
            return False
        if len(entries) > _ENTRIES_SEARCHED:
            return True
        if not any(entry.span or entry.group or entry.inputs for entry in self._first_entries):
            return True
        # A video's spans and controls are held out together, so a few videos count as few however many clips they give.
        return self._split.applies_to(len({self._groups.get(entry.path, entry.path) for entry in self._first_entries}))

    def holdout_notices(self) -> list[str]:
        """Return a notice if the dataset has clips enough to hold some out, but too few videos or groups."""
        if self.has_holdout or not self._split.applies_to(len(self.listing.entries)):
            return []
        return [
            f"nothing is held out of {self.layout}, because the clips of one video or group stay together and there "
            f"are too few of those for data.holdout={self._split.share:g}. To validate, give it a split column."
        ]

    def holds_out(self, item: DatasetItem) -> bool:
        """Return whether a clip is kept out of training, for validation."""
        return self._holds_out(item.entry, item.file_digest or item.digest)

    def with_split(self, result: ProbeResult) -> ProbeResult:
        """Return a usable clip with what decides its side of the split written into its entry, for an encoded shard."""
        assert result.item
        entry = dataclasses.replace(result.entry, group=self._group_of(result.entry), split=None)
        if len(self.listing.held_out):
            entry = dataclasses.replace(entry, split="held_out" if self.holds_out(result.item) else "train")
        elif result.item.file_digest and not self.has_holdout:
            entry = dataclasses.replace(entry, split="train")  # A stream counts clips, and cannot count their videos.
        return dataclasses.replace(result, entry=entry, item=dataclasses.replace(result.item, entry=entry))

    def _holds_out(self, entry: DatasetEntry, file_digest: str) -> bool:
        if len(self.listing.held_out):
            return entry.split == "held_out"
        return self.has_holdout and self._split.holds_out(entry.path, self._group_of(entry) or file_digest)

    def _group_of(self, entry: DatasetEntry) -> str | None:
        return self._groups.get(entry.path, entry.group) if entry.span or entry.group else None

    @functools.cached_property
    def _first_entries(self) -> Sequence[DatasetEntry]:
        return self.listing.entries[:_ENTRIES_SEARCHED]

    @functools.cached_property
    def _groups(self) -> Mapping[object, str]:
        return group_of_each_file(self._first_entries)

    def examples(self, held_out: bool) -> Iterator[DatasetItem]:
        """Yield the held-out clips, or any usable clips if `held_out` is false, in a fixed shuffled order.

        Adding clips to the dataset does not change the order among those that were already there.
        """
        if held_out and not self.has_holdout:
            return
        entries: Mapping[int, DatasetEntry]
        if held_out and len(self.listing.held_out):
            entries = {int(index): self.listing.entries[index] for index in self.listing.held_out[:_ENTRIES_SEARCHED]}
        else:
            entries = dict(enumerate(self._first_entries))

        def measure(index: int) -> Measurement | None:
            return self._measure_example(entries[index], held_out)

        for batch in self._in_batches(sorted(entries, key=lambda index: _example_order(entries[index]))):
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
        new = [index for index in dict.fromkeys(indices) if index not in self._probed]
        # Every rank makes all the entries, since a node may keep its copy of the dataset at a path of its own.
        entries = dict(zip(new, map_over_ranks(self.listing.entries.__getitem__, new, ranks=None), strict=True))
        measurements = map_over_ranks(lambda index: self._prober.measure(entries[index]), new, ranks)
        for index, measured in zip(new, measurements, strict=True):
            self._probed[index] = result = self._prober.assign_bucket(entries[index], measured)
            self.skips.note(result.entry.name, result.reason)
        if new:
            # A rank also counts the clips that only it failed to decode, so each gives its verdict and all raise.
            map_over_ranks(lambda _: self.skips.check(), range(ranks.world_size if ranks else 1), ranks)

    def _measure_example(self, entry: DatasetEntry, held_out: bool) -> Measurement | None:
        try:
            # A hash costs less than a probe, and rules out most videos.
            if held_out and not self._holds_out(entry, self._prober.memo.digest(entry.path)):
                return None
        except (OSError, UnusableVideo):
            return None  # Training reports the problem when it reaches this clip.
        return self._prober.measure(entry)


def _example_order(entry: DatasetEntry) -> float:
    """Return a random sort key. It ignores the file's folder, since that differs from machine to machine."""
    return randomness.uniform("example", PurePath(entry.name).name)
