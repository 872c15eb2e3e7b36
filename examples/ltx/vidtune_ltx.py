"""LTX-Video for vidtune: a whole model family in one module."""

from typing import Any

import torch
from diffusers import LTXPipeline

import vidtune

TEXT_LENGTH = 128
Tensors = dict[str, torch.Tensor]


class LTX(vidtune.Adapter):
    pipelines = ("LTXPipeline",)
    blocks = ("LTXVideoTransformerBlock",)
    denoiser_options = ("frame_rate",)

    def __init__(self, parts: Any, frame_rate: float = 25) -> None:
        super().__init__(parts)
        self.frame_rate = frame_rate
        vae = parts.empty("vae")  # Its config alone does not give the compression.
        self.channels = vae.config.latent_channels
        self.time, self.space = vae.temporal_compression_ratio, vae.spatial_compression_ratio

    def geometry(self) -> vidtune.Geometry:
        return vidtune.Geometry(frame_step=self.time, size_multiple=32)

    def objective(self) -> vidtune.Objective:
        return vidtune.FlowMatching()

    def shapes(self, bucket: vidtune.Bucket) -> dict[str, tuple[int, ...]]:
        frames, height, width = bucket
        return {
            "mean": (self.channels, (frames - 1) // self.time + 1, height // self.space, width // self.space),
            "text": (TEXT_LENGTH, self.config.caption_channels),
            "text_mask": (TEXT_LENGTH,),
        }

    def encode_text(self, encoders: Any, caption: str) -> Tensors:
        tokens = encoders["tokenizer"](
            [caption], padding="max_length", max_length=TEXT_LENGTH, truncation=True, return_tensors="pt"
        ).to(encoders["text_encoder"].device)
        # Here the mask goes to the denoiser and not to the text encoder.
        return {"text": encoders["text_encoder"](tokens.input_ids)[0], "text_mask": tokens.attention_mask.float()}

    def encode_video(self, encoders: Any, clip: vidtune.Clip) -> Tensors:
        vae = encoders["vae"]
        latents = vae.encode(clip.video(vae.device)).latent_dist.mode()
        mean, std = (values.view(1, -1, 1, 1, 1) for values in (vae.latents_mean, vae.latents_std))
        return {"mean": (latents - mean) / std * vae.config.scaling_factor}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        frames, height, width = noisy.shape[2:]
        return {
            "hidden_states": self.pack(noisy).to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["text"].to(dtype),
            "encoder_attention_mask": sample["text_mask"],
            "num_frames": frames,
            "height": height,
            "width": width,
            "rope_interpolation_scale": (self.time / self.frame_rate, self.space, self.space),
        }

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        return LTXPipeline._pack_latents(latents)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return LTXPipeline._unpack_latents(latents, *shape[2:])

    def pipeline_inputs(self, clip: vidtune.Clip, caption: str, noise: float) -> dict[str, Any]:
        return super().pipeline_inputs(clip, caption, noise) | {"frame_rate": self.frame_rate}
