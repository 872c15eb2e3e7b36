"""When each frame of a video is on display."""

from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise
from typing import Self

import numpy as np

from vidtune.data.video.errors import UnusableVideo
from vidtune.data.video.scan import Entry
from vidtune.data.video.source import Source

_MILLISECOND = 0.001
_COARSEST_ROUNDING = 0.01  # GIF's. A longer tick is a frame period, which is exact.


@dataclass(frozen=True)
class Timeline:
    """A video's frames in display order."""

    starts: np.ndarray  # Seconds from the first frame.
    duration: float
    rounding: float  # How much later than intended a start may be.
    stamps: np.ndarray | None  # The `pts` that identifies each frame, or None if frames must be counted instead.
    keyframes: tuple[Entry, ...]

    @classmethod
    def of(cls, source: Source, entries: list[Entry], first_pts: int | None) -> Self:
        """Builds the timeline of `entries`, whose first decodable frame has `first_pts`."""
        shown = [entry for entry in entries if entry.is_shown]
        rate = source.stream.guessed_rate or Fraction(25)
        stamps = _sorted_stamps(shown)
        if stamps is None:
            return cls(*_steady(len(shown), rate), stamps=None, keyframes=())
        tick = float(source.stream.time_base or 0)
        if first_pts is None or _is_scrambled(source, shown):
            return cls(*_timing(stamps, shown, tick, rate), stamps=None, keyframes=())
        # A stream cut at an open GOP starts with frames whose references are gone.
        stamps = stamps[stamps >= min(first_pts, stamps[-1])]
        keyframes = tuple(entry for entry in entries if entry.is_keyframe)
        return cls(*_timing(stamps, shown, tick, rate), stamps=stamps, keyframes=keyframes)

    def frames_at(self, times: np.ndarray) -> np.ndarray:
        """The number of the frame on display at each of the ascending `times`."""
        if times.size and times[-1] > self.duration + self.rounding:
            raise UnusableVideo(f"it lasts {self.duration:.3f} seconds, so it has no frame at {times[-1]:.3f}")
        return np.searchsorted(self.starts, times + self.rounding, side="right") - 1


def _sorted_stamps(shown: list[Entry]) -> np.ndarray | None:
    """The distinct timestamps, or None if some are missing, many repeat, or the clock jumps back."""
    stamps = [entry.pts for entry in shown if entry.pts is not None]
    clock = [entry.dts for entry in shown if entry.dts is not None]
    distinct = np.unique(stamps)
    if len(stamps) < len(shown) or len(distinct) < 0.9 * len(shown) or any(b < a for a, b in pairwise(clock)):
        return None
    return distinct


def _is_scrambled(source: Source, shown: list[Entry]) -> bool:
    """Whether the codec reorders frames while the timestamps only number the packets, as in AVI and its remuxes."""
    if not source.stream.codec_context.has_b_frames:
        return False
    return source.container.format.name == "avi" or all((a.pts or 0) <= (b.pts or 0) for a, b in pairwise(shown))


def _timing(stamps: np.ndarray, shown: list[Entry], tick: float, rate: Fraction) -> tuple[np.ndarray, float, float]:
    """Starts, duration and rounding. Timestamps that are a steady rate, rounded, are replaced by that rate."""
    starts = (stamps - stamps[0]) * tick
    last = max(shown, key=lambda entry: entry.pts or 0)
    duration = float(starts[-1] + (last.duration * tick if last.duration > 0 else 1 / rate))
    # Remuxing keeps Matroska's rounding to milliseconds under a finer tick.
    error = max(tick, _MILLISECOND) if tick <= _COARSEST_ROUNDING else _MILLISECOND
    grid = np.arange(len(starts) + 1) / float(rate)
    if np.abs(starts - grid[:-1]).max() <= error and abs(duration - grid[-1]) <= 2 * error:
        return _steady(len(starts), rate)
    return starts, duration, min(1.5 * error, duration / len(starts) / 3)


def _steady(count: int, rate: Fraction) -> tuple[np.ndarray, float, float]:
    return np.arange(count) / float(rate), float(count / rate), min(_MILLISECOND, float(1 / rate / 3))
