"""Steps of encoding that several families share."""

from typing import Any

import torch

from vidtune.types import Clip, Tensors


def scaled_posterior(vae: Any, pixels: torch.Tensor, scale: float) -> Tensors:
    posterior = vae.encode(pixels).latent_dist
    return {"mean": posterior.mean * scale, "std": posterior.std * scale}


def add_pixel_noise(pixels: torch.Tensor, clip: Clip, strength: float | None) -> tuple[torch.Tensor, float]:
    """By default the strength is exp(N(−3, 0.5²)), as in the training of SVD, CogVideoX and EasyAnimate."""
    generator = clip.generator("condition noise")
    if strength is None:
        strength = torch.randn((), generator=generator).mul(0.5).sub(3).exp().item()
    return pixels + strength * torch.randn(pixels.shape, generator=generator).to(pixels.device), strength


def tokenize(encoders: Any, text: str, length: int) -> Any:
    tokens = encoders["tokenizer"](
        [text], padding="max_length", padding_side="right", max_length=length, truncation=True, return_tensors="pt"
    )
    if hasattr(encoders, "note_cut") and tokens.attention_mask.all():
        whole = len(encoders["tokenizer"](text, verbose=False).input_ids)
        if whole > length:
            encoders.note_cut(whole, length)
    return tokens.to(encoders["text_encoder"].device)


def spatial_compression(vae_config: Any) -> int:
    """Of a VAE whose every level but the last halves the picture."""
    return 2 ** (len(vae_config.block_out_channels) - 1)
