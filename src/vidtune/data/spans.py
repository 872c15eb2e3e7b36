"""Finds the frames of a file that a dataset's range of times or frame numbers stands for."""

from typing import NamedTuple

import numpy as np

from vidtune.data.sources.entry import Span
from vidtune.data.video import UnusableVideo

# Datasets round their times, often to whole seconds, so a range may end this many seconds after its file does.
_OVERRUN_SECONDS = 1.0
# A file that was cut to its range can be longer or shorter than that by this many seconds, or by this share.
_CUT_ERROR_SECONDS = 0.5
_CUT_ERROR_SHARE = 0.1


class Excerpt(NamedTuple):
    """A run of whole frames of a file. Its times count from the file's first frame. The memo stores it as a list.

    Attributes:
        start: When its first frame begins.
        last: When its last frame begins. No later time may be read, since that could show the next shot.
        end: When its last frame ends.
        frames: The number of its frames.
    """

    start: float
    last: float
    end: float
    frames: int


def locate(span: Span, boundaries: np.ndarray) -> Excerpt | None:
    """Return the frames that `span` means, or None if it means the whole file.

    Args:
        span: The range, as the dataset gives it.
        boundaries: The second at which each frame of the file begins, followed by the one at which the last ends.

    Raises:
        UnusableVideo: If the range is empty, does not fit the file, or could be in either unit.
    """
    count, duration = len(boundaries) - 1, float(boundaries[-1])
    if count == 1:
        raise UnusableVideo(f"it is a still, and so has no range {_as_text(span)}")
    if span.start < 0 or (span.end is not None and span.end <= span.start):
        raise UnusableVideo(f"its range {_as_text(span)} is empty or starts before 0")
    fps = count / duration
    in_frames = (span.unit or _unit_that_fits(span, duration, fps)) == "frames"
    per_second = fps if in_frames else 1.0
    start = span.start / per_second
    end = duration if span.end is None else span.end / per_second

    if end > duration + 0.5 / fps:
        if abs(end - start - duration) <= max(_CUT_ERROR_SECONDS, _CUT_ERROR_SHARE * duration):
            return None  # The range is that of a longer video, from which this file was cut.
        if end > duration + _OVERRUN_SECONDS:
            raise _outside(span, count, duration)
    if in_frames:
        first, stop = round(span.start), count if span.end is None else min(count, round(span.end))
    else:
        first, stop = (int(np.abs(boundaries - seconds).argmin()) for seconds in (start, end))
    if first >= count:
        raise _outside(span, count, duration)
    if first >= stop:
        raise UnusableVideo(f"its range {_as_text(span)} is shorter than one frame")
    if stop - first == count:
        return None
    return Excerpt(float(boundaries[first]), float(boundaries[stop - 1]), float(boundaries[stop]), stop - first)


def _unit_that_fits(span: Span, duration: float, fps: float) -> str:
    """Return the unit of a range whose dataset names none, if only one makes sense for this file."""
    end = span.start if span.end is None else span.end
    if span.start % 1 or end % 1:
        return "seconds"
    length = end - span.start
    fits_as_seconds = end <= duration + _OVERRUN_SECONDS or abs(length - duration) <= _CUT_ERROR_SECONDS
    if not fits_as_seconds:
        return "frames"
    if end == 0 or 0 < length < fps:  # Nobody lists a clip of less than a second.
        return "seconds"
    raise UnusableVideo(f"its range {_as_text(span)} could be in seconds or in frames. Set data.range_unit")


def _outside(span: Span, frames: int, duration: float) -> UnusableVideo:
    return UnusableVideo(
        f"its range {_as_text(span)} lies beyond its {duration:.2f} s ({frames} frames). "
        "If the files are already cut, set data.range_unit=ignore"
    )


def _as_text(span: Span) -> str:
    end = "the end" if span.end is None else f"{span.end:g}"
    return f"from {span.start:g} to {end}" + (f" {span.unit}" if span.unit and span.end is not None else "")
