"""Converts decoded frames to the RGB pictures that a viewer would see."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Self

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation, VideoReformatter

from vidtune.data.video.media import UnusableVideo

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
class DisplayGeometry:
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


TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)

_WHITE_NITS = 203  # Where BT.2408 puts paper white.
_HLG_PEAK_NITS = 1000
_KNEE = 0.75  # Light up to this share of white is kept as it is; the rest of the range holds the highlights.
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


def to_sdr(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Converts uint16 HDR RGB to uint8 RGB."""
    light = (_pq_table() if transfer == ColorTrc.SMPTE2084 else _hlg_table())[pixels]
    if primaries != ColorPrimaries.BT709:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    return (255 * _roll_off(light) ** (1 / 2.4) + 0.5).astype(np.uint8)


def _roll_off(light: np.ndarray) -> np.ndarray:
    """Eases highlights into [0, 1], scaling a pixel's channels together so that its hue stays."""
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    excess, room = peak - _KNEE, 1 - _KNEE
    return light * ((_KNEE + room * excess / (excess + room)) / peak)[..., None]


@cache
def _pq_table() -> np.ndarray:
    """Displayed light, relative to white, for each 16-bit code."""
    power = np.linspace(0, 1, 2**16) ** (32 / 2523)
    nits = 10000 * (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    return (nits / _WHITE_NITS).astype(np.float32)


@cache
def _hlg_table() -> np.ndarray:
    """The same for HLG. Like zimg, it applies the display gamma to each channel where BT.2100 uses luminance."""
    code = np.linspace(0, 1, 2**16)
    bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
    nits = _HLG_PEAK_NITS * np.where(code <= 0.5, code**2 / 3, bright) ** 1.2
    return (nits / _WHITE_NITS).astype(np.float32)


# The kernel widens with the reduction, so it antialiases. Without full chroma, even widths come out 1.5 levels dark.
_FILTER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_UNTAGGED = 2


class Renderer:
    """Renders one video's frames at one (height, width). Not to be shared between threads."""

    def __init__(self, geometry: DisplayGeometry, size: tuple[int, int]) -> None:
        self._geometry = geometry
        self._size = size
        # One each, because a reformatter rebuilds its filters whenever its task changes.
        self._scaler = VideoReformatter()
        self._unpacker = VideoReformatter()

    def render(self, frame: av.VideoFrame) -> np.ndarray:
        is_hdr = frame.color_trc in TRANSFERS
        opaque = self._over_black(frame) if _has_alpha(frame) else frame
        # Planar RGB has the same pixels as packed, and the scaler makes it in half the time.
        scaled = _convert(self._scaler, opaque, "rgb48le" if is_hdr else "gbrp", self._geometry.cover(self._size))
        pixels = centre_crop(self._geometry.upright(scaled), self._size)
        return to_sdr(pixels, frame.color_trc, frame.color_primaries) if is_hdr else pixels

    def _over_black(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Composites at full size, since scaling first would bleed hidden colour into the edges."""
        rgba = _convert(self._unpacker, frame, "rgba", (frame.height, frame.width))
        rgb = (rgba[..., :3].astype(np.uint16) * rgba[..., 3:] + 127) // 255
        return av.VideoFrame.from_ndarray(rgb.astype(np.uint8), format="rgb24")


def _convert(reformatter: VideoReformatter, frame: av.VideoFrame, layout: str, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    converted = reformatter.reformat(
        frame, width, height, layout, src_colorspace=_guess_matrix(frame), interpolation=_FILTER, threads=1
    )
    return converted.to_ndarray()


def _has_alpha(frame: av.VideoFrame) -> bool:
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def _guess_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """The colour matrix that a player assumes for an untagged frame, where FFmpeg would assume BT.601."""
    if frame.colorspace != _UNTAGGED or frame.format.is_rgb:
        return None
    if frame.color_trc in TRANSFERS:
        return Colorspace.BT2020
    short, long = sorted((frame.width, frame.height))
    return Colorspace.ITU709 if long >= 1280 or short > 576 else None
