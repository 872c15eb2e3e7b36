"""Compares a reloaded export with the trained model, on one input."""

import torch
from torch import nn

from vidtune import randomness
from vidtune.models.adapter import Adapter

# The largest relative error that fp32 rounding explains.
TOLERANCE = 1e-4


@torch.no_grad()
def respond(model: nn.Module, adapter: Adapter, device: torch.device) -> torch.Tensor:
    """The prediction for a fixed random sample of the smallest legal size."""
    generator, objective = randomness.generator("export"), adapter.objective()
    geometry = adapter.geometry()
    # Where only the full size is legal, one frame of it still runs every layer, and does not take a CPU hours.
    shapes = adapter.shapes(
        geometry.only._replace(frames=geometry.min_frames) if geometry.only else geometry.smallest()
    )
    sample = {name: torch.randn(1, *shape, generator=generator) for name, shape in shapes.items()}
    noisy = adapter.clean_latents(sample, generator).to(device)
    timestep = torch.tensor([objective.timestep(sum(objective.bounds) / 2)], device=device)
    inputs = adapter.denoiser_inputs(noisy, timestep, {name: t.to(device) for name, t in sample.items()}, torch.float32)
    # TF32 convolutions would use up the whole tolerance.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return adapter.predict(model.eval(), inputs, noisy.shape).float().cpu()


def relative_error(value: torch.Tensor, reference: torch.Tensor) -> float:
    return float((value.double() - reference.double()).norm() / reference.double().norm().clamp_min(1e-12))
