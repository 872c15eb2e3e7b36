"""Finds the hard cuts in a run of frames.

A cut is a change between two frames that is large for the picture's contrast, and far larger than the changes around
it. Both tests are relative, so dark footage is judged like bright footage. Dissolves and fades change the picture no
faster than motion does, and are not found.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image

# Frames are compared as squares of this many pixels a side, in which grain and small movements average out.
THUMBNAIL_SIDE = 24
# A thumbnail averages this many pixels a side, which are picked from the frame. Scaling all of it would cost far more.
PICKED_SIDE = 4 * THUMBNAIL_SIDE
# Whether a frame begins a shot depends on no more than this many frames on either side of it.
CONTEXT_FRAMES = 24

_NEARBY = 13
_LONGEST_FLASH = 4
# This is added to the contrast, in levels out of 255, so that noise on a blank picture is no change.
_CONTRAST_FLOOR = 3
# On the scale of `_change`, where unrelated pictures differ by 1 or more.
_SMALLEST_CUT = 0.25
_UNRELATED = 0.8


def find_cuts(frames: np.ndarray) -> list[int]:
    """Return the index of the first frame of each new shot in uint8 RGB [frames, height, width, 3].

    A flash of up to four frames is no cut. Frames that were resampled to a low rate move further between one and the
    next, so a cut in fast motion may then be missed.
    """
    if len(frames) < 2:
        return []
    if frames.shape[1:3] != (THUMBNAIL_SIDE, THUMBNAIL_SIDE):
        frames = make_thumbnails([pick_pixels(frame) for frame in frames])
    pictures = frames.reshape(len(frames), -1).astype(np.float32)
    # steps[n] is the change from frame n to frame n + 1.
    steps = _change(pictures[:-1], pictures[1:])
    _bridge_flashes(pictures, steps)
    nearby = _sorted_nearby(steps)
    # The two largest steps may both be cuts. The median would not do here, since animation repeats its frames.
    stands_out = (steps >= _SMALLEST_CUT) & (steps >= 2.5 * nearby[:, -3])
    # This finds cuts that follow each other within a few frames.
    unrelated = (steps >= _UNRELATED) & (steps >= 3 * nearby[:, -5])
    # Motion builds up and dies down over several frames.
    beside = np.pad(steps, 1, mode="reflect")
    sudden = steps >= 2.5 * np.minimum(beside[:-2], beside[2:])
    # No change is much larger than that between unrelated pictures, so in fast motion a cut stands out less.
    amid_motion = (steps >= 1) & (steps >= 1.75 * nearby[:, -3])
    return (np.flatnonzero(sudden & (stands_out | unrelated) | amid_motion) + 1).tolist()


def pick_pixels(frame: np.ndarray) -> np.ndarray:
    """Return an even grid of the pixels of uint8 RGB [height, width, 3], as [PICKED_SIDE, PICKED_SIDE, 3]."""
    return np.asarray(Image.fromarray(frame).resize((PICKED_SIDE, PICKED_SIDE), Image.Resampling.NEAREST))


def make_thumbnails(picked: Sequence[np.ndarray]) -> np.ndarray:
    """Average each frame's picked pixels to a thumbnail, and return uint8 [frames, side, side, 3]."""
    # As one tall image, the frames cost a quarter of what they would one by one.
    column = Image.fromarray(np.concatenate(picked)).reduce(PICKED_SIDE // THUMBNAIL_SIDE)
    return np.asarray(column).reshape(len(picked), THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)


def _change(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Return the mean difference between flattened pictures, as a multiple of their contrast."""
    contrast = sum(np.abs(one - one.mean(axis=-1, keepdims=True)).mean(axis=-1) for one in (before, after)) / 2
    return np.abs(before - after).mean(axis=-1) / (contrast + _CONTRAST_FLOOR)


def _sorted_nearby(steps: np.ndarray) -> np.ndarray:
    """Return the steps that are nearest to each step, itself included, in ascending order, as [steps, _NEARBY]."""
    padded = np.pad(steps, (0, max(0, _NEARBY - len(steps))), mode="median")
    firsts = np.clip(np.arange(len(steps)) - _NEARBY // 2, 0, len(padded) - _NEARBY)
    return np.sort(sliding_window_view(padded, _NEARBY)[firsts], axis=1)


def _bridge_flashes(pictures: np.ndarray, steps: np.ndarray) -> None:
    """Replace the steps into and out of each flash by the change across it, which is large if the flash hides a cut.

    A flash makes the picture brighter nearly everywhere, and the brightness is back within a few frames.
    """
    brightness = pictures.mean(axis=1)
    usual = np.median(_sorted_nearby(steps), axis=1)
    after = 0
    for before in np.flatnonzero(steps >= _SMALLEST_CUT / 2).tolist():
        jump = brightness[before + 1] - brightness[before]
        if before < after or jump <= 0.8 * np.abs(pictures[before + 1] - pictures[before]).mean():
            continue
        remaining = (brightness[before + 2 : before + 2 + _LONGEST_FLASH] - brightness[before]) / jump
        if (back := np.flatnonzero(remaining < 0.2)).size:
            after = before + 2 + int(back[0])
            steps[before:after] = usual[before]
            motion = usual[before] * (after - before - 1)
            steps[after - 1] = max(usual[before], float(_change(pictures[before], pictures[after]) - motion))
