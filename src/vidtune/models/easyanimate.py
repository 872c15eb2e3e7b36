"""EasyAnimate V5.1: text-to-video and inpainting."""

import functools
from typing import Any

import torch
from diffusers.pipelines.easyanimate.pipeline_easyanimate_inpaint import resize_mask

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, TokenPlan
from vidtune.models.common import add_pixel_noise, scaled_posterior, spatial_compression, tokenize
from vidtune.models.masks import MaskMix
from vidtune.objectives import FlowMatching, Objective
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

TEXT_LENGTH = 256


class EasyAnimate(Adapter):
    """`masks` weighs the kinds of inpainting mask, as in {start: 1} for image-to-video alone."""

    pipelines = ("EasyAnimatePipeline", "EasyAnimateInpaintPipeline")
    blocks = ("EasyAnimateTransformerBlock",)
    random_condition = True

    def __init__(self, parts: Parts, masks: dict[str, float] | None = None) -> None:
        super().__init__(parts)
        self.vae = parts.config("vae")
        self.compression = spatial_compression(self.vae)
        self.inpaints = self.config.in_channels > self.vae.latent_channels
        if self.inpaints:
            if self.config.in_channels != 2 * self.vae.latent_channels + 1:
                raise UserError(f"{parts} is a control model or older than V5.1. Use model=easyanimate7b_inp.")
            self.condition_parts, self.noisy_condition = ("vae",), self.config.add_noise_in_inpaint_model
        elif masks is not None:
            raise UserError(f"model.options.masks is for inpainting, and {parts} is text-to-video. Remove it.")
        self.masks = MaskMix(masks)

    def geometry(self) -> Geometry:
        return Geometry(frame_step=self.compression // 2, size_multiple=self.compression * self.config.patch_size)

    def objective(self) -> Objective:
        return FlowMatching(self.parts.config("scheduler").num_train_timesteps)

    def shapes(self, bucket: Bucket) -> Shapes:
        channels, frames = self.vae.latent_channels, (bucket.frames - 1) // self.geometry().frame_step + 1
        grid = (frames, bucket.height // self.compression, bucket.width // self.compression)
        shapes: Shapes = dict.fromkeys(("mean", "std"), (channels, *grid))
        shapes["text"] = (TEXT_LENGTH, self.config.text_embed_dim)
        if self.inpaints:
            shapes["inpaint"] = (1 + channels, *grid)
        return shapes

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        message = {"role": "user", "content": [{"type": "text", "text": caption}]}
        prompt = encoders["tokenizer"].apply_chat_template([message], tokenize=False, add_generation_prompt=True)
        tokens = tokenize(encoders, prompt, TEXT_LENGTH)
        output = encoders["text_encoder"](
            input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True
        )
        return {"text": output.hidden_states[-2]}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        return scaled_posterior(encoders["vae"], clip.video(encoders["vae"].device), self.vae.scaling_factor)

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        vae, scale = encoders["vae"], self.vae.scaling_factor
        hidden = self.masks.draw(clip).to(vae.device)
        if hidden.all():
            # The pipeline passes zeros here, not an encoded black clip.
            return {"inpaint": torch.zeros(1, *self.shapes(clip.bucket)["inpaint"])}
        video = clip.video(vae.device).masked_fill(hidden, -1)
        if self.noisy_condition:
            video = torch.where(video == -1, video, add_pixel_noise(video, clip, noise)[0])
        latents = vae.encode(video).latent_dist.mode()
        # The mask channel marks what is *kept*, and is scaled like a latent.
        kept = resize_mask((~hidden).float(), latents, self.vae.get("cache_mag_vae", True))
        return {"inpaint": torch.cat([kept, latents], dim=1) * scale}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        inputs = {"hidden_states": noisy.to(dtype), "timestep": timestep}
        inputs["encoder_hidden_states"] = sample["text"].to(dtype)
        return inputs | {"inpaint_latents": sample["inpaint"].to(dtype)} if self.inpaints else inputs

    def adjust(self, model: Any) -> None:
        # Its rotary table is made on the host, and every block would stop to copy it over.
        model.rope_embedding.forward = functools.partial(_on_device, model.rope_embedding.forward)

    def inert(self) -> str | None:
        # Nothing reads the text stream after the last block, so that block's own text weights do nothing.
        last = self.config.num_layers - 1
        return rf"^transformer_blocks\.{last}\.(txt_ff|attn1\.(to_add_out|add_q_proj|norm_added_q))\b"

    def tile_vae(self, vae: Any) -> None:
        # Diffusers' tiled encoder does not trim the overlap, which shifts every tile after the first. So none overlap.
        sides = {f"tile_sample_stride_{side}": getattr(vae, f"tile_sample_min_{side}") for side in ("height", "width")}
        vae.enable_tiling(**sides)

    def token_plan(self) -> TokenPlan:
        streams = ("hidden_states", "encoder_hidden_states")
        return TokenPlan(self.config.num_attention_heads, streams, {"image_rotary_emb": 0})

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        inputs = super().pipeline_inputs(clip, caption, noise)
        if self.inpaints:
            mask = self.masks.draw(clip) * 255.0
            inputs |= {"video": (clip.video() + 1) / 2, "mask_video": mask, "noise_aug_strength": noise}
        return inputs


def _on_device(forward: Any, latents: torch.Tensor) -> Any:
    with latents.device:
        return forward(latents)
