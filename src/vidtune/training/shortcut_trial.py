"""`speed.shortcuts=auto`: tries token routing on the run's own model and clips, and uses it where it pays.

A shortcut's *error* is the mean squared distance between a clip's gradient with it and without it, divided by the
variance of the ordinary gradient between clips. A run with the shortcut has gradients that are 1 + error times as
noisy, so it needs about that many times the steps. It pays if its steps are cheaper by more than that. A part of
the error is systematic, and no number of steps averages that out, so an error above 1 never pays.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from vidtune.data.order import SampleSpec
from vidtune.denoiser.batch import MicroBatch
from vidtune.denoiser.build import trainable_parameters
from vidtune.planning.timing import routed_cost
from vidtune.training.shortcuts import Routing
from vidtune.training.trainer import Trainer
from vidtune.utils import console
from vidtune.utils.console import activity

CLIPS = 4
# The run's noise levels are cut into this many equally likely ranges, and each is tried at its median.
_RANGES = 4
_LEVELS_DRAWN = 512
# So few clips measure an error only roughly, and FLOPs overstate what a smaller step saves.
_MAX_TIME = 0.9
_MAX_ERROR = 1.0
# Gradients are compared in about this many evenly spaced elements, so that those of a full model fit in memory.
_ELEMENTS_COMPARED = 2**21
# fp16 begins with a loss scale that is meant to overflow, and there is no step here that would lower it.
_LOSS_SCALE = 1024.0


class NoiseRange(NamedTuple):
    """A range of noise levels: its two ends, the level at which it is tried, and a step that could draw that level."""

    lowest: float
    highest: float
    level: float
    step: int


class Measurement(NamedTuple):
    """How one shortcut did at one noise level.

    Attributes:
        cost: The FLOPs of a step with it, as a share of those without.
        error: Its gradient's error, in units of the variance between clips. It is NaN if a gradient is not finite.
    """

    cost: float
    error: float

    @property
    def time(self) -> float:
        """The estimated time to learn as much with the shortcut, as a share of the time without."""
        return self.cost * (1 + self.error)

    @property
    def pays(self) -> bool:
        """Whether the shortcut is worth using at this level."""
        return self.time <= _MAX_TIME and self.error <= _MAX_ERROR


# For each routing ratio, its measurements in each range of noise levels.
Measurements = dict[float, list[Measurement]]


@dataclass
class ShortcutTrial:
    """Measures shortcuts. It changes no weight and no optimizer state. All ranks run the same clips, together.

    Attributes:
        trainer: The trainer, before its first step.
        denoiser: The model that it trains, or all the experts.
        clips: The samples on which gradients are compared. There must be at least two.
        attention_share: The share of a step's FLOPs that self-attention takes. A figure that is too low understates
            what routing saves, and so only makes the choice more cautious.
    """

    trainer: Trainer
    denoiser: nn.Module
    clips: Sequence[SampleSpec]
    attention_share: float

    def choose(self, ratios: Sequence[float]) -> Routing:
        """Try each routing ratio, print how they did, and return the routing with the lowest estimated time."""
        ranges = self._noise_ranges()
        measured: Measurements = {ratio: [] for ratio in ratios}
        for noise in ranges:
            activity.note(f"comparing routed gradients with exact ones at noise level {noise.level:.2f}")
            exact = self._gradients(noise, 0.0)
            variance = exact.var(dim=0).sum()
            for ratio in ratios:
                error = (self._gradients(noise, ratio) - exact).square().sum(dim=1).mean() / variance
                measured[ratio].append(Measurement(routed_cost(ratio, self.attention_share), float(error)))
        _print_table(ranges, measured, len(self.clips))
        return self.trainer.dist.from_first_rank(best_routing(ranges, measured))

    def _noise_ranges(self) -> list[NoiseRange]:
        """Return the ranges of the levels that the run draws, in rising order."""
        schedule, steps = self.trainer.dataloader.routing_schedule, self.trainer.config.train.steps
        spread = (1 + index * steps // _LEVELS_DRAWN for index in range(_LEVELS_DRAWN))
        draws = sorted(
            (schedule.timesteps.draw(("shortcuts", index), step, schedule.bucket)[0], step)
            for index, step in enumerate(spread)
        )
        size = _LEVELS_DRAWN // _RANGES
        ends = [0.0, *(round(draws[index * size][0], 3) for index in range(1, _RANGES)), 1.0]
        return [NoiseRange(ends[index], ends[index + 1], *draws[index * size + size // 2]) for index in range(_RANGES)]

    def _gradients(self, noise: NoiseRange, ratio: float) -> torch.Tensor:
        """Return each clip's gradient as [clips, elements]. A clip gets the same noise at every ratio."""
        trainer = self.trainer
        trainer.activate_expert(trainer.experts.expert_at(noise.step) if trainer.experts else None)
        rows = []
        for number, clip in enumerate(self.clips):
            # With a step of its own, each clip also loses other tokens to routing.
            clip = dataclasses.replace(clip, key=(trainer.config.train.seed, -number, 0))
            rows.append(self._gradient(trainer.dataloader.batch_at(clip, noise.level, ratio), clip))
        return torch.stack(rows)

    def _gradient(self, batch: MicroBatch, clip: SampleSpec) -> torch.Tensor:
        trainer, backend = self.trainer, self.trainer.backend
        scale = backend.loss_scale()
        trainer.seed_dropout([clip])
        with backend.accumulate(sync=True) as model:
            loss = trainer.compute_loss(model, batch)["loss"]
            backend.backward(loss * _LOSS_SCALE / scale.scale if scale else loss)

        stride = math.ceil(sum(map(backend.numel, backend.parameter_names)) / _ELEMENTS_COMPARED) | 1
        parts = []
        for name, parameter in trainable_parameters(self.denoiser).items():
            if (gradient := parameter.grad) is None:
                parts.append(torch.zeros(math.ceil(backend.numel(name) / stride)))
                continue
            shard = gradient.to_local() if isinstance(gradient, DTensor) else gradient
            parts.append(backend.full_tensor(name, shard).flatten()[::stride].to("cpu", torch.float32, copy=True))
            # On several ranks, DDP's gradients are views of its buckets, and new ones would take memory beside those.
            parameter.grad = gradient.zero_() if trainer.dist.world_size > 1 else None
        return torch.cat(parts)


