"""From a pipeline's last latents to pixels."""

from typing import Any

import numpy as np
import torch

from vidtune.errors import UserError
from vidtune.validation.pipeline import Latents

# A VAE that takes a batch of frames gets this many at once, or fewer: three of SVD's 576×1024.
_FRAMES_AT_ONCE, _PIXELS_AT_ONCE = 4, 2**21


def frames_at_once(size: tuple[int, int]) -> int:
    return max(1, min(_FRAMES_AT_ONCE, _PIXELS_AT_ONCE // (size[0] * size[1])))


@torch.no_grad()
def decode(vae: Any, latents: Latents, size: tuple[int, int]) -> np.ndarray:
    """uint8 [F, H, W, 3], for frames of `size`."""
    tensor = latents.tensor.to(vae.device, vae.dtype)
    if tensor.ndim == 5:
        return _pixels(vae.decode(tensor, *latents.args, **latents.kwargs)[0][0].transpose(0, 1))
    chunks = tensor.split(frames_at_once(size))
    return np.concatenate([_pixels(vae.decode(chunk, num_frames=len(chunk))[0]) for chunk in chunks])


def _pixels(frames: torch.Tensor) -> np.ndarray:
    """From [F, 3, H, W] in [-1, 1], a frame at a time, since a copy of a whole video is large."""
    if not all(frame.isfinite().all() for frame in frames):
        raise UserError("its pixels are not finite")
    converted = (frame.float().add(1).mul(127.5).clamp(0, 255).round().byte() for frame in frames)
    return np.stack([frame.permute(1, 2, 0).cpu().numpy() for frame in converted])
