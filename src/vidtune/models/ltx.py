"""The adapter for LTX-Video, 2B and 13B: text-to-video, or image-to-video from a clean first frame."""

import math
from collections.abc import Callable
from typing import Any

import diffusers
import torch

from vidtune.errors import UserError, require_choice
from vidtune.loading.layouts.ltx import original_denoiser_name
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, TokenPlan
from vidtune.models.common import tokenize
from vidtune.objectives import FlowMatching, Objective
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

TEXT_LENGTH = 128  # The default `max_sequence_length` of LTXPipeline.
# The pipelines refuse other sides, whatever the VAE's compression is.
_SIZE_MULTIPLE = 32


class TokenShiftedFlow(FlowMatching):
    """Flow matching on logit-normal levels that move toward noise as clips grow, as in Lightricks' trainer.

    Args:
        timesteps: The timestep at pure noise.
        count_tokens: Counts the tokens of a clip of a given size. With None, all sizes get the same levels.
    """

    distribution = "logit_normal"

    def __init__(self, timesteps: int, count_tokens: Callable[[Bucket], int] | None) -> None:
        super().__init__(timesteps)
        self._count_tokens = count_tokens

    def size_shift(self, bucket: Bucket) -> float:
        """Add 0.95 to the level's logit at 1,024 tokens and 2.05 at 4,096, and follow that line beyond both."""
        if self._count_tokens is None:
            return 1.0
        return math.exp(0.95 + (2.05 - 0.95) * (self._count_tokens(bucket) - 1024) / (4096 - 1024))


