"""Writes clips as H.264 in MP4 files."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter

_BT709_MATRIX = 1  # FFmpeg's code for the BT.709 colour matrix.
_FILTER = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
# Some of x264's processor-specific shortcuts make its output vary; "cpu-independent" turns those off.
_ENCODER_OPTIONS = {"crf": "14", "preset": "medium", "x264-params": "cpu-independent=1"}


def write(path: Path, frames: np.ndarray, fps: float) -> None:
    """Write uint8 RGB [frames, height, width, 3] as a BT.709 MP4. Equal input gives equal bytes on one machine."""
    if frames.dtype != np.uint8 or frames.ndim != 4 or frames.shape[3] != 3 or not frames.size:
        raise ValueError(f"frames must be uint8 [frames, height, width, 3], not {frames.dtype} {list(frames.shape)}")
    if not 0 < fps < float("inf"):
        raise ValueError(f"fps must be positive, not {fps}")
    # The prefix keeps a name with a colon from being taken for a URL.
    with av.open(f"file:{path}", "w", format="mp4", container_options={"movflags": "+faststart"}) as container:
        stream = _add_stream(container, *frames.shape[1:3], fps=fps)
        reformatter = VideoReformatter()
        for number, pixels in enumerate(frames):
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"),
                format=stream.pix_fmt,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=_FILTER,
                threads=1,
            )
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def _add_stream(container: OutputContainer, height: int, width: int, *, fps: float) -> av.VideoStream:
    rate = Fraction(float(fps)).limit_denominator(1001)
    stream = container.add_stream("libx264", rate=rate, options=dict(_ENCODER_OPTIONS))
    encoder = stream.codec_context
    encoder.width, encoder.height = width, height
    # 4:2:0 plays everywhere, but cannot hold an odd size.
    encoder.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
    encoder.colorspace = _BT709_MATRIX
    encoder.color_range = ColorRange.MPEG
    encoder.color_primaries = ColorPrimaries.BT709
    encoder.color_trc = ColorTrc.BT709
    encoder.thread_count = 1  # The output depends on the number of threads.
    return stream
