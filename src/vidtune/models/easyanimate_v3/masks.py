"""The inpainting masks that EasyAnimate V3 was trained on. `models.masks` says how a kind of mask is written."""

import torch

from vidtune.models import masks
from vidtune.models.masks import MaskMix, RandInt
from vidtune.types import Clip

DEFAULT_WEIGHTS = {"all": 0.2, "start": 0.2, "ends": 0.2, "box": 0.2, "span": 0.2}
# The other kinds keep whole frames, and would leave nothing of a still image to generate.
_KINDS_FOR_STILLS = ("all", "box", "border")


class V3MaskMix(MaskMix):
    """A distribution over V3's kinds of mask. A still image gets only the kinds that hide some of it."""

    def __init__(self, weights: dict[str, float] | None) -> None:
        super().__init__(DEFAULT_WEIGHTS if weights is None else weights, KINDS)
        for_stills = {kind: self.weights[kind] for kind in _KINDS_FOR_STILLS if self.weights.get(kind)}
        self._stills = MaskMix(for_stills or {"all": 1}, KINDS)

    def draw(self, clip: Clip) -> torch.Tensor:
        """Draw a mask, bool [1, 1, F, H, W], that is true where the model must generate."""
        return self._stills.draw(clip) if clip.bucket.frames == 1 else super().draw(clip)


def _keep_outside_box(hidden: torch.Tensor, randint: RandInt) -> None:
    """Keep all but one rectangle. Its center may be anywhere, so the edge of the frame can cut it off."""
    box = []
    for side in hidden.shape[1:]:
        center = randint(0, side - 1)
        reach = randint(side // 4, side * 3 // 4) // 2
        box.append(slice(max(0, center - reach), center + reach))
    rows, columns = box
    hidden[:] = False
    hidden[:, rows, columns] = True


def _keep_outside_span(hidden: torch.Tensor, randint: RandInt) -> None:
    """Keep all but one rectangle, in a run of frames that starts in the clip's first half and ends in its second."""
    _keep_outside_box(hidden, randint)
    middle = len(hidden) // 2
    hidden[: randint(0, middle - 1)] = False
    hidden[randint(middle, len(hidden) - 1) :] = False


# The names that `model.options.masks` takes. Their order decides which mask a clip gets, so it must not change.
KINDS = masks.KINDS | {"box": _keep_outside_box, "span": _keep_outside_span}
