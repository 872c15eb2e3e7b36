"""The data of a run, joined to one model's encoders and to the cache of their results."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vidtune.config.schema import Config, DataConfig
from vidtune.config.text_values import shell_override
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Cache, Memo
from vidtune.data.clip_warnings import CutLog
from vidtune.data.datasets import DRAWS_SURVEYED, Datasets, describe_data
from vidtune.data.map_dataset import EpochPosition
from vidtune.data.order import Choices, Order, OrderPosition, SampleSpec
from vidtune.data.store import SampleStore
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.training.cache_exchange import exchange_entries
from vidtune.training.replaced_options import report_replaced_options
from vidtune.types import LOSS_MASK, Bucket
from vidtune.utils import console
from vidtune.utils.console import printable


def buckets_for(data: DataConfig, adapter: Adapter) -> Buckets:
    """Return the aspect-ratio buckets of `data`, at sizes that the model can take."""
    # A model that is given its first frame clean would have nothing to learn from a still image.
    return Buckets(data, adapter.geometry(), stills=not adapter.given_frames, image_to_video=adapter.image_to_video)


@dataclass
class TrainingDataset:
    """Knows which samples a run trains on, and precomputes their latents and text embeddings. Make one with `open`.

    `DataLoader` turns these samples into micro-batches. The ranks divide the probing and the encoding among them, so
    all ranks must make the same calls.
    """

    config: Config
    dist: DistContext
    sources: Datasets  # The folders, manifests or tar shards that the config names.
    choices: Choices  # Picks each sample's dataset, window, caption and condition dropout.
    order: Order  # The samples of each step, for datasets of files.
    encoder: ModelEncoder
    store: SampleStore  # Returns an encoded sample, from the cache or from the encoders.
    memo: Memo  # Remembers what probing and hashing each file found.

    # The clips that this rank has drawn with a loss mask that was black throughout the window.
    masked_out: set[str] = field(default_factory=set, init=False)
    _truncations_reported: int = field(default=0, init=False)
    _cuts_reported: bool = field(default=False, init=False)
    # `needs_encoding` leaves its list here for `precompute`, under the step after which the samples come.
    _samples_to_cache: dict[int, list[SampleSpec]] = field(default_factory=dict, init=False)

    @classmethod
    def open(cls, config: Config, adapter: Adapter, dist: DistContext) -> "TrainingDataset":
        """List the datasets that the config names. This decodes no video and loads no encoder."""
        data, train = config.data, config.train
        encoder = ModelEncoder.create(adapter, config, dist.device)
        cache = Cache(Path(str(data.cache_dir))) if data.cache else None
        memo = Memo(cache.folder / "memo" if cache else None)
        # The encoders' identity is costly, and is asked for only later, if a pre-encoded shard is met.
        sources = Datasets.open(
            data,
            buckets_for(data, adapter),
            memo,
            lambda: store.identity,
            dist,
            adapter.metadata_keys,
            adapter.inputs,
            adapter.input_hints,
        )
        if not sources.map_datasets or data.shards_out:
            cache = None  # A stream is too large for the cache. Pre-encoded shards take its place.

        def skip(spec: SampleSpec, reason: str) -> None:
            sources.all[spec.dataset].skips.fail(spec.item.entry.name, reason)

        store: SampleStore = SampleStore(encoder, cache, memo, skip)
        dropout = adapter.condition_dropout if train.condition_dropout is None else train.condition_dropout
        choices = Choices(train.seed, train.batch_size, data.variants, dropout, sources.weights)
        return cls(config, dist, sources, choices, Order(sources.map_datasets, choices), encoder, store, memo)

    def resume(self, position: Mapping[str, Any]) -> None:
        """Take the data position of the checkpoint that the job resumes from, so that no earlier step is replayed."""
        if stored := position.get("epochs"):
            step, datasets = stored
            self.order.resumed_at = OrderPosition(step, tuple(EpochPosition(*dataset) for dataset in datasets))

    def describe(self) -> None:
        """Print the sources and buckets, and refuse data that is plainly unusable, such as videos with no captions."""
        describe_data(self.config, self.sources, self.order, self.choices, "text" in self.encoder.stages)
        given = [name for name, value in self.config.model.options.items() if value is not None]
        report_replaced_options(self.encoder.adapter, given, self.sources)
        if (floor := self.config.loss.mask_floor) and not self._has_any_loss_mask():
            raise UserError(
                f"loss.mask_floor={floor:g} has no effect, since none of the first {DRAWS_SURVEYED:,} clips of any "
                f"dataset has a {LOSS_MASK}. Remove it, or say where the masks are with data.inputs.{LOSS_MASK}=NAME."
            )

    def has_loss_masks(self) -> bool:
        """Return whether any of the files that have been probed so far has a loss mask. This reads nothing."""
        results = (result for dataset in self.sources.map_datasets for result in dataset.probed_so_far())
        return any(result.item and LOSS_MASK in result.item.inputs for result in results)

    def _has_any_loss_mask(self) -> bool:
        """Look further than `has_loss_masks`, and into tar shards too."""
        listed = [(entry.inputs for entry in dataset.listing.entries) for dataset in self.sources.map_datasets]
        streamed = [(clip.inputs for clip in stream.examples(False)) for stream in self.sources.streams]
        return self.has_loss_masks() or any(
            LOSS_MASK in inputs for clips in (*listed, *streamed) for inputs in itertools.islice(clips, DRAWS_SURVEYED)
        )

    def largest_drawn_bucket(self) -> Bucket:
        """Return the largest bucket that the run uses, or the largest of all if the dataset is too large to survey."""
        train, listed = self.config.train, self.sources.map_datasets
        if listed and train.steps * train.batch_size <= DRAWS_SURVEYED:
            buckets = [spec.item.bucket for specs in self.order.steps(train.steps) for spec in specs]
        elif listed and sum(len(dataset.listing.entries) for dataset in listed) <= DRAWS_SURVEYED:
            buckets = [item.bucket for dataset in listed for item in dataset.usable_items()]
        else:
            buckets = self.sources.all_buckets
        return max(buckets, key=lambda bucket: (self.sources.buckets.cost(bucket), *bucket))

    def needs_encoding(self, after_step: int = 0) -> bool:
        """Return whether `precompute` would run an encoder on any rank."""
        if not self.store.cache:
            return False
        dist = self.dist
        self.store.share_identity(dist)
        return any(dist.all_gather(self.store.lacks(self._samples_after(after_step), dist.rank, dist.world_size)))

    def precompute(self, after_step: int = 0) -> int:
        """Encode the samples of the steps after `after_step` into the cache, if there is one.

        Returns:
            The number of new cache entries, over all ranks.
        """
        if folder := self.config.data.shards_out:
            raise UserError(
                "data.shards_out is for `vidtune cache`. To train on its shards: "
                f"data=webdataset {shell_override('data.path', folder)}"
            )
        if not self.store.cache:
            return 0
        dist = self.dist
        self.store.share_identity(dist)
        specs = self._samples_after(after_step)
        self._samples_to_cache.clear()
        encoded = sum(dist.all_gather(self.store.fill(specs, dist.rank, dist.world_size)))
        console.say(f"Cache: {encoded} new entries in {self.store.cache.folder}")
        # Each node may have a cache of its own, which now holds only what its own ranks have encoded.
        if any(dist.all_gather(dist.local_world_size < dist.world_size)):
            holders = self.store.holders(specs, dist.world_size)
            if copied := exchange_entries(self.store.cache, holders, dist):
                console.say(f"Cache: {copied} entries were copied between the nodes' caches")
        self._report_truncated_captions()
        self._report_cuts()
        return encoded

    def report_skipped(self) -> dict[str, str]:
        """Warn of the data that was skipped or incomplete, and return each skipped clip's reason."""
        own_reasons: dict[str, str] = {}
        for source in self.sources.all:
            own_reasons |= source.skips.reasons
        reasons = self.dist.all_gather_dict(own_reasons)
        if reasons:
            name, reason = next(iter(reasons.items()))
            console.warn(printable(f"{len(reasons)} clips were skipped, such as {name}: {reason}."))
        if masked_out := sorted(set().union(*self.dist.all_gather(self.masked_out.copy()))):
            console.warn(
                f"{len(masked_out)} clips taught nothing in some windows, where their {LOSS_MASK} was all black, such "
                f"as {printable(masked_out[0])}. White is the part that trains."
            )

        if absent := self._sum_over_replicas(sum(stream.absent for stream in self.sources.streams)):
            console.say(f"Data: {absent} of the rows read had never been downloaded.")
        uncaptioned = self._sum_over_replicas(sum(stream.uncaptioned for stream in self.sources.streams))
        if uncaptioned and "text" in self.encoder.stages:
            console.warn(f"{uncaptioned} of the clips read were without a caption, and had no text.")
        self._report_truncated_captions()
        self._report_cuts()
        self.sources.warn()
        return reasons

    def _samples_after(self, step: int) -> list[SampleSpec]:
        if step not in self._samples_to_cache:
            self._samples_to_cache[step] = self.order.samples_to_cache(self.config.train.steps, step)
        return self._samples_to_cache[step]

    def _sum_over_replicas(self, count: int) -> int:
        return sum(self.dist.all_gather_replicas(count))

    def _report_cuts(self) -> None:
        if self._cuts_reported:
            return
        # The copy is for the threads that may still be decoding.
        if warning := CutLog(self.dist.all_gather_dict(self.store.cuts.crosses.copy())).warning():
            self._cuts_reported = True
            console.warn(printable(warning))

    def _report_truncated_captions(self) -> None:
        by_replica = self.dist.all_gather_replicas((self.encoder.truncated_count, self.encoder.first_truncated))
        total = sum(count for count, _ in by_replica)
        if total > self._truncations_reported:
            self._truncations_reported = total
            example = next(caption for count, caption in by_replica if count)
            console.warn(f"{total} captions were truncated to what the text encoder reads, such as {example[:60]!r}….")
