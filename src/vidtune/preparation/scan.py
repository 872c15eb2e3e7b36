"""Decodes a file once, and keeps a tiny thumbnail of every frame and the measures of some.

The pictures go to a scratch folder and not into memory, so a long video needs hardly more memory than a short one.
"""

import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Executor, wait
from itertools import islice, pairwise
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Interpolation, VideoReformatter
from PIL import Image

from vidtune.data import video
from vidtune.data.video.container import Timeline
from vidtune.data.video.cuts import PICKED_SIDE, THUMBNAIL_SIDE, make_thumbnails, pick_pixels
from vidtune.data.video.decoding import decode_frames, index_video
from vidtune.data.video.images import is_image
from vidtune.data.video.picture import DisplayGeometry, Renderer, has_alpha
from vidtune.preparation.pictures import Measures, measure

# One frame in this many is measured at full size. The cost of that is then a fixed share of the cost of decoding.
_SAMPLE_EVERY = 15
# A video is divided at keyframes into segments of at least this many frames, which threads decode side by side.
_SEGMENT_FRAMES = 500
_BATCH_FRAMES = 32
_THUMBNAIL_SHAPE = (THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3)
_THUMBNAIL_BYTES = math.prod(_THUMBNAIL_SHAPE)
PREVIEW_AREA = 192 * 108


