"""Noise level, noising, target and loss.

Every objective is written in terms of one noise *level* from 0 (clean) to 1 (pure noise), so that one set of
distributions, shifts and weightings serves them all.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import NamedTuple

import torch

from vidtune.config.schema import ObjectiveConfig
from vidtune.errors import UserError

_MIN_SNR_GAMMA = 5.0  # Hang et al. 2023, arXiv 2303.09556


class Mix(NamedTuple):
    """A weighted sum of the clean latent x0 and the noise ε."""

    clean: float
    noise: float

    def of(self, clean: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return self.clean * clean + self.noise * noise


class Objective(ABC):
    """What a family's denoiser is given and must answer at each level."""

    distribution = "uniform"
    mean, std = 0.0, 1.0
    bounds = (0.0, 1.0)

    @abstractmethod
    def input(self, level: float) -> Mix: ...

    @abstractmethod
    def target(self, level: float) -> Mix: ...

    @abstractmethod
    def timestep(self, level: float) -> float:
        """As the denoiser takes it. It must not fall as the level rises."""


class FlowMatching(Objective):
    """x = (1−σ)·x0 + σ·ε and the target is ε − x0, with σ the level (Lipman et al. 2023)."""

    def __init__(self, timesteps: int = 1000, bounds: tuple[float, float] = (0.0, 1.0)) -> None:
        self.timesteps, self.bounds = timesteps, bounds

    def input(self, level: float) -> Mix:
        return Mix(1 - level, level)

    def target(self, level: float) -> Mix:
        return Mix(-1.0, 1.0)

    def timestep(self, level: float) -> float:
        return self.timesteps * level


class VPrediction(Objective):
    """x = √ᾱ·x0 + √(1−ᾱ)·ε and the target is √ᾱ·ε − √(1−ᾱ)·x0, at whole timesteps (Salimans and Ho 2022)."""

    def __init__(self, alphas_cumprod: torch.Tensor) -> None:
        self._alphas: list[float] = alphas_cumprod.tolist()

    def input(self, level: float) -> Mix:
        alpha = self._alphas[self.timestep(level)]
        return Mix(math.sqrt(alpha), math.sqrt(1 - alpha))

    def target(self, level: float) -> Mix:
        clean, noise = self.input(level)
        return Mix(-noise, clean)

    def timestep(self, level: float) -> int:
        return min(int(level * len(self._alphas)), len(self._alphas) - 1)


class EDM(Objective):
    """Karras et al. 2022 with σ = level / (1 − level), so that logit-normal levels give log-normal σ.

    The paper's weighted error of the denoised estimate equals a plain error against (ε − σ·x0) / √(σ²+1),
    which is the form used here because it stays finite at small σ.
    """

    distribution = "logit_normal"

    def __init__(self, mean: float, std: float) -> None:
        self.mean, self.std = mean, std

    def input(self, level: float) -> Mix:
        norm = math.hypot(level, 1 - level)
        return Mix((1 - level) / norm, level / norm)

    def target(self, level: float) -> Mix:
        clean, noise = self.input(level)
        return Mix(-noise, clean)

    def timestep(self, level: float) -> float:
        return _logit(level) / 4


@dataclass
class TimestepSampler:
    """Which levels a run trains on, and how much each counts."""

    objective: Objective
    config: ObjectiveConfig

    def __post_init__(self) -> None:
        config, objective = self.config, self.objective
        self.distribution = config.distribution or objective.distribution
        if self.distribution == "uniform" and (config.mean is not None or config.std is not None):
            raise UserError("objective.mean and objective.std need objective.distribution=logit_normal.")
        self.normal = NormalDist(objective.mean if config.mean is None else config.mean, config.std or objective.std)
        # The bounds are on the shifted level, so they are carried back through the shift and the distribution.
        self._low, self._high = (self._quantile(bound) for bound in objective.bounds)
        self._mean_weight = fmean(self._raw_weight(self.at((i + 0.5) / 1000)) for i in range(1000))

    def at(self, quantile: float) -> float:
        """The level below which that share of the training samples lie."""
        level = _inside(self._low + quantile * (self._high - self._low))
        if self.distribution == "logit_normal":
            level = (1 + math.tanh(self.normal.inv_cdf(level) / 2)) / 2
        return _shift(level, self.config.shift)

    def weight(self, level: float) -> float:
        """Scaled to a mean of 1, so that a weighting does not change the learning rate's meaning."""
        return self._raw_weight(level) / self._mean_weight

    def describe(self) -> str:
        text = self.distribution
        if self.distribution == "logit_normal":
            text += f"({self.normal.mean:g}, {self.normal.stdev:g})"
        low, high = self.objective.bounds
        return f"{text} levels in [{low:g}, {high:g}], shift {self.config.shift:g}, weighting {self.config.weighting}"

    def _quantile(self, level: float) -> float:
        level = _shift(level, 1 / self.config.shift)
        return self.normal.cdf(_logit(level)) if self.distribution == "logit_normal" else level

    def _raw_weight(self, level: float) -> float:
        if self.config.weighting == "bell":
            return math.exp(-2 * (level - 0.5) ** 2) - math.exp(-0.5)
        if self.config.weighting == "min_snr":
            # The weight min(SNR, γ) is defined on the error of x0, which is a multiple of the error of the target.
            given, wanted = self.objective.input(level), self.objective.target(level)
            determinant = given.clean * wanted.noise - given.noise * wanted.clean
            return min(given.clean**2, _MIN_SNR_GAMMA * given.noise**2) / determinant**2
        return 1.0


def weighted_error(prediction: torch.Tensor, target: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """Each sample's mean squared error in fp32, times its weight, summed."""
    return ((prediction.float() - target).square().flatten(1).mean(1) * weight).sum()


def _shift(level: float, shift: float) -> float:
    return shift * level / (1 + (shift - 1) * level)


def _inside(value: float) -> float:
    return min(max(value, 1e-12), 1 - 1e-12)


def _logit(level: float) -> float:
    return math.log(_inside(level) / (1 - _inside(level)))
