"""Warnings about clips that are usable, but that would train worse than their owner expects."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from vidtune.data.items import DatasetItem, ProbeResult
from vidtune.data.order import window_start
from vidtune.data.video.cuts import find_cuts

# Warn if the windows cover less than this share of the footage.
_LOW_COVERAGE = 0.5
# Warn of clips that are scaled up by at least this factor.
_MUCH_ENLARGED = 1.5
# Warn of clips with a last frame that are longer than their bucket by more than this factor.
_MUCH_LONGER = 1.1
# This many windows are enough to tell whether a dataset has cuts.
_MAX_WINDOWS_CHECKED = 2000


def clip_warnings(results: Sequence[ProbeResult], variants: int, reads_text: bool) -> Iterator[str]:
    """Yield a warning for each kind of problem that the usable clips among `results` have."""
    items = [result.item for result in results if result.item]
    videos = [item for item in items if item.bucket.frames > 1]
    covered, total = sum(frames_covered(item, variants) for item in videos), sum(item.frames for item in videos)
    if covered < _LOW_COVERAGE * total:
        worst = min(videos, key=lambda item: frames_covered(item, variants) / item.frames)
        least = frames_covered(worst, variants) / worst.frames
        yield (
            f"only {covered / total:.0%} of the footage ever trains, and {least:.0%} "
            f"of {worst.entry.name}, because a clip gives at most data.variants={variants} windows. "
            "`vidtune prepare` splits long videos into clips."
        )

    if enlarged := [result for result in results if enlargement(result) >= _MUCH_ENLARGED]:
        most = max(enlarged, key=enlargement)
        yield (
            f"{len(enlarged)} of {len(items)} clips are enlarged {_MUCH_ENLARGED:g} times or more, such as "
            f"{most.entry.name} ({enlargement(most):.1f} times), which teaches the model blur. Lower data.size, or "
            "review them with `vidtune prepare`."
        )

    if reads_text and (empty := [result for result in results if result.item and result.has_empty_caption]):
        yield (
            f"{len(empty)} of {len(items)} clips have an empty caption, such as {empty[0].entry.name}. "
            "`vidtune prepare --captioner` writes captions."
        )

    with_last_frame = (item for item in videos if "last_frame" in item.inputs)
    if longer := [item for item in with_last_frame if item.frames > _MUCH_LONGER * item.bucket.frames]:
        yield (
            f"{len(longer)} clips are longer than their bucket, such as {longer[0].entry.name}, so some windows end "
            "well before their last_frame. data.inputs.last_frame=null gives each window its own last frame."
        )


def count_inputs(results: Sequence[ProbeResult]) -> str | None:
    """Return a line on how many of the usable clips among `results` have each input, or None if none has any."""
    items = [result.item for result in results if result.item]
    counts = Counter(name for item in items for name in item.inputs)
    listed = ", ".join(f"{name} for {count}" for name, count in counts.items())
    return f"Inputs: {listed} of the {len(items)} clips read" if counts else None


@dataclass
class CutLog:
    """Looks for cuts in windows that have been decoded anyway, which costs far less than decoding or encoding them.

    Attributes:
        crosses: Whether each window that was checked crosses a cut, by its clip's name and its first frame.
    """

    crosses: dict[tuple[str, int], bool] = field(default_factory=dict)

    def check(self, item: DatasetItem, start: int, frames: np.ndarray) -> None:
        """Check the decoded window that begins at the clip's frame `start`. This may run on any thread."""
        window = (item.entry.name, start)
        if len(frames) > 1 and window not in self.crosses and len(self.crosses) < _MAX_WINDOWS_CHECKED:
            self.crosses[window] = bool(find_cuts(frames))

    def warning(self) -> str | None:
        """Return a warning if any window crosses a cut."""
        crossing = sorted(name for (name, _), crosses in self.crosses.items() if crosses)
        if not crossing:
            return None
        return (
            f"{len(crossing)} of the {len(self.crosses)} windows that were checked seem to cross a cut, such as one of "
            f"{crossing[0]}. That teaches the model to cut. `vidtune prepare` splits videos into their shots."
        )


def frames_covered(item: DatasetItem, variants: int) -> int:
    """Return how many of a clip's resampled frames lie in at least one of its windows."""
    return min(
        item.frames, item.bucket.frames * len({window_start(item, number, variants) for number in range(variants)})
    )


def enlargement(result: ProbeResult) -> float:
    """Return the factor by which a clip is scaled to cover its bucket, or 0 if it is not usable."""
    if not (result.item and result.info):
        return 0
    return max(result.item.bucket.height / result.info.height, result.item.bucket.width / result.info.width)
