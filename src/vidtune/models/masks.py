"""Inpainting masks, which say which pixels of a clip the model has to generate: the user's own, or random ones.

Each kind of random mask is a function that is given `hidden`, a bool tensor [F, H, W] that is true everywhere. It sets
the pixels that the model may see to false, in place.
"""

import math
from collections.abc import Callable, Mapping

import torch

from vidtune.errors import UserError, require_choice
from vidtune.types import Clip, Input

MASK = "mask"
# The `Adapter.inputs` of an inpainting model.
MASK_INPUTS = {MASK: Input("mask", "the part to generate, in white")}

# Draws a whole number between two bounds, both included.
RandInt = Callable[[int, int], int]
MaskKind = Callable[[torch.Tensor, RandInt], None]


class MaskMix:
    """A distribution over the kinds of mask.

    Args:
        weights: The relative frequency of each kind, or None for `DEFAULT_WEIGHTS`.
        kinds: The function that draws each kind, by name, or None for `KINDS`.
    """

    def __init__(self, weights: dict[str, float] | None, kinds: Mapping[str, MaskKind] | None = None) -> None:
        self.kinds = kinds or KINDS
        self.weights = DEFAULT_WEIGHTS if weights is None else weights
        for kind in self.weights:
            require_choice("model.options.masks", kind, self.kinds)
        values = self.weights.values()
        in_range = all(isinstance(value, int | float) and 0 <= value < math.inf for value in values)
        if not in_range or not any(values):
            raise UserError(f"model.options.masks={weights} needs weights of 0 or more, not all 0, as in {{start:1}}.")

    def draw(self, clip: Clip) -> torch.Tensor:
        """Return a mask, bool [1, 1, F, H, W], that is true where the model must generate.

        It is the clip's own if it has one, and otherwise random. The same variant of a clip always gets the same mask.
        """
        if MASK in clip.inputs:
            return clip.mask(MASK) >= 0.5  # The pipelines cut a soft mask here too.
        generator = clip.generator("mask")

        def randint(low: int, high: int) -> int:
            return int(torch.randint(low, max(low, high) + 1, (), generator=generator))

        kinds = list(self.kinds)
        weights = torch.tensor([float(self.weights.get(kind, 0)) for kind in kinds])
        chosen = kinds[int(torch.multinomial(weights, 1, generator=generator))]
        hidden = torch.ones(clip.bucket, dtype=torch.bool)
        self.kinds[chosen](hidden, randint)
        return hidden[None, None]


def _keep_nothing(hidden: torch.Tensor, randint: RandInt) -> None:
    """Leave every pixel hidden, which is plain text-to-video."""


def _keep_start(hidden: torch.Tensor, randint: RandInt) -> None:
    """Keep the first 1 to 4 frames."""
    kept = randint(1, min(4, len(hidden) - 1))
    hidden[:kept] = False


def _keep_ends(hidden: torch.Tensor, randint: RandInt) -> None:
    """Keep 1 to 4 frames at both ends."""
    kept = randint(1, min(4, (len(hidden) - 1) // 2))
    hidden[:kept] = False
    hidden[-kept:] = False


def _keep_outside_box(hidden: torch.Tensor, randint: RandInt) -> None:
    """Keep all but one rectangle."""
    _, height, width = hidden.shape
    box_height = randint(height // 4, height * 3 // 4)
    box_width = randint(width // 4, width * 3 // 4)
    top = randint(0, height - box_height)
    left = randint(0, width - box_width)
    hidden[:] = False
    hidden[:, top : top + box_height, left : left + box_width] = True


def _keep_inside_box(hidden: torch.Tensor, randint: RandInt) -> None:
    """Keep one rectangle, for outpainting."""
    _keep_outside_box(hidden, randint)
    hidden.logical_not_()


def _keep_spaced_frames(hidden: torch.Tensor, randint: RandInt) -> None:
    """Keep evenly spaced frames, for interpolation."""
    hidden[:: randint(2, 8)] = False


# The names that `model.options.masks` takes. Their order decides which mask a clip gets, so it must not change.
KINDS = {
    "all": _keep_nothing,
    "start": _keep_start,
    "ends": _keep_ends,
    "box": _keep_outside_box,
    "border": _keep_inside_box,
    "frames": _keep_spaced_frames,
}
# The first three weights match EasyAnimate's own training. The others approximate its remaining masks.
DEFAULT_WEIGHTS = {"all": 0.2, "start": 0.2, "ends": 0.2, "box": 0.2, "border": 0.1, "frames": 0.1}
