"""Wan 2.1 and 2.2: text-to-video, image-to-video, the two experts, and TI2V."""

import re
from typing import Any

import diffusers
import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean

from vidtune.errors import UserError, require_choice
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, TokenPlan
from vidtune.models.common import tokenize
from vidtune.objectives import FlowMatching, Objective
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

# Cross-attention takes the last 512 tokens for text and the rest for the image, so no other length works.
TEXT_LENGTH = 512

_EXPERTS = {"high_noise": "transformer", "low_noise": "transformer_2"}
_ORIGINAL_NAMES = {
    r"^condition_embedder\.(time|text)_embedder\.linear_1": r"\1_embedding.0",
    r"^condition_embedder\.(time|text)_embedder\.linear_2": r"\1_embedding.2",
    r"^condition_embedder\.time_proj": "time_projection.1",
    r"^condition_embedder\.image_embedder\.norm1": "img_emb.proj.0",
    r"^condition_embedder\.image_embedder\.ff\.net\.0\.proj": "img_emb.proj.1",
    r"^condition_embedder\.image_embedder\.ff\.net\.2": "img_emb.proj.3",
    r"^condition_embedder\.image_embedder\.norm2": "img_emb.proj.4",
    r"^proj_out": "head.head",
    r"^scale_shift_table": "head.modulation",
    r"\.scale_shift_table": ".modulation",
    r"\.attn1\.": ".self_attn.",
    r"\.attn2\.": ".cross_attn.",
    r"\.to_out\.0\.": ".o.",
    r"\.to_([qkv])\.": r".\1.",
    r"\.add_([kv])_proj\.": r".\1_img.",
    r"\.norm_added_k\.": ".norm_k_img.",
    r"\.ffn\.net\.0\.proj\.": ".ffn.0.",
    r"\.ffn\.net\.2\.": ".ffn.2.",
    r"\.norm2\.": ".norm3.",
}


