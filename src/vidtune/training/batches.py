"""From a step's draws to this rank's micro-batches, noised and ready for the denoiser."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from vidtune import randomness
from vidtune.backends.world import World
from vidtune.data.order import Draw
from vidtune.data.prefetch import prefetch
from vidtune.data.store import Fetched, SampleStore
from vidtune.models.adapter import Adapter
from vidtune.objectives import Levels, Objective, weighted_error
from vidtune.samples import Bucket, Tensors

_STEPS_AHEAD = 2


@dataclass
class MicroBatch:
    """Samples of one shape. The weights of a whole step's samples, over all ranks, sum to 1 on average."""

    draws: list[Draw]
    # `noisy`, `timestep`, `target` and `weight`, beside the adapter's conditioning.
    tensors: Tensors
    # Each draw's noise level.
    levels: list[float] = field(default_factory=list)

    def loss(self, model: nn.Module, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        batch = {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}
        inputs = adapter.denoiser_inputs(batch["noisy"], batch["timestep"], batch, dtype)
        prediction, skip = adapter.predict(model, inputs, batch["noisy"].shape), adapter.given_frames
        return weighted_error(prediction[:, :, skip:], batch["target"][:, :, skip:], batch["weight"])


def split(draws: Sequence[Draw], micro_batch: int, ranks: int) -> list[list[list[Draw]]]:
    """Each rank's micro-batches. All ranks get the same number, the last of which may be empty.

    The largest come first and are dealt in turn, so that the ranks do similar work between two collective calls.
    """
    groups = same_shape(draws, min(micro_batch, math.ceil(len(draws) / ranks)))
    groups += [[] for _ in range(-len(groups) % ranks)]
    return [groups[rank::ranks] for rank in range(ranks)]


def same_shape(draws: Sequence[Draw], size: int) -> list[list[Draw]]:
    """Groups of at most `size` from one bucket each, the largest bucket first."""
    by_bucket: dict[Bucket, list[Draw]] = {}
    for draw in sorted(draws, key=lambda draw: -math.prod(draw.item.bucket)):
        by_bucket.setdefault(draw.item.bucket, []).append(draw)
    return [same[start : start + size] for same in by_bucket.values() for start in range(0, len(same), size)]


@dataclass
class Feeder:
    store: SampleStore
    adapter: Adapter
    levels: Levels
    batch_size: int
    world: World

    def feed(self, steps: Iterable[list[list[Draw]]]) -> Iterator[list[MicroBatch]]:
        """From this rank's groups of draws in each step. An empty group becomes padding."""
        for ready in prefetch(self._prepare, steps, _STEPS_AHEAD):
            yield ready()

    def padded(self, batches: list[MicroBatch], count: int) -> list[MicroBatch]:
        return batches + self._assemble([[] for _ in range(count - len(batches))])

    def _prepare(self, step: list[list[Draw]]) -> Callable[[], list[MicroBatch]]:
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
            tensors = stacked(rows or [padding(self.adapter, self.levels.objective)], self.world.device)
            batches.append(MicroBatch([draw for draw, _ in whole], tensors, levels))
        return batches

    def _row(self, draw: Draw, sample: Tensors, level: float) -> Tensors:
        sample = self.adapter.unconditional(sample) if draw.dropped else sample
        weight, generator = 1 / self.batch_size * self.levels.weight(level), randomness.generator(*draw.key, "noise")
        return noised(self.adapter, self.levels.objective, sample, level, weight, generator)


def stacked(rows: list[Tensors], device: torch.device) -> Tensors:
    """On the host, ready to be sent to `device`."""
    tensors = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    return {name: tensor.pin_memory() for name, tensor in tensors.items()} if device.type == "cuda" else tensors


def padding(adapter: Adapter, objective: Objective, bucket: Bucket | None = None) -> Tensors:
    """A sample that counts for nothing. By default the cheapest, which keeps a rank in step with the others."""
    shapes = adapter.shapes(bucket or adapter.geometry().smallest())
    blank = {name: torch.zeros(1, *shape) for name, shape in shapes.items()}
    return noised(adapter, objective, blank, sum(objective.bounds) / 2, 0.0, randomness.generator("padding"))


def noised(
    adapter: Adapter, objective: Objective, sample: Tensors, level: float, weight: float, generator: torch.Generator
) -> Tensors:
    """An encoded sample as a row of a micro-batch."""
    clean = adapter.clean_latents(sample, generator)
    noise = torch.randn(clean.shape, generator=generator)
    return {name: tensor for name, tensor in sample.items() if name not in ("mean", "std")} | {
        "noisy": objective.input(level).of(clean, noise),
        "target": objective.target(level).of(clean, noise),
        "timestep": torch.tensor([objective.timestep(level)]),
        "weight": torch.tensor([weight]),
    }
