"""From a step's draws to this rank's micro-batches, noised and ready for the denoiser."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from vidtune.data.order import SampleSpec
from vidtune.models.adapter import Adapter
from vidtune.objectives import Objective, weighted_error
from vidtune.types import Bucket, Tensors
from vidtune.utils import randomness


@dataclass
class MicroBatch:
    """Samples of one shape. The weights of a whole step's samples, over all ranks, sum to 1 on average."""

    draws: list[SampleSpec]
    # `noisy`, `timestep`, `target` and `weight`, beside the adapter's conditioning.
    tensors: Tensors
    # Each draw's noise level.
    levels: list[float] = field(default_factory=list)

    def loss(self, model: nn.Module, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        batch = {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}
        inputs = adapter.denoiser_inputs(batch["noisy"], batch["timestep"], batch, dtype)
        prediction, skip = adapter.predict(model, inputs, batch["noisy"].shape), adapter.given_frames
        return weighted_error(prediction[:, :, skip:], batch["target"][:, :, skip:], batch["weight"])


def group_by_bucket(draws: Sequence[SampleSpec], size: int) -> list[list[SampleSpec]]:
    """Groups of at most `size` from one bucket each, the largest bucket first."""
    by_bucket: dict[Bucket, list[SampleSpec]] = {}
    for draw in sorted(draws, key=lambda draw: -math.prod(draw.item.bucket)):
        by_bucket.setdefault(draw.item.bucket, []).append(draw)
    return [same[start : start + size] for same in by_bucket.values() for start in range(0, len(same), size)]


def collate(rows: list[Tensors], device: torch.device) -> Tensors:
    """On the host, ready to be sent to `device`."""
    tensors = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    return {name: tensor.pin_memory() for name, tensor in tensors.items()} if device.type == "cuda" else tensors


def padding_sample(adapter: Adapter, objective: Objective, bucket: Bucket | None = None) -> Tensors:
    """A sample that counts for nothing. By default the cheapest, which keeps a rank in step with the others."""
    shapes = adapter.shapes(bucket or adapter.geometry().smallest())
    blank = {name: torch.zeros(1, *shape) for name, shape in shapes.items()}
    return noised_sample(adapter, objective, blank, sum(objective.bounds) / 2, 0.0, randomness.generator("padding"))


def noised_sample(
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
