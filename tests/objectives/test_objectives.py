import math
from statistics import fmean, pstdev

import diffusers
import pytest
import torch

from vidtune.config.schema import ObjectiveConfig
from vidtune.objectives import EDM, FlowMatching, TimestepSampler, VPrediction

QUANTILES = [(i + 0.5) / 2000 for i in range(2000)]
CLEAN, NOISE, OUTPUT = torch.randn(3, 50, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def levels(objective, shift=1.0, **settings):
    return TimestepSampler(objective, ObjectiveConfig(shift=shift, **settings))


@pytest.mark.parametrize("timestep", [0, 499, 999])
def test_v_prediction_is_the_schedulers(timestep):
    scheduler = diffusers.CogVideoXDDIMScheduler(rescale_betas_zero_snr=True, snr_shift_scale=1.0)
    objective, level, step = VPrediction(scheduler.alphas_cumprod), (timestep + 0.5) / 1000, torch.tensor([timestep])
    assert objective.timestep(level) == timestep
    torch.testing.assert_close(objective.input(level).of(CLEAN, NOISE), scheduler.add_noise(CLEAN, NOISE, step))
    torch.testing.assert_close(objective.target(level).of(CLEAN, NOISE), scheduler.get_velocity(CLEAN, NOISE, step))


@pytest.mark.parametrize("sigma", [0.002, 1.0, 700.0])
def test_edm_is_the_papers_weighted_loss(sigma):
    objective, level, noisy = EDM(0.7, 1.6), sigma / (1 + sigma), CLEAN + sigma * NOISE
    denoised = noisy / (sigma**2 + 1) - sigma * OUTPUT / math.sqrt(sigma**2 + 1)
    paper = (1 + sigma**2) / sigma**2 * (denoised - CLEAN).square()
    torch.testing.assert_close((OUTPUT - objective.target(level).of(CLEAN, NOISE)).square(), paper)
    torch.testing.assert_close(objective.input(level).of(CLEAN, NOISE), noisy / math.sqrt(sigma**2 + 1))
    assert objective.timestep(level) == pytest.approx(math.log(sigma) / 4)


def test_edm_draws_log_normal_sigmas():
    for settings, mean in (({}, 0.7), ({"mean": 1.0}, 1.0), ({"shift": math.e}, 1.7)):
        logs = [math.log(level / (1 - level)) for level in map(levels(EDM(0.7, 1.6), **settings).at, QUANTILES)]
        assert (fmean(logs), pstdev(logs)) == pytest.approx((mean, 1.6), abs=0.01)


def test_a_shift_moves_the_median():
    assert levels(FlowMatching(), shift=5.0).at(0.5) == pytest.approx(5 / 6)


@pytest.mark.parametrize("distribution", ["uniform", "logit_normal"])
@pytest.mark.parametrize("bounds", [(0.875, 1.0), (0.0, 0.875)])
def test_an_experts_bounds_hold_after_the_shift(distribution, bounds):
    drawn = levels(FlowMatching(bounds=bounds), shift=12.0, distribution=distribution)
    assert (drawn.at(0), drawn.at(1)) == pytest.approx(bounds, abs=0.02)
    assert all(bounds[0] <= drawn.at(quantile) <= bounds[1] for quantile in QUANTILES)


@pytest.mark.parametrize("weighting", ["bell", "min_snr"])
@pytest.mark.parametrize("objective", [FlowMatching(), EDM(0.7, 1.6)])
def test_a_weighting_has_a_mean_of_one(objective, weighting):
    drawn = levels(objective, shift=3.0, weighting=weighting)
    weights = [drawn.weight(drawn.at(quantile)) for quantile in QUANTILES]
    assert fmean(weights) == pytest.approx(1, abs=0.01) and pstdev(weights) > 0.1


def test_min_snr_on_a_velocity_target_is_the_published_form():
    drawn, snr = levels(EDM(0, 1), weighting="min_snr"), lambda level: ((1 - level) / level) ** 2
    ratios = [drawn.weight(level) / (min(snr(level), 5) / (snr(level) + 1)) for level in (0.1, 0.3, 0.5, 0.9)]
    assert ratios == pytest.approx([ratios[0]] * 4)
