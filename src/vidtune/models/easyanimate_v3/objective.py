"""EasyAnimate V3's objective: DDPM's ε-prediction, with the learned variance of Nichol and Dhariwal (2021).

The denoiser returns the predicted noise ε̂ and a second tensor v, which places the log-variance of the reverse step
between its two bounds. The loss is the squared error of ε̂ plus one term of the variational bound, which trains v alone.
"""

import math

import torch

from vidtune.objectives import Mix, Objective, masked_mean

TIMESTEPS = 1000
# β rises linearly between these two values.
BETA_START = 1e-4
BETA_END = 0.02
# The likelihood at timestep 0 takes the latents for 8-bit values in [-1, 1], as improved DDPM does for pixels.
_HALF_BIN = 1 / 255
_OUTERMOST_BIN = 0.999


class NoisePrediction(Objective):
    """ε-prediction (Ho et al. 2020): x = √ᾱ·x0 + √(1−ᾱ)·ε, and the target is ε. Levels are logit-normal."""

    distribution = "logit_normal"

    def __init__(self) -> None:
        self._alphas: list[float] = (1 - _betas(torch.device("cpu"))).cumprod(0).tolist()

    def input(self, level: float) -> Mix:
        """Return the coefficients of √ᾱ·x0 + √(1−ᾱ)·ε, with the ᾱ of the level's timestep."""
        alpha = self._alphas[self.timestep(level)]
        return Mix(math.sqrt(alpha), math.sqrt(1 - alpha))

    def target(self, level: float) -> Mix:
        """Return the coefficients of ε."""
        return Mix(0.0, 1.0)

    def timestep(self, level: float) -> int:
        """Return a whole timestep. Each timestep covers an equal share of the levels."""
        return min(int(level * TIMESTEPS), TIMESTEPS - 1)


def variational_bound(
    prediction: torch.Tensor,
    noise: torch.Tensor,
    noisy: torch.Tensor,
    timestep: torch.Tensor,
    mask: torch.Tensor | None = None,
) -> torch.Tensor:
    """Return each sample's term of the variational bound, in bits for each latent value, as fp32 [B].

    The term is the KL divergence from the true posterior of the previous step to the model's, or the negative
    log-likelihood of x0 at timestep 0. No gradient flows to the predicted noise.

    Args:
        prediction: The predicted noise and v, joined as [B, 2·C, T, H, W].
        noise: The true noise ε, [B, C, T, H, W].
        noisy: The latents that the denoiser was given, of the same shape.
        timestep: Whole timesteps, [B].
        mask: The weight of each position, [B, 1, T, H, W], or None for equal weights.
    """
    # The schedule is computed on the device, since copying it there would make the CPU wait in every step.
    betas = _betas(noise.device)
    alphas = (1 - betas).cumprod(0)
    posterior_variances = betas[1:] * (1 - alphas[:-1]) / (1 - alphas[1:])
    # The posterior has no variance at timestep 0, so that of timestep 1 stands in for it.
    posterior_variances = torch.cat([posterior_variances[:1], posterior_variances])

    def at_timestep(values: torch.Tensor) -> torch.Tensor:
        return values[timestep.long()].float().view(-1, 1, 1, 1, 1)

    predicted_noise, v = prediction.float().chunk(2, dim=1)
    log_posterior_variance = at_timestep(posterior_variances.log())
    # The model's log-variance, less the posterior's. It is 0 at v = −1, and the variance is β at v = 1.
    log_ratio = (1 + v) / 2 * at_timestep((betas / posterior_variances).log())
    # The difference between the two means, in standard deviations of the model.
    inverse_std = torch.exp(-(log_posterior_variance + log_ratio) / 2)
    mean_gap = at_timestep(betas / ((1 - betas) * (1 - alphas)).sqrt()) * (predicted_noise.detach() - noise)
    distance = mean_gap * inverse_std

    divergence = (log_ratio + torch.expm1(-log_ratio) + distance.square()) / 2
    clean = (noisy - at_timestep((1 - alphas).sqrt()) * noise) / at_timestep(alphas.sqrt())
    surprise = -_log_probability_of_bin(clean, distance, _HALF_BIN * inverse_std)
    return torch.where(timestep == 0, masked_mean(surprise, mask), masked_mean(divergence, mask)) / math.log(2)


def _betas(device: torch.device) -> torch.Tensor:
    return torch.linspace(BETA_START, BETA_END, TIMESTEPS, dtype=torch.float64, device=device)


def _log_probability_of_bin(values: torch.Tensor, center: torch.Tensor, half_width: torch.Tensor) -> torch.Tensor:
    """Return the log-probability of the bins around `values`. The bins at −1 and 1 reach to infinity.

    `center` and `half_width` describe each bin on the scale of a standard normal distribution.
    """
    upper = torch.where(values > _OUTERMOST_BIN, 1.0, _normal_cdf(center + half_width))
    lower = torch.where(values < -_OUTERMOST_BIN, 0.0, _normal_cdf(center - half_width))
    return (upper - lower).clamp(min=1e-12).log()


def _normal_cdf(x: torch.Tensor) -> torch.Tensor:
    """Approximate the standard normal distribution's CDF with tanh, as improved DDPM does."""
    return (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2
