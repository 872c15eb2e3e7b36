"""EasyAnimate V3's objective and loss."""

import math

import diffusers
import pytest
import torch
from torch.distributions import Normal, kl_divergence

from vidtune.loading.parts import bundled
from vidtune.loading.random_weights import DescribedParts
from vidtune.models.easyanimate_v3.adapter import EasyAnimateV3
from vidtune.models.easyanimate_v3.objective import NoisePrediction, variational_bound

SCHEDULER = diffusers.DDPMScheduler(beta_start=1e-4, beta_end=0.02, beta_schedule="linear")
TIMESTEPS = torch.tensor([0, 1, 40, 999])


def example():
    """Clean latents that reach both of the outermost bins, their noise, the noisy latents and a model's output."""
    wave = torch.arange(4 * 4 * 2 * 3 * 3).view(4, 4, 2, 3, 3).float()
    clean, noise = 1.3 * (0.7 * wave).sin(), 1.4 * (1.9 * wave).cos()
    prediction = torch.cat([noise + 0.5 * (2.3 * wave).sin(), (3.1 * wave).cos()], dim=1)
    return clean, noise, SCHEDULER.add_noise(clean, noise, TIMESTEPS), prediction


def test_the_input_is_ddpms_and_the_target_is_the_noise():
    objective, (clean, noise, noisy, _) = NoisePrediction(), example()
    for row, timestep in enumerate(TIMESTEPS.tolist()):
        level = (timestep + 0.5) / 1000
        assert objective.timestep(level) == timestep
        torch.testing.assert_close(objective.input(level).of(clean[row], noise[row]), noisy[row])
        assert torch.equal(objective.target(level).of(clean[row], noise[row]), noise[row])
    assert objective.timestep(1.0) == 999


@pytest.mark.parametrize("row", [1, 2, 3])
def test_the_bound_is_the_divergence_between_the_two_reverse_steps(row):
    clean, noise, noisy, prediction = example()
    bound = variational_bound(prediction, noise, noisy, TIMESTEPS)[row]

    betas, t = torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64), int(TIMESTEPS[row])
    beta, (before, now) = betas[t], (1 - betas).cumprod(0)[t - 1 : t + 1]
    x = now.sqrt() * clean[row].double() + (1 - now).sqrt() * noise[row].double()
    predicted_noise, v = prediction[row].double().chunk(2)
    predicted_clean = (x - (1 - now).sqrt() * predicted_noise) / now.sqrt()

    def mean_given(x0):  # Ho et al. 2020, equation 7.
        return (before.sqrt() * beta * x0 + (1 - beta).sqrt() * (1 - before) * x) / (1 - now)

    variance = beta * (1 - before) / (1 - now)
    learned = beta ** ((1 + v) / 2) * variance ** ((1 - v) / 2)
    true_step = Normal(mean_given(clean[row].double()), variance.sqrt())
    divergence = kl_divergence(true_step, Normal(mean_given(predicted_clean), learned.sqrt()))
    assert float(bound) == pytest.approx(float(divergence.mean()) / math.log(2), rel=2e-5)


def test_the_bound_keeps_the_values_that_matched_upstream():
    _, noise, noisy, prediction = example()
    pinned = [1.180565, 0.1428591, 0.004405086, 0.001821356]
    assert variational_bound(prediction, noise, noisy, TIMESTEPS).tolist() == pytest.approx(pinned, rel=2e-5)


def test_the_loss_weights_both_terms_and_the_bound_trains_only_the_variance():
    adapter = EasyAnimateV3(DescribedParts("V3", bundled("miniature", "easyanimate_v3_inpaint")))
    _, noise, noisy, prediction = example()
    weight = torch.tensor([0.5, 2.0, 0.25, 0.0])
    batch = {"noisy": noisy, "target": noise, "timestep": TIMESTEPS, "weight": weight}
    loss = adapter.loss(prediction.requires_grad_(), batch)
    errors = (prediction[:, :4] - noise).square().flatten(1).mean(1)
    torch.testing.assert_close(loss, (errors + variational_bound(prediction, noise, noisy, TIMESTEPS)) @ weight)

    (gradient,), (of_errors,) = (torch.autograd.grad(one, prediction) for one in (loss, errors @ weight))
    torch.testing.assert_close(gradient[:, :4], of_errors[:, :4], rtol=1e-6, atol=0)
    assert gradient.isfinite().all()
    assert gradient[:, 4:].flatten(1).any(1).tolist() == [True, True, True, False]
