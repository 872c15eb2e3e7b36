"""CogVideoX 1.0 and 1.5: text-to-video and image-to-video."""

from typing import Any

import torch
from diffusers.models.embeddings import get_3d_rotary_pos_embed
from diffusers.pipelines.cogvideo.pipeline_cogvideox import get_resize_crop_region_for_grid

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, TokenPlan
from vidtune.models.common import add_pixel_noise, scaled_posterior, spatial_compression, tokenize
from vidtune.objectives import Objective, VPrediction
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

TEXT_LENGTH = 226


class CogVideoX(Adapter):
    """`image_scale` multiplies the first frame's latent. By default it is what the stock pipeline uses."""

    pipelines = ("CogVideoXPipeline", "CogVideoXImageToVideoPipeline")
    blocks = ("CogVideoXBlock",)
    random_condition = True
    denoiser_options = ("image_scale",)

    def __init__(self, parts: Parts, image_scale: float | None = None) -> None:
        super().__init__(parts)
        self.vae = parts.config("vae")
        self.compression = spatial_compression(self.vae)
        self.from_image = self.config.in_channels > self.vae.latent_channels
        if self.from_image:
            self.condition_parts, self.noisy_condition = ("vae",), True
        if image_scale is not None and not (self.from_image and image_scale > 0):
            raise UserError(f"model.options.image_scale={image_scale} must be above 0, for an image-to-video model.")
        scale = self.vae.scaling_factor
        self.image_scale = image_scale or (1 / scale if self.vae.invert_scale_latents else scale)

    def geometry(self) -> Geometry:
        config = self.config
        trained = (config.sample_height * self.compression, config.sample_width * self.compression)
        return Geometry(
            # 4n+1 frames encode, but only 8n+1 decode to the same length.
            frame_step=2 * self.vae.temporal_compression_ratio,
            size_multiple=self.compression * config.patch_size,
            max_size=trained if config.patch_size_t else None,
            # At another length the model would silently swap its learned positions for sines and cosines.
            only=Bucket(config.sample_frames, *trained) if config.use_learned_positional_embeddings else None,
        )

    def objective(self) -> Objective:
        return VPrediction(self.parts.load("scheduler").alphas_cumprod)

    def shapes(self, bucket: Bucket) -> Shapes:
        channels, frames = self.vae.latent_channels, (bucket.frames - 1) // self.vae.temporal_compression_ratio + 1
        size = (bucket.height // self.compression, bucket.width // self.compression)
        shapes: Shapes = dict.fromkeys(("mean", "std"), (channels, frames, *size))
        shapes["text"] = (TEXT_LENGTH, self.config.text_embed_dim)
        if self.from_image:
            shapes["image_latents"] = (channels, 1, *size)
        return shapes

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        # No mask and no zeroing: the model was trained on T5's states at the padding too.
        return {"text": encoders["text_encoder"](tokenize(encoders, caption, TEXT_LENGTH).input_ids)[0]}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        return scaled_posterior(encoders["vae"], clip.video(encoders["vae"].device), self.vae.scaling_factor)

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        # Encoded alone: in this VAE a clip's first latent frame depends on the frames after it.
        image, _ = add_pixel_noise(clip.video(encoders["vae"].device)[:, :, :1], clip, noise)
        posterior = encoders["vae"].encode(image).latent_dist
        return {"image_latents": posterior.sample(clip.generator("image posterior"))}

    def clean_latents(self, sample: Tensors, generator: torch.Generator) -> torch.Tensor:
        latents = super().clean_latents(sample, generator)
        # 1.5 patches pairs of frames. Its pipeline drops the padding from the front before it decodes.
        padding = -latents.shape[2] % (self.config.patch_size_t or 1)
        return torch.cat([*[latents[:, :, :1]] * padding, latents], dim=2)

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        inputs: dict[str, Any] = {"timestep": timestep, "encoder_hidden_states": sample["text"].to(dtype)}
        if self.config.use_rotary_positional_embeddings:
            inputs["image_rotary_emb"] = self._rotary_table(noisy.shape[2:], noisy.device)
        if self.config.ofs_embed_dim is not None:
            inputs["ofs"] = timestep.new_full((1,), 2.0)
        if self.from_image:
            image = torch.zeros_like(noisy)
            image[:, :, :1] = sample["image_latents"] * self.image_scale
            noisy = torch.cat([noisy, image], dim=1)
        return inputs | {"hidden_states": self.pack(noisy).to(dtype)}

    def _rotary_table(self, size: torch.Size, device: torch.device) -> Any:
        (frames, height, width), config, patch = size, self.config, self.config.patch_size
        grid, base = (height // patch, width // patch), (config.sample_height // patch, config.sample_width // patch)
        if config.patch_size_t is None:
            # 1.0 fits every grid into the one it was trained on; whole positions agree with that only at 480×720.
            region = get_resize_crop_region_for_grid(grid, base[1], base[0])
            return get_3d_rotary_pos_embed(config.attention_head_dim, region, grid, frames, device=device)
        steps = frames // config.patch_size_t
        return get_3d_rotary_pos_embed(
            config.attention_head_dim, None, grid, steps, grid_type="slice", max_size=base, device=device
        )

    def pack(self, latents: torch.Tensor) -> torch.Tensor:
        return latents.transpose(1, 2)

    def unpack(self, latents: torch.Tensor, shape: torch.Size) -> torch.Tensor:
        return latents.transpose(1, 2)

    def inert(self) -> str | None:
        # Without rotation, a bias on every key adds one constant to a query's scores, which softmax removes.
        return None if self.config.use_rotary_positional_embeddings else r"\.norm_k\.bias$"

    def tile_vae(self, vae: Any) -> None:
        # Half the default area, for 8 GiB cards. With diffusers' overlaps of 1/6 and 1/5 these give whole latents.
        vae.enable_tiling(tile_sample_min_height=192, tile_sample_min_width=240)

    def token_plan(self) -> TokenPlan:
        streams = ("hidden_states", "encoder_hidden_states")
        return TokenPlan(self.config.num_attention_heads, streams, {"image_rotary_emb": 0})

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        inputs = super().pipeline_inputs(clip, caption, noise)
        return inputs | {"image": clip.first_frame()} if self.from_image else inputs
