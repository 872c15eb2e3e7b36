"""Converts decoded frames to the RGB pictures that a viewer would see: upright, opaque, in SDR and at a given size."""

from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Self

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, Colorspace, ColorTrc, Interpolation, VideoReformatter

from vidtune.data.video.masks import mask_of_pixels
from vidtune.data.video.media import UnusableVideo

MAX_SIDE = 16384
MAX_PIXELS = 80_000_000  # 12K cinema frames fit.
MAX_ASPECT = 50
SIZE_LIMIT = f"the limit of {MAX_SIDE} pixels a side or {MAX_PIXELS // 10**6} megapixels"

# The kernel widens with the reduction, so it antialiases. Without full chroma, even widths come out 1.5 levels dark.
_FILTER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_UNTAGGED = 2  # FFmpeg's code for an unspecified colour matrix.

_HDR_TRANSFERS = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)  # PQ and HLG.
_WHITE_NITS = 203  # Where BT.2408 puts paper white.
_HLG_PEAK_NITS = 1000
_KNEE = 0.75  # Light up to this share of white is kept as it is; the rest of the range holds the highlights.
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)


@dataclass(frozen=True)
class DisplayGeometry:
    """The size at which a video is displayed, and how a stored frame is turned upright: transposed, then flipped."""

    width: int
    height: int
    transposed: bool
    flip_x: bool
    flip_y: bool

    @classmethod
    def from_frame(cls, frame: av.VideoFrame, pixel_aspect: Fraction | None) -> Self:
        """Read the geometry from a video's first frame. Raises `UnusableVideo` if its size is over the limits."""
        width = max(1, round(frame.width * (pixel_aspect or 1)))
        height = frame.height
        a, b, c, d = _display_matrix(frame)
        transposed = abs(b) > abs(a)
        if transposed:
            width, height = height, width
            flip_x, flip_y = c < 0, b < 0
        else:
            flip_x, flip_y = a < 0, d < 0
        check_shape(width, height)
        return cls(width, height, transposed, flip_x, flip_y)

    def cover(self, size: tuple[int, int]) -> tuple[int, int]:
        """Return the (height, width) to scale a stored frame to, so that once upright it just covers `size`."""
        scale = max(size[0] / self.height, size[1] / self.width)
        height, width = round(self.height * scale), round(self.width * scale)
        return (width, height) if self.transposed else (height, width)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """Return a view of a stored frame [height, width, 3] that is transposed and flipped for display."""
        if self.transposed:
            pixels = pixels.swapaxes(0, 1)
        if self.flip_y:
            pixels = pixels[::-1]
        if self.flip_x:
            pixels = pixels[:, ::-1]
        return pixels


def _display_matrix(frame: av.VideoFrame) -> tuple[int, int, int, int]:
    """Return (a, b, c, d) such that (x, y) is shown at (ax + cy, bx + dy). `frame.rotation` would miss mirroring."""
    data = frame.side_data.get("DISPLAYMATRIX")
    if data is None:
        return 1, 0, 0, 1
    a, b, _, c, d, *_ = np.frombuffer(bytes(data), np.int32).tolist()
    return a, b, c, d


class Renderer:
    """Converts the frames of one video to RGB at one (height, width). It must not be shared between threads.

    With `as_mask`, each frame is taken for a mask, and all three channels have its values. `lossy` says whether the
    video's codec changes them.
    """

    def __init__(
        self, geometry: DisplayGeometry, size: tuple[int, int], as_mask: bool = False, lossy: bool = True
    ) -> None:
        self._lossy = lossy
        self._as_mask = as_mask
        self._geometry = geometry
        self._size = size
        # There are two, because a reformatter rebuilds its filters whenever its task changes.
        self._scaler = VideoReformatter()
        self._unpacker = VideoReformatter()

    def render(self, frame: av.VideoFrame) -> np.ndarray:
        """Return a frame as uint8 RGB [height, width, 3], scaled to cover that size and cropped about its centre."""
        if self._as_mask:
            frame = self._mask_in(frame)
        is_hdr = frame.color_trc in _HDR_TRANSFERS
        opaque = self._over_black(frame) if has_alpha(frame) else frame
        # Planar RGB has the same pixels as packed, and the scaler makes it in half the time.
        scaled = _convert(self._scaler, opaque, "rgb48le" if is_hdr else "gbrp", self._geometry.cover(self._size))
        pixels = _centre_crop(self._geometry.upright(scaled), self._size)
        return _to_sdr(pixels, frame.color_trc, frame.color_primaries) if is_hdr else pixels

    def _mask_in(self, frame: av.VideoFrame) -> av.VideoFrame:
        rgba = _convert(self._unpacker, frame, "rgba", (frame.height, frame.width))
        mask = mask_of_pixels(rgba, self._lossy)
        return av.VideoFrame.from_ndarray(np.repeat(mask[..., None], 3, axis=2), format="rgb24")

    def _over_black(self, frame: av.VideoFrame) -> av.VideoFrame:
        """Composite a frame over black at full size, since scaling first would bleed hidden colour into the edges."""
        rgba = _convert(self._unpacker, frame, "rgba", (frame.height, frame.width))
        rgb = (rgba[..., :3].astype(np.uint16) * rgba[..., 3:] + 127) // 255
        return av.VideoFrame.from_ndarray(rgb.astype(np.uint8), format="rgb24")


