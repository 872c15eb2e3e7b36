"""Opens the datasets that a config names, and prints the summary of them with which a job starts."""

import dataclasses
import functools
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from vidtune.config.schema import Config, DataConfig
from vidtune.config.text_values import shell_override
from vidtune.config.validate_data import datasets, prior_flags
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Memo, stable_hash
from vidtune.data.clip_warnings import clip_warnings, count_inputs
from vidtune.data.inputs import with_loss_mask
from vidtune.data.items import DatasetItem, Prober, unfilled_placeholder
from vidtune.data.map_dataset import MapDataset
from vidtune.data.order import Choices, Order
from vidtune.data.ranks import Ranks
from vidtune.data.sources import Decoder, Listing, TarShards, open_source
from vidtune.data.sources.input_names import resembles
from vidtune.data.streams.dataset import StreamingDataset
from vidtune.data.streams.members import describe_members
from vidtune.errors import UserError
from vidtune.types import Bucket, Input
from vidtune.utils import console
from vidtune.utils.console import printable

# The summary describes this many draws, so that a large dataset is not probed in full before the first step.
DRAWS_SURVEYED = 2000
# This many clips from the start of each listing are searched for `[trigger]`.
_CAPTIONS_PEEKED = 256

# Returns a hash of the encoders of each stage ("text", "video" and "condition"), as `SampleStore.identity` does.
EncoderIdentity = Callable[[], Mapping[str, str]]


