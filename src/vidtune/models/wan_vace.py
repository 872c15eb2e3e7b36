"""The adapter for Wan VACE, which follows a control video, fills in a mask, and copies subjects from images."""

import dataclasses
from typing import Any

import diffusers
import torch
from diffusers.video_processor import VideoProcessor
from PIL import Image
from torch.nn import functional

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Encoders, Group, TokenPlan
from vidtune.models.wan import Wan
from vidtune.types import Bucket, Clip, Geometry, Input, Shapes, Tensors

# The pixel value with which VACE's own tools blank out what is to be generated.
_GRAY = 128
_GROUPS = {
    "branch": Group(r"^vace_", "the control branch, and leaves the base model frozen"),
    "base": Group(r"^(?!vace_)", "the base model, and leaves the control branch frozen"),
    "all": Group(".", "the base model and the control branch"),
    **Wan.groups,
}


class WanVACE(Wan):
    """Wan's text-to-video transformer with a control branch, whose blocks each add a hint to one of the base model's.

    The branch reads a source video, split by a mask into the part to keep and the part to generate. The source is the
    `control` input. If there is only a `mask`, it is the clip itself, gray where the mask is white.

    Each reference image is one more latent frame in front of the video. The denoiser draws those frames too, and the
    pipeline drops them before it decodes.

    Args:
        parts: The pipeline's components.
        expert: "high_noise" or "low_noise", the expert to train in a model that has two. The default is the first.
        references: The number of reference images that every clip has. It is fixed, since it sets the latent's length.
    """

    pipelines = ("WanVACEPipeline",)
    blocks = ("WanTransformerBlock", "WanVACETransformerBlock")
    branch = "vace_blocks"
    branch_streams = ("control_hidden_states",)
    lora_targets = r"\.(to_q|to_k|to_v|to_out\.0|ffn\.net\.0\.proj|ffn\.net\.2)$"
    condition_parts = ("vae",)
    groups = _GROUPS
    stock_loads_original_lora = False  # diffusers raises on `diffusion_model.vace_blocks`.

    def __init__(self, parts: Parts, expert: str | None = None, references: int = 0) -> None:
        super().__init__(parts, expert)
        if references < 0:
            raise UserError(f"model.options.references={references} is a number of images. Set it to 0 or more.")
        self.references = references
        inputs = {
            "control": Input("video", "the video to follow, such as depth, pose or edges"),
            "mask": Input("mask", "white where the model generates, and black where it keeps the source"),
        }
        if references:
            inputs["reference"] = Input("images", "the subjects to show", required=True, count=references)
        else:
            self.input_hints = {"reference": "Set model.options.references to the number of images for each clip."}
        self.inputs = inputs

    def geometry(self) -> Geometry:
        """Ask for a latent frame for each reference image, since the pipeline fails on a shorter video."""
        geometry = super().geometry()
        return dataclasses.replace(geometry, min_frames=1 + geometry.frame_step * max(0, self.references - 1))

    def shapes(self, bucket: Bucket) -> Shapes:
        """Add `control_latents` and `control_mask`, which are longer than `mean` by the reference images."""
        shapes = super().shapes(bucket)
        channels, frames, *size = shapes["mean"]
        return shapes | {
            "control_latents": (2 * channels, self.references + frames, *size),
            "control_mask": (self.vae.scale_factor_spatial**2, self.references + frames, *size),
        }

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Encode the source's two parts as `control_latents`, and fold the mask into channels as `control_mask`."""
        vae = encoders["vae"]
        pixels = _source_video(clip)
        if pixels is None:
            # The pipeline then encodes a mid-gray video, which is not zero in latent space.
            source = torch.zeros(1, 3, *clip.bucket, device=vae.device)
        else:
            source = Clip(pixels, clip.fps).video(vae.device)
        mask = clip.inputs["mask"] if "mask" in clip.inputs else torch.full(clip.bucket, 255, dtype=torch.uint8)
        generated = _is_generated(mask).to(vae.device)
        latents = torch.cat([self._latents(vae, source * part) for part in (~generated, generated)], dim=1)

        # The pipeline puts each image in front of what it has so far, so the last one ends up first.
        for image in clip.inputs["reference"] if self.references else ():
            reference = self._latents(vae, self._on_white_canvas(image, clip.bucket).to(vae.device))
            latents = torch.cat([torch.cat([reference, torch.zeros_like(reference)], dim=1), latents], dim=2)
        return {"control_latents": latents, "control_mask": self._folded_mask(mask)}

    def _on_white_canvas(self, image: torch.Tensor, bucket: Bucket) -> torch.Tensor:
        """Fit a uint8 image [h, w, 3] into the middle of a white frame, [1, 3, 1, H, W] in [-1, 1]."""
        # This first rounds the image's sides down to a multiple of the VAE's compression, as the pipeline does.
        processor = VideoProcessor(vae_scale_factor=self.vae.scale_factor_spatial)
        pixels = processor.preprocess(Image.fromarray(image.numpy()))
        scale = min(bucket.height / pixels.shape[2], bucket.width / pixels.shape[3])
        height, width = (int(side * scale) for side in pixels.shape[2:])
        top, left = (bucket.height - height) // 2, (bucket.width - width) // 2
        margins = (left, bucket.width - width - left, top, bucket.height - height - top)
        fitted = functional.interpolate(pixels, (height, width), mode="bilinear")
        return functional.pad(fitted, margins, value=1)[:, :, None]

    def _folded_mask(self, mask: torch.Tensor) -> torch.Tensor:
        """Turn a mask [F, H, W] into [1, 64, T, h, w], with a channel for each pixel of a latent's 8×8 block.

        It stays uint8, since in fp32 it would be more than half of a clip's cache entry.
        """
        frames = (len(mask) - 1) // self.vae.scale_factor_temporal + 1
        # The model was trained on evenly spaced frames of the mask, which are 1, 5, 9 and so on of 81, and not on the
        # VAE's groups. So a mask that keeps only frame 0 is all white here.
        picked = functional.interpolate(torch.arange(len(mask)).float()[None, None], frames, mode="nearest-exact")
        folded = functional.pixel_unshuffle(mask[picked.flatten().long(), None], self.vae.scale_factor_spatial)
        return functional.pad(folded.transpose(0, 1), (0, 0, 0, 0, self.references, 0))[None]

    def clean_latents(self, sample: Tensors, generator: torch.Generator) -> torch.Tensor:
        """Put the reference images' latents in front of the clip's. They are noised and in the loss like the rest."""
        references = sample["control_latents"][:, : self.vae.z_dim, : self.references]
        return torch.cat([references, sample["mean"]], dim=2)

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Add the branch's input, with every hint at full strength."""
        control = [sample["control_latents"].to(dtype), (sample["control_mask"] / 255).to(dtype)]
        return super().denoiser_inputs(noisy, timestep, sample, dtype) | {
            "control_hidden_states": torch.cat(control, dim=1),
            "control_hidden_states_scale": noisy.new_ones(len(self.config.vace_layers), dtype=dtype),
        }

    def token_plan(self) -> TokenPlan | None:
        """Split the branch's tokens like the video's, so that each rank adds its own part of every hint."""
        if self.config.num_layers - 1 in self.config.vace_layers:
            return None  # The last block gathers the tokens, before its hint is added. No released model has one there.
        return super().token_plan()

    def pipeline_class(self) -> Any:
        """Use VACE's own pipeline."""
        return diffusers.WanVACEPipeline

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Add the source video, the mask and the reference images, where the clip has them."""
        given = {
            "video": _source_video(clip),
            "mask": clip.inputs.get("mask"),
            "reference_images": clip.inputs.get("reference"),
        }
        return super().pipeline_inputs(clip, caption, noise) | {
            name: [Image.fromarray(frame.numpy()) for frame in frames]
            for name, frames in given.items()
            if frames is not None
        }

    def example_arguments(self) -> dict[str, str]:
        """Pass a control video, and the reference images if the model trained with any."""
        arguments = {"video": 'read_video("control.mp4")'}
        if self.references:
            names = ["reference"] if self.references == 1 else [f"reference_{n + 1}" for n in range(self.references)]
            images = ", ".join(f'Image.open("{name}.png").convert("RGB")' for name in names)
            arguments["reference_images"] = f"[{images}]"
        return arguments

    def abridged_config(self, depth: int) -> dict[str, Any]:
        """Keep the branch's blocks whose hints go to the blocks that remain."""
        layers = [layer for layer in self.config.vace_layers if layer < depth]
        return super().abridged_config(depth) | {"vace_layers": layers}


def _is_generated(mask: torch.Tensor) -> torch.Tensor:
    """Cut a uint8 mask at one half, as the pipeline does to split the source."""
    return mask > 127


def _source_video(clip: Clip) -> torch.Tensor | None:
    """Return what the pipeline calls `video`, as uint8 [F, H, W, 3], or None if the clip has no control or mask."""
    if "control" in clip.inputs:
        return clip.inputs["control"]
    if "mask" in clip.inputs:
        # The branch also sees the part to generate, so the answer has to be taken out of it.
        return clip.pixels.masked_fill(_is_generated(clip.inputs["mask"])[..., None], _GRAY)
    return None
