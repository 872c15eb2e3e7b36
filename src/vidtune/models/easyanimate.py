"""The adapter for EasyAnimate V5.1: text-to-video and inpainting."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from diffusers.models.transformers.transformer_easyanimate import EasyAnimateAttnProcessor2_0
from diffusers.pipelines.easyanimate.pipeline_easyanimate_inpaint import resize_mask

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, TokenPlan
from vidtune.models.common import add_pixel_noise, scaled_posterior, spatial_compression, tokenize, with_guidance
from vidtune.models.control_pipelines import require_pipeline
from vidtune.models.joint_attention import EasyAnimateAttention
from vidtune.models.masks import MASK, MASK_INPUTS, MaskMix
from vidtune.objectives import FlowMatching, Objective
from vidtune.types import Bucket, Clip, Geometry, Shapes, Tensors

TEXT_LENGTH = 256


class EasyAnimate(Adapter):
    """EasyAnimate, a flow-matching transformer with joint attention over Qwen2-VL text tokens and video tokens.

    The inpainting models take a mask and the encoded masked video as extra input channels. Image-to-video is the case
    in which the mask keeps only the start of the clip.

    Args:
        parts: The pipeline's components.
        masks: The relative frequency of each kind of inpainting mask in `masks.KINDS`. For example, `{start: 1}`
            trains image-to-video alone. The default is a mixture of all kinds. A clip with its own `mask` uses that.
    """

    pipelines: tuple[str, ...] = ("EasyAnimatePipeline", "EasyAnimateInpaintPipeline")
    blocks = ("EasyAnimateTransformerBlock",)
    routable = True
    random_condition = True  # The mask is random.
    input_hints: Mapping[str, str] = {"control": "To follow a control video, use model=easyanimate12b_control."}

    def __init__(self, parts: Parts, masks: dict[str, float] | None = None) -> None:
        super().__init__(parts)
        require_pipeline(parts, self.pipelines, type(self).__name__)
        self.vae = parts.config("vae")
        self._require_known_channels()
        self.compression = spatial_compression(self.vae)
        self.inpaints = self.config.in_channels == 2 * self.vae.latent_channels + 1
        if self.inpaints:
            self.inputs = MASK_INPUTS
            self.replaced_options = {"masks": MASK}
            self.condition_parts = ("vae",)
            self.noisy_condition = self.config.add_noise_in_inpaint_model
        elif masks is not None:
            raise UserError(f"model.options.masks is for inpainting, and {parts} is text-to-video. Remove it.")
        self.masks = MaskMix(masks)

    def _require_known_channels(self) -> None:
        channels = self.vae.latent_channels
        if self.config.in_channels not in (channels, 2 * channels + 1):
            raise UserError(
                f"{self.parts} is a model for camera control, or older than V5.1, which vidtune does not train. "
                "Use model=easyanimate7b_inp or model=easyanimate12b_control, with their own weights."
            )

    def geometry(self) -> Geometry:
        """Accept any size in whole patches. The VAE compresses time half as much as it does each side."""
        return Geometry(frame_step=self.compression // 2, size_multiple=self.compression * self.config.patch_size)

    def objective(self) -> Objective:
        """Use flow matching."""
        return FlowMatching(self.parts.config("scheduler").num_train_timesteps)

    def shapes(self, bucket: Bucket) -> Shapes:
        """State the shapes of `mean`, `std` and `text`, and of `inpaint` for an inpainting model."""
        channels = self.vae.latent_channels
        frames = (bucket.frames - 1) // self.geometry().frame_step + 1
        grid = (frames, bucket.height // self.compression, bucket.width // self.compression)
        shapes: Shapes = {
            "mean": (channels, *grid),
            "std": (channels, *grid),
            "text": (TEXT_LENGTH, self.config.text_embed_dim),
        }
        if self.inpaints:
            shapes["inpaint"] = (1 + channels, *grid)
        return shapes

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        """Wrap the caption in the chat template, and return the second-to-last hidden states as `text`."""
        message = {"role": "user", "content": [{"type": "text", "text": caption}]}
        prompt = encoders["tokenizer"].apply_chat_template([message], tokenize=False, add_generation_prompt=True)
        tokens = tokenize(encoders, prompt, TEXT_LENGTH)
        output = encoders["text_encoder"](
            input_ids=tokens.input_ids, attention_mask=tokens.attention_mask, output_hidden_states=True
        )
        return {"text": output.hidden_states[-2]}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Return the scaled `mean` and `std` of the VAE's posterior."""
        vae = encoders["vae"]
        return scaled_posterior(vae, clip.video(vae.device), self.vae.scaling_factor)

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Return `inpaint` [1, 1 + C, T, H, W]: the clip's mask or a random one, then the masked video's latent."""
        vae = encoders["vae"]
        hidden = self.masks.draw(clip).to(vae.device)
        if hidden.all():
            # The pipeline passes zeros here, not an encoded black clip.
            return {"inpaint": torch.zeros(1, *self.shapes(clip.bucket)["inpaint"])}
        video = clip.video(vae.device).masked_fill(hidden, -1)
        if self.noisy_condition:
            noised, _ = add_pixel_noise(video, clip, noise)
            video = torch.where(video == -1, video, noised)  # As in the pipeline, black pixels get no noise.
        latents = vae.encode(video).latent_dist.mode()
        # The mask channel marks what is *kept*, and is scaled like a latent.
        kept = resize_mask((~hidden).float(), latents, self.vae.get("cache_mag_vae", True))
        return {"inpaint": torch.cat([kept, latents], dim=1) * self.vae.scaling_factor}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Build the transformer's arguments. It concatenates the inpainting channels itself."""
        inputs = {
            "hidden_states": noisy.to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["text"].to(dtype),
        }
        if self.inpaints:
            inputs["inpaint_latents"] = sample["inpaint"].to(dtype)
        return inputs

    def inert(self) -> str | None:
        """Name the last block's weights that update only the text tokens, which nothing reads after that block."""
        last = self.config.num_layers - 1
        return rf"^transformer_blocks\.{last}\.(txt_ff|attn1\.(to_add_out|add_q_proj|norm_added_q))\b"

    def token_plan(self) -> TokenPlan:
        """Split both the video's and the text's tokens, since they attend to each other jointly."""
        streams = ("hidden_states", "encoder_hidden_states")
        return TokenPlan(self.config.num_attention_heads, streams, {"image_rotary_emb": 0})

    def adjust(self, model: Any) -> None:
        """Use a faster attention processor, and compute the rotary embedding on the GPU."""
        EasyAnimateAttention().replace(model, EasyAnimateAttnProcessor2_0)
        # diffusers makes the embedding on the CPU, and each block waits to copy it.
        model.rope_embedding.forward = functools.partial(_call_on_input_device, model.rope_embedding.forward)

    def tile_vae(self, vae: Any) -> None:
        """Use tiles that do not overlap."""
        # diffusers' tiled encoder does not trim the overlap, which would shift every tile after the first.
        vae.enable_tiling(
            tile_sample_stride_height=vae.tile_sample_min_height, tile_sample_stride_width=vae.tile_sample_min_width
        )

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """For inpainting, add the video in [0, 1] and the mask that `encode_condition` uses for this clip."""
        inputs = super().pipeline_inputs(clip, caption, noise)
        if self.inpaints:
            inputs["video"] = (clip.video() + 1) / 2
            inputs["mask_video"] = self.masks.draw(clip) * 255.0
            inputs["noise_aug_strength"] = noise
        return inputs

    def sampling_inputs(self, clip: Clip, prompt: str, negative_prompt: str, guidance: float | None) -> dict[str, Any]:
        """Inpaint under the clip's own mask. Without one, ask for image-to-video from the first frame."""
        inputs = self.pipeline_inputs(clip, prompt, 0.0)
        if self.inpaints:
            del inputs["noise_aug_strength"]  # Users of an export get the pipeline's own default.
            if MASK not in clip.inputs:
                inputs["mask_video"][:, :, :1] = 0
                inputs["mask_video"][:, :, 1:] = 255
        return with_guidance(inputs, negative_prompt, guidance)


def _call_on_input_device(forward: Callable[[torch.Tensor], Any], latents: torch.Tensor) -> Any:
    """Call `forward` with the device of `latents` as the default device for new tensors."""
    with latents.device:
        return forward(latents)
