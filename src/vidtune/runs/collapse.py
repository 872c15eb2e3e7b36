"""Checks sample videos for collapse: black, blank, frozen or flickering videos, and a loss of diversity.

A video is at fault only if it is far worse than both the base model's video from the same seed and the run's real
clips, so that a run on dark or slow footage raises no alarm. The checks need no model, and neither torch nor NumPy, so
the report can also run them on the samples of a run that recorded no result. docs/evaluate.md gives the method.
"""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

from PIL import Image, ImageChops, ImageStat

from vidtune.errors import UserError
from vidtune.runs.records import SampleIndex

# The height and width at which videos are measured, which is small enough to hide grain and compression noise.
THUMBNAIL_SIZE = (32, 32)

# A video is at fault if its contrast or its motion is under this share of the references', or if its flicker is over
# this multiple of theirs.
_MIN_CONTRAST = 0.25
_MIN_MOTION = 0.15
_MAX_FLICKER = 3.0
# These are in pixel values from 0 to 1. Less motion or flicker than this cannot be seen, so its ratios mean nothing.
_VISIBLE_MOTION = 0.002
_VISIBLE_FLICKER = 0.02
_BLACK_LEVEL = 0.15
# Fast but smooth change measures as some flicker too, though as less than this share of its motion. Noise gives 0.87.
_SMOOTH_FLICKER = 0.6
# A set of videos has collapsed if this share of them is at fault, or if it has under this share of the references'
# diversity.
_COLLAPSED_SHARE = 0.5
_MIN_DIVERSITY = 0.25

# The word for each fault of a single video, by the name of its share in metrics.jsonl.
_FAULTS = {"black": "black", "blank": "blank", "frozen": "frozen", "flicker": "flickering"}
_PREFIX = "samples/"
# What the checks log. Users' own metrics have the same prefix.
CHECK_METRICS = tuple(_PREFIX + name for name in (*_FAULTS, "diversity", "collapsed"))


