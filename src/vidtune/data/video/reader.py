"""Measures a video, an image or a folder of frames, and reads clips from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np

from vidtune.data.video import images
from vidtune.data.video.container import is_lossy
from vidtune.data.video.decoding import decode_frames, index_video
from vidtune.data.video.media import Crop, Media, UnusableVideo
from vidtune.data.video.picture import Renderer, check_size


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
    def size(self) -> tuple[int, int]:
        """The width and the height."""
        return self.width, self.height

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


def frame_boundaries(path: Media) -> np.ndarray:
    """Return the time at which each frame begins and then the time at which the last ends, as `read` counts time."""
    if isinstance(path, Path) and path.is_dir():
        return np.arange(len(images.frame_files(path)) + 1, dtype=np.float64)
    if images.is_image(path):
        return np.append(0.0, images.measure(path)[2])
    timeline = index_video(path).timeline
    return np.append(timeline.starts, timeline.duration)


def frame_numbers(path: Media, times: Sequence[float]) -> np.ndarray:
    """Return the number, counted from 0, of the frame that `read` returns for each of `times`."""
    seconds = np.asarray(times, np.float64)
    if isinstance(path, Path) and path.is_dir():
        return images.files_at(seconds)
    if images.is_image(path):
        return images.frames_at(images.measure(path)[2], seconds)
    return index_video(path).timeline.frames_at(seconds)


def read(
    path: Media,
    times: Sequence[float],
    size: tuple[int, int],
    crop: Crop | None = None,
    crop_reference: tuple[int, int] | None = None,
    as_mask: bool = False,
) -> np.ndarray:
    """Return the frame on display at each of `times`, as uint8 RGB [len(times), height, width, 3].

    `times` are ascending seconds from the first frame, or frame numbers for a folder of frames. The picture, or its
    part `crop`, is scaled to cover `size`, which is (height, width), and cropped about its centre. Raises
    `UnusableVideo` unless every frame arrives whole.

    `crop_reference` is the width and height of the picture in which `crop` was measured, if that is not this one. With
    `as_mask` the pictures are taken for masks, and all three channels have their values.
    """
    seconds = np.asarray(times, np.float64)
    if not (np.diff(seconds, prepend=0) >= 0).all():
        raise ValueError("times must be ascending and not negative")
    if min(size) < 1:
        raise ValueError(f"size must be positive, not {size}")
    whole, top, left = _place_crop(crop_reference or probe(path).size, crop, size) if crop else (size, 0, 0)
    rows, columns = slice(top, top + size[0]), slice(left, left + size[1])
    if isinstance(path, Path) and path.is_dir():
        return np.ascontiguousarray(images.read_frames(path, seconds, whole, as_mask)[:, rows, columns])
    if images.is_image(path):
        return np.ascontiguousarray(images.read_image(path, seconds, whole, as_mask)[:, rows, columns])

    geometry, timeline = index_video(path)
    numbers = timeline.frames_at(seconds)
    renderer = Renderer(geometry, whole, as_mask, lossy=as_mask and is_lossy(path))
    clip = np.empty((len(numbers), *size, 3), np.uint8)
    try:
        for number, frame in decode_frames(path, timeline, np.unique(numbers).tolist()):
            clip[numbers == number] = renderer.render(frame)[rows, columns]
    except av.FFmpegError as error:
        raise UnusableVideo(f"its frames cannot be converted to RGB ({error.strerror})") from error
    return clip


def _place_crop(picture: tuple[int, int], crop: Crop, size: tuple[int, int]) -> tuple[tuple[int, int], int, int]:
    """Return the size to scale the whole picture to so that `crop` covers `size`, and the clip's top and left in it."""
    height, width = size
    picture_width, picture_height = picture
    # The scaling filter reaches past the crop, where it would pick up the black bars that were cut off.
    scale = max((height + 2) / crop.height, (width + 2) / crop.width)
    whole = (math.ceil(picture_height * scale), math.ceil(picture_width * scale))
    check_size(whole[1], whole[0])
    top = round((crop.y + crop.height / 2) * whole[0] / picture_height - height / 2)
    left = round((crop.x + crop.width / 2) * whole[1] / picture_width - width / 2)
    return whole, top, left
