"""Measures what `vidtune export --rank` costs, in the held-out loss that the run measured while it trained."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import torch

from vidtune.config.schema import Config, MemoryConfig, SpeedConfig, StrategyConfig
from vidtune.denoiser.attention import SMALL_SHAPE, choose_kernel
from vidtune.denoiser.precision import resolve_precision
from vidtune.denoiser.selection import Selection
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.denoisers import DenoiserLoader
from vidtune.evaluation.held_out import HeldOutLoss, encode_held_out_clips, noise_levels
from vidtune.evaluation.parallelism import choose_parallelism, room_for_weights
from vidtune.models.adapter import Adapter
from vidtune.training.dataset import TrainingDataset
from vidtune.utils import console
from vidtune.utils.console import activity

# A CPU would take hours or days for the held-out loss of a denoiser with more parameters than this.
_MAX_PARAMETERS_ON_CPU = 100_000_000


class RankCost(NamedTuple):
    """The mean held-out loss of the base model, and of the LoRA before and after its rank was cut."""

    base: float
    before: float
    after: float
    clips: int

    def describe(self) -> str:
        """Return the sentences for the console and the model card."""
        text = (
            f"The cut changes the held-out loss from {self.before:.4f} to {self.after:.4f} "
            f"({self.after - self.before:+.2g}), on {self.clips} clip{'s' * (self.clips > 1)}. "
            f"The base model's is {self.base:.4f}"
        )
        if self.before < self.base:
            text += f", so {(self.base - self.after) / (self.base - self.before):.0%} of the improvement remains"
        return f"{text}."


def measure_rank_cost(config: Config, adapter: Adapter, before: Selection, after: Selection) -> RankCost | None:
    """Measure the three losses on the same clips and noise. If that cannot be done, say why and return None."""
    activity.note("measuring the held-out loss")
    try:
        (before_loss, base_loss, after_loss), clips = _held_out_losses(config, adapter, [before, Selection([]), after])
    except (UserError, OSError, torch.OutOfMemoryError) as error:
        console.warn(f"what the lower rank costs in held-out loss cannot be measured. {error}")
        return None
    return RankCost(base_loss, before_loss, after_loss, clips)


@torch.no_grad()
def _held_out_losses(config: Config, adapter: Adapter, selections: Sequence[Selection]) -> tuple[list[float], int]:
    """Return the mean held-out loss with each selection's weights, and the number of clips."""
    if not config.validation.clips:
        raise UserError("validation.clips=0 turns it off.")
    # How the run was spread over GPUs and sped up has no bearing on this one process.
    memory = config.memory
    config = dataclasses.replace(
        config,
        strategy=StrategyConfig(backend="auto"),
        speed=SpeedConfig(),
        memory=MemoryConfig(stream_frozen=memory.stream_frozen, text_encoder=memory.text_encoder, vae=memory.vae),
    )
    dist = DistContext.initialize()
    if dist.device.type == "cpu" and adapter.parts.size(adapter.denoiser) > _MAX_PARAMETERS_ON_CPU:
        raise UserError("A model of this size needs a GPU for that, and this machine has none.")
    try:
        dataset = TrainingDataset.open(config, adapter, dist)
    except UserError as error:
        raise UserError(f"The run's dataset cannot be read. If it has moved, add data.path=PATH.\n{error}") from error
    items = dataset.sources.held_out(config.validation.clips)
    clips = encode_held_out_clips(config, adapter, dist, items, dataset.store, dataset.memo)
    if not clips:
        raise UserError("The run held out no clips. Give some that it did not train on, with data.holdout_path=PATH.")
    held_out = HeldOutLoss(adapter, adapter.objective(), clips, noise_levels(adapter, config.validation.levels))
    console.say("Measuring the held-out loss of the base model, and of the LoRA before and after the cut")

    precision = resolve_precision(config.precision, config.model.native.dtype, dist.device)
    chosen = choose_parallelism(config, adapter, dist, precision, [1], 1, room_for_weights(dist))
    config = dataclasses.replace(config, strategy=chosen.strategy)
    kernel = choose_kernel("sdpa", SMALL_SHAPE, precision.compute, dist.device).kernel
    loader = DenoiserLoader(config, adapter, dist, precision, kernel, 1, chosen.fits, chosen.experts_fit)
    losses = []
    try:
        for selection in selections:
            if (loss := held_out.measure(0, loader.use(selection)).mean) is None:
                raise UserError("The loss is not finite.")
            losses.append(loss)
    finally:
        loader.release()
    return losses, len(clips)
