"""The adapter for EasyAnimate V5.1's control models, and a version of diffusers' pipeline for them that runs."""

from collections.abc import Mapping
from typing import Any

import diffusers
import numpy as np
import torch
from PIL import Image, ImageOps

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Encoders
from vidtune.models.easyanimate import EasyAnimate
from vidtune.types import Bucket, Clip, Input, Shapes, Tensors


# It has its parent's name, so that a folder which it saves names the stock class and loads without vidtune.
class EasyAnimateControlPipeline(diffusers.EasyAnimateControlPipeline):
    """diffusers' pipeline of this name, with three repairs. In diffusers 0.43, every call to the original raises.

    `control_video` is a tensor [1, 3, F, H, W] in [0, 1], and `ref_image` is one with a single frame. The repairs touch
    only calls that would raise, so they do no harm once diffusers no longer needs them.
    """

    def encode_prompt(self, prompt: Any, *args: Any, text_encoder_index: int = 0, **kwargs: Any) -> Any:
        """Drop `text_encoder_index`, which the original passes and rejects. It also fails on no negative prompt."""
        if kwargs.get("negative_prompt", "") is None:
            kwargs["negative_prompt"] = [""] * len(prompt) if isinstance(prompt, list) else ""
        return super().encode_prompt(prompt, *args, **kwargs)

    def decode_latents(self, latents: torch.Tensor) -> torch.Tensor:
        """Decode as EasyAnimate's other pipelines do. The original calls this method and does not have it."""
        return self.vae.decode(latents / self.vae.config.scaling_factor, return_dict=False)[0]


class EasyAnimateControl(EasyAnimate):
    """EasyAnimate with the latents of a control video and of a reference image as extra input channels.

    Args:
        parts: The pipeline's components.
    """

    pipelines = ("EasyAnimateControlPipeline",)
    inputs: Mapping[str, Input] = {
        "control": Input("video", "the pose, depth or edges to follow", required=True),
        "reference": Input("images", "an image of the subject"),
    }
    condition_parts = ("vae",)
    random_condition = False

    def __init__(self, parts: Parts) -> None:  # This leaves out the option `masks`.
        super().__init__(parts)

    def _require_known_channels(self) -> None:
        expected = 3 * self.vae.latent_channels
        if self.config.in_channels != expected:
            raise UserError(
                f"{self.parts} has {self.config.in_channels} input channels, and EasyAnimate V5.1 Control has "
                f"{expected}. vidtune does not train the models for camera control, or those before V5.1."
            )

    def shapes(self, bucket: Bucket) -> Shapes:
        """Add `control`, which has the shape of the clip's latent, and `reference`, which is one frame of that."""
        shapes = super().shapes(bucket)
        channels, _, height, width = shapes["mean"]
        return shapes | {"control": shapes["mean"], "reference": (channels, 1, height, width)}

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Return the scaled modes `control` and `reference`. Without a reference image, the second is zeros."""
        vae = encoders["vae"]

        def encode(pixels: torch.Tensor) -> torch.Tensor:
            return vae.encode(pixels).latent_dist.mode() * self.vae.scaling_factor

        control = encode(clip.video(vae.device, "control"))
        # The pipeline also passes zeros if it makes a still image, for which the reference would be the answer.
        if "reference" not in clip.inputs or clip.bucket.frames == 1:
            return {"control": control, "reference": torch.zeros_like(control[:, :, :1])}
        return {"control": control, "reference": encode(_fitted_reference(clip).to(vae.device) * 2 - 1)}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Add `control_latents`: the control video's channels, then channels with the reference in the first frame."""
        reference = torch.zeros_like(noisy)
        reference[:, :, :1] = sample["reference"]
        control_latents = torch.cat([sample["control"], reference], dim=1).to(dtype)
        return super().denoiser_inputs(noisy, timestep, sample, dtype) | {"control_latents": control_latents}

    def pipeline_class(self) -> Any:
        """Use the repaired control pipeline, even if model_index.json names another."""
        return EasyAnimateControlPipeline

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Add the control video and any reference image, in [0, 1]."""
        inputs = super().pipeline_inputs(clip, caption, noise)
        inputs["control_video"] = (clip.video(name="control") + 1) / 2
        if "reference" in clip.inputs:
            inputs["ref_image"] = _fitted_reference(clip)
        return inputs

    def example_arguments(self) -> dict[str, str]:
        """Pass tensors. diffusers' own helper for making them raises if it is given a reference image."""
        return {
            "control_video": 'to_tensor(read_video("control.mp4"))',
            "ref_image": 'to_tensor([read_image("reference.png")])',
        }


def _fitted_reference(clip: Clip) -> torch.Tensor:
    """Scale the reference image and crop it at its center to the clip's size. Return [1, 3, 1, H, W] in [0, 1].

    The pipeline would stretch an image of another shape, and shrink it by dropping pixels.
    """
    (pixels,) = clip.inputs["reference"]
    fitted = ImageOps.fit(Image.fromarray(pixels.numpy()), (clip.bucket.width, clip.bucket.height))
    return torch.from_numpy(np.array(fitted)).permute(2, 0, 1)[None, :, None] / 255
