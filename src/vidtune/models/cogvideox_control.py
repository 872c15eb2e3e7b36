"""The adapter for CogVideoX-Fun's control models."""

from collections.abc import Mapping
from typing import Any

import diffusers
import torch
from PIL import Image

from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Encoders
from vidtune.models.cogvideox import CogVideoX
from vidtune.types import Bucket, Clip, Input, Shapes, Tensors


class CogVideoXFunControl(CogVideoX):
    """CogVideoX with the latent of a control video as extra input channels.

    Args:
        parts: The pipeline's components.
    """

    pipelines = ("CogVideoXFunControlPipeline",)
    inputs: Mapping[str, Input] = {"control": Input("video", "the pose, depth or edges to follow", required=True)}
    condition_parts = ("vae",)
    random_condition = False

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        if self.config.patch_size_t:
            # Only 8n+1 frames decode to their own length, and they make an odd number of latent frames.
            raise UserError(
                f"{parts} is built on CogVideoX 1.5, whose clips diffusers' control pipeline cannot sample. "
                "Use a control model of CogVideoX-Fun V1.1."
            )

    @property
    def from_image(self) -> bool:
        """The extra channels hold the control video, and no first frame."""
        return False

    def _require_known_channels(self) -> None:
        super()._require_known_channels()
        expected = 2 * self.vae.latent_channels
        if self.config.in_channels != expected:
            raise UserError(
                f"{self.parts} has {self.config.in_channels} input channels, and a control model has {expected}. "
                "Remove model.path, to use the preset's own weights."
            )

    def shapes(self, bucket: Bucket) -> Shapes:
        """Add `control`, which has the shape of the clip's latent."""
        shapes = super().shapes(bucket)
        return shapes | {"control": shapes["mean"]}

    def encode_condition(self, encoders: Encoders, clip: Clip, noise: float | None) -> Tensors:
        """Return `control`, the scaled mode of the control video's posterior."""
        vae = encoders["vae"]
        return {"control": vae.encode(clip.video(vae.device, "control")).latent_dist.mode() * self.vae.scaling_factor}

    def denoiser_inputs(
        self, noisy: torch.Tensor, timestep: torch.Tensor, sample: Tensors, dtype: torch.dtype
    ) -> dict[str, Any]:
        """Put the control video's channels after those of the noisy latents."""
        return super().denoiser_inputs(torch.cat([noisy, sample["control"]], dim=1), timestep, sample, dtype)

    def pipeline_class(self) -> Any:
        """Use the control pipeline, even if model_index.json names another."""
        return diffusers.CogVideoXFunControlPipeline

    def pipeline_inputs(self, clip: Clip, caption: str, noise: float) -> dict[str, Any]:
        """Add the control video's frames. The pipeline takes the length from them, and has no `num_frames`."""
        inputs = super().pipeline_inputs(clip, caption, noise)
        del inputs["num_frames"]
        return inputs | {"control_video": [Image.fromarray(frame.numpy()) for frame in clip.inputs["control"]]}

    def example_arguments(self) -> dict[str, str]:
        """Pass the control video as a list of frames."""
        return {"control_video": 'read_video("control.mp4")'}