class Datasets:
    """All the datasets of a run: the one at `data.path`, or one for each entry of `data.mix`.

    Create it with `Datasets.open`. A run has either map datasets or streaming datasets, and never both.

    Attributes:
        all: The training datasets, in the order of `data.mix`.
        weights: The sampling weight of each of them. The weights need not add up to 1.
        is_prior: Whether each of them is a regularization set, for prior preservation.
        map_datasets: Those of `all` that are map datasets, whose clips are files on disk.
        streams: Those of `all` that are streamed from tar shards.
        buckets: The bucket table of the `data` section. An entry of `data.mix` may have another.
        inputs: The named inputs that the model takes, the loss mask among them.
    """

    def __init__(
        self,
        buckets: Buckets,
        memo: Memo,
        identity: EncoderIdentity,
        ranks: Ranks | None,
        metadata_keys: Sequence[str],
        inputs: Mapping[str, Input],
        hints: Mapping[str, str],
    ) -> None:
        self.buckets = buckets
        self.inputs = with_loss_mask(inputs)
        self._hints = hints
        self._memo = memo
        self._identity = identity
        self._ranks = ranks
        self._metadata_keys = metadata_keys
        self.all: list[MapDataset | StreamingDataset] = []
        self.weights: list[float] = []
        self.is_prior: list[bool] = []
        self.map_datasets: list[MapDataset] = []
        self.streams: list[StreamingDataset] = []
        self._validation_set: MapDataset | StreamingDataset | None = None
        self._tables: list[Buckets] = []
        self._warned: set[str] = set()

    @classmethod
    def open(
        cls,
        data: DataConfig,
        buckets: Buckets,
        memo: Memo,
        identity: EncoderIdentity,
        ranks: Ranks | None = None,
        metadata_keys: Sequence[str] = (),
        inputs: Mapping[str, Input] | None = None,
        hints: Mapping[str, str] | None = None,
    ) -> Self:
        """List the files or tar shards of every dataset, and print any warnings about them. No video is opened.

        Args:
            data: The `data` section of the config.
            buckets: The clip sizes to train at.
            memo: Where the hashes and measurements of files are remembered between runs.
            identity: Returns a hash of each stage's encoders. That reads their weights, so it is called only by
                `settings`, when an encoded shard is read or written.
            ranks: The ranks that divide the probing of files among them, or None if this process works alone. They
                must all call this, and `held_out` and `examples` too.
            metadata_keys: The columns of a manifest that the model reads, which are thus not reported as unused.
            inputs: The named inputs that the model declares.
            hints: For an input that it takes only with some option, a sentence that says so.
        """
        self = cls(buckets, memo, identity, ranks, metadata_keys, inputs or {}, hints or {})
        self.is_prior = prior_flags(data)
        for config, weight in datasets(data):
            dataset = self._open_one(config)
            self.all.append(dataset)
            self.weights.append(weight)
            if isinstance(dataset, MapDataset):
                self.map_datasets.append(dataset)
            else:
                self.streams.append(dataset)
        if self.map_datasets and self.streams:
            raise UserError(
                f"data.mix cannot mix shards ({self.streams[0].layout}) with files ({self.map_datasets[0].layout}).\n"
                "Turn the files into tar shards with `vidtune cache data.shards_out=DIR`, and mix those."
            )
        if data.holdout_path:
            self._validation_set = self._open_one(dataclasses.replace(data, mix=None, path=data.holdout_path))
        if not self.streams:
            _refuse_streaming_keys(data)
        self.warn()
        return self

    @property
    def listed(self) -> list[Listing | TarShards]:
        """The clips or the tar shards of each training dataset, as its source lists them."""
        shards = [TarShards(stream.layout, stream.addresses) for stream in self.streams]
        return [*(dataset.listing for dataset in self.map_datasets), *shards]

    @property
    def all_buckets(self) -> list[Bucket]:
        """Every bucket that any dataset's videos may fall into."""
        return [bucket for table in self._tables for bucket in table.all]

    def held_out(self, count: int) -> list[DatasetItem]:
        """Return up to `count` clips that are never trained on. They are the same in every run.

        They come from `data.holdout_path` if that is set, and otherwise from each dataset in proportion to its weight.
        Regularization sets give none, here or in `examples`.
        """
        if self._validation_set:
            return _interleave([self._validation_set.examples(held_out=False)], [1], count)
        self._warn_once(notice for dataset in self.map_datasets for notice in dataset.holdout_notices())
        return self._from_each(count, held_out=True)

    def examples(self, count: int) -> list[DatasetItem]:
        """Return up to `count` clips for sample videos to imitate: held-out clips, or any if none is held out."""
        if held_out := self.held_out(count):
            return held_out
        return self._from_each(count, held_out=False)

    def _from_each(self, count: int, held_out: bool) -> list[DatasetItem]:
        indices = [index for index, is_prior in enumerate(self.is_prior) if not is_prior]
        clips = [self.all[index].examples(held_out) for index in indices]
        return _interleave(clips, [self.weights[index] for index in indices], count)

    def warn(self) -> None:
        """Print the warnings about buckets and layouts that have come up since the last call."""
        notices = [notice for table in self._tables for notice in table.notices]
        for index, dataset in enumerate(self.map_datasets):
            notices.extend(dataset.listing.notices)
            notices.extend(dataset.listing.unused_columns_notice(self._metadata_keys))
            data = dataset.config
            if len(dataset.listing.held_out) and self.is_prior[index]:
                notices.append(f"{dataset.layout} is a regularization set, so its validation split is not used.")
            elif len(dataset.listing.held_out) and data.holdout_path:
                notices.append(
                    f"data.holdout_path takes the place of the validation split of {dataset.layout}, whose clips are "
                    "neither trained nor validated on."
                )
            elif len(dataset.listing.held_out) and (data.holdout != DataConfig.holdout or data.holdout_group):
                notices.append(
                    f"{dataset.layout} has a validation split, which takes the place of data.holdout and "
                    "data.holdout_group for it. data.conventions=false ignores its splits."
                )
        self._warn_once([*notices, *(notice for stream in self.streams for notice in stream.notices(self._hints))])

    def _warn_once(self, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice not in self._warned:
                self._warned.add(notice)
                console.warn(printable(notice))

    def settings(self, data: DataConfig) -> dict[str, Any]:
        """Return every setting that decides what an encoded shard of the dataset `data` holds.

        The result is stored in each encoded shard's header, so its keys must not be reworded.
        """
        buckets = self.buckets.for_dataset(data)
        return {
            **{f"{stage} encoder": identity for stage, identity in self._identity().items()},
            "bucket table (data.size, data.frames, data.buckets)": stable_hash(buckets.all, buckets.stills),
            "data.fps": data.fps,
            "data.variants": data.variants,
            "data.trigger": data.trigger,
        }

    def _require_taken(self, data: DataConfig) -> None:
        """Refuse an input that the model does not take. A built-in one may be turned off, which silences its notice."""
        for name, place in data.inputs.items():
            if name not in self.inputs and (place or resembles(name) != name):
                advice = self._hints.get(name) or f"It takes only {', '.join(self.inputs)}."
                if name == "mask":
                    advice += f" To weight the loss, set {shell_override('data.inputs.loss_mask', place)}."
                raise UserError(f"data.inputs.{name} has no effect: this model has no such input. {advice}")

    def _open_one(self, data: DataConfig) -> MapDataset | StreamingDataset:
        self._require_taken(data)
        decoder = Decoder(data.encoding)
        source = open_source(data, decoder, self.inputs, self._hints)
        buckets = self.buckets.for_dataset(data)
        self._tables.append(buckets)
        if isinstance(source, Listing):
            if self._ranks:
                _require_same_listing(source, self._ranks)
            _refuse_unfilled_placeholders(source, data)
            return MapDataset(source, Prober(data, buckets, self._memo, self.inputs), self._ranks)
        # A streamed clip comes round too seldom to be worth remembering its measurements on disk.
        prober = Prober(data, buckets, Memo(None), self.inputs)
        return StreamingDataset(source, prober, decoder, functools.partial(self.settings, data))


def _refuse_unfilled_placeholders(listing: Listing, data: DataConfig) -> None:
    """Refuse captions with `[trigger]` if there is no trigger word. Later clips that have one are skipped."""
    for entry in itertools.islice(listing.entries, _CAPTIONS_PEEKED):
        if placeholder := unfilled_placeholder(entry, data):
            raise UserError(
                f"The caption of {printable(entry.name)} has the placeholder {placeholder}, and there is no trigger "
                "word to put there.\nSet data.trigger=WORD, or data.conventions=false to train on it as text."
            )


def _require_same_listing(listing: Listing, ranks: Ranks) -> None:
    """Refuse a dataset of which the ranks see different copies, since they would not agree on its order."""
    counts = ranks.all_gather_dict({ranks.rank: len(listing.entries)})
    for rank, count in counts.items():
        if count != counts[0]:
            raise UserError(
                f"Rank 0 finds {counts[0]} clips in {listing.layout}, and rank {rank} finds {count}.\n"
                "Give every node the whole dataset, and wait for any copy to finish."
            )


def _interleave(clips: Sequence[Iterator[DatasetItem]], weights: Sequence[float], count: int) -> list[DatasetItem]:
    """Take up to `count` clips of distinct content from several iterators, in proportion to their weights."""

    def with_turns(items: Iterator[DatasetItem], weight: float) -> Iterator[tuple[float, DatasetItem]]:
        # An iterator with twice the weight has its turn twice as often.
        for number, item in enumerate(items):
            yield (number + 0.5) / weight, item

    merged = heapq.merge(*map(with_turns, clips, weights), key=lambda turn: turn[0])
    by_digest: dict[str, DatasetItem] = {}
    # The count is checked before each clip is taken, because taking one probes files.
    while len(by_digest) < count:
        turn = next(merged, None)
        if turn is None:
            break
        _, item = turn
        by_digest.setdefault(item.digest, item)
    return list(by_digest.values())


def _refuse_streaming_keys(data: DataConfig) -> None:
    for key in ("shuffle_buffer", "retries"):
        value = getattr(data, key)
        if value != getattr(DataConfig, key):
            raise UserError(f"data.{key}={value} has no effect on data that is not in tar shards. Remove it.")


def describe_data(config: Config, sources: Datasets, order: Order, choices: Choices, text: bool) -> None:
    """Print each dataset's layout and a summary of the first clips, before any weight is loaded.

    `text` says whether the model reads captions. If it does and no clip has one, this raises `UserError`.
    """
    for dataset, weight, is_prior in zip(sources.all, sources.weights, sources.is_prior, strict=True):
        line = f"Source: {dataset.layout}"
        if len(sources.all) > 1:
            line += f", {weight / sum(sources.weights):.0%} of draws"
        if is_prior:
            line += ", for prior preservation"
        console.say(line)
    fps = f"{config.data.fps:g}" if config.data.fps else "their own"
    sampling = f"at {fps} fps, with {choices.dropout:.0%} of conditions dropped"
    if sources.streams:
        _describe_streaming_datasets(sources.streams, text, sampling)
    else:
        steps = min(config.train.steps, math.ceil(DRAWS_SURVEYED / choices.batch_size))
        _describe_map_datasets(sources.map_datasets, order, steps, text, sampling)
        probed = [result for dataset in sources.map_datasets for result in dataset.probed_so_far()]
        if inputs := count_inputs(probed):
            console.say(inputs)
        for warning in clip_warnings(probed, choices.variants, text):
            console.warn(printable(warning))
    sources.warn()


def _describe_streaming_datasets(streams: Sequence[StreamingDataset], needs_captions: bool, sampling: str) -> None:
    # Reading a few clips shows a wrong address or missing captions straight away.
    for stream in streams:
        first_clips = stream.first_clips()
        describe_members(stream.layout, first_clips, stream.config, stream.inputs)
        usable = [result for result in first_clips if result.item]
        if needs_captions and usable and not any(result.entry.captions for result in usable):
            raise UserError(
                f"None of the first clips in {stream.layout} has a caption. Expected 0001.txt beside 0001.mp4.\n"
                "Name another member with data.caption_suffix, or a field of the .json with data.caption_column."
            )
    console.say(f"Data: {sum(len(stream.addresses) for stream in streams)} tar shards, streamed {sampling}")


def _describe_map_datasets(
    map_datasets: Sequence[MapDataset], order: Order, steps: int, needs_captions: bool, sampling: str
) -> None:
    listings = [dataset.listing for dataset in map_datasets]
    drawn = {draw.item.entry.name: draw.item for batch in order.steps(steps) for draw in batch}
    uncaptioned = [path for path, item in drawn.items() if not item.entry.captions]
    if needs_captions and uncaptioned:
        entries = itertools.chain.from_iterable(listing.entries for listing in listings)
        if len(uncaptioned) == len(drawn) and not any(entry.captions for entry in entries):
            example = printable(Path(str(drawn[uncaptioned[0]].entry.path)).with_suffix(".txt"))
            raise UserError(
                f"No video has a caption. Write one in {example} and so on, "
                "or set data.caption_column, data.caption_suffix or data.trigger.\n"
                "An empty file trains with no text, and `vidtune prepare --captioner` writes captions."
            )
        console.warn(
            f"{len(uncaptioned)} without a caption will train with no text, such as {printable(uncaptioned[0])}."
        )
    total = sum(len(listing.entries) for listing in listings)
    skipped = sum(dataset.skips.skipped for dataset in map_datasets)
    console.say(f"Data: {total} videos, {skipped} skipped, {len(drawn)} drawn in {steps} steps; {sampling}")
    if absent := sum(len(listing.absent) for listing in listings):
        console.say(f"Data: {absent} more rows have no video on disk, or are not for training.")
    console.table(("bucket (F×H×W)", "videos"), Counter(item.bucket for item in drawn.values()).most_common())
