"""What the data side and the model side hand each other. Neither knows more of the other than this."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from PIL import Image

from vidtune.utils import randomness

Tensors = dict[str, torch.Tensor]
Shapes = dict[str, tuple[int, ...]]


class Bucket(NamedTuple):
    """The size of a clip in pixels."""

    frames: int
    height: int
    width: int

    def __str__(self) -> str:
        return "×".join(map(str, self))


@dataclass(frozen=True)
class Geometry:
    """The clip sizes that a model accepts: `frame_step`·n + 1 frames, and sides that divide by `size_multiple`."""

    frame_step: int
    size_multiple: int
    min_frames: int = 1
    max_size: tuple[int, int] | None = None
    only: Bucket | None = None

    def frames_within(self, frames: int) -> int:
        """The largest legal count that is at most `frames`, or else the smallest legal one."""
        return max(self.min_frames, (frames - 1) // self.frame_step * self.frame_step + 1)

    def smallest(self) -> Bucket:
        """A legal size with several latent frames and several tokens in each, for trial runs."""
        side = max(32, 2 * self.size_multiple)
        return self.only or Bucket(self.frames_within(max(5, self.frame_step + 1)), side, side)

    def nearest_side(self, pixels: float) -> int:
        return max(1, round(pixels / self.size_multiple)) * self.size_multiple


@dataclass(frozen=True)
class Clip:
    """A window of a video at its bucket's size."""

    pixels: torch.Tensor  # uint8 [F, H, W, 3]
    fps: float
    metadata: Mapping[str, Any] = field(default_factory=dict)
    key: str = ""

    @property
    def bucket(self) -> Bucket:
        return Bucket(*self.pixels.shape[:3])

    def video(self, device: torch.device | str = "cpu") -> torch.Tensor:
        """fp32 [1, 3, F, H, W] in [-1, 1], as every VAE takes it."""
        return self.pixels.to(device).permute(3, 0, 1, 2)[None].contiguous().float().div_(255).mul_(2).sub_(1)

    def first_frame(self) -> Image.Image:
        return Image.fromarray(self.pixels[0].numpy())

    def generator(self, purpose: str) -> torch.Generator:
        """The same numbers whenever this variant of this clip asks for the same purpose."""
        return randomness.generator(self.key, purpose)
