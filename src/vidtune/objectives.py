"""Training objectives: how a latent is noised, what the denoiser must predict, and how timesteps are sampled.

Every objective is written in terms of one noise *level*, from 0 (clean) to 1 (pure noise). One `TimestepSampler`
therefore provides the distributions, shifts and loss weightings for all of them. With x0 the clean latent and ε
standard normal noise, one sample is trained as follows:

    level = timestep_sampler.at(a uniform random number)
    noisy = objective.input(level).of(x0, ε)
    target = objective.target(level).of(x0, ε)
    loss = timestep_sampler.weight(level) * mse(denoiser(noisy, objective.timestep(level)), target)
"""

import functools
import math
import numbers
import random
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist, fmean
from typing import Any, NamedTuple

import torch

from vidtune.config.class_paths import construct, is_class_path
from vidtune.config.schema import ObjectiveConfig
from vidtune.errors import UserError
from vidtune.types import Bucket
from vidtune.utils import randomness

_MIN_SNR_GAMMA = 5.0  # Hang et al. 2023, arXiv 2303.09556
# The number of evenly spaced quantiles over which the mean loss weight is taken.
_WEIGHT_QUANTILES = 1000


class Mix(NamedTuple):
    """The coefficients of a weighted sum of the clean latent x0 and the noise ε.

    Attributes:
        clean: The coefficient of x0.
        noise: The coefficient of ε.
    """

    clean: float
    noise: float

    def of(self, clean: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        """Compute the weighted sum.

        Args:
            clean: The clean latent x0.
            noise: The noise ε, of the same shape.

        Returns:
            `self.clean * clean + self.noise * noise`.
        """
        return self.clean * clean + self.noise * noise


class Objective(ABC):
    """What a denoiser is given, and what it must predict, at each noise level.

    Most models use `FlowMatching`, `VPrediction` or `EDM`. For another parameterisation, subclass this and define
    `input`, `target` and `timestep`. They work on Python floats, for one sample at a time, and must accept every
    level from 0 to 1. The loss is the mean squared error between the prediction and the target, unless the
    adapter overrides `Adapter.loss`.

    Attributes:
        distribution: How levels are sampled unless `objective.distribution` is set: "uniform" or "logit_normal".
        mean: The mean of the level's logit under "logit_normal", unless `objective.mean` is set.
        std: The standard deviation of that logit, unless `objective.std` is set.
        bounds: The lowest and the highest level to train on, after `objective.shift` has been applied. A model with
            several experts narrows this to the range of the expert that it trains.
    """

    distribution = "uniform"
    mean = 0.0
    std = 1.0
    bounds = (0.0, 1.0)

    @abstractmethod
    def input(self, level: float) -> Mix:
        """Define the noisy latent that the denoiser is given.

        Args:
            level: The noise level, from 0 (clean) to 1 (pure noise).

        Returns:
            The coefficients of x0 and ε. They include any scaling that the pipeline's scheduler applies in
            `scale_model_input`.
        """

    @abstractmethod
    def target(self, level: float) -> Mix:
        """Define what the denoiser must predict.

        Args:
            level: The noise level, from 0 (clean) to 1 (pure noise).

        Returns:
            The coefficients of x0 and ε. For example, a model that predicts the noise returns `Mix(0.0, 1.0)`.
        """

    @abstractmethod
    def timestep(self, level: float) -> float:
        """Convert a noise level to the timestep that the denoiser takes.

        Args:
            level: The noise level, from 0 (clean) to 1 (pure noise).

        Returns:
            The timestep, as a float, or as an int if the model takes whole timesteps. It must not fall as the level
            rises, because `vidtune check` inverts this method by bisection.
        """

    def size_shift(self, bucket: Bucket) -> float:
        """Define how the timestep shift depends on a clip's size, for a model that was trained that way.

        Args:
            bucket: The clip's size, in frames and pixels.

        Returns:
            The factor by which `objective.shift` is multiplied for this size, which is 1 by default. It does not apply
            to a `NoiseSampler`, which is told the size itself.
        """
        return 1.0


class FlowMatching(Objective):
    """Flow matching (Lipman et al. 2023): x = (1−σ)·x0 + σ·ε and the target is ε − x0, where σ is the level.

    Args:
        timesteps: The timestep at pure noise, which is the scheduler's `num_train_timesteps`.
        bounds: The lowest and the highest level to train on.
    """

    def __init__(self, timesteps: int = 1000, bounds: tuple[float, float] = (0.0, 1.0)) -> None:
        self.timesteps = timesteps
        self.bounds = bounds

    def input(self, level: float) -> Mix:
        """Return the coefficients of (1−σ)·x0 + σ·ε."""
        return Mix(1 - level, level)

    def target(self, level: float) -> Mix:
        """Return the coefficients of the velocity ε − x0, which are the same at every level."""
        return Mix(-1.0, 1.0)

    def timestep(self, level: float) -> float:
        """Return σ·`timesteps`, without rounding."""
        return self.timesteps * level


class VPrediction(Objective):
    """v-prediction (Salimans and Ho 2022): x = √ᾱ·x0 + √(1−ᾱ)·ε and the target is √ᾱ·ε − √(1−ᾱ)·x0.

    Args:
        alphas_cumprod: The scheduler's ᾱ for each whole timestep, [num_train_timesteps].
    """

    def __init__(self, alphas_cumprod: torch.Tensor) -> None:
        self._alphas: list[float] = alphas_cumprod.tolist()

    def input(self, level: float) -> Mix:
        """Return the coefficients of √ᾱ·x0 + √(1−ᾱ)·ε, with the ᾱ of the level's timestep."""
        alpha = self._alphas[self.timestep(level)]
        return Mix(math.sqrt(alpha), math.sqrt(1 - alpha))

    def target(self, level: float) -> Mix:
        """Return the coefficients of v = √ᾱ·ε − √(1−ᾱ)·x0."""
        clean, noise = self.input(level)
        return Mix(-noise, clean)

    def timestep(self, level: float) -> int:
        """Return a whole timestep. Each timestep covers an equal share of the levels."""
        return min(int(level * len(self._alphas)), len(self._alphas) - 1)


class EDM(Objective):
    """EDM (Karras et al. 2022) with σ = level / (1 − level), so that logit-normal levels give log-normal σ.

    The paper's weighted error of the denoised estimate equals a plain error against (ε − σ·x0) / √(σ²+1).
    That form is used here, because it stays finite at small σ.

    Args:
        mean: The mean of ln σ, which the paper calls P_mean.
        std: The standard deviation of ln σ, which the paper calls P_std.
    """

    distribution = "logit_normal"

    def __init__(self, mean: float, std: float) -> None:
        self.mean = mean
        self.std = std

    def input(self, level: float) -> Mix:
        """Return the coefficients of (x0 + σ·ε) / √(σ²+1), which include the paper's input scaling c_in."""
        norm = math.hypot(level, 1 - level)
        return Mix((1 - level) / norm, level / norm)

    def target(self, level: float) -> Mix:
        """Return the coefficients of (ε − σ·x0) / √(σ²+1)."""
        clean, noise = self.input(level)
        return Mix(-noise, clean)

    def timestep(self, level: float) -> float:
        """Return ln(σ) / 4, which the paper calls c_noise."""
        return _logit(level) / 4


class NoiseSampler(ABC):
    """A distribution of noise levels, which `objective.distribution` names by its class path.

    The constructor's parameters are `objective.options`. A sampler keeps no state, since it is called ahead of time,
    from several threads, and for only one rank's clips.
    """

    @abstractmethod
    def sample(self, rng: random.Random, step: int, bucket: Bucket) -> float:
        """Draw the noise level of one clip.

        Args:
            rng: The source of all random numbers. It is seeded from `train.seed`, the step and the clip's place in the
                global batch, so the draw is the same after a resume and on any number of GPUs.
            step: The step that the clip is for, counted from 1.
            bucket: The clip's size, in frames and pixels.

        Returns:
            A level from 0 (clean) to 1 (pure noise). `objective.shift` is then applied to it. If the model has
            several experts, 0 and 1 stand for the ends of the range of the one that the step trains.
        """


@dataclass
class TimestepSampler:
    """The distribution of the noise levels that a run trains on, and the loss weight of each level.

    The keys under `objective` in the config override the objective's own defaults. Training calls `draw`.
    `at` and `weight` describe the built-in distributions.
    """

    objective: Objective
    config: ObjectiveConfig

    def __post_init__(self) -> None:
        config, objective = self.config, self.objective
        self.distribution = config.distribution or objective.distribution
        self._own: NoiseSampler | None = None
        self._by_size_shift: dict[float, TimestepSampler] = {}
        if is_class_path(self.distribution):
            base: Any = NoiseSampler
            self._own = construct(
                "objective.distribution", self.distribution, base, "objective.options", config.options
            )
            self._own_mean_weight = functools.lru_cache(maxsize=256)(self._estimate_mean_weight)
        if self.distribution != "logit_normal" and (config.mean is not None or config.std is not None):
            raise UserError("objective.mean and objective.std need objective.distribution=logit_normal.")
        mean = objective.mean if config.mean is None else config.mean
        self.normal = NormalDist(mean, config.std or objective.std)

        # The bounds are on the shifted level, so they are carried back through the shift and the distribution.
        low, high = objective.bounds
        self._low_quantile = self._quantile_of(low)
        self._high_quantile = self._quantile_of(high)

        levels = [self.at((index + 0.5) / _WEIGHT_QUANTILES) for index in range(_WEIGHT_QUANTILES)]
        self._mean_weight = fmean(self._raw_weight(level) for level in levels)

    def draw(self, key: Sequence[object], step: int, bucket: Bucket) -> tuple[float, float]:
        """Return the noise level and its loss weight for the sample with this key, which is of `step` and `bucket`."""
        if self._own is None:
            sampler = self.for_size(bucket)
            level = sampler.at(randomness.uniform(*key, "level"))
            return level, sampler.weight(level)
        seed = randomness.seed_for(*key, "level")
        level = self._own_level(random.Random(seed), step, bucket)
        if level != self._own_level(random.Random(seed), step, bucket):
            raise UserError(
                f"{self.distribution} drew two levels from the same seed, so the run could not be repeated or resumed. "
                "Take every random number from its argument rng, and keep no state."
            )
        if self.config.weighting == "none":
            return level, 1.0
        return level, self._raw_weight(level) / self._own_mean_weight(step, bucket)

    def for_size(self, bucket: Bucket) -> "TimestepSampler":
        """Return the distribution for clips of this size, whose shift includes `Objective.size_shift`."""
        factor = self.objective.size_shift(bucket)
        if factor == 1:
            return self
        if factor not in self._by_size_shift:
            self._by_size_shift[factor] = replace(self, config=replace(self.config, shift=self.config.shift * factor))
        return self._by_size_shift[factor]

    def at(self, quantile: float) -> float:
        """Return the level below which this share of the training samples lie. This is the inverse of the CDF."""
        level = _clamp_open(self._low_quantile + quantile * (self._high_quantile - self._low_quantile))
        if self.distribution == "logit_normal":
            # The sigmoid, in a form that cannot overflow.
            level = (1 + math.tanh(self.normal.inv_cdf(level) / 2)) / 2
        return _shift(level, self.config.shift)

    @property
    def share(self) -> float:
        """The share of the whole distribution that lies within the objective's bounds."""
        return self._high_quantile - self._low_quantile

    def weight(self, level: float) -> float:
        """Return a level's loss weight. Weights average 1, so a weighting does not rescale the learning rate."""
        return self._raw_weight(level) / self._mean_weight

    def describe(self, buckets: Iterable[Bucket] = ()) -> str:
        """Return the distribution, the bounds, the shifts of these sizes and the weighting as one line."""
        shifts = [self.for_size(bucket).config.shift for bucket in buckets if self._own is None] or [self.config.shift]
        shift = f"{min(shifts):g}" if len(set(shifts)) == 1 else f"{min(shifts):.3g} to {max(shifts):.3g} by clip size"
        text = self.distribution
        if self.distribution == "logit_normal":
            text += f"({self.normal.mean:g}, {self.normal.stdev:g})"
        low, high = self.objective.bounds
        return f"{text} levels in [{low:g}, {high:g}], shift {shift}, weighting {self.config.weighting}"

    def _own_level(self, rng: random.Random, step: int, bucket: Bucket) -> float:
        assert self._own is not None
        drawn = self._own.sample(rng, step, bucket)
        if not (isinstance(drawn, numbers.Real) and 0 <= float(drawn) <= 1):
            raise UserError(f"{self.distribution} drew {drawn!r} for step {step}. It must return a float from 0 to 1.")
        return self.at(float(drawn))  # For such a sampler, `at` only applies the bounds and the shift.

    def _estimate_mean_weight(self, step: int, bucket: Bucket) -> float:
        rng = random.Random(0)
        return fmean(self._raw_weight(self._own_level(rng, step, bucket)) for _ in range(_WEIGHT_QUANTILES))

    def _quantile_of(self, level: float) -> float:
        """Return the quantile of a shifted level in the whole distribution, before the bounds cut it."""
        unshifted = _shift(level, 1 / self.config.shift)
        if self.distribution == "logit_normal":
            return self.normal.cdf(_logit(unshifted))
        return unshifted

    def _raw_weight(self, level: float) -> float:
        if self.config.weighting == "bell":
            return math.exp(-2 * (level - 0.5) ** 2) - math.exp(-0.5)
        if self.config.weighting == "min_snr":
            # The weight min(SNR, γ) is defined on the error of x0, which is a multiple of the error of the target.
            noisy = self.objective.input(level)
            target = self.objective.target(level)
            determinant = noisy.clean * target.noise - noisy.noise * target.clean
            return min(noisy.clean**2, _MIN_SNR_GAMMA * noisy.noise**2) / determinant**2
        return 1.0


def masked_mean(errors: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """Return each sample's mean error, weighted by its mask, as fp32 [B].

    `errors` is [B, C, T, H, W], and `mask` is [B, 1, T, H, W] or None. Each sample is divided by its own mask's mean,
    so a small subject counts as much as a large one, whatever else is in the batch. An empty mask gives 0.
    """
    errors = errors.float()
    if mask is not None:
        coverage = mask.mean((1, 2, 3, 4), keepdim=True)
        errors = errors * (mask / torch.where(coverage > 0, coverage, 1.0))
    return errors.flatten(1).mean(1)


def _shift(level: float, shift: float) -> float:
    """Apply the timestep shift. Above 1 it moves levels towards pure noise, and `1 / shift` undoes it."""
    return shift * level / (1 + (shift - 1) * level)


def _clamp_open(value: float) -> float:
    """Clamp to just inside (0, 1), where the logit and the normal distribution's inverse CDF are finite."""
    return min(max(value, 1e-12), 1 - 1e-12)


def _logit(level: float) -> float:
    level = _clamp_open(level)
    return math.log(level / (1 - level))
