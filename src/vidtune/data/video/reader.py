"""Measures a video and reads clips from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from vidtune.data.video import images
from vidtune.data.video.decoding import decode_frames, survey
from vidtune.data.video.media import Media, UnusableVideo
from vidtune.data.video.picture import Renderer


@dataclass(frozen=True)
class VideoInfo:
    """A video as displayed, with pixel aspect and rotation applied."""

    width: int
    height: int
    frames: int
    duration: float  # Seconds from the start of the first frame to the end of the last.
    # A folder of frames has no clock, so its times count frames.
    timed: bool = True

    @property
    def fps(self) -> float:
        """The mean frame rate."""
        return self.frames / self.duration


def probe(path: Media) -> VideoInfo:
    """Measures a video from its packets and first frame. Raises `UnusableVideo` if that fails."""
    if isinstance(path, Path) and path.is_dir():
        files = images.frame_files(path)
        width, height, _ = images.measure(files[0])
        return VideoInfo(width, height, len(files), len(files), timed=False)
    if images.is_image(path):
        width, height, ends = images.measure(path)
        return VideoInfo(width, height, len(ends), float(ends[-1]))
    found = survey(path)
    return VideoInfo(found.geometry.width, found.geometry.height, len(found.timeline.starts), found.timeline.duration)


def read(path: Media, times: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Returns the frame on display at each of `times`, as uint8 RGB [len(times), height, width, 3].

    `times` are ascending seconds from the first frame. The picture is scaled to cover `size`, which is
    (height, width), and cropped about its centre. Raises `UnusableVideo` unless every frame arrives whole.
    """
    seconds = np.asarray(times, np.float64)
    if not (np.diff(seconds, prepend=0) >= 0).all():
        raise ValueError("times must be ascending and not negative")
    if min(size) < 1:
        raise ValueError(f"size must be positive, not {size}")
    if isinstance(path, Path) and path.is_dir():
        return images.read_frames(path, seconds, size)
    return (images.read_image if images.is_image(path) else _read_video)(path, seconds, size)


def _read_video(path: Media, seconds: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    found = survey(path)
    numbers = found.timeline.frames_at(seconds)
    renderer = Renderer(found.geometry, size)
    clip = np.empty((len(numbers), *size, 3), np.uint8)
    try:
        for number, frame in decode_frames(path, found.timeline, np.unique(numbers).tolist()):
            clip[numbers == number] = renderer.render(frame)
    except av.FFmpegError as error:
        raise UnusableVideo(f"its frames cannot be converted to RGB ({error.strerror})") from error
    return clip