def _convert(reformatter: VideoReformatter, frame: av.VideoFrame, layout: str, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    converted = reformatter.reformat(
        frame, width, height, layout, src_colorspace=_guess_matrix(frame), interpolation=_FILTER, threads=1
    )
    return converted.to_ndarray()


def has_alpha(frame: av.VideoFrame) -> bool:
    """Return whether a frame's pixel format can hold transparency."""
    return frame.format.has_palette or any(component.is_alpha for component in frame.format.components)


def _guess_matrix(frame: av.VideoFrame) -> Colorspace | None:
    """Return the colour matrix that a player assumes for an untagged frame, where FFmpeg would assume BT.601."""
    if frame.colorspace != _UNTAGGED or frame.format.is_rgb:
        return None
    if frame.color_trc in _HDR_TRANSFERS:
        return Colorspace.BT2020
    short, long = sorted((frame.width, frame.height))
    return Colorspace.ITU709 if long >= 1280 or short > 576 else None


def _centre_crop(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    height, width = size
    top, left = (pixels.shape[0] - height) // 2, (pixels.shape[1] - width) // 2
    return pixels[top : top + height, left : left + width]


# Tone mapping from HDR to SDR.


def _to_sdr(pixels: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Convert uint16 HDR RGB [..., 3] to uint8 BT.709 RGB. `transfer` and `primaries` are the frame's colour tags."""
    table = _pq_table() if transfer == ColorTrc.SMPTE2084 else _hlg_table()
    light = table[pixels]
    if primaries != ColorPrimaries.BT709:
        light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    return (255 * _roll_off(light) ** (1 / 2.4) + 0.5).astype(np.uint8)


def _roll_off(light: np.ndarray) -> np.ndarray:
    """Ease highlights into [0, 1], scaling a pixel's channels together so that its hue stays."""
    peak = np.maximum(np.maximum(light[..., 0], light[..., 1]), np.maximum(light[..., 2], _KNEE))
    excess = peak - _KNEE
    room = 1 - _KNEE
    return light * ((_KNEE + room * excess / (excess + room)) / peak)[..., None]


@cache
def _pq_table() -> np.ndarray:
    """Return the displayed light, relative to white, for each 16-bit PQ code."""
    power = np.linspace(0, 1, 2**16) ** (32 / 2523)
    nits = 10000 * (np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    return (nits / _WHITE_NITS).astype(np.float32)


@cache
def _hlg_table() -> np.ndarray:
    """Return the displayed light, relative to white, for each 16-bit HLG code.

    Like zimg, this applies the display gamma to each channel, where BT.2100 applies it to the luminance.
    """
    code = np.linspace(0, 1, 2**16)
    bright = (np.exp((code - 0.55991073) / 0.17883277) + 0.28466892) / 12
    nits = _HLG_PEAK_NITS * np.where(code <= 0.5, code**2 / 3, bright) ** 1.2
    return (nits / _WHITE_NITS).astype(np.float32)


# Limits on the size of a frame.


def check_size(width: int, height: int) -> None:
    """Raise `UnusableVideo` for frames so large that decoding them could exhaust memory."""
    if max(width, height) > MAX_SIDE or width * height > MAX_PIXELS:
        raise UnusableVideo(f"its frames are {width}x{height}, over {SIZE_LIMIT}")


def check_shape(width: int, height: int) -> None:
    """Raise `UnusableVideo` for frames that are too large, or so thin that covering a bucket would make them huge."""
    check_size(width, height)
    if max(width, height) > MAX_ASPECT * min(width, height):
        raise UnusableVideo(f"its frames are {width}x{height}, over the limit of {MAX_ASPECT}:1 in shape")
