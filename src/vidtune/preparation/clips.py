"""Divides a scanned file into clips, and gives each its crop, its scores and its flags."""

import io
import math
import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import BinaryIO

import numpy as np
from PIL import Image

from vidtune.data.video import Crop, VideoInfo
from vidtune.data.video.cuts import CONTEXT_FRAMES, THUMBNAIL_SIDE, find_cuts
from vidtune.preparation.duplicates import perceptual_hash
from vidtune.preparation.pictures import BLACK_LEVEL, Measures
from vidtune.preparation.scan import Scan, preview_size

STRIP_FRAMES = 3
_BLOCK_FRAMES = 500
_SHORT_SECONDS = 1.0
_BLURRED_PIXELS = 5.0
_MUCH_ENLARGED = 2.0
# Motion is the change over this many seconds, so that it does not depend on the frame rate.
_MOTION_SECONDS = 0.25


@dataclass(frozen=True)
class Settings:
    """The settings that decide the clips and their flags. They are the same for all the files of a dataset.

    Attributes:
        clip_seconds: The shortest length of the equal parts into which a long shot is divided.
        size: The [height, width] of training, against which blur and enlarging are judged.
    """

    clip_seconds: float
    size: list[int]


@dataclass(frozen=True)
class Clip:
    """One shot, or one part of a long shot. Its fields are stored as JSON.

    Attributes:
        start: The second at which its first frame begins, or None for a still or a folder of frames, which stay whole.
        end: The second at which its last frame ends, or None likewise.
        crop: The fields of the `Crop` that removes its black bars, or None if it has none.
        scores: Its measurements by name.
        flags: A sentence on each thing that may be wrong with it, by the flag's name.
        perceptual_hash: What its near-duplicates are found by, or None if it is blank.
        strip: The offset and the length of its strip in the file of strips. A strip is a JPEG of a few of its frames.
    """

    start: float | None
    end: float | None
    crop: dict[str, int] | None
    scores: dict[str, float]
    flags: dict[str, str]
    perceptual_hash: str | None
    strip: list[int]


def find_clips(scan: Scan, settings: Settings, strips: BinaryIO) -> list[Clip]:
    """Return the clips of a file, which hold all its frames in order, and append their pictures to `strips`."""
    everything = range(scan.info.frames)
    parts = [everything]
    if _has_times(scan.info):
        shots = pairwise([0, *_cuts(scan), len(everything)])
        parts = [part for shot in shots for part in _divide(range(*shot), scan.boundaries, settings.clip_seconds)]
    scan.sample_each(parts)
    samples = scan.measures(everything).values()
    usual_crop, count = Counter(sample.within_bars for sample in samples).most_common(1)[0]
    if 2 * count < len(samples):
        usual_crop = None
    return [_describe(scan, part, usual_crop, settings, strips) for part in parts]


def encode_strip(pictures: Sequence[Image.Image]) -> bytes:
    """Put pictures of one size side by side, and return them as a JPEG."""
    file = io.BytesIO()
    Image.fromarray(np.hstack([np.asarray(picture) for picture in pictures])).save(file, "JPEG", quality=60)
    return file.getvalue()


def _has_times(info: VideoInfo) -> bool:
    return info.timed and info.frames > 1


def _cuts(scan: Scan) -> Iterator[int]:
    """Yield the first frame of each new shot. Only one block of thumbnails is in memory at a time."""
    count = scan.info.frames
    for start in range(0, count, _BLOCK_FRAMES):
        block = range(start, start + _BLOCK_FRAMES)
        context = range(max(0, block.start - CONTEXT_FRAMES), min(count, block.stop + CONTEXT_FRAMES))
        yield from (context[cut] for cut in find_cuts(scan.thumbnails(context)) if context[cut] in block)


def _divide(shot: range, boundaries: np.ndarray, clip_seconds: float) -> list[range]:
    """Divide a shot into as many equal parts as are at least `clip_seconds` long, to the nearest frame."""
    start, end = boundaries[shot.start], boundaries[shot.stop]
    count = min(len(shot), max(1, math.floor((end - start) / clip_seconds + 1e-6)))
    edges = np.searchsorted(boundaries, np.linspace(start, end, count + 1) - 1e-6)
    return [range(*part) for part in pairwise(np.unique(edges).tolist())]


