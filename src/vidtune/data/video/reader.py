"""Measures a video, an image or a folder of frames, and reads clips from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from vidtune.data.video import images
from vidtune.data.video.decoding import decode_frames, index_video
from vidtune.data.video.media import Media, UnusableVideo
from vidtune.data.video.picture import Renderer


@dataclass(frozen=True)
class VideoInfo:
    """The size and length of a video as it is displayed, with pixel aspect ratio and rotation applied.

    The cache and encoded shards store these fields by name.

    Attributes:
        width: The width in pixels.
        height: The height in pixels.
        frames: The number of frames, which is 1 for a still image.
        duration: The seconds from the start of the first frame to the end of the last.
        timed: False for a folder of frames. That has no clock, so its duration and its times count frames.
    """

    width: int
    height: int
    frames: int
    duration: float
    timed: bool = True

    @property
    def fps(self) -> float:
        """The mean frame rate."""
        return self.frames / self.duration


def probe(path: Media) -> VideoInfo:
    """Measure a video from its packets and its first frame. Raises `UnusableVideo` if that fails."""
    if isinstance(path, Path) and path.is_dir():
        files = images.frame_files(path)
        width, height, _ = images.measure(files[0])
        return VideoInfo(width, height, len(files), len(files), timed=False)
    if images.is_image(path):
        width, height, ends = images.measure(path)
        return VideoInfo(width, height, len(ends), float(ends[-1]))
    geometry, timeline = index_video(path)
    return VideoInfo(geometry.width, geometry.height, len(timeline.starts), timeline.duration)


def read(path: Media, times: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Return the frame on display at each of `times`, as uint8 RGB [len(times), height, width, 3].

    `times` are ascending seconds from the first frame, or frame numbers for a folder of frames. The picture is scaled
    to cover `size`, which is (height, width), and cropped about its centre. Raises `UnusableVideo` unless every frame
    arrives whole.
    """
    seconds = np.asarray(times, np.float64)
    if not (np.diff(seconds, prepend=0) >= 0).all():
        raise ValueError("times must be ascending and not negative")
    if min(size) < 1:
        raise ValueError(f"size must be positive, not {size}")
    if isinstance(path, Path) and path.is_dir():
        return images.read_frames(path, seconds, size)
    if images.is_image(path):
        return images.read_image(path, seconds, size)
    return _read_video(path, seconds, size)


def _read_video(path: Media, seconds: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    geometry, timeline = index_video(path)
    numbers = timeline.frames_at(seconds)
    renderer = Renderer(geometry, size)
    clip = np.empty((len(numbers), *size, 3), np.uint8)
    try:
        for number, frame in decode_frames(path, timeline, np.unique(numbers).tolist()):
            clip[numbers == number] = renderer.render(frame)
    except av.FFmpegError as error:
        raise UnusableVideo(f"its frames cannot be converted to RGB ({error.strerror})") from error
    return clip
