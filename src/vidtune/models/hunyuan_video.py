"""The adapter for HunyuanVideo's text-to-video model."""

import math
import re
from typing import Any

import torch
from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

from vidtune.errors import UserError
from vidtune.loading.layouts.hunyuan_video import fused_lora
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, Group, TokenPlan
from vidtune.models.common import scaled_posterior, tokenize
from vidtune.objectives import FlowMatching, Objective
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

TEXT_LENGTH = 256  # The default `max_sequence_length` of HunyuanVideoPipeline, which does not count the template.
_CLIP_LENGTH = 77
# This is in both lists of blocks, and not in the small transformer that refines the text before them.
_JOINT_ATTENTION = r"transformer_blocks\.\d+\.attn"
# diffusers' reader of original LoRAs rearranges both matrices of these layers, where it should leave A alone.
_MISREAD_LAYERS = re.compile(r"^norm_out\.|refiner_blocks\.\d+\.attn\.to_[qkv]\.")
# The width of the released model, which that reader takes for granted.
_RELEASED_WIDTH = 3072


class HunyuanVideo(Adapter):
    """HunyuanVideo, a guidance-distilled flow-matching transformer with joint attention over video and text.

    Its first blocks have separate weights for the video's and the text's tokens, and its later ones share them. The
    text is read by Llama, and CLIP's pooled embedding of it is added to the timestep's.

    Args:
        parts: The pipeline's components.
        guidance: The guidance scale that the denoiser is told in training. Real clips are not guided, so it is 1.
    """

    pipelines = ("HunyuanVideoPipeline",)
    blocks = ("HunyuanVideoTransformerBlock", "HunyuanVideoSingleTransformerBlock")
    routable = True
    groups = {  # noqa: RUF012
        "temporal": Group(
            rf"{_JOINT_ATTENTION}\.",
            "joint attention. This model has no layers for time alone: frames exchange information only there, "
            "and the same weights also mix space and text",
        )
    }
    lora_targets = rf"{_JOINT_ATTENTION}\.(to_q|to_k|to_v|to_out\.0)$"
    text_parts = ("tokenizer", "text_encoder", "tokenizer_2", "text_encoder_2")
    denoiser_options = ("guidance",)
    guidance_distilled = True
    condition_dropout = 0.0
    masked_attention = True

    def __init__(self, parts: Parts, guidance: float = 1.0) -> None:
        super().__init__(parts)
        if not 0 <= guidance < math.inf:
            raise UserError(f"model.options.guidance={guidance} must be a guidance scale of 0 or more, such as 1.")
        self.guidance = guidance
        self.vae = parts.config("vae")
        if self.config.image_condition_type or self.config.in_channels != self.vae.latent_channels:
            raise UserError(
                f"{parts} is an image-to-video model, such as HunyuanVideo-I2V, which vidtune does not train.\n"
                "Use HunyuanVideo's text-to-video weights, or model=wan14b_i2v."
            )
        if not self.config.guidance_embeds:
            raise UserError(
                f"{parts} takes no guidance scale, so it is a variant of HunyuanVideo that vidtune does not train.\n"
                "Remove model.path, to use the released, guidance-distilled weights."
            )

    def geometry(self) -> Geometry:
        """Accept 4n + 1 frames, and any size in whole patches."""
        return Geometry(
            self.vae.temporal_compression_ratio, self.vae.spatial_compression_ratio * self.config.patch_size
        )

    def objective(self) -> Objective:
        """Use flow matching."""
        return FlowMatching(self.parts.config("scheduler").num_train_timesteps)

    def shapes(self, bucket: Bucket) -> Shapes:
        """State the shapes of the posterior, of Llama's states with their mask, and of CLIP's embedding."""
        frames = (bucket.frames - 1) // self.vae.temporal_compression_ratio + 1
        compression = self.vae.spatial_compression_ratio
        latent = (self.vae.latent_channels, frames, bucket.height // compression, bucket.width // compression)
        return {
            "mean": latent,
            "std": latent,
            "text": (TEXT_LENGTH, self.config.text_embed_dim),
            "text_mask": (TEXT_LENGTH,),
            "pooled_text": (self.config.pooled_projection_dim,),
        }

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        """Return Llama's third-last states without those of the instruction before the caption, and CLIP's summary."""
        start = DEFAULT_PROMPT_TEMPLATE["crop_start"]
        tokens = tokenize(encoders, DEFAULT_PROMPT_TEMPLATE["template"].format(caption), TEXT_LENGTH, preamble=start)
        output = encoders["text_encoder"](tokens.input_ids, tokens.attention_mask, output_hidden_states=True)

        clip = encoders["text_encoder_2"]
        clip_tokens = encoders["tokenizer_2"](
            [caption], padding="max_length", max_length=_CLIP_LENGTH, truncation=True, return_tensors="pt"
        )
        return {
            "text": output.hidden_states[-3][:, start:],
            "text_mask": tokens.attention_mask[:, start:].float(),
            "pooled_text": clip(clip_tokens.input_ids.to(clip.device)).pooler_output,
        }

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Return the VAE's posterior, multiplied by its scaling factor."""
        vae = encoders["vae"]
        return scaled_posterior(vae, clip.video(vae.device), self.vae.scaling_factor)

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Build the transformer's arguments. It takes the guidance scale times 1000, as it takes the timestep."""
        # The model averages the text over its mask. Every caption has a token, but a padding sample would have none.
        mask = (sample["text_mask"] > 0).float()
        mask[:, 0] = 1
        return {
            "hidden_states": noisy.to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["text"].to(dtype),
            "encoder_attention_mask": mask,
            "pooled_projections": sample["pooled_text"].to(dtype),
            "guidance": torch.full((len(noisy),), 1000.0 * self.guidance, device=noisy.device),
        }

    def inert(self) -> str:
        """Name the keys' biases in the text refiner. With no norm after them, they shift all logits alike."""
        return r"refiner_blocks\.\d+\.attn\.to_k\.bias"

    def token_plan(self) -> TokenPlan:
        """Split the video's and the text's tokens. Each kind of block has its own name for the rotary table."""
        streams = ("hidden_states", "encoder_hidden_states")
        tables = {"freqs_cis": 0, "image_rotary_emb": 0}
        return TokenPlan(self.config.num_attention_heads, streams, tables, rf"{_JOINT_ATTENTION}$")

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Give the pipeline the guidance scale of training, and no negative prompt."""
        inputs = super().pipeline_inputs(clip, caption, noise)
        del inputs["negative_prompt"]
        return inputs | {"guidance_scale": self.guidance}

    def abridged_config(self, depth: int) -> dict[str, Any]:
        """Shorten both lists of blocks."""
        return {key: min(depth, self.config[key]) for key in ("num_layers", "num_single_layers")}

    def original_lora(self, tensors: Tensors) -> Tensors:
        """Join the layers that the original code fuses, and give each its original name."""
        if not tensors:
            return {}
        fused = fused_lora(self.parts.empty(self.denoiser), tensors)
        width = self.config.num_attention_heads * self.config.attention_head_dim
        if misread := next(filter(_MISREAD_LAYERS.search, tensors), None):
            reason = f"it misreads {misread}"
        elif width != _RELEASED_WIDTH and any(".linear1." in name for name in fused):
            reason = f"it splits their single-stream blocks as if every model were {_RELEASED_WIDTH} wide"
        elif not any(".img_attn_qkv." in name for name in fused):
            reason = "it recognizes them by the attention of the dual-stream blocks, which this LoRA leaves out"
        else:
            return {f"diffusion_model.{name}": tensor for name, tensor in fused.items()}
        raise UserError(
            f"--format comfyui could not be checked for this LoRA. diffusers reads such files, but {reason}. "
            "Use --format diffusers or --format merged."
        )
