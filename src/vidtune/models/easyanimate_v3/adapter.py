"""The adapter for EasyAnimate V3's inpainting models."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter, Encoders, Group, TokenPlan
from vidtune.models.common import scaled_posterior, tokenize, with_guidance
from vidtune.models.easyanimate_v3.masks import V3MaskMix
from vidtune.models.easyanimate_v3.objective import NoisePrediction, variational_bound
from vidtune.models.easyanimate_v3.pipeline import FRAME_STEP, TEXT_LENGTH, EasyAnimateV3Pipeline
from vidtune.models.easyanimate_v3.release import restore_layout
from vidtune.models.easyanimate_v3.transformer import CLIP_TOKENS, CLIP_WIDTH, token_plan
from vidtune.models.easyanimate_v3.vae import EasyAnimateV3VAE
from vidtune.models.masks import MASK, MASK_INPUTS
from vidtune.objectives import Objective
from vidtune.types import IS_PRIOR, LOSS_MASK, Bucket, Clip, Geometry, Shapes, Tensors


class EasyAnimateV3(Adapter):
    """EasyAnimate V3: PixArt-α with a motion module in each block, which predicts the noise and its variance.

    Besides the caption, it is given an encoded mask, the encoded masked video, and CLIP's embedding of one frame.
    Text-to-video is the case in which the mask hides everything, and image-to-video that in which it keeps the start.

    Args:
        parts: The pipeline's components.
        masks: The relative frequency of each kind of inpainting mask in `masks.KINDS`. For example, `{start: 1}`
            trains image-to-video alone. The default is the mixture that the model was trained on. A clip with its own
            `mask` uses that.
    """

    pipelines = ("EasyAnimateV3Pipeline",)
    blocks = ("EasyAnimateV3Block",)
    groups: Mapping[str, Group] = {"temporal": Group(r"\.attn_temporal\.", "the motion modules")}
    condition_parts = ("vae", "image_processor", "image_encoder")
    random_condition = True  # The mask is random, and so is the frame that CLIP sees.
    optional_image = True
    inputs = MASK_INPUTS
    replaced_options: Mapping[str, str] = {"masks": MASK}
    shard_exports = False  # Upstream's loader reads one file.

    def __init__(self, parts: Parts, masks: dict[str, float] | None = None) -> None:
        super().__init__(parts)
        self.vae = parts.config("vae")
        if self.config.in_channels != 3 * self.vae.latent_channels:
            raise UserError(
                f"{parts} has {self.config.in_channels} input channels, so it is not an inpainting model. "
                "Use one of EasyAnimate V3's releases, which have InP in their names."
            )
        self.masks = V3MaskMix(masks)

    def geometry(self) -> Geometry:
        """Accept any size in whole patches, and one frame or a multiple of 8."""
        size_multiple = EasyAnimateV3VAE.spatial_compression_ratio * self.config.patch_size
        # Context parallelism splits each frame among up to 8 ranks, so even a frame of padding needs 3 × 3 tokens.
        return Geometry(FRAME_STEP, size_multiple, frame_offset=0, trial_side=3 * size_multiple)

    def objective(self) -> Objective:
        """Predict the noise. `loss` adds the term that trains the variance."""
        return NoisePrediction()

    def shapes(self, bucket: Bucket) -> Shapes:
        """State the shapes of `mean` and `std`, of the text and its mask, and of what `encode_condition` returns."""
        channels = self.vae.latent_channels
        frames = -(-bucket.frames // EasyAnimateV3VAE.temporal_compression_ratio)  # This rounds up, for a still.
        size = [side // EasyAnimateV3VAE.spatial_compression_ratio for side in (bucket.height, bucket.width)]
        return {
            "mean": (channels, frames, *size),
            "std": (channels, frames, *size),
            "text": (TEXT_LENGTH, self.config.caption_channels),
            "text_mask": (TEXT_LENGTH,),
            "inpaint": (2 * channels, frames, *size),
            "image_embedding": (CLIP_WIDTH,),
            "image_mask": (CLIP_TOKENS,),
        }

    def encode_text(self, encoders: Encoders, caption: str) -> Tensors:
        """Return T5's last hidden states as `text`, and `text_mask`, which hides the padding from the denoiser too."""
        tokens = tokenize(encoders, caption, TEXT_LENGTH)
        text = encoders["text_encoder"](tokens.input_ids, attention_mask=tokens.attention_mask)[0]
        return {"text": text, "text_mask": tokens.attention_mask.float()}

    def encode_video(self, encoders: Encoders, clip: Clip) -> Tensors:
        """Return the scaled `mean` and `std` of the VAE's posterior."""
        vae = encoders["vae"]
        return scaled_posterior(vae, clip.video(vae.device), self.vae.scaling_factor)

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Draw a mask and a frame. Return the frame's `image_embedding` with its `image_mask`, and `inpaint`.

        `inpaint` [1, 2·C, T, H, W] holds the latents of the mask, and then those of the masked video.
        """
        vae, vision = encoders["vae"], encoders["image_encoder"]
        generator = clip.generator("inpainting latents")
        hidden = self.masks.draw(clip).to(vae.device)
        # The mask goes through the VAE as a video of 0 and 1, although pixels range from −1.
        mask = vae.encode(hidden.float().expand(-1, 3, -1, -1, -1)).latent_dist.sample(generator)
        video = vae.encode(clip.video(vae.device).masked_fill_(hidden, -1)).latent_dist.sample(generator)
        pixels = encoders["image_processor"](images=_random_frame(clip), return_tensors="pt").pixel_values
        return {
            "inpaint": torch.cat([mask, video], dim=1) * self.vae.scaling_factor,
            "image_embedding": vision(pixels.to(vision.device, vision.dtype)).image_embeds,
            "image_mask": torch.ones(1, CLIP_TOKENS),
        }

    def unconditional(self, sample: Tensors) -> Tensors:
        """Hide CLIP's embedding. The masked video stays, since both branches of guidance are given it."""
        return _without_image(sample)

    def condition_choices(self, sample: Tensors) -> list[Tensors]:
        """Hide CLIP's embedding half of the time, as the pipeline does in the first half of its steps."""
        return [sample, _without_image(sample)]

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Build the transformer's arguments. It concatenates the inpainting channels itself."""
        return {
            "hidden_states": noisy.to(dtype),
            "timestep": timestep,
            "encoder_hidden_states": sample["text"].to(dtype),
            "encoder_attention_mask": sample["text_mask"].bool(),
            "inpaint_latents": sample["inpaint"].to(dtype),
            "clip_encoder_hidden_states": sample["image_embedding"].to(dtype),
            "clip_attention_mask": sample["image_mask"].bool(),
        }

    def loss(self, prediction: torch.Tensor, batch: Tensors) -> torch.Tensor:
        """Add the variational bound to the squared error of the noise. A sample's weight and mask apply to both."""
        error = super().loss(prediction[:, : self.vae.latent_channels], batch)
        bound = variational_bound(prediction, batch["target"], batch["noisy"], batch["timestep"], batch.get(LOSS_MASK))
        if IS_PRIOR in batch:
            # The bound needs the true noise. Against the base model's prediction, it would shrink the variance.
            bound = bound.masked_fill(batch[IS_PRIOR], 0.0)
        return error + (bound * batch["weight"]).sum()

    def token_plan(self) -> TokenPlan:
        """Split the tokens of every frame."""
        return token_plan(self.config)

    def pipeline_class(self) -> Any:
        """Use vidtune's own pipeline, since diffusers has none."""
        return EasyAnimateV3Pipeline

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Add the video in [0, 1], and the mask and the frame that `encode_condition` draws for this clip."""
        return super().pipeline_inputs(clip, caption, noise) | {
            "image": _random_frame(clip),
            "video": (clip.video() + 1) / 2,
            "mask_video": self.masks.draw(clip),
        }

    def sampling_inputs(self, clip: Clip, prompt: str, negative_prompt: str, guidance: float | None) -> dict[str, Any]:
        """Inpaint under the clip's own mask. Without one, ask for image-to-video from the first frame."""
        describe = self.pipeline_inputs if MASK in clip.inputs else super().pipeline_inputs
        return with_guidance(describe(clip, prompt, 0.0) | {"image": clip.first_frame()}, negative_prompt, guidance)

    def finish_export(self, folder: Path) -> None:
        """Give the export the layout and the class names of the release, so that upstream's code loads it."""
        restore_layout(folder)

    def original_lora(self, tensors: Tensors) -> Tensors:
        """Use the keys of upstream's `merge_lora`, such as `lora_unet__transformer_blocks_0_attn1_to_q.alpha`."""
        translated = {}
        for name, tensor in tensors.items():
            layer, _, ending = name.rpartition(".lora_")
            if ending not in ("A.weight", "B.weight"):
                raise UserError(
                    f"EasyAnimate V3's LoRA format holds only plain LoRAs, so it has no place for {name}.\n"
                    "To train on this one, give it in model.loras."
                )
            stem = f"lora_unet__{layer.replace('.', '_')}"
            if ending == "A.weight":
                translated[f"{stem}.lora_down.weight"] = tensor
                translated[f"{stem}.alpha"] = torch.tensor(float(len(tensor)))  # The rank, for a scale of 1.
            else:
                translated[f"{stem}.lora_up.weight"] = tensor
        return translated


def _random_frame(clip: Clip) -> Image.Image:
    index = int(torch.randint(clip.bucket.frames, (), generator=clip.generator("frame for CLIP")))
    return Image.fromarray(clip.pixels[index].numpy())


def _without_image(sample: Tensors) -> Tensors:
    return sample | {name: torch.zeros_like(sample[name]) for name in ("image_embedding", "image_mask")}