@dataclass(frozen=True)
class VideoStats:
    """What the checks measure of one video, in pixel values from 0 to 1.

    Attributes:
        brightness: The mean pixel value.
        contrast: The standard deviation of the pixels in a frame.
        motion: The median change from one frame to the next, or None for a still image.
        flicker: The mean distance of a frame from the average of its neighbors, or None with under three frames.
        keyframes: Thumbnails of the first, the middle and the last frame, by which videos are compared.
    """

    brightness: float
    contrast: float
    motion: float | None
    flicker: float | None
    keyframes: tuple[Image.Image, ...]

    @classmethod
    def of_frames(cls, pictures: Iterable[Image.Image]) -> Self:
        """Measure a video from its RGB frames."""
        frames = [picture.resize(THUMBNAIL_SIZE, Image.Resampling.BOX) for picture in pictures]
        stats = [ImageStat.Stat(frame) for frame in frames]
        changes = [_distance(*pair) for pair in itertools.pairwise(frames)]
        triples = zip(frames, frames[1:], frames[2:], strict=False)
        jumps = [_distance(frame, Image.blend(before, after, 0.5)) for before, frame, after in triples]
        return cls(
            brightness=fmean(fmean(stat.mean) for stat in stats) / 255,
            contrast=fmean(fmean(stat.stddev) for stat in stats) / 255,
            # The median ignores a single jump, such as the one from a given first frame to a frozen picture.
            motion=median(changes) if changes else None,
            flicker=fmean(jumps) if jumps else None,
            keyframes=(frames[0], frames[len(frames) // 2], frames[-1]),
        )

    @classmethod
    def of_file(cls, path: Path) -> Self:
        """Measure a sample's MP4 file. Raises UserError if it cannot be read."""
        # The command line imports this module, and help and config errors should not wait for PyAV to load.
        import av

        try:
            # Naming the format keeps a playlist in someone else's run folder from being followed.
            with av.open(f"file:{path}", format="mp4") as container:
                return cls.of_frames(frame.to_image() for frame in container.decode(video=0))
        except (av.FFmpegError, ValueError, IndexError) as error:
            raise UserError(f"{path} cannot be read as a video.") from error


@dataclass(frozen=True)
class Collapse:
    """The result of the checks on one set of samples.

    Attributes:
        shares: The share of the videos that are `black`, `blank` or `frozen`, or that `flicker`. A video counts only
            towards the first of these that applies.
        diversity: How much the videos differ from each other, as a multiple of the same figure for the base model or
            for the real clips, whichever is lower. It is None if there is only one video.
        finite: False if some videos could not be made at all, because their pixels were not finite.
    """

    shares: dict[str, float]
    diversity: float | None
    finite: bool = True

    @property
    def fault(self) -> str | None:
        """Words that complete "the samples are", such as "black", or None if the samples have not collapsed."""
        if not self.finite:
            return "not finite"
        if sum(self.shares.values()) >= _COLLAPSED_SHARE:
            return " or ".join(word for name, word in _FAULTS.items() if self.shares.get(name))
        if self.diversity is not None and self.diversity < _MIN_DIVERSITY:
            return "all alike"
        return None

    def metrics(self) -> dict[str, float]:
        """Return the values for a validation's line of metrics.jsonl."""
        values = {**self.shares, "diversity": self.diversity, "collapsed": int(self.fault is not None)}
        return {_PREFIX + name: value for name, value in values.items() if value is not None}

    @classmethod
    def from_metrics(cls, line: Mapping[str, Any]) -> Self | None:
        """Return the result in a line of metrics.jsonl, or None if the line has none."""
        if f"{_PREFIX}collapsed" not in line:
            return None
        return cls({name: line.get(_PREFIX + name) or 0.0 for name in _FAULTS}, line.get(f"{_PREFIX}diversity"))


def check_samples(samples: SampleIndex, base: SampleIndex | None, clips: Sequence[VideoStats] = ()) -> Collapse:
    """Check a folder of samples, against the base model's samples and against real clips of the run.

    Raises:
        UserError: If a video cannot be read.
    """
    videos = [VideoStats.of_file(samples.folder / record.file) for record in samples.videos]
    # A resumed run may have other prompts or seeds than it had at step 0.
    paths = [base.folder / record.file if base and record in base.videos else None for record in samples.videos]
    return check_videos(videos, [VideoStats.of_file(path) if path else None for path in paths], clips)


def check_videos(
    videos: Sequence[VideoStats], base: Sequence[VideoStats | None], clips: Sequence[VideoStats] = ()
) -> Collapse:
    """Check one or more videos. `base` has the base model's video for each, or None where there is none."""
    faults = Counter(_fault_of(video, before, clips) for video, before in zip(videos, base, strict=True))
    shares = {name: faults[name] / len(videos) for name in _FAULTS}

    # Real clips are no measure by themselves, because the samples may all have one prompt or one first frame.
    paired = [before for before in base if before]
    if len(videos) < 2 or len(paired) < len(videos):
        return Collapse(shares, None)
    expected = min(_diversity(group) for group in (paired, clips) if len(group) > 1)
    return Collapse(shares, _diversity(videos) / expected if expected else None)


def _fault_of(video: VideoStats, base: VideoStats | None, clips: Sequence[VideoStats]) -> str | None:
    def references(measure: str) -> list[float]:
        """Return the base model's value and the real clips' median, or those of the two that are known."""
        groups = ([base] if base else [], clips)
        known = [[value for stats in group if (value := getattr(stats, measure)) is not None] for group in groups]
        return [median(values) for values in known if values]

    if video.contrast < _MIN_CONTRAST * min(references("contrast"), default=0):
        return "black" if video.brightness < _BLACK_LEVEL else "blank"
    motion = min(references("motion"), default=0)
    if video.motion is not None and motion > _VISIBLE_MOTION and video.motion < _MIN_MOTION * motion:
        return "frozen"
    flicker = max(references("flicker"), default=1)
    if (video.flicker or 0) > max(_MAX_FLICKER * flicker, _VISIBLE_FLICKER, _SMOOTH_FLICKER * (video.motion or 0)):
        return "flicker"
    return None


def _diversity(videos: Sequence[VideoStats]) -> float:
    """Return the mean distance between two videos. Each is compared with the next few, which bounds the work."""
    pairs = [(first, second) for index, first in enumerate(videos) for second in videos[index + 1 : index + 9]]
    return fmean(fmean(map(_distance, first.keyframes, second.keyframes)) for first, second in pairs)


def _distance(first: Image.Image, second: Image.Image) -> float:
    return fmean(ImageStat.Stat(ImageChops.difference(first, second)).mean) / 255
