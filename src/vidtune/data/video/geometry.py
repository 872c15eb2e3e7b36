"""How a stored frame is stretched, turned and cropped for display."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import av
import numpy as np

from vidtune.data.video.errors import UnusableVideo

MAX_SIDE = 16384
MAX_PIXELS = 80_000_000  # 12K cinema frames fit.
MAX_ASPECT = 50
SIZE_LIMIT = f"the limit of {MAX_SIDE} pixels a side or {MAX_PIXELS // 10**6} megapixels"


def check_size(width: int, height: int) -> None:
    """Refuses frames so large that decoding them could exhaust memory."""
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise UnusableVideo(f"its frames are {width}x{height}, over {SIZE_LIMIT}")


def check_shape(width: int, height: int) -> None:
    check_size(width, height)
    if max(width, height) > MAX_ASPECT * min(width, height):  # Scaling a sliver to cover makes it huge.
        raise UnusableVideo(f"its frames are {width}x{height}, over the limit of {MAX_ASPECT}:1 in shape")


@dataclass(frozen=True)
class Geometry:
    """The displayed size, and the steps from a stored frame to it: transpose first, then flip."""

    width: int
    height: int
    transposed: bool
    flip_x: bool
    flip_y: bool

    @classmethod
    def of(cls, frame: av.VideoFrame, pixel_aspect: Fraction | None) -> Self:
        width, height = max(1, round(frame.width * (pixel_aspect or 1))), frame.height
        a, b, c, d = _display_matrix(frame)
        transposed = abs(b) > abs(a)
        if transposed:
            width, height, a, d = height, width, c, b
        check_shape(width, height)
        return cls(width, height, transposed, flip_x=a < 0, flip_y=d < 0)

    def cover(self, size: tuple[int, int]) -> tuple[int, int]:
        """The (height, width) to scale a stored frame to, so that once upright it just covers `size`."""
        scale = max(size[0] / self.height, size[1] / self.width)
        height, width = round(self.height * scale), round(self.width * scale)
        return (width, height) if self.transposed else (height, width)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        if self.transposed:
            pixels = pixels.swapaxes(0, 1)
        return pixels[:: -1 if self.flip_y else 1, :: -1 if self.flip_x else 1]


def centre_crop(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
    return pixels[top : top + height, left : left + width]


def _display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """(a, b, c, d) such that (x, y) is shown at (ax + cy, bx + dy). `frame.rotation` cannot tell a mirror."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return 1, 0, 0, 1
    a, b, _, c, d, *_ = np.frombuffer(bytes(data), np.int32).tolist()
    return a, b, c, d
