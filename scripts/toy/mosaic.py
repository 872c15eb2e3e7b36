"""An adapter that reads each video as a grid of small clips with one caption.

A model this small spends a GPU step on launching kernels and fetching samples, so the extra clips are nearly free.
"""

from typing import Any

import torch

from vidtune import Clip, Geometry
from vidtune.models.adapter import Encoders
from vidtune.models.wan import Wan
from vidtune.samples import Tensors

SIDE = 64


def split(grids: torch.Tensor, side: int) -> torch.Tensor:
    """[B, C, T, rows·side, columns·side] to [B·rows·columns, C, T, side, side]."""
    return grids.unflatten(4, (-1, side)).unflatten(3, (-1, side)).permute(0, 3, 5, 1, 2, 4, 6).flatten(0, 2)


def join(tiles: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return tiles.unflatten(0, (-1, rows, columns)).permute(0, 3, 4, 1, 5, 2, 6).flatten(5, 6).flatten(3, 4)


class Mosaic(Wan):
    def geometry(self) -> Geometry:
        return Geometry(self.vae.scale_factor_temporal, SIDE)

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        tiles = self._latents(encoders["vae"], split(clip.video(encoders["vae"].device), SIDE))
        return {"mean": join(tiles, clip.bucket.height // SIDE, clip.bucket.width // SIDE)}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        tiles = split(noisy, SIDE // self.vae.scale_factor_spatial)
        timestep, text = (
            shared.repeat_interleave(len(tiles) // len(noisy), 0) for shared in (timestep, sample["text"])
        )
        return super().denoiser_inputs(tiles, timestep, {"text": text}, dtype)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return join(latents, shape[3] // latents.shape[3], shape[4] // latents.shape[4])
