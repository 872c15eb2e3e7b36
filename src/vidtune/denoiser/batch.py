"""Micro-batches: how encoded samples are noised and stacked, and how the loss is computed from them.

The data loader takes this rank's share of a global batch through three steps:

1. `group_by_bucket` splits it into groups whose samples have one shape.
2. `noised_sample` turns each encoded sample into the denoiser's input and target at one noise level. The loader draws
   that level as the config key `objective.distribution` says. It weights the sample by the function that the key
   `objective.weighting` names, divided by `train.batch_size`.
3. `collate` stacks each group into the tensors of a `MicroBatch`.

Shapes are those of the latents: B samples, C channels, T latent frames, and latent height H and width W.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import nn

from vidtune.data.order import SampleSpec
from vidtune.denoiser.loss_mask import extended_to, requiring_use_of_mask, with_white_mask
from vidtune.models.adapter import Adapter
from vidtune.objectives import Objective
from vidtune.types import IS_PRIOR, LOSS_MASK, Bucket, Tensors
from vidtune.utils import randomness

# The name under which the regularization clips' share of the loss is logged.
PRIOR_TERM = "loss/prior"


@dataclass
class MicroBatch:
    """The noised samples for one forward and backward pass. They share a bucket, and so a shape.

    Attributes:
        specs: Which clip, window and caption each sample is. It is empty in a micro-batch of padding.
        tensors: The samples, on the host until `loss` sends them to the device.

            - `noisy`: [B, C, T, H, W], fp32. The latents with noise mixed in, which are the denoiser's input.
            - `target`: [B, C, T, H, W], fp32. What the denoiser should predict, such as a velocity.
            - `timestep`: [B], fp32, or int64 if the objective has whole timesteps.
            - `weight`: [B], fp32. Each sample's share of the step's loss, which is 0 for padding.
            - `loss_mask`: [B, 1, T, H, W], fp32. The weight of each position. It is absent if no clip has a mask.
            - `is_prior`: [B], bool, only in a run with prior preservation. It marks the regularization clips, whose
              `target` the trainer replaces with the base model's prediction.
            - The adapter's conditioning, such as text embeddings: each [B, ...], under the adapter's own keys.
        levels: Each sample's noise level, from 0 (clean) to 1 (pure noise).
        needs_base_model: Whether this micro-batch, or its counterpart on any other rank, has a regularization clip.
        kept_tokens: With token routing, the indices of the video tokens that pass through the blocks, as int64.

    The weights of a global batch, over all micro-batches and ranks, sum to 1 on average. So gradient accumulation and
    the reduction over ranks add losses and gradients, and never divide them.
    """

    specs: list[SampleSpec]
    tensors: Tensors
    levels: list[float] = field(default_factory=list)
    needs_base_model: bool = False
    kept_tokens: torch.Tensor | None = None

    def loss(self, model: nn.Module, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        """Run the denoiser and return the weighted sum of the samples' losses, as an fp32 scalar.

        `dtype` is the compute dtype, to which the adapter casts the denoiser's inputs.
        """
        return self.terms(model, adapter, device, dtype)["loss"]

    def terms(self, model: nn.Module, adapter: Adapter, device: torch.device, dtype: torch.dtype) -> Tensors:
        """Return that sum as `loss`. With prior preservation, `PRIOR_TERM` is the regularization clips' part of it."""
        batch = self.on(device)
        inputs = adapter.denoiser_inputs(batch["noisy"], batch["timestep"], batch, dtype)
        prediction = adapter.predict(model, inputs, batch["noisy"].shape)  # [B, C, T, H, W]
        terms = {"loss": family_loss(adapter, prediction, batch)}
        if IS_PRIOR in batch:
            with torch.no_grad():
                terms[PRIOR_TERM] = adapter.loss(prediction, batch | {"weight": batch["weight"] * batch[IS_PRIOR]})
        return terms

    def on(self, device: torch.device) -> Tensors:
        """Return the tensors on the device, without waiting for the copies."""
        return {name: tensor.to(device, non_blocking=True) for name, tensor in self.tensors.items()}


