"""Compares a reloaded export with the trained model, on one input."""

import psutil
import torch
from torch import nn

from vidtune import randomness
from vidtune.models.adapter import Adapter

# The largest relative error that rounding explains.
TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 3e-2}


def affordable_dtype(parameters: int, device: torch.device) -> torch.dtype:
    """fp32 shows the smallest faults, so it is used wherever the model fits with room to spare."""
    free = psutil.virtual_memory().available
    if device.type == "cuda":
        free = min(free, torch.cuda.mem_get_info(device)[0])
    return torch.float32 if 6 * parameters < free else torch.bfloat16


@torch.no_grad()
def respond(model: nn.Module, adapter: Adapter, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """The prediction for a fixed random sample of the smallest legal size."""
    generator, objective = randomness.generator("export"), adapter.objective()
    shapes = adapter.shapes(adapter.geometry().smallest())
    sample = {name: torch.randn(1, *shape, generator=generator) for name, shape in shapes.items()}
    noisy = adapter.clean_latents(sample, generator).to(device)
    timestep = torch.tensor([objective.timestep(sum(objective.bounds) / 2)], device=device)
    inputs = adapter.denoiser_inputs(noisy, timestep, {name: t.to(device) for name, t in sample.items()}, dtype)
    # TF32 convolutions would use up the whole tolerance.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return adapter.predict(model.to(device).eval(), inputs, noisy.shape).float().cpu()


def relative_error(value: torch.Tensor, reference: torch.Tensor) -> float:
    return float((value.double() - reference.double()).norm() / reference.double().norm().clamp_min(1e-12))
