"""Stable Video Diffusion and SVD-XT: image-to-video with no text."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.pipelines.stable_video_diffusion.pipeline_stable_video_diffusion import _resize_with_antialiasing

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, Group
from vidtune.models.common import add_pixel_noise, scaled_posterior, spatial_compression
from vidtune.objectives import EDM, Objective
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

_FRAMES_PER_ENCODE = 4  # Frames are encoded independently, so this only bounds memory.


class SVD(Adapter):
    """`motion_bucket_id` is used for the clips whose metadata gives none."""

    pipelines = ("StableVideoDiffusionPipeline",)
    denoiser = "unet"
    # Finer than TransformerSpatioTemporalModel, so that only one of its two halves is recomputed at a time.
    blocks = ("SpatioTemporalResBlock", "BasicTransformerBlock", "TemporalBasicTransformerBlock")
    groups: Mapping[str, Group] = {
        "temporal": Group(r"\.temporal_transformer_blocks\.", "the temporal transformer blocks"),
        "temporal_all": Group(
            r"\.(temporal_transformer_blocks|temporal_res_block|time_pos_embed|time_mixer)\.",
            "every temporal layer: transformer blocks, convolutions, frame embeddings and mixers",
        ),
    }
    text_parts = ()
    condition_parts = ("vae", "feature_extractor", "image_encoder")
    noisy_condition = True
    metadata_keys = ("motion_bucket_id",)

    def __init__(self, parts: Parts, motion_bucket_id: int = 127) -> None:
        super().__init__(parts)
        self.vae = parts.config("vae")
        self.compression = spatial_compression(self.vae)
        self.motion_bucket_id = _motion_bucket(motion_bucket_id, "model.options.motion_bucket_id")

    def geometry(self) -> Geometry:
        halvings = len(self.config.block_out_channels) - 1
        # With 2 frames, oneDNN's temporal convolution gives NaN gradients in bf16.
        return Geometry(frame_step=1, size_multiple=self.compression * 2**halvings, min_frames=3)

    def objective(self) -> Objective:
        return EDM(mean=0.7, std=1.6)

    def shapes(self, bucket: Bucket) -> Shapes:
        channels, size = self.vae.latent_channels, (bucket.height // self.compression, bucket.width // self.compression)
        return {
            **dict.fromkeys(("mean", "std"), (channels, bucket.frames, *size)),
            "image_latents": (channels, 1, *size),
            "image_embedding": (1, self.parts.config("image_encoder").projection_dim),
            "time_ids": (3,),
        }

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        vae = encoders["vae"]
        frames = clip.video(vae.device)[0].transpose(0, 1)
        pieces = [scaled_posterior(vae, some, self.vae.scaling_factor) for some in frames.split(_FRAMES_PER_ENCODE)]
        return {name: torch.cat([piece[name] for piece in pieces]).transpose(0, 1)[None] for name in pieces[0]}

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        vae, vision = encoders["vae"], encoders["image_encoder"]
        image = clip.video()[:, :, 0]
        noisy, strength = add_pixel_noise(image, clip, noise)
        small = (_resize_with_antialiasing(image, (224, 224)) + 1) / 2
        pixels = encoders["feature_extractor"](
            images=small, do_center_crop=False, do_resize=False, do_rescale=False, return_tensors="pt"
        ).pixel_values
        return {
            # Unlike the video's latents, this one is not multiplied by the scaling factor.
            "image_latents": vae.encode(noisy.to(vae.device)).latent_dist.mode()[:, :, None],
            "image_embedding": vision(pixels.to(vision.device)).image_embeds[:, None],
            "time_ids": torch.tensor([[round(clip.fps) - 1, self._motion(clip), strength]], dtype=torch.float32),
        }

    def _motion(self, clip: Clip) -> int:
        return _motion_bucket(clip.metadata.get("motion_bucket_id", self.motion_bucket_id), "motion_bucket_id")

    def unconditional(self, sample: Tensors) -> Tensors:
        return sample | {name: torch.zeros_like(sample[name]) for name in ("image_latents", "image_embedding")}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        return {
            "sample": self.pack(torch.cat([noisy, sample["image_latents"].expand_as(noisy)], dim=1)).to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["image_embedding"].to(dtype),
            "added_time_ids": sample["time_ids"],
        }

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        return latents.transpose(1, 2)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return latents.transpose(1, 2)

    def inert(self) -> str | None:
        # Cross-attention has one token to attend to, so its queries and keys cannot matter.
        return r"transformer_blocks\.\d+\.(norm2|attn2\.to_[qk])\b"

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        frames, height, width = clip.bucket
        inputs = {"image": clip.first_frame(), "num_frames": frames, "height": height, "width": width}
        return inputs | {"fps": round(clip.fps), "motion_bucket_id": self._motion(clip), "noise_aug_strength": noise}


def _motion_bucket(value: Any, key: str) -> int:
    """Manifests give numbers as text."""
    try:
        if float(value).is_integer() and float(value) >= 0:
            return int(float(value))
    except (TypeError, ValueError):
        pass
    raise UserError(f"{key}={value} must be a whole number, 0 or more. The usual value is 127.")