class Wan(Adapter):
    """`expert` is high_noise or low_noise, for a model with two. `task` is t2v or i2v, for TI2V, which does both."""

    pipelines = ("WanPipeline", "WanImageToVideoPipeline")
    blocks = ("WanTransformerBlock",)
    denoiser_options = ("expert", "task")

    def __init__(self, parts: Parts, expert: str | None = None, task: str | None = None) -> None:
        super().__init__(parts)
        self.boundary = parts.settings.get("boundary_ratio")
        if expert is not None:
            require_choice("model.options.expert", expert, _EXPERTS)
            if self.boundary is None:
                raise UserError(f"model.options.expert={expert} needs Wan 2.2's two experts, and {parts} has one.")
            self.denoiser = _EXPERTS[expert]
        self.vae = parts.config("vae")
        self.task = self._settle_task(task)
        self.masked = self.config.in_channels > self.vae.z_dim
        if self.task == "i2v":
            self.given_frames = 0 if self.masked else 1
            self.condition_parts = ("vae", "image_processor", "image_encoder") if self.config.image_dim else ("vae",)

    def _settle_task(self, task: str | None) -> str:
        own = "i2v" if self.parts.pipeline == "WanImageToVideoPipeline" else "t2v"
        if task is not None:
            require_choice("model.options.task", task, ("t2v", "i2v"))
            if task != own and not self.parts.settings.get("expand_timesteps"):
                raise UserError(f"model.options.task={task}: {self.parts} does only {own}. model=wan22_5b does both.")
        if self.config.pos_embed_seq_len:
            raise UserError(f"{self.parts} is a first-and-last-frame model, which is not supported. Use wan14b_i2v.")
        return task or own

    def geometry(self) -> Geometry:
        multiple = self.vae.scale_factor_spatial * self.config.patch_size[1]
        longest = multiple * self.config.rope_max_seq_len
        return Geometry(self.vae.scale_factor_temporal, multiple, max_size=(longest, longest))

    def objective(self) -> Objective:
        bounds = (0.0, 1.0)
        if self.boundary is not None:
            bounds = (self.boundary, 1.0) if self.denoiser == "transformer" else (0.0, self.boundary)
        return FlowMatching(self.parts.config("scheduler").num_train_timesteps, bounds)

    def shapes(self, bucket: Bucket) -> Shapes:
        channels, frames = self.vae.z_dim, (bucket.frames - 1) // self.vae.scale_factor_temporal + 1
        size = (bucket.height // self.vae.scale_factor_spatial, bucket.width // self.vae.scale_factor_spatial)
        shapes: Shapes = {"mean": (channels, frames, *size), "text": (TEXT_LENGTH, self.config.text_dim)}
        if self.task == "i2v":
            shapes["image_latents"] = (channels, self.given_frames or frames, *size)
        if self.config.image_dim:
            vision = self.parts.config("image_encoder")
            shapes["image_embedding"] = ((vision.image_size // vision.patch_size) ** 2 + 1, vision.hidden_size)
        return shapes

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        tokens = tokenize(encoders, prompt_clean(caption), TEXT_LENGTH)
        states = encoders["text_encoder"](tokens.input_ids, tokens.attention_mask).last_hidden_state
        # The denoiser gets no mask, and was trained to attend to zeros at the padding.
        return {"text": states.masked_fill(tokens.attention_mask[..., None] == 0, 0)}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        return {"mean": self._latents(encoders["vae"], clip.video(encoders["vae"].device))}

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        video = clip.video(encoders["vae"].device)
        video[:, :, 1:] = 0  # Mid-grey frames, which are not zeros in latent space.
        sample = {"image_latents": self._latents(encoders["vae"], video if self.masked else video[:, :, :1])}
        if self.config.image_dim:
            vision = encoders["image_encoder"]
            image = encoders["image_processor"](images=clip.first_frame(), return_tensors="pt").to(vision.device)
            sample["image_embedding"] = vision(**image, output_hidden_states=True).hidden_states[-2]
        return sample

    def _latents(self, vae: Any, video: torch.Tensor) -> torch.Tensor:
        mode = vae.encode(video).latent_dist.mode()
        mean, std = mode.new_tensor([self.vae.latents_mean, self.vae.latents_std])[..., None, None, None]
        return (mode - mean) / std

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        batch, _, frames, height, width = noisy.shape
        if self.masked:
            mask = noisy.new_zeros(batch, self.vae.scale_factor_temporal, frames, height, width)
            mask[:, :, 0] = 1
            noisy = torch.cat([noisy, mask, sample["image_latents"]], dim=1)
        elif self.given_frames:
            # TI2V sees the first frame clean, and is told so by a timestep of 0 on its tokens.
            noisy = torch.cat([sample["image_latents"], noisy[:, :, 1:]], dim=2)
            per_frame = (height // self.config.patch_size[1]) * (width // self.config.patch_size[2])
            timestep = timestep[:, None].repeat(1, frames * per_frame)
            timestep[:, :per_frame] = 0
        inputs = {"hidden_states": noisy.to(dtype), "timestep": timestep}
        inputs["encoder_hidden_states"] = sample["text"].to(dtype)
        if self.config.image_dim:
            inputs["encoder_hidden_states_image"] = sample["image_embedding"].to(dtype)
        return inputs

    def token_plan(self) -> TokenPlan:
        tables = {"rotary_emb": 1, "temb": 1} if self.given_frames else {"rotary_emb": 1}
        return TokenPlan(self.config.num_attention_heads, ("hidden_states",), tables)

    def pipeline_class(self) -> Any:
        return diffusers.WanImageToVideoPipeline if self.task == "i2v" else diffusers.WanPipeline

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        inputs = super().pipeline_inputs(clip, caption, noise)
        return inputs | {"image": clip.first_frame()} if self.task == "i2v" else inputs

    def lora_loader_options(self) -> dict[str, Any]:
        return {"load_into_transformer_2": True} if self.denoiser == "transformer_2" else {}

    def original_name(self, name: str) -> str | None:
        for pattern, replacement in _ORIGINAL_NAMES.items():
            name = re.sub(pattern, replacement, name)
        return name