def best_routing(ranges: Sequence[NoiseRange], measured: Measurements) -> Routing:
    """Return the ratio, and the adjacent ranges of levels in which it pays, that save the most time together.

    Args:
        ranges: The ranges of noise levels, in rising order.
        measured: What the trial found in each.
    """
    options = [(0.0, Routing())]
    for ratio, measurements in measured.items():
        for pays, adjacent in itertools.groupby(zip(ranges, measurements, strict=True), key=lambda pair: pair[1].pays):
            noises, own = zip(*adjacent, strict=True)
            if pays and noises[0].lowest < noises[-1].highest:
                options.append((sum(1 - one.time for one in own), Routing(ratio, noises[0].lowest, noises[-1].highest)))
    return max(options)[1]


def _print_table(ranges: Sequence[NoiseRange], measured: Measurements, clips: int) -> None:
    console.say(
        f"Token routing was tried on {clips} clips. The gradient's error is in units of the variance between clips, "
        "and the time to learn as much is estimated as cost × (1 + error). It pays up to an error of "
        f"{_MAX_ERROR:g} and a time of {_MAX_TIME:g}."
    )
    rows = []
    for ratio, measurements in measured.items():
        for noise, one in zip(ranges, measurements, strict=True):
            figures = (f"{figure:.2f}" for figure in (noise.level, one.cost, one.error, one.time))
            rows.append((f"routing {ratio:.0%}", *figures, "pays" if one.pays else "fails"))
    console.table(("shortcut", "noise level", "cost", "error", "time", ""), rows)