class LTXVideo(Adapter):
    """LTX-Video, a flow-matching transformer in which each position of a highly compressed latent is one token.

    Training follows `LTXPipeline` and `LTXImageToVideoPipeline`, as Lightricks' trainer does. That also holds for a
    folder that names `LTXConditionPipeline`, which has the same components but places frames elsewhere in time.

    Args:
        parts: The pipeline's components.
        task: "t2v" or "i2v". Every checkpoint does both. The default is the task of the folder's pipeline.
        dynamic_shift: Whether the timestep shift grows with a clip's number of tokens.
    """

    pipelines = ("LTXPipeline", "LTXImageToVideoPipeline", "LTXConditionPipeline")
    blocks = ("LTXVideoTransformerBlock",)
    routable = True
    denoiser_options = ("task", "dynamic_shift")

    def __init__(self, parts: Parts, task: str | None = None, dynamic_shift: bool = True) -> None:
        super().__init__(parts)
        if task is None:
            task = "i2v" if parts.pipeline == "LTXImageToVideoPipeline" else "t2v"
        require_choice("model.options.task", task, ("t2v", "i2v"))
        if task == "i2v":
            self.image_to_video = True
            self.given_frames = 1
            self.condition_parts = ("vae",)
            self.random_condition = True
        self.dynamic_shift = dynamic_shift
        self.vae = parts.config("vae")
        # The configs before 0.9.5 do not state the compression.
        halvings = 2 ** sum(self.vae.spatio_temporal_scaling)
        self.temporal_compression = self.vae.temporal_compression_ratio or self.vae.patch_size_t * halvings
        self.spatial_compression = self.vae.spatial_compression_ratio or self.vae.patch_size * halvings

    def geometry(self) -> Geometry:
        """Accept 8n + 1 frames, and sides that are multiples of 32."""
        return Geometry(self.temporal_compression, math.lcm(_SIZE_MULTIPLE, self.spatial_compression))

    def objective(self) -> Objective:
        """Use flow matching, with a shift that depends on the clip's size unless `dynamic_shift` is off."""

        def count_tokens(bucket: Bucket) -> int:
            return self.tokens(self.shapes(bucket)["mean"][1:])

        timesteps = self.parts.config("scheduler").num_train_timesteps
        return TokenShiftedFlow(timesteps, count_tokens if self.dynamic_shift else None)

    def shapes(self, bucket: Bucket) -> Shapes:
        """State the shapes of the posterior, the frame interval, the text with its mask, and any first frame."""
        frames = (bucket.frames - 1) // self.temporal_compression + 1
        size = (bucket.height // self.spatial_compression, bucket.width // self.spatial_compression)
        latent = (self.vae.latent_channels, frames, *size)
        shapes: Shapes = {
            "mean": latent,
            "std": latent,
            "frame_interval": (1,),
            "text": (TEXT_LENGTH, self.config.caption_channels),
            "text_mask": (TEXT_LENGTH,),
        }
        if self.given_frames:
            shapes["image_latents"] = (self.vae.latent_channels, 1, *size)
        return shapes

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        """Return T5's last hidden states as `text`. The padding mask goes to the denoiser, and T5 does not get it."""
        tokens = tokenize(encoders, caption, TEXT_LENGTH)
        return {"text": encoders["text_encoder"](tokens.input_ids)[0], "text_mask": tokens.attention_mask.float()}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Return the normalized posterior, and as `frame_interval` the seconds from one latent frame to the next."""
        vae = encoders["vae"]
        interval = torch.full((1, 1), self.temporal_compression / clip.fps)
        return self._posterior(vae, clip.video(vae.device)) | {"frame_interval": interval}

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Encode the first frame alone, and draw `image_latents` from its posterior as the pipeline does."""
        vae = encoders["vae"]
        posterior = self._posterior(vae, Clip(clip.pixels[:1], clip.fps).video(vae.device))
        draw = torch.randn(posterior["mean"].shape, generator=clip.generator("first frame")).to(vae.device)
        return {"image_latents": posterior["mean"] + posterior["std"] * draw}

    def _posterior(self, vae: Any, video: torch.Tensor) -> Tensors:
        """Encode [B, 3, F, H, W], and normalize each channel by the statistics that are stored with the weights."""
        posterior = vae.encode(video).latent_dist
        scale = self.vae.scaling_factor / vae.latents_std.view(1, -1, 1, 1, 1)
        return {"mean": (posterior.mean - vae.latents_mean.view(1, -1, 1, 1, 1)) * scale, "std": posterior.std * scale}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Build the transformer's arguments. With a first frame, the timestep becomes [B, tokens]."""
        frames, height, width = noisy.shape[2:]
        if self.given_frames:
            # The model sees the first frame clean, and is told so by a timestep of 0 on its tokens.
            noisy = torch.cat([sample["image_latents"], noisy[:, :, 1:]], dim=2)
            timestep = timestep[:, None].repeat(1, self.tokens((frames, height, width)))
            timestep[:, : self.tokens((1, height, width))] = 0
        # Rotary positions are in seconds and pixels, so each clip is placed in time by its own frame rate.
        seconds = sample["frame_interval"].view(-1, 1, 1, 1, 1)
        return {
            "hidden_states": self.pack(noisy).to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["text"].to(dtype),
            "encoder_attention_mask": sample["text_mask"] > 0,
            "num_frames": frames,
            "height": height,
            "width": width,
            "rope_interpolation_scale": (seconds, self.spatial_compression, self.spatial_compression),
        }

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        """Flatten [B, C, T, H, W] to the sequence of tokens [B, T·H·W, C]."""
        return latents.flatten(2).transpose(1, 2)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Restore [B, C, T, H, W] from a sequence of tokens."""
        return latents.transpose(1, 2).unflatten(2, tuple(shape[2:]))

    def token_plan(self) -> TokenPlan:
        """Split only the video's tokens. Every rank keeps the whole text for cross-attention."""
        tables = {"image_rotary_emb": 1}
        if self.given_frames:
            tables["temb"] = 1  # Each token has its own timestep.
        return TokenPlan(self.config.num_attention_heads, ("hidden_states",), tables)

    def decoder_inputs(self, latents: torch.Tensor) -> dict[str, Any]:
        """Give the decoder the timestep that it takes from version 0.9.1 on."""
        return {"temb": latents.new_zeros(len(latents))} if self.vae.timestep_conditioning else {}

    def pipeline_class(self) -> Any:
        """Choose the pipeline by the task, since one folder serves both."""
        return diffusers.LTXImageToVideoPipeline if self.given_frames else diffusers.LTXPipeline

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Add the frame rate, and the first frame for image-to-video."""
        inputs = super().pipeline_inputs(clip, caption, noise) | {"frame_rate": clip.fps}
        if self.given_frames:
            inputs["image"] = clip.first_frame()
        return inputs

    def original_name(self, name: str) -> str | None:
        """Translate a tensor's name to the one in Lightricks' own checkpoints."""
        return original_denoiser_name(name)

    def original_lora(self, tensors: Tensors) -> Tensors | None:
        """Translate a LoRA, unless it has a layer whose original name diffusers' LoRA loader does not know."""
        for name in tensors:
            if name.startswith(("proj_in.", "time_embed.")):
                raise UserError(
                    f"--format comfyui cannot hold {name}: diffusers does not read that layer under its original name, "
                    "so the file could not be checked. Use --format diffusers or --format merged."
                )
        return super().original_lora(tensors)
