"""Converts decoded frames to the RGB pictures that a viewer would see."""

import av
import numpy as np
from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

from vidtune.data.video import hdr
from vidtune.data.video.geometry import Geometry, centre_crop

# The kernel widens with the reduction, so it antialiases. Without full chroma, even widths come out 1.5 levels dark.
_FILTER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_UNTAGGED = 2


class Renderer:
    """Renders one video's frames at one (height, width). Not to be shared between threads."""

    def __init__(self, geometry: Geometry, size: tuple[int, int]) -> None:
        self._geometry = geometry
        self._size = size
        # One each, because a reformatter rebuilds its filters whenever its task changes.
        self._scaler = VideoReformatter()
        self._unpacker = VideoReformatter()

    def render(self, frame: av.VideoFrame) -> np.ndarray:
        is_hdr = frame.color_trc in hdr.TRANSFERS
        opaque = self._over_black(frame) if _has_alpha(frame) else frame
        # Planar RGB has the same pixels as packed, and the scaler makes it in half the time.
        scaled = _convert(self._scaler, opaque, "rgb48le" if is_hdr else "gbrp", self._geometry.cover(self._size))
        pixels = centre_crop(self._geometry.upright(scaled), self._size)
        return hdr.to_sdr(pixels, frame.color_trc, frame.color_primaries) if is_hdr else pixels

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
    if frame.color_trc in hdr.TRANSFERS:
        return Colorspace.BT2020
    short, long = sorted((frame.width, frame.height))
    return Colorspace.ITU709 if long >= 1280 or short > 576 else None
