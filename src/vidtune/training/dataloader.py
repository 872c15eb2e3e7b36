"""Turns the dataset's samples into this rank's noised micro-batches, one step at a time.

Which samples make up a step is decided in `data/order.py` for files and in `data/streams/` for tar shards. It depends
only on the seed, the step and the global batch size, so a run sees the same data on any number of GPUs.
"""

import functools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any

import torch

from vidtune.config.schema import Config
from vidtune.config.validate_shortcuts import may_route
from vidtune.data.cache import stable_hash
from vidtune.data.order import OrderPosition, SampleSpec
from vidtune.data.store import Fetched
from vidtune.data.streams.dataset import Cursors, StreamOrder
from vidtune.denoiser.batch import MicroBatch, collate, group_by_bucket, noised_sample, padding_sample
from vidtune.denoiser.expert_schedule import ExpertSchedule
from vidtune.denoiser.loss_mask import is_masked_out, mask_of, with_white_mask
from vidtune.denoiser.token_routing import draw_kept_tokens, without_dropped_tokens
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.objectives import TimestepSampler
from vidtune.runs.versions import current_version, read_versioned
from vidtune.training.dataset import TrainingDataset
from vidtune.training.shortcuts import Routing, RoutingSchedule
from vidtune.types import IS_PRIOR, Bucket, Tensors
from vidtune.utils import randomness
from vidtune.utils.console import activity
from vidtune.utils.prefetch import prefetch

# How many steps background threads prepare ahead of training.
_STEPS_AHEAD = 2

# The samples of one step on one rank, as one list for each micro-batch. An empty list stands for padding.
StepSpecs = list[list[SampleSpec]]


class DataUnavailable(UserError):
    """Some rank could not read the clips of the next step. Every rank raises this, with the same message."""


