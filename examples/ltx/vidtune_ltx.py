"""LTX-Video for vidtune: a whole model family in one module. docs/adding-a-model.md walks through it."""

import torch
from diffusers import LTXPipeline

import vidtune
from vidtune import Bucket, Clip, Encoders, Geometry, Objective, Parts, Shapes, Tensors

TEXT_LENGTH = 128  # The default `max_sequence_length` of LTXPipeline.


class LTX(vidtune.Adapter):
    """LTX-Video text-to-video.

    Args:
        parts: The pipeline's components.
        frame_rate: `model.options.frame_rate`, by which the denoiser scales its positions in time.
    """

    pipelines = ("LTXPipeline",)
    blocks = ("LTXVideoTransformerBlock",)
    # No encoder reads the frame rate, so it is left out of the cache key.
    denoiser_options = ("frame_rate",)

    def __init__(self, parts: Parts, frame_rate: float = 25) -> None:
        super().__init__(parts)
        self.frame_rate = frame_rate
        vae = parts.empty("vae")  # The VAE's config alone does not give its compression. No weights are read.
        self.latent_channels = vae.config.latent_channels
        self.temporal_compression = vae.temporal_compression_ratio
        self.spatial_compression = vae.spatial_compression_ratio

    def geometry(self) -> Geometry:
        """Accept 8n + 1 frames, and the sides that `LTXPipeline.check_inputs` accepts."""
        return Geometry(frame_step=self.temporal_compression, size_multiple=32)

    def objective(self) -> Objective:
        """Train with flow matching, as the pipeline's scheduler expects."""
        return vidtune.FlowMatching()

    def shapes(self, bucket: Bucket) -> Shapes:
        """State what `encode_video` and `encode_text` return, without the batch dimension."""
        frames = (bucket.frames - 1) // self.temporal_compression + 1
        height = bucket.height // self.spatial_compression
        width = bucket.width // self.spatial_compression
        return {
            "mean": (self.latent_channels, frames, height, width),
            "text": (TEXT_LENGTH, self.config.caption_channels),
            "text_mask": (TEXT_LENGTH,),
        }

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        """Encode a caption with T5, as `LTXPipeline.encode_prompt` does."""
        text_encoder = encoders["text_encoder"]
        tokens = encoders["tokenizer"](
            [caption], padding="max_length", max_length=TEXT_LENGTH, truncation=True, return_tensors="pt"
        ).to(text_encoder.device)
        # In this family the attention mask goes to the denoiser, and not to the text encoder.
        return {"text": text_encoder(tokens.input_ids)[0], "text_mask": tokens.attention_mask.float()}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Encode a clip, and apply the normalization that the pipeline undoes before it decodes."""
        vae = encoders["vae"]
        latents = vae.encode(clip.video(vae.device)).latent_dist.mode()
        mean = vae.latents_mean.view(1, -1, 1, 1, 1)
        std = vae.latents_std.view(1, -1, 1, 1, 1)
        return {"mean": (latents - mean) / std * vae.config.scaling_factor}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, object]:
        """Build the arguments that the denoising loop in `LTXPipeline.__call__` passes to the transformer."""
        frames, height, width = noisy.shape[2:]
        seconds_per_latent_frame = self.temporal_compression / self.frame_rate
        return {
            "hidden_states": self.pack(noisy).to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["text"].to(dtype),
            "encoder_attention_mask": sample["text_mask"],
            "num_frames": frames,
            "height": height,
            "width": width,
            "rope_interpolation_scale": (seconds_per_latent_frame, self.spatial_compression, self.spatial_compression),
        }

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        """Flatten [B, C, T, H, W] to the sequence of tokens [B, T·H·W, C] that the transformer takes."""
        return LTXPipeline._pack_latents(latents)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Restore [B, C, T, H, W] from a sequence of tokens."""
        return LTXPipeline._unpack_latents(latents, *shape[2:])

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, object]:
        """Give the pipeline the frame rate that training uses, as well as the prompt and the size."""
        return super().pipeline_inputs(clip, caption, noise) | {"frame_rate": self.frame_rate}
