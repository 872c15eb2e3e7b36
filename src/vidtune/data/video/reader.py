"""Measures a video and reads clips from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from vidtune.data.video.decoding import decode_frames
from vidtune.data.video.errors import UnusableVideo
from vidtune.data.video.picture import Renderer
from vidtune.data.video.survey import survey


@dataclass(frozen=True)
class VideoInfo:
    """A video as displayed, with pixel aspect and rotation applied."""

    width: int
    height: int
    frames: int
    duration: float  # Seconds from the start of the first frame to the end of the last.

    @property
    def fps(self) -> float:
        """The mean frame rate."""
        return self.frames / self.duration


def probe(path: Path) -> VideoInfo:
    """Measures a video from its packets and first frame. Raises `UnusableVideo` if that fails."""
    found = survey(path)
    return VideoInfo(found.geometry.width, found.geometry.height, len(found.timeline.starts), found.timeline.duration)


def read(path: Path, times: Sequence[float], size: tuple[int, int]) -> np.ndarray:
    """Returns the frame on display at each of `times`, as uint8 RGB [len(times), height, width, 3].

    `times` are ascending seconds from the first frame. The picture is scaled to cover `size`, which is
    (height, width), and cropped about its centre. Raises `UnusableVideo` unless every frame arrives whole.
    """
    seconds = np.asarray(times, np.float64)
    if not (np.diff(seconds, prepend=0) >= 0).all():
        raise ValueError("times must be ascending and not negative")
    if min(size) < 1:
        raise ValueError(f"size must be positive, not {size}")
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
