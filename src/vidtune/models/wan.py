"""The adapter for Wan 2.1 and 2.2: text-to-video, image-to-video, first-and-last-frame, two experts, and TI2V."""

import copy
from collections.abc import Collection, Mapping
from typing import Any

import diffusers
import torch
from diffusers.pipelines.wan.pipeline_wan import prompt_clean
from PIL import Image

from vidtune.errors import UserError, require_choice
from vidtune.loading.layouts.wan import EXPERTS, original_denoiser_name
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, TokenPlan
from vidtune.models.common import tokenize
from vidtune.models.wan_blocks import TEXT_LENGTH, speed_up_blocks
from vidtune.objectives import FlowMatching, Objective
from vidtune.types import Bucket, Clip, Geometry, Input, Shapes, Tensors

# The value of `model.options.expert` that trains the two experts in one run.
BOTH = "both"


class Wan(Adapter):
    """Wan, a flow-matching transformer with cross-attention to UMT5 text embeddings.

    Its checkpoints take a first frame in one of two ways. The image-to-video models get a mask and the encoded frame
    as extra input channels, and those of Wan 2.1 also get a CLIP embedding of it. TI2V has no extra channels: its
    first latent frame is replaced with the clean one. A last frame is given in the same ways as the first, except that
    TI2V takes none.

    Args:
        parts: The pipeline's components.
        expert: "high_noise" or "low_noise", the expert to train in a model that has two, or "both". The default is
            the first.
        task: "t2v" or "i2v", for TI2V, which does both. The default is the task of the folder's pipeline.
        last_frame: Whether the model is also given the frame to end on. Wan 2.2's image-to-video model works with and
            without one. By default only the first-and-last-frame model, which needs it, gets one.
    """

    pipelines: tuple[str, ...] = ("WanPipeline", "WanImageToVideoPipeline")
    blocks: tuple[str, ...] = ("WanTransformerBlock",)
    routable = True
    denoiser_options = ("expert", "task")
    fp32_parts = ("vae", "image_encoder")

    def __init__(
        self, parts: Parts, expert: str | None = None, task: str | None = None, last_frame: bool | None = None
    ) -> None:
        super().__init__(parts)
        # The noise level at which the pipeline changes experts, or None if there is only one.
        self.boundary = parts.settings.get("boundary_ratio")
        self.trains_both = expert == BOTH
        if expert is not None:
            require_choice("model.options.expert", expert, [*EXPERTS, BOTH])
            if self.boundary is None:
                raise UserError(f"model.options.expert={expert} needs Wan 2.2's two experts, and {parts} has one.")
            if not self.trains_both:
                self.denoiser = EXPERTS[expert]
        self.vae = parts.config("vae")
        self.task = self._resolve_task(task)
        # Whether the denoiser has input channels for a mask and a first frame.
        self.masked = self.config.in_channels > self.vae.z_dim
        if self.task == "i2v":
            self.image_to_video = True
            self.given_frames = 0 if self.masked else 1
            self.condition_parts = ("vae", "image_processor", "image_encoder") if self.config.image_dim else ("vae",)
        if self.config.pos_embed_seq_len:
            self.single_file_gaps = ("condition_embedder.image_embedder.pos_embed",)
        self.last_frame = self._resolve_last_frame(last_frame)
        if self.last_frame:
            self.inputs = {"last_frame": Input("frame", "the frame to end on, if it is not the clip's own last one")}
        elif self.masked and not self.config.image_dim:
            self.input_hints = {"last_frame": "Set model.options.last_frame=true to train with one."}

    def _resolve_task(self, task: str | None) -> str:
        default = "i2v" if self.parts.pipeline == "WanImageToVideoPipeline" else "t2v"
        if task is None:
            return default
        require_choice("model.options.task", task, ("t2v", "i2v"))
        # Only TI2V sets `expand_timesteps`.
        if task != default and not self.parts.settings.get("expand_timesteps"):
            raise UserError(f"model.options.task={task}: {self.parts} does only {default}. model=wan22_5b does both.")
        return task

    def _resolve_last_frame(self, last_frame: bool | None) -> bool:
        # Only the first-and-last-frame model has a position embedding, which tells its two CLIP embeddings apart.
        needed = bool(self.config.pos_embed_seq_len)
        if last_frame is None or last_frame == needed:
            return needed
        if needed:
            raise UserError(f"model.options.last_frame=false: {self.parts} needs a last frame. Use model=wan14b_i2v.")
        if self.config.image_dim or not self.masked:
            raise UserError(
                f"model.options.last_frame=true: {self.parts} cannot take a last frame. "
                "Use model=wan14b_flf or model=wan22_a14b_i2v."
            )
        return True

    def geometry(self) -> Geometry:
        """Accept any size in whole patches, up to the length of the rotary embedding's table."""
        multiple = self.vae.scale_factor_spatial * self.config.patch_size[1]
        longest = multiple * self.config.rope_max_seq_len
        step = self.vae.scale_factor_temporal
        return Geometry(step, multiple, min_frames=1 + step if self.last_frame else 1, max_size=(longest, longest))

    def objective(self) -> Objective:
        """Use flow matching. An expert trains only on its own side of the boundary."""
        if self.boundary is None or self.trains_both:
            bounds = (0.0, 1.0)
        elif self.denoiser == EXPERTS["high_noise"]:
            bounds = (self.boundary, 1.0)
        else:
            bounds = (0.0, self.boundary)
        return FlowMatching(self.parts.config("scheduler").num_train_timesteps, bounds)

    def experts(self) -> Mapping[str, Adapter]:
        """With `expert=both`, return a copy of this adapter for each expert."""
        if not self.trains_both:
            return {}
        experts = {name: copy.copy(self) for name in EXPERTS}
        for name, expert in experts.items():
            expert.trains_both = False
            expert.denoiser = EXPERTS[name]
        return experts

    def shapes(self, bucket: Bucket) -> Shapes:
        """State the shapes of `mean` and `text`, and of `image_latents` and `image_embedding` where they are used."""
        channels = self.vae.z_dim
        frames = (bucket.frames - 1) // self.vae.scale_factor_temporal + 1
        size = (bucket.height // self.vae.scale_factor_spatial, bucket.width // self.vae.scale_factor_spatial)
        shapes: Shapes = {"mean": (channels, frames, *size), "text": (TEXT_LENGTH, self.config.text_dim)}
        if self.task == "i2v":
            shapes["image_latents"] = (channels, self.given_frames or frames, *size)
        if self.config.image_dim:
            vision = self.parts.config("image_encoder")
            patches = (vision.image_size // vision.patch_size) ** 2
            shapes["image_embedding"] = (patches + 1, vision.hidden_size)  # CLIP adds a class token.
            if self.last_frame:
                shapes["image_embedding"] = (2, *shapes["image_embedding"])
        return shapes

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        """Clean the caption as the pipeline does, and return UMT5's last hidden states as `text`."""
        tokens = tokenize(encoders, prompt_clean(caption), TEXT_LENGTH)
        states = encoders["text_encoder"](tokens.input_ids, tokens.attention_mask).last_hidden_state
        # The denoiser gets no mask, and was trained to attend to zeros at the padding.
        return {"text": states.masked_fill(tokens.attention_mask[..., None] == 0, 0)}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Return the mode of the VAE's posterior, normalized for each channel, as `mean`."""
        vae = encoders["vae"]
        return {"mean": self._latents(vae, clip.video(vae.device))}

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Encode the given frames as `image_latents`, and as `image_embedding` for a model that has CLIP."""
        vae = encoders["vae"]
        video = clip.video(vae.device)
        if self.masked:
            video[:, :, 1:] = 0  # The other frames are mid-grey, which is not zero in latent space.
        else:
            video = video[:, :, :1]
        images = [clip.first_frame()]
        if self.last_frame:
            last = _last_frame(clip)
            video[:, :, -1:] = Clip(last[None], clip.fps).video(vae.device)
            images.append(Image.fromarray(last.numpy()))
        sample = {"image_latents": self._latents(vae, video)}
        if self.config.image_dim:
            vision = encoders["image_encoder"]
            image = encoders["image_processor"](images=images, return_tensors="pt").to(vision.device)
            embedding = vision(**image, output_hidden_states=True).hidden_states[-2]
            sample["image_embedding"] = embedding[None] if self.last_frame else embedding
        return sample

    def _latents(self, vae: Any, video: torch.Tensor) -> torch.Tensor:
        """Encode [B, 3, F, H, W], and normalize each channel of the posterior's mode."""
        latents = vae.encode(video).latent_dist.mode()
        mean, std = latents.new_tensor([self.vae.latents_mean, self.vae.latents_std])[..., None, None, None]
        return (latents - mean) / std

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Build the transformer's arguments. For TI2V with a first frame, the timestep becomes [B, tokens]."""
        batch, _, frames, height, width = noisy.shape
        if self.masked:
            # The mask has a channel for each of the frames that one latent frame stands for.
            mask = noisy.new_zeros(batch, self.vae.scale_factor_temporal, frames, height, width)
            mask[:, :, 0] = 1
            if self.last_frame:
                mask[:, -1, -1] = 1
            noisy = torch.cat([noisy, mask, sample["image_latents"]], dim=1)
        elif self.given_frames:
            # TI2V sees the first frame clean, and is told so by a timestep of 0 on its tokens.
            noisy = torch.cat([sample["image_latents"], noisy[:, :, 1:]], dim=2)
            tokens_per_frame = (height // self.config.patch_size[1]) * (width // self.config.patch_size[2])
            timestep = timestep[:, None].repeat(1, frames * tokens_per_frame)
            timestep[:, :tokens_per_frame] = 0
        inputs = {
            "hidden_states": noisy.to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["text"].to(dtype),
        }
        if self.config.image_dim:
            # A first and a last frame go in as neighbors in the batch, [2B, tokens, width], which the model joins.
            inputs["encoder_hidden_states_image"] = sample["image_embedding"].flatten(0, -3).to(dtype)
        return inputs

    def token_plan(self) -> TokenPlan | None:
        """Split only the video's tokens. Every rank keeps the whole text for cross-attention."""
        tables = {"rotary_emb": 1}
        if self.given_frames:
            tables["temb"] = 1  # Each token has its own timestep.
        return TokenPlan(self.config.num_attention_heads, ("hidden_states",), tables)

    def adjust(self, model: Any) -> None:
        """Use the faster blocks of `wan_blocks`."""
        speed_up_blocks(model)

    def pipeline_class(self) -> Any:
        """Choose the pipeline by the task, since one TI2V folder serves both."""
        return diffusers.WanImageToVideoPipeline if self.task == "i2v" else diffusers.WanPipeline

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Add the first frame for image-to-video, and the last frame for a model that is given it."""
        inputs = super().pipeline_inputs(clip, caption, noise)
        if self.task == "i2v":
            inputs["image"] = clip.first_frame()
        if self.last_frame:
            inputs["last_image"] = Image.fromarray(_last_frame(clip).numpy())
        return inputs

    def example_arguments(self) -> dict[str, str]:
        """Pass both frames to a model that takes a last one."""
        if not self.last_frame:
            return {}
        return {"image": 'read_image("image.png")', "last_image": 'read_image("last_frame.png")'}

    def lora_loader_options(self) -> dict[str, Any]:
        """Direct the low-noise expert's LoRA to the second transformer."""
        if self.denoiser == EXPERTS["low_noise"]:
            return {"load_into_transformer_2": True}
        return {}

    def lora_loader_additions(self, targets: Collection[str]) -> dict[str, str]:
        """Name the image's projections, which diffusers adds to a LoRA that it takes to be for text-to-video."""
        projections = ("add_k_proj", "add_v_proj")
        if not self.config.image_dim or all(any(ending in name for name in targets) for ending in projections):
            return {}
        # diffusers counts the adapted blocks, and then looks at that many from the first on.
        count = len({name.split(".")[1] for name in targets if name.startswith("blocks.")})
        attentions = [f"blocks.{index}.attn2" for index in range(count)]
        added = {f"{attention}.{ending}": f"{attention}.to_k" for attention in attentions for ending in projections}
        return {name: like for name, like in added.items() if like in targets and name not in targets}

    def original_name(self, name: str) -> str | None:
        """Translate a tensor's name to the one in Wan's own checkpoints."""
        return original_denoiser_name(name)


def _last_frame(clip: Clip) -> torch.Tensor:
    """Return the frame to end on, as uint8 [H, W, 3]."""
    return clip.inputs.get("last_frame", clip.pixels[-1])