def family_loss(adapter: Adapter, prediction: torch.Tensor, batch: Tensors) -> torch.Tensor:
    """Return `adapter.loss`, and refuse one that ignores the batch's loss mask."""
    way_out = "Average its errors with self.mean_error(errors, batch)."
    with requiring_use_of_mask(batch, f"{type(adapter).__name__}.loss", way_out):
        return adapter.loss(prediction, batch)


def group_by_bucket(specs: Sequence[SampleSpec], size: int) -> list[list[SampleSpec]]:
    """Split samples into groups of at most `size` that each come from one bucket, with the largest bucket first."""
    by_bucket: dict[Bucket, list[SampleSpec]] = {}
    for spec in sorted(specs, key=lambda spec: -math.prod(spec.item.bucket)):
        by_bucket.setdefault(spec.item.bucket, []).append(spec)
    groups = []
    for specs in by_bucket.values():
        for start in range(0, len(specs), size):
            groups.append(specs[start : start + size])
    return groups


def noised_sample(
    adapter: Adapter, objective: Objective, sample: Tensors, level: float, weight: float, generator: torch.Generator
) -> Tensors:
    """Noise one encoded sample, and return it as one row of `MicroBatch.tensors`, with B = 1.

    The input and the target are both weighted sums of the clean latent x0 and Gaussian noise ε, and the objective
    gives the coefficients. Under flow matching, noisy = (1 − level)·x0 + level·ε and target = ε − x0.

    Args:
        adapter: The model family, which makes x0 from the sample.
        objective: Gives the coefficients and the timestep for a noise level.
        sample: What the encoders returned, on the host. `mean` is the latent, [1, C, T, H, W]. `std` has the same
            shape, and is present if the family trains on samples of the VAE's posterior. `loss_mask` is present if
            the clip has one. All else is conditioning, which is passed on in one of the forms that
            `Adapter.condition_choices` lists.
        level: The noise level, from 0 (clean) to 1 (pure noise).
        weight: The sample's share of the step's loss.
        generator: A CPU generator. The posterior is sampled from it first, ε second and the form of the conditioning
            last. Seeded runs depend on that order.
    """
    clean = adapter.clean_latents(sample, generator)
    noise = torch.randn(clean.shape, generator=generator)
    mask = {LOSS_MASK: extended_to(sample[LOSS_MASK], clean.shape[2])} if LOSS_MASK in sample else {}
    choices = adapter.condition_choices(sample)
    sample = choices[int(torch.randint(len(choices), (), generator=generator))]
    conditioning = {name: tensor for name, tensor in sample.items() if name not in ("mean", "std")}
    return conditioning | {
        **mask,
        "noisy": objective.input(level).of(clean, noise),
        "target": objective.target(level).of(clean, noise),
        "timestep": torch.tensor([objective.timestep(level)]),
        "weight": torch.tensor([weight]),
    }


def padding_sample(adapter: Adapter, objective: Objective, bucket: Bucket | None = None) -> Tensors:
    """Return a row like `noised_sample`'s, made from zeros and with weight 0, so that it adds nothing to the loss.

    A rank that has no real sample runs it to stay in step with the other ranks. The default bucket is the cheapest.
    """
    shapes = adapter.shapes(bucket or adapter.geometry().smallest())
    zeros = {name: torch.zeros(1, *shape) for name, shape in shapes.items()}
    level = sum(objective.bounds) / 2
    return noised_sample(adapter, objective, zeros, level, weight=0.0, generator=randomness.generator("padding"))


def collate(rows: list[Tensors], device: torch.device) -> Tensors:
    """Concatenate rows of one shape, each [1, ...], into [B, ...].

    The result stays on the host. If `device` is a GPU it is pinned, so that the later copy does not block the CPU.
    """
    if any(LOSS_MASK in row for row in rows):
        rows = list(map(with_white_mask, rows))
    tensors = {name: torch.cat([row[name] for row in rows]) for name in rows[0]}
    if device.type == "cuda":
        return {name: tensor.pin_memory() for name, tensor in tensors.items()}
    return tensors
