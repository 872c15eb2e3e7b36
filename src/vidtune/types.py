"""The types that data loading and model adapters exchange. Neither side imports anything else from the other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from PIL import Image

from vidtune.utils import randomness

# Tensors by name, such as an encoded sample: {"mean": [1, C, T, H, W], "text": [1, tokens, width]}.
Tensors = dict[str, torch.Tensor]
# The shapes of such tensors by name, without the batch dimension: {"mean": (C, T, H, W), "text": (tokens, width)}.
Shapes = dict[str, tuple[int, ...]]


class Bucket(NamedTuple):
    """The size of a clip before encoding, in frames and pixels. All clips of a micro-batch share one bucket."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return "×".join(map(str, self))


@dataclass(frozen=True)
class Geometry:
    """The clip sizes that a model accepts, in frames and pixels.

    Attributes:
        frame_step: A clip has `frame_step`·n + `frame_offset` frames. This is usually the VAE's temporal compression.
        size_multiple: The height and the width are multiples of this. It is usually the VAE's spatial compression
            times the denoiser's patch size.
        min_frames: The smallest number of frames.
        max_size: The largest (height, width), or None if there is no limit.
        only: The one size that the model accepts, or None if it accepts several.
        frame_offset: This is 1 for a VAE that encodes the first frame on its own, as most do, and otherwise 0. A still
            image is accepted in both cases, if `min_frames` is 1.
        trial_side: The least height and width of the clip for trial runs and padding. Raise it if context parallelism
            would find fewer than 8 tokens to split in that clip.
    """

    frame_step: int
    size_multiple: int
    min_frames: int = 1
    max_size: tuple[int, int] | None = None
    only: Bucket | None = None
    frame_offset: int = 1
    trial_side: int = 32

    def frames_within(self, frames: int) -> int:
        """Return the largest accepted frame count that is at most `frames`, but never less than `min_frames`."""
        return max(self.min_frames, frames - (frames - self.frame_offset) % self.frame_step)

    def smallest(self) -> Bucket:
        """Return a small accepted size for trial runs. It has several latent frames, with several tokens in each."""
        if self.only:
            return self.only
        side = max(self.trial_side, 2 * self.size_multiple)
        return Bucket(self.frames_within(max(5, self.frame_step + 1)), side, side)

    def nearest_side(self, pixels: float) -> int:
        """Round a height or width to the nearest positive multiple of `size_multiple`."""
        return max(1, round(pixels / self.size_multiple)) * self.size_multiple


@dataclass(frozen=True)
class Input:
    """Something that a model is given beside a clip and its caption, such as a control video.

    Attributes:
        kind: How the user's file is read, and so what `Clip.inputs` holds for it. All tensors are uint8, on the CPU.

            - "video": [F, H, W, 3], with the clip's own span, window, crop, size and frame rate.
            - "mask": [F, H, W], read like a video, with 255 for white. A still image applies to every frame.
            - "frame": [H, W, 3], one image with the clip's crop and size.
            - "images": a tuple of `count` images [h, w, 3], each at its own size.
        description: What the input is, in plain words. It is shown to the user.
        required: Whether a clip without it is skipped. If not, the adapter must handle its absence.
        count: The number of images, for the kind "images".
    """

    kind: Literal["video", "mask", "frame", "images"]
    description: str
    required: bool = False
    count: int = 1


# The name of the mask that weights the loss. Every model accepts it, so no adapter declares it.
LOSS_MASK = "loss_mask"
# In a run with prior preservation, a micro-batch says under this name which of its clips are regularization clips.
IS_PRIOR = "is_prior"


@dataclass(frozen=True)
class Clip:
    """A window of a video, decoded, resized and cropped to its bucket.

    Attributes:
        pixels: The RGB frames, uint8 [F, H, W, 3], on the CPU.
        fps: The frame rate of these frames.
        metadata: The values from the dataset's row for this clip that `Adapter.metadata_keys` asks for.
        key: Identifies this variant of this clip, and seeds `generator`.
        inputs: Those of `Adapter.inputs` that this clip has, by name. `Input.kind` gives their shapes.
    """

    pixels: torch.Tensor
    fps: float
    metadata: Mapping[str, Any] = field(default_factory=dict)
    key: str = ""
    inputs: Mapping[str, Any] = field(default_factory=dict)

    @property
    def bucket(self) -> Bucket:
        """The clip's number of frames, height and width."""
        return Bucket(*self.pixels.shape[:3])

    def video(self, device: torch.device | str = "cpu", name: str | None = None) -> torch.Tensor:
        """Return the clip as video VAEs take it: a new fp32 tensor [1, 3, F, H, W] in [-1, 1], on `device`.

        With a `name`, return that one of `inputs` instead, whose kind must be "video".
        """
        pixels = self.pixels if name is None else self.inputs[name]
        return pixels.to(device).permute(3, 0, 1, 2)[None].contiguous().float().div_(255).mul_(2).sub_(1)

    def mask(self, name: str, device: torch.device | str = "cpu") -> torch.Tensor:
        """Return an input of the kind "mask" as a new fp32 tensor [1, 1, F, H, W] in [0, 1], on `device`."""
        return self.inputs[name].to(device)[None, None].float().div_(255)

    def first_frame(self) -> Image.Image:
        """Return the first frame as image processors and image-to-video pipelines take it."""
        return Image.fromarray(self.pixels[0].numpy())

    def generator(self, purpose: str) -> torch.Generator:
        """Return a new CPU generator, seeded by `key` and by `purpose`, which is any label, such as "mask".

        The same variant of the same clip always gets the same numbers for the same purpose. So it does not matter
        which rank encodes a clip, or when.
        """
        return randomness.generator(self.key, purpose)