class Scan:
    """The decoded contents of a video, a still image, an animated image or a folder of frames.

    Args:
        path: The file. `UnusableVideo` is raised if it cannot be opened.
        scratch: An empty folder for the pictures.
        training_area: The number of pixels in a frame that is trained on.

    Attributes:
        info: The file's displayed size and its length.
        boundaries: When each frame begins, followed by when the last ends.
    """

    def __init__(self, path: Path, scratch: Path, training_area: int) -> None:
        self.info = video.probe(path)
        self.boundaries = video.frame_boundaries(path)
        self._path = path
        self._index = None if path.is_dir() or is_image(path) else index_video(path)
        self._segments = _segments(self._index.timeline) if self._index else [range(self.info.frames)]
        self._scratch = scratch
        self._thumbnail_file = scratch / "thumbnails"
        self._thumbnail_file.touch()
        self._training_area = training_area
        self._measures: dict[int, Measures] = {}

    def run(self, pool: Executor, stop: threading.Event, advance: Callable[[float], None]) -> None:
        """Decode every frame on the threads of `pool`, or raise `UnusableVideo`.

        Setting `stop` ends the work with `CancelledError`. `advance` is given each share of the file as it is done.
        """
        futures = [pool.submit(self._scan_segment, segment, stop, advance) for segment in self._segments]
        try:
            for future in futures:
                future.result()
        finally:
            # The caller deletes the scratch folder next.
            wait([future for future in futures if not future.cancel()])

    def thumbnails(self, frames: range) -> np.ndarray:
        """Return the upright thumbnails of some frames, as uint8 RGB [frames, THUMBNAIL_SIDE, THUMBNAIL_SIDE, 3]."""
        count, offset = len(frames) * _THUMBNAIL_BYTES, frames.start * _THUMBNAIL_BYTES
        return np.fromfile(self._thumbnail_file, np.uint8, count, offset=offset).reshape(-1, *_THUMBNAIL_SHAPE)

    def sample_each(self, parts: Iterable[range]) -> None:
        """Measure the first frame of each of these parts that is too short to have had a frame measured by `run`."""
        missing = [part.start for part in parts if not self.measures(part)]
        for segment in self._segments:
            if numbers := [number for number in missing if number in segment]:
                deque(self._decode(numbers, sample_every=1), maxlen=0)

    def measures(self, frames: range) -> dict[int, Measures]:
        """Return the measures of the sampled ones among some frames, by their numbers."""
        return {number: self._measures[number] for number in frames if number in self._measures}

    def preview(self, number: int) -> Image.Image:
        """Return a small picture of a frame whose number `measures` has given."""
        with Image.open(self._scratch / f"{number}.jpg") as image:
            return image.convert("RGB")

    def _scan_segment(self, frames: range, stop: threading.Event, advance: Callable[[float], None]) -> None:
        with self._thumbnail_file.open("r+b") as file:
            file.seek(frames.start * _THUMBNAIL_BYTES)
            decoded = self._decode(frames, _SAMPLE_EVERY)
            while batch := list(islice(decoded, _BATCH_FRAMES)):
                if stop.is_set():
                    raise CancelledError
                file.write(make_thumbnails(batch).tobytes())
                advance(len(batch) / self.info.frames)

    def _decode(self, frames: Sequence[int], sample_every: int) -> Iterator[np.ndarray]:
        """Yield the picked pixels of each frame, and measure those whose numbers are multiples of `sample_every`."""
        if self._index is None:
            yield from self._decode_images(frames, sample_every)
            return
        converter = _Converter(self._index.geometry)
        for number, frame in decode_frames(self._path, self._index.timeline, frames):
            try:
                if number % sample_every == 0:
                    self._keep_sample(number, converter.gray(frame), Image.fromarray(converter.preview(frame)))
                yield converter.pick_pixels(frame)
            except av.FFmpegError as error:
                raise video.UnusableVideo(f"its frames cannot be converted to RGB ({error.strerror})") from error

    def _decode_images(self, frames: Sequence[int], sample_every: int) -> Iterator[np.ndarray]:
        size = (self.info.height, self.info.width)
        # Each read opens the file or lists the folder again, so it takes as many frames as fit in about 64 MiB.
        at_once = max(1, 2**26 // (3 * math.prod(size)))
        for first in range(0, len(frames), at_once):
            numbers = frames[first : first + at_once]
            pictures = video.read(self._path, self.boundaries[list(numbers)].tolist(), size)
            for number, pixels in zip(numbers, pictures, strict=True):
                if number % sample_every == 0:
                    image = Image.fromarray(pixels)
                    self._keep_sample(number, np.asarray(image.convert("L")), image.resize(preview_size(*size)[::-1]))
                yield pick_pixels(pixels)

    def _keep_sample(self, number: int, gray: np.ndarray, preview: Image.Image) -> None:
        self._measures[number] = measure(gray, self._training_area)
        preview.save(self._scratch / f"{number}.jpg", quality=90)


def preview_size(height: int, width: int) -> tuple[int, int]:
    """Return the (height, width) at which the review page shows a picture."""
    return scaled_to_area(height, width, PREVIEW_AREA)


def scaled_to_area(height: int, width: int, area: int) -> tuple[int, int]:
    """Return a (height, width) of the same shape that has about `area` pixels."""
    scale = math.sqrt(area / (height * width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def _segments(timeline: Timeline) -> list[range]:
    """Divide a video's frames at keyframes. A video in which one cannot seek stays whole."""
    count = len(timeline.starts)
    starts = [0]
    if timeline.stamps is not None:
        for number in np.searchsorted(timeline.stamps, [packet.pts or 0 for packet in timeline.keyframes]).tolist():
            if starts[-1] + _SEGMENT_FRAMES <= number < count:
                starts.append(number)
    return [range(start, stop) for start, stop in pairwise([*starts, count])]


class _Converter:
    """Turns one video's decoded frames into the upright pictures that a scan needs, each in the cheapest way."""

    def __init__(self, geometry: DisplayGeometry) -> None:
        self._geometry = geometry
        self._picker = VideoReformatter()
        self._to_gray = VideoReformatter()
        self._whole = Renderer(geometry, (geometry.height, geometry.width))
        self.preview = Renderer(geometry, preview_size(geometry.height, geometry.width)).render

    def pick_pixels(self, frame: av.VideoFrame) -> np.ndarray:
        """Return the pixels for the frame's thumbnail. HDR is not tone mapped, which finding cuts does not need."""
        layout = "rgba" if has_alpha(frame) else "rgb24"
        picked = self._picker.reformat(
            frame, PICKED_SIDE, PICKED_SIDE, layout, interpolation=Interpolation.POINT, threads=1
        ).to_ndarray()
        if layout == "rgba":
            picked = (picked[..., :3].astype(np.uint16) * picked[..., 3:] // 255).astype(np.uint8)
        return self._geometry.upright(picked)

    def gray(self, frame: av.VideoFrame) -> np.ndarray:
        """Return the frame's brightness at its displayed size, as uint8 [height, width] in which black is 0."""
        if has_alpha(frame):
            return np.asarray(Image.fromarray(self._whole.render(frame)).convert("L"))
        height, width = self._geometry.cover((self._geometry.height, self._geometry.width))
        gray = self._to_gray.reformat(frame, width, height, "gray", dst_color_range=ColorRange.JPEG, threads=1)
        return self._geometry.upright(gray.to_ndarray())