def _describe(scan: Scan, frames: range, usual_crop: Crop | None, settings: Settings, strips: BinaryIO) -> Clip:
    info = scan.info
    samples = scan.measures(frames)
    crop = _choose_crop(samples.values(), usual_crop)
    picture = crop or Crop(0, 0, info.width, info.height)
    start, end = (float(scan.boundaries[number]) for number in (frames.start, frames.stop))
    # A folder of frames has no rate, so it is taken to have a usual one.
    fps = len(frames) / (end - start) if info.timed else 24
    gray = _cropped_thumbnails(scan, frames, picture)
    scores = {"brightness": float(gray.mean()) / 255}
    flags = {}

    black = float((gray.max(axis=(1, 2)) <= 2 * BLACK_LEVEL).mean())
    if black >= 0.5:
        flags["black"] = f"The picture is black in {black:.0%} of the clip."
    if len(frames) > 1:
        scores["motion"], frozen = _motion(gray, fps)
        if frozen >= 0.5 and "black" not in flags:
            flags["frozen"] = f"Nothing moves in {frozen:.0%} of the clip, so it would teach the model to stand still."
    if blurs := [sample.blur for sample in samples.values() if sample.blur]:
        blur = scores["blur"] = statistics.median(blurs)
        if blur >= _BLURRED_PIXELS and "black" not in flags:
            flags["blurred"] = f"Its sharpest edges are {blur:.1f} pixels wide, where sharp footage has less than 3."
    enlargement = scores["enlargement"] = math.sqrt(math.prod(settings.size) / (picture.width * picture.height))
    if enlargement >= _MUCH_ENLARGED:
        flags["enlarged"] = (
            f"It is {picture.height} pixels high and {picture.width} wide, so training at "
            f"{settings.size[0]}×{settings.size[1]} enlarges it {enlargement:.1f} times."
        )
    if _has_times(info) and end - start < _SHORT_SECONDS - 0.01:
        flags["short"] = f"It lasts {end - start:.2f} s. Training skips a clip that does not fill its shortest bucket."

    return Clip(
        # Readers take the nearest frame boundary, so four decimals are exact up to 10,000 frames a second.
        start=round(start, 4) if _has_times(info) else None,
        end=round(end, 4) if _has_times(info) else None,
        crop=crop._asdict() if crop else None,
        scores={name: round(value, 3) for name, value in scores.items()},
        flags=flags,
        perceptual_hash=None if "black" in flags else perceptual_hash(gray),
        strip=[strips.tell(), strips.write(_strip(scan, list(samples), picture))],
    )


def _choose_crop(samples: Collection[Measures], usual_crop: Crop | None) -> Crop | None:
    """Return the tightest crop that loses no picture. A dark clip, which shows no bars, gets those of its file."""
    seen = Counter(sample.within_bars for sample in samples if sample.within_bars)
    candidates = [*(crop for crop, _ in seen.most_common(1)), *([usual_crop] if usual_crop else [])]
    # A flash or a subtitle may light the bars in a few frames.
    fitting = [crop for crop in candidates if np.mean([sample.is_black_outside(crop) for sample in samples]) >= 0.75]
    return min(fitting, key=lambda crop: crop.width * crop.height, default=None)


def _cropped_thumbnails(scan: Scan, frames: range, picture: Crop) -> np.ndarray:
    """Return the brightness of the thumbnails' pixels that lie wholly within `picture`, as [frames, rows, columns]."""

    def within(first: int, length: int, whole: int) -> slice:
        return slice(math.ceil(first * THUMBNAIL_SIDE / whole), (first + length) * THUMBNAIL_SIDE // whole)

    rows = within(picture.y, picture.height, scan.info.height)
    columns = within(picture.x, picture.width, scan.info.width)
    return scan.thumbnails(frames)[:, rows, columns] @ np.array([0.299, 0.587, 0.114], np.float32)


def _motion(gray: np.ndarray, fps: float) -> tuple[float, float]:
    """Return the mean change of brightness as a share of white, and the share of the time in which nothing moves."""
    gap = min(len(gray) - 1, max(1, round(_MOTION_SECONDS * fps)))
    changes = np.abs(gray[gap:] - gray[:-gap]).reshape(len(gray) - gap, -1)
    # The largest change counts, so one small moving thing is enough. Grain changes all pixels alike, by a little.
    largest = changes.max(axis=1)
    noise = np.clip(6 * changes.mean(axis=1), 1.5, np.ptp(gray) / 20 + 1.5)
    return float(changes.mean()) / 255, float((largest < noise).mean())


def _strip(scan: Scan, numbers: list[int], picture: Crop) -> bytes:
    chosen = dict.fromkeys(np.linspace(0, len(numbers) - 1, STRIP_FRAMES).round().astype(int).tolist())
    previews = [scan.preview(numbers[index]) for index in chosen]
    across, down = previews[0].width, previews[0].height
    x, y, width, height = picture
    left, right = (edge * across / scan.info.width for edge in (x, x + width))
    top, bottom = (edge * down / scan.info.height for edge in (y, y + height))
    size = preview_size(height, width)[::-1]
    return encode_strip([preview.resize(size, box=(left, top, right, bottom)) for preview in previews])