class DataLoader:
    """Iterates over the run's remaining steps, and yields this rank's micro-batches for each.

    All ranks must iterate together. They all get the same number of micro-batches in a step, since each one is a
    collective call on a sharded model, and a rank with too few samples gets padding of weight 0.

    Attributes:
        wait_seconds: How long the training loop had to wait for the latest step's micro-batches.
        epoch: The epoch in which the latest step begins, counted from 1, or None if the data is streamed.
        routing_schedule: Says which steps route tokens. Its `routing` may be replaced before the iteration begins.
    """

    def __init__(
        self, config: Config, dataset: TrainingDataset, timesteps: TimestepSampler | ExpertSchedule, dist: DistContext
    ) -> None:
        self._config = config
        self._dataset = dataset
        self._adapter = dataset.encoder.adapter
        self._timesteps = timesteps
        self._dist = dist
        self._is_prior = dataset.sources.is_prior
        routing = Routing(config.speed.token_routing or 0.0, *config.speed.token_routing_levels)
        largest = max(dataset.sources.all_buckets, key=math.prod)
        self.routing_schedule = RoutingSchedule(config, routing, timesteps, largest)
        self.wait_seconds = 0.0
        self.epoch: int | None = None
        # The latest step that was handed out, and how far the files or this rank's substreams had been read by then.
        self._step = 0
        self._order_position: OrderPosition | None = None
        self._stream_positions = Cursors()
        # Reading runs ahead of training, so the positions after each step wait here until that step is handed out.
        self._order_positions_ahead = deque[tuple[OrderPosition, int | None]]()
        self._stream_positions_ahead = deque[Cursors]()

    def trial_batch(self, bucket: Bucket | None, size: int, ratio: float = 0.0) -> MicroBatch:
        """Return `size` samples of weight 0 that take every path that the run's clips may, for a trial step.

        `ratio` is the share of their tokens that token routing drops.
        """
        row = padding_sample(self._adapter, self._adapter.objective(), bucket)
        if self._dataset.has_loss_masks() or may_route(self._config.speed):
            row = with_white_mask(row)
        if any(self._is_prior):
            row[IS_PRIOR] = torch.tensor([True])
        kept = draw_kept_tokens(self._adapter, row["noisy"].shape[2:], ratio, ["trial"]) if ratio else None
        tensors = collate([row] * size, self._dist.device)
        return MicroBatch([], tensors, needs_base_model=any(self._is_prior), kept_tokens=kept)

    def batch_at(self, spec: SampleSpec, level: float, ratio: float) -> MicroBatch:
        """Return one sample at a given noise level, with the share `ratio` of its tokens dropped."""
        store = self._dataset.store
        sample = store.finish(store.fetch(spec))
        return self._collated([(spec, level, self._noised(spec, sample, level, 1.0))] if sample else [], ratio)

    def __iter__(self) -> Iterator[list[MicroBatch]]:
        steps = self._streamed_steps() if self._dataset.sources.streams else self._listed_steps()
        while self._step < self._config.train.steps:
            activity.note(f"loading a step of train.batch_size={self._config.train.batch_size} clips")
            micro_batches = self._next_on_all_ranks(steps)
            self._step += 1
            if self._dataset.sources.streams:
                self._stream_positions = self._stream_positions_ahead.popleft()
            else:
                self._order_position, self.epoch = self._order_positions_ahead.popleft()
            yield micro_batches

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the latest step, as JSON that fits any number of ranks. All ranks must call it.

        For files, the position follows from the step, and `epochs` only saves a resumed job from working it out. For
        tar shards, each position in the global batch reads its own substream, and `lanes` holds how far each has been
        read.
        """
        lanes = {name: list(position) for name, position in self._dist.all_gather_dict(self._stream_positions).items()}
        version = current_version("data position")
        state: dict[str, Any] = {
            "version": version,
            "step": self._step,
            "order": self._stream_order_key(),
            "lanes": lanes,
        }
        if position := self._order_position:
            state["epochs"] = [position.step, [list(dataset) for dataset in position.datasets]]
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next iteration start after the step at which `state_dict` was called."""
        state = read_versioned("data position", state, "The stored data position", key="version")
        if state["order"] != self._stream_order_key():
            raise UserError(
                "The data cannot go on from where it stopped: train.seed, train.batch_size, data.shuffle_buffer "
                "or the number of shards has changed. Restore it, or start a new run."
            )
        self._dataset.resume(state)
        self._step = state["step"]
        self._order_position = self._dataset.order.resumed_at
        self._stream_positions = dict(state["lanes"])

    def _next_on_all_ranks(self, steps: Iterator[list[MicroBatch]]) -> list[MicroBatch]:
        """Return this rank's next micro-batches, once all ranks have theirs, padded to the count of the fullest rank.

        No rank begins a step that another cannot take, so they are all still able to save if one has lost its data.
        """
        asked_at = time.perf_counter()
        micro_batches, failure = [], None
        try:
            micro_batches = next(steps)
        except (UserError, OSError) as error:
            failure = error
        self.wait_seconds = time.perf_counter() - asked_at

        count, any_failed = self._dist.all_reduce_max(len(micro_batches), int(bool(failure)))
        if any_failed:
            messages = self._dist.all_gather(failure and str(failure))
            raise DataUnavailable(next(filter(None, messages))) from failure
        micro_batches += [self._micro_batch([]) for _ in range(max(count, 1) - len(micro_batches))]
        if any(self._is_prior):
            # Calling the base model is collective too, so all ranks do it where any has a regularization clip.
            needed = self._dist.all_reduce_max(*(int(batch.tensors[IS_PRIOR].any()) for batch in micro_batches))
            for batch, is_needed in zip(micro_batches, needed, strict=True):
                batch.needs_base_model = bool(is_needed)
        return micro_batches

    def _stream_order_key(self) -> str | None:
        """Return a hash of the settings that a position in a stream depends on, or None if nothing is streamed."""
        train, streams = self._config.train, self._dataset.sources.streams
        if not streams:
            return None
        shard_counts = [len(stream.addresses) for stream in streams]
        return stable_hash(train.seed, train.batch_size, self._config.data.shuffle_buffer, shard_counts)

    def _listed_steps(self) -> Iterator[list[MicroBatch]]:
        """Read a dataset of files. Every rank knows the whole global batch, and loads only its own share."""
        train, dist = self._config.train, self._dist
        self._order_positions_ahead = positions_ahead = deque[tuple[OrderPosition, int | None]]()

        def own_shares() -> Iterator[StepSpecs]:
            for specs, position in self._dataset.order.steps_with_positions(train.steps, after=self._step):
                positions_ahead.append((position, specs[0].epoch))
                yield split_batch(specs, train.micro_batch, dist.dp_size)[dist.dp_rank]

        return self._load(own_shares())

    def _streamed_steps(self) -> Iterator[list[MicroBatch]]:
        """Read tar shards. A rank reads only the substreams of its own positions in the global batch."""
        train, dist = self._config.train, self._dist
        steps = range(self._step + 1, train.steps + 1)
        own_positions = range(dist.dp_rank, train.batch_size, dist.dp_size)
        order = StreamOrder(self._dataset.sources.streams, self._dataset.choices)
        reader = order.steps(steps, own_positions, self._stream_positions)
        self._stream_positions_ahead = positions_ahead = deque[Cursors]()

        def read(_step: int) -> StepSpecs:
            specs, positions = next(reader)
            positions_ahead.append(positions)
            return group_by_bucket(specs, train.micro_batch)

        with closing(reader), closing(prefetch(read, steps, ahead=_STEPS_AHEAD, threads=1)) as step_specs:
            yield from self._load(step_specs)

    def _load(self, steps: Iterable[StepSpecs]) -> Iterator[list[MicroBatch]]:
        for finish in prefetch(self._load_in_background, steps, _STEPS_AHEAD):
            yield finish()

    def _load_in_background(self, specs: StepSpecs) -> Callable[[], list[MicroBatch]]:
        """Do all of a step's loading that needs no encoder, and return a function that does the rest."""
        groups = [[self._dataset.store.fetch(spec) for spec in group] for group in specs]
        if any(fetched.missing for group in groups for fetched in group):
            # Encoders run on the training thread, because running beside a step would add their peak memory to its own.
            return functools.partial(self._micro_batches, groups)
        micro_batches = self._micro_batches(groups)
        return lambda: micro_batches

    def _micro_batches(self, groups: list[list[Fetched]]) -> list[MicroBatch]:
        return [self._micro_batch(group) for group in groups]

    def _micro_batch(self, group: list[Fetched]) -> MicroBatch:
        """Noise and collate samples of one bucket. Broken videos are left out, and an empty group is padding."""
        noised = []
        for fetched in group:
            if sample := self._dataset.store.finish(fetched):
                level, weight = self.routing_schedule.draw(fetched.spec)
                noised.append((fetched.spec, level, self._noised(fetched.spec, sample, level, weight)))
        return self._collated(noised, self.routing_schedule.ratio_at(group[0].spec.key[1]) if group else 0.0)

    def _collated(self, noised: list[tuple[SampleSpec, float, Tensors]], ratio: float) -> MicroBatch:
        """Make a micro-batch of noised samples, each with its spec and its level, and route the share `ratio`."""
        specs = [spec for spec, _, _ in noised]
        levels = [level for _, level, _ in noised]
        rows = [row for _, _, row in noised]
        kept = None
        if rows and ratio:
            # The clips of a step share the choice, as they share a rotary table. So it is the same however they are
            # grouped into micro-batches.
            kept = draw_kept_tokens(self._adapter, rows[0]["noisy"].shape[2:], ratio, specs[0].key[:2])
            rows = [without_dropped_tokens(self._adapter, row, kept) for row in rows]
            kept = kept.pin_memory() if self._dist.device.type == "cuda" else kept
        if not rows:
            rows.append(padding_sample(self._adapter, self._timesteps.objective))
        if any(self._is_prior):
            flags = [self._is_prior[spec.dataset] for spec in specs] or [False]
            rows = [row | {IS_PRIOR: torch.tensor([flag])} for row, flag in zip(rows, flags, strict=True)]
        return MicroBatch(specs, collate(rows, self._dist.device), levels, kept_tokens=kept)

    def _noised(self, spec: SampleSpec, sample: Tensors, level: float, level_weight: float) -> Tensors:
        mask = mask_of(sample, self._config.loss.mask_floor)
        if is_masked_out(mask, self._adapter.given_frames):
            self._dataset.masked_out.add(spec.item.entry.name)
        if spec.dropped:
            sample = self._adapter.unconditional(sample)  # Condition dropout, for classifier-free guidance.
        # With this weight in each sample, the losses of all micro-batches and ranks add up to the batch's mean.
        weight = 1 / self._config.train.batch_size * level_weight
        if self._is_prior[spec.dataset]:
            weight *= self._config.loss.prior_weight
        generator = randomness.generator(*spec.key, "noise")
        return noised_sample(self._adapter, self._timesteps.objective, sample | mask, level, weight, generator)


def split_batch(specs: Sequence[SampleSpec], micro_batch: int, dp_size: int) -> list[StepSpecs]:
    """Split a global batch into each data-parallel rank's micro-batches, of which the last may be empty.

    The largest buckets come first and are dealt out in turn, so that the ranks do similar work between two collective
    calls. All ranks get the same number of micro-batches.
    """
    groups = group_by_bucket(specs, min(micro_batch, math.ceil(len(specs) / dp_size)))
    groups += [[] for _ in range(-len(groups) % dp_size)]
    return [groups[rank::dp_size] for rank in range(dp_size)]
