"""Wan's adapter with two shortcuts for pretraining the toy, neither of which changes what the model computes.

Each video is a grid of small clips with one caption, which share the cost of fetching and encoding a sample. And the
text's padding, where so small a model would spend most of its time, is one token that counts as all of them.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from vidtune import Clip, Geometry
from vidtune.models.adapter import Encoders
from vidtune.models.wan import TEXT_LENGTH, Wan
from vidtune.types import Tensors

SIDE = 64
# More than any caption has, so that the last is always padding.
TOKENS = 8


def split(grids: torch.Tensor, side: int) -> torch.Tensor:
    """[B, C, T, rows·side, columns·side] to [B·rows·columns, C, T, side, side]."""
    return grids.unflatten(4, (-1, side)).unflatten(3, (-1, side)).permute(0, 3, 5, 1, 2, 4, 6).flatten(0, 2)


def join(tiles: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    return tiles.unflatten(0, (-1, rows, columns)).permute(0, 3, 4, 1, 5, 2, 6).flatten(5, 6).flatten(3, 4)


@contextlib.contextmanager
def one_padding_token(model: nn.Module, text: torch.Tensor) -> Iterator[None]:
    """Make the last of the `TOKENS` tokens of `text` count as all the padding in cross-attention."""
    bias = text.new_zeros(1, 1, 1, TOKENS)
    bias[..., -1] = math.log(TEXT_LENGTH - TOKENS + 1)
    with contextlib.ExitStack() as hooks:
        for name, module in model.named_modules():
            if name.endswith(".attn2"):
                hooks.enter_context(module.register_forward_pre_hook(lambda _, given: (*given[:2], bias, None)))
        yield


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
            shared.repeat_interleave(len(tiles) // len(noisy), 0) for shared in (timestep, sample["text"][:, :TOKENS])
        )
        return super().denoiser_inputs(tiles, timestep, {"text": text}, dtype)

    def predict(self, model: nn.Module, inputs: dict[str, Any], shape: torch.Size) -> torch.Tensor:
        with one_padding_token(model, inputs["encoder_hidden_states"]):
            return super().predict(model, inputs, shape)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return join(latents, shape[3] // latents.shape[3], shape[4] // latents.shape[4])
