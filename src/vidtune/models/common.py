"""Steps of encoding and sampling that several model families share."""

from typing import Any

import torch

from vidtune.models.adapter import Encoders
from vidtune.types import Clip, Tensors


def tokenize(encoders: Encoders, text: str, length: int, preamble: int = 0) -> Any:
    """Tokenize one text, padded on the right or truncated to `length` tokens.

    The result has `input_ids` and `attention_mask`, each [1, length], on the text encoder's device. Truncation is
    reported to `encoders` if it keeps track of that, so that the user can be told. If the text starts with a
    `preamble` of tokens that the caller will drop, the result is longer by that many, and the user is not told of them.
    """
    length += preamble
    tokenizer = encoders["tokenizer"]
    tokens = tokenizer(
        [text], padding="max_length", padding_side="right", max_length=length, truncation=True, return_tensors="pt"
    )
    # Only a text that needed no padding can have been truncated.
    if hasattr(encoders, "note_truncation") and tokens.attention_mask.all():
        full_length = len(tokenizer(text, verbose=False).input_ids)
        if full_length > length:
            encoders.note_truncation(full_length - preamble, length - preamble)
    return tokens.to(encoders["text_encoder"].device)


def scaled_posterior(vae: Any, pixels: torch.Tensor, scale: float) -> Tensors:
    """Encode `pixels`, and return the `mean` and `std` of the VAE's posterior, each multiplied by `scale`."""
    posterior = vae.encode(pixels).latent_dist
    return {"mean": posterior.mean * scale, "std": posterior.std * scale}


def add_pixel_noise(pixels: torch.Tensor, clip: Clip, strength: float | None) -> tuple[torch.Tensor, float]:
    """Add Gaussian noise to conditioning pixels, and return them with the standard deviation that was used.

    If `strength` is None, it is drawn from exp(N(−3, 0.5²)), as in the training of SVD, CogVideoX and EasyAnimate.
    The noise is drawn on the CPU and seeded by `clip`, so it is the same on every device.
    """
    generator = clip.generator("condition noise")
    if strength is None:
        strength = torch.randn((), generator=generator).mul(0.5).sub(3).exp().item()
    return pixels + strength * torch.randn(pixels.shape, generator=generator).to(pixels.device), strength


def with_guidance(inputs: dict[str, Any], negative_prompt: str, guidance: float | None) -> dict[str, Any]:
    """Add a negative prompt and a guidance scale to a pipeline's arguments. None leaves the pipeline's own scale."""
    inputs = inputs | {"negative_prompt": negative_prompt}
    return inputs if guidance is None else inputs | {"guidance_scale": guidance}


def spatial_compression(vae_config: Any) -> int:
    """Return the factor by which a VAE shrinks each side, if every level but its last halves the picture."""
    return 2 ** (len(vae_config.block_out_channels) - 1)
