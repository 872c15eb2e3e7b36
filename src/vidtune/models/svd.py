"""The adapter for Stable Video Diffusion and SVD-XT: image-to-video with no text."""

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
    """Stable Video Diffusion, a UNet with separate spatial and temporal layers, trained with the EDM objective.

    It takes the first frame twice: as a latent in extra input channels, and as a CLIP embedding for cross-attention.
    Its VAE encodes single frames, so a latent has as many frames as its clip.

    Args:
        parts: The pipeline's components.
        motion_bucket_id: The amount of motion that the model is told, for the clips whose metadata gives none.
    """

    pipelines = ("StableVideoDiffusionPipeline",)
    denoiser = "unet"
    # These are finer than TransformerSpatioTemporalModel, so that only one of its halves is recomputed at a time.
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
        self.motion_bucket_id = _parse_motion_bucket(motion_bucket_id, "model.options.motion_bucket_id")

    def geometry(self) -> Geometry:
        """Accept 3 frames or more, and sides that every level of the UNet can halve."""
        halvings = len(self.config.block_out_channels) - 1
        # With 2 frames, oneDNN's temporal convolution gives NaN gradients in bf16.
        return Geometry(frame_step=1, size_multiple=self.compression * 2**halvings, min_frames=3)

    def objective(self) -> Objective:
        """Use EDM, with ln σ drawn from N(0.7, 1.6²)."""
        return EDM(mean=0.7, std=1.6)

    def shapes(self, bucket: Bucket) -> Shapes:
        """State the shapes of `mean` and `std`, and of the three tensors from `encode_condition`."""
        channels = self.vae.latent_channels
        size = (bucket.height // self.compression, bucket.width // self.compression)
        return {
            "mean": (channels, bucket.frames, *size),
            "std": (channels, bucket.frames, *size),
            "image_latents": (channels, 1, *size),
            "image_embedding": (1, self.parts.config("image_encoder").projection_dim),
            "time_ids": (3,),
        }

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Return the scaled `mean` and `std` of the VAE's posterior, encoding a few frames at a time."""
        vae = encoders["vae"]
        frames = clip.video(vae.device)[0].transpose(0, 1)  # [F, 3, H, W]
        chunks = [scaled_posterior(vae, chunk, self.vae.scaling_factor) for chunk in frames.split(_FRAMES_PER_ENCODE)]
        sample = {}
        for name in ("mean", "std"):
            latents = torch.cat([chunk[name] for chunk in chunks])  # [T, C, H, W]
            sample[name] = latents.transpose(0, 1)[None]
        return sample

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Encode the first frame, with noise as `image_latents` and without as `image_embedding`.

        `time_ids` [1, 3] holds the frame rate less 1, the motion bucket and the strength of that noise.
        """
        vae = encoders["vae"]
        vision = encoders["image_encoder"]
        image = clip.video()[:, :, 0]
        noisy, strength = add_pixel_noise(image, clip, noise)
        resized = (_resize_with_antialiasing(image, (224, 224)) + 1) / 2
        pixels = encoders["feature_extractor"](
            images=resized, do_center_crop=False, do_resize=False, do_rescale=False, return_tensors="pt"
        ).pixel_values
        return {
            # Unlike the video's latents, this one is not multiplied by the scaling factor.
            "image_latents": vae.encode(noisy.to(vae.device)).latent_dist.mode()[:, :, None],
            "image_embedding": vision(pixels.to(vision.device)).image_embeds[:, None],
            "time_ids": torch.tensor([[round(clip.fps) - 1, self._motion_bucket(clip), strength]], dtype=torch.float32),
        }

    def _motion_bucket(self, clip: Clip) -> int:
        return _parse_motion_bucket(clip.metadata.get("motion_bucket_id", self.motion_bucket_id), "motion_bucket_id")

    def unconditional(self, sample: Tensors) -> Tensors:
        """Zero both encodings of the first frame."""
        return sample | {name: torch.zeros_like(sample[name]) for name in ("image_latents", "image_embedding")}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Build the UNet's arguments. The first frame's latent is concatenated to every noisy frame."""
        latents = torch.cat([noisy, sample["image_latents"].expand_as(noisy)], dim=1)
        return {
            "sample": self.pack(latents).to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["image_embedding"].to(dtype),
            "added_time_ids": sample["time_ids"],
        }

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        """Convert [B, C, T, H, W] to the UNet's [B, T, C, H, W]."""
        return latents.transpose(1, 2)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Convert the UNet's [B, T, C, H, W] to [B, C, T, H, W]."""
        return latents.transpose(1, 2)

    def inert(self) -> str | None:
        """Name the queries and keys of cross-attention, which cannot matter with only one token to attend to."""
        return r"transformer_blocks\.\d+\.(norm2|attn2\.to_[qk])\b"

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Pass the first frame and the values of `time_ids`. The pipeline takes no prompt."""
        return {
            "image": clip.first_frame(),
            "num_frames": clip.bucket.frames,
            "height": clip.bucket.height,
            "width": clip.bucket.width,
            "fps": round(clip.fps),
            "motion_bucket_id": self._motion_bucket(clip),
            "noise_aug_strength": noise,
        }

    def sampling_inputs(self, clip: Clip, prompt: str, negative_prompt: str, guidance: float | None) -> dict[str, Any]:
        """Pass `guidance` as the top of the ramp along which the pipeline raises its scale from frame to frame."""
        inputs = self.pipeline_inputs(clip, prompt, 0.0)
        del inputs["noise_aug_strength"]  # Users of an export get the pipeline's own default.
        return inputs if guidance is None else inputs | {"max_guidance_scale": guidance}


def _parse_motion_bucket(value: Any, key: str) -> int:
    """Return `value` as a whole number, or raise an error that names `key`. Manifests give numbers as text."""
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = None
    if number is None or not number.is_integer() or number < 0:
        raise UserError(f"{key}={value} must be a whole number, 0 or more. The usual value is 127.")
    return int(number)
