"""Which pixels of a clip an inpainting model has to generate."""

import math
from collections.abc import Callable

import torch

from vidtune.errors import UserError, require_choice
from vidtune.types import Clip

Pick = Callable[[int, int], int]


def _all(hidden: torch.Tensor, pick: Pick) -> None:
    """Plain text-to-video."""


def _start(hidden: torch.Tensor, pick: Pick) -> None:
    """Keeps the first 1 to 4 frames."""
    hidden[: pick(1, min(4, len(hidden) - 1))] = False


def _ends(hidden: torch.Tensor, pick: Pick) -> None:
    """Keeps 1 to 4 frames at both ends."""
    kept = pick(1, min(4, (len(hidden) - 1) // 2))
    hidden[:kept] = hidden[-kept:] = False


def _box(hidden: torch.Tensor, pick: Pick) -> None:
    """Keeps all but one rectangle."""
    sides = [pick(side // 4, side * 3 // 4) for side in hidden.shape[1:]]
    top, left = (pick(0, side - size) for side, size in zip(hidden.shape[1:], sides, strict=True))
    hidden[:] = False
    hidden[:, top : top + sides[0], left : left + sides[1]] = True


def _border(hidden: torch.Tensor, pick: Pick) -> None:
    """Keeps one rectangle, for outpainting."""
    _box(hidden, pick)
    hidden.logical_not_()


def _frames(hidden: torch.Tensor, pick: Pick) -> None:
    """Keeps evenly spaced frames, for interpolation."""
    hidden[:: pick(2, 8)] = False


KINDS = {"all": _all, "start": _start, "ends": _ends, "box": _box, "border": _border, "frames": _frames}
# The first three have their shares in EasyAnimate's own training; the others stand for the rest of its patterns.
DEFAULT_WEIGHTS = {"all": 0.2, "start": 0.2, "ends": 0.2, "box": 0.2, "border": 0.1, "frames": 0.1}


class MaskMix:
    def __init__(self, weights: dict[str, float] | None) -> None:
        self.weights = DEFAULT_WEIGHTS if weights is None else weights
        for kind in self.weights:
            require_choice("model.options.masks", kind, KINDS)
        values = self.weights.values()
        if not all(isinstance(value, int | float) and 0 <= value < math.inf for value in values) or not any(values):
            raise UserError(f"model.options.masks={weights} needs weights of 0 or more, not all 0, as in {{start:1}}.")

    def draw(self, clip: Clip) -> torch.Tensor:
        """bool [1, 1, F, H, W], true where the model must generate. The same for the same variant of a clip."""
        generator = clip.generator("mask")

        def pick(low: int, high: int) -> int:
            return int(torch.randint(low, max(low, high) + 1, (), generator=generator))

        odds = torch.tensor([float(self.weights.get(kind, 0)) for kind in KINDS])
        hidden = torch.ones(clip.bucket, dtype=torch.bool)
        list(KINDS.values())[int(torch.multinomial(odds, 1, generator=generator))](hidden, pick)
        return hidden[None, None]
