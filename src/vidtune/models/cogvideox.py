"""The adapter for CogVideoX 1.0 and 1.5: text-to-video and image-to-video."""

from collections.abc import Mapping
from typing import Any

import torch
from diffusers.models.attention_processor import CogVideoXAttnProcessor2_0
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, TokenPlan
from vidtune.models.common import add_pixel_noise, scaled_posterior, spatial_compression, tokenize
from vidtune.models.control_pipelines import require_pipeline
from vidtune.models.joint_attention import CogVideoXAttention
from vidtune.objectives import Objective, VPrediction
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

TEXT_LENGTH = 226


class CogVideoX(Adapter):
    """CogVideoX, a v-prediction transformer with joint attention over T5 text tokens and video tokens.

    Version 1.5 also patches in time, and is recognized by `patch_size_t` in the denoiser's config. The image-to-video
    models take the encoded first frame as extra input channels.

    Args:
        parts: The pipeline's components.
        image_scale: The factor that multiplies the first frame's latent. The default is the stock pipeline's.
    """

    pipelines: tuple[str, ...] = ("CogVideoXPipeline", "CogVideoXImageToVideoPipeline")
    blocks = ("CogVideoXBlock",)
    routable = True
    random_condition = True  # The first frame's latent is a sample of the VAE's posterior.
    denoiser_options = ("image_scale",)
    input_hints: Mapping[str, str] = {"control": "To follow a control video, use model=cogvideox5b_fun_control."}

    def __init__(self, parts: Parts, image_scale: float | None = None) -> None:
        super().__init__(parts)
        require_pipeline(parts, self.pipelines, type(self).__name__)
        self.vae = parts.config("vae")
        self._require_known_channels()
        self.compression = spatial_compression(self.vae)
        if self.from_image:
            self.condition_parts = ("vae",)
            self.image_to_video = True
            self.noisy_condition = True
        if image_scale is None:
            scale = self.vae.scaling_factor
            image_scale = 1 / scale if self.vae.invert_scale_latents else scale
        elif not (self.from_image and image_scale > 0):
            raise UserError(f"model.options.image_scale={image_scale} must be above 0, for an image-to-video model.")
        self.image_scale = image_scale

    @property
    def from_image(self) -> bool:
        """Whether the model is given a first frame."""
        return self.config.in_channels > self.vae.latent_channels

    def _require_known_channels(self) -> None:
        if self.config.in_channels == 2 * self.vae.latent_channels + 1:
            raise UserError(
                f"{self.parts} is one of CogVideoX-Fun's inpainting models, which diffusers has no pipeline for. "
                "Use model=cogvideox5b_i2v or model=easyanimate7b_inp, with their own weights."
            )

    def geometry(self) -> Geometry:
        """Accept 8n + 1 frames. Version 1.5 has a largest size, and a model with learned positions has only one."""
        config = self.config
        trained_size = (config.sample_height * self.compression, config.sample_width * self.compression)
        return Geometry(
            # 4n+1 frames encode, but only 8n+1 decode to the same length.
            frame_step=2 * self.vae.temporal_compression_ratio,
            size_multiple=self.compression * config.patch_size,
            max_size=trained_size if config.patch_size_t else None,
            # At another length the model would silently swap its learned positions for sines and cosines.
            only=Bucket(config.sample_frames, *trained_size) if config.use_learned_positional_embeddings else None,
        )

    def objective(self) -> Objective:
        """Use v-prediction on the scheduler's own noise schedule."""
        return VPrediction(self.parts.load("scheduler").alphas_cumprod)

    def shapes(self, bucket: Bucket) -> Shapes:
        """State the shapes of `mean`, `std` and `text`, and of `image_latents` for image-to-video."""
        channels = self.vae.latent_channels
        frames = (bucket.frames - 1) // self.vae.temporal_compression_ratio + 1
        size = (bucket.height // self.compression, bucket.width // self.compression)
        shapes: Shapes = {
            "mean": (channels, frames, *size),
            "std": (channels, frames, *size),
            "text": (TEXT_LENGTH, self.config.text_embed_dim),
        }
        if self.from_image:
            shapes["image_latents"] = (channels, 1, *size)
        return shapes

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        """Return T5's last hidden states as `text`."""
        text_encoder = encoders["text_encoder"]
        tokens = tokenize(encoders, caption, TEXT_LENGTH)
        # The padding is neither masked nor zeroed, because the model was trained on T5's states there too.
        return {"text": text_encoder(tokens.input_ids)[0]}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Return the scaled `mean` and `std` of the VAE's posterior."""
        vae = encoders["vae"]
        return scaled_posterior(vae, clip.video(vae.device), self.vae.scaling_factor)

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Encode the noised first frame as `image_latents`. `denoiser_inputs` applies `image_scale` later."""
        vae = encoders["vae"]
        # The frame is encoded alone, because in this VAE a clip's first latent frame depends on the frames after it.
        image, _ = add_pixel_noise(clip.video(vae.device)[:, :, :1], clip, noise)
        posterior = vae.encode(image).latent_dist
        return {"image_latents": posterior.sample(clip.generator("image posterior"))}

    def clean_latents(self, sample: Tensors, generator: torch.Generator) -> torch.Tensor:
        """Sample the posterior, and repeat the first latent frame until the frames fill whole patches."""
        return self._padded(super().clean_latents(sample, generator))

    def latent_mask(self, mask: torch.Tensor) -> torch.Tensor:
        """Give the repeated first frame the first frame's mask."""
        return self._padded(super().latent_mask(mask))

    def _padded(self, latents: torch.Tensor) -> torch.Tensor:
        # Version 1.5 patches pairs of frames. Its pipeline drops the padding from the front before it decodes.
        missing_frames = -latents.shape[2] % (self.config.patch_size_t or 1)
        padding = [latents[:, :, :1]] * missing_frames
        return torch.cat([*padding, latents], dim=2)

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Build the transformer's arguments, including the rotary embedding, which it does not compute itself."""
        inputs: dict[str, Any] = {"timestep": timestep, "encoder_hidden_states": sample["text"].to(dtype)}
        if self.config.use_rotary_positional_embeddings:
            inputs["image_rotary_emb"] = self._rotary_embedding(noisy.shape[2:], noisy.device)
        if self.config.ofs_embed_dim is not None:
            inputs["ofs"] = timestep.new_full((1,), 2.0)  # The pipeline always passes this value.
        if self.from_image:
            image = torch.zeros_like(noisy)
            image[:, :, :1] = sample["image_latents"] * self.image_scale
            noisy = torch.cat([noisy, image], dim=1)
        inputs["hidden_states"] = self.pack(noisy).to(dtype)
        return inputs

    def _rotary_embedding(self, size: torch.Size, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the cosines and sines, each [tokens, head width], for a latent of this (T, H, W)."""
        config = self.config
        frames, height, width = size
        grid = (height // config.patch_size, width // config.patch_size)
        trained_grid = (config.sample_height // config.patch_size, config.sample_width // config.patch_size)
        if config.patch_size_t is None:
            # Version 1.0 fits every grid into the one it was trained on. Whole positions agree with that only at
            # 480×720.
            region = get_resize_crop_region_for_grid(grid, trained_grid[1], trained_grid[0])
            return get_3d_rotary_pos_embed(config.attention_head_dim, region, grid, frames, device=device)
        steps = frames // config.patch_size_t
        return get_3d_rotary_pos_embed(
            config.attention_head_dim, None, grid, steps, grid_type="slice", max_size=trained_grid, device=device
        )

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        """Convert [B, C, T, H, W] to the transformer's [B, T, C, H, W]."""
        return latents.transpose(1, 2)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        """Convert the transformer's [B, T, C, H, W] to [B, C, T, H, W]."""
        return latents.transpose(1, 2)

    def inert(self) -> str | None:
        """Name the bias of the keys' norm, in a model without rotary embeddings."""
        if self.config.use_rotary_positional_embeddings:
            return None
        # Without rotation, a bias on every key adds one constant to a query's scores, which softmax removes.
        return r"\.norm_k\.bias$"

    def token_plan(self) -> TokenPlan:
        """Split both the video's and the text's tokens, since they attend to each other jointly."""
        streams = ("hidden_states", "encoder_hidden_states")
        return TokenPlan(self.config.num_attention_heads, streams, {"image_rotary_emb": 0})

    def adjust(self, model: Any) -> None:
        """Use a faster attention processor."""
        CogVideoXAttention().replace(model, CogVideoXAttnProcessor2_0)

    def tile_vae(self, vae: Any) -> None:
        """Use tiles of about half the default area, which fit GPUs with 8 GiB."""
        # With diffusers' overlaps of 1/6 and 1/5, these sizes give whole numbers of latent pixels.
        vae.enable_tiling(tile_sample_min_height=192, tile_sample_min_width=240)

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Add the first frame for image-to-video."""
        inputs = super().pipeline_inputs(clip, caption, noise)
        if self.from_image:
            inputs["image"] = clip.first_frame()
        return inputs
