"""TODO"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from vidtune.data.order import SampleSpec
from vidtune.data.store import Fetched, SampleStore
from vidtune.denoiser.batch import MicroBatch, collate, group_by_bucket, noised_sample, padding_sample
from vidtune.distributed.context import DistContext
from vidtune.models.adapter import Adapter
from vidtune.objectives import TimestepSampler
from vidtune.types import Tensors
from vidtune.utils import randomness
from vidtune.utils.prefetch import prefetch

_STEPS_AHEAD = 2


def split_batch(draws: Sequence[SampleSpec], micro_batch: int, ranks: int) -> list[list[list[SampleSpec]]]:
    """Each rank's micro-batches. All ranks get the same number, the last of which may be empty.

    The largest come first and are dealt in turn, so that the ranks do similar work between two collective calls.
    """
    groups = group_by_bucket(draws, min(micro_batch, math.ceil(len(draws) / ranks)))
    groups += [[] for _ in range(-len(groups) % ranks)]
    return [groups[rank::ranks] for rank in range(ranks)]


@dataclass
class Feeder:
    store: SampleStore
    adapter: Adapter
    levels: TimestepSampler
    batch_size: int
    dist: DistContext

    def feed(self, steps: Iterable[list[list[SampleSpec]]]) -> Iterator[list[MicroBatch]]:
        """From this rank's groups of draws in each step. An empty group becomes padding."""
        for ready in prefetch(self._prepare, steps, _STEPS_AHEAD):
            yield ready()

    def padded(self, batches: list[MicroBatch], count: int) -> list[MicroBatch]:
        return batches + self._assemble([[] for _ in range(count - len(batches))])

    def _prepare(self, step: list[list[SampleSpec]]) -> Callable[[], list[MicroBatch]]:
        groups = [list(map(self.store.fetch, group)) for group in step]
        assemble = functools.partial(self._assemble, groups)
        if any(fetched.missing for group in groups for fetched in group):
            # Encoders wait for the training thread: running beside a step would add their peak memory to its own.
            return assemble
        batches = assemble()
        return lambda: batches

    def _assemble(self, groups: list[list[Fetched]]) -> list[MicroBatch]:
        batches = []
        for group in groups:
            whole = [(fetched.draw, sample) for fetched in group if (sample := self.store.finish(fetched))]
            levels = [self.levels.at(randomness.chance(*draw.key, "level")) for draw, _ in whole]
            rows = [self._row(draw, sample, level) for (draw, sample), level in zip(whole, levels, strict=True)]
            tensors = collate(rows or [padding_sample(self.adapter, self.levels.objective)], self.dist.device)
            batches.append(MicroBatch([draw for draw, _ in whole], tensors, levels))
        return batches

    def _row(self, draw: SampleSpec, sample: Tensors, level: float) -> Tensors:
        sample = self.adapter.unconditional(sample) if draw.dropped else sample
        weight, generator = 1 / self.batch_size * self.levels.weight(level), randomness.generator(*draw.key, "noise")
        return noised_sample(self.adapter, self.levels.objective, sample, level, weight, generator)
