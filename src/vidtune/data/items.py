"""Names and counts the clips that are skipped, and stops a run that would lose too many."""

import dataclasses
import math
import re
import threading
from collections.abc import Mapping
from dataclasses import dataclass, field

from vidtune.config.schema import DataConfig
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Memo, stable_hash
from vidtune.data.sources import DatasetEntry
from vidtune.data.video import Media
from vidtune.errors import UserError
from vidtune.types import Bucket
from vidtune.utils import console, randomness

MAX_CAPTION = 20_000
_PROBE_VERSION = 2


@dataclass(frozen=True)
class DatasetItem:
    """A usable clip."""

    entry: DatasetEntry
    digest: str
    bucket: Bucket
    fps: float
    # How many frames it has when read at `fps`.
    frames: int
    # From one of those frames to the next on the source's clock, which counts seconds or a folder's files.
    interval: float
    # Its cache entries by key, if it came from a pre-encoded shard.
    encoded: Mapping[str, bytes] | None = field(default=None, repr=False)

    def times(self, start: int, frames: int | None = None) -> list[float]:
        """Of a window, or of that many frames."""
        return [(start + frame) * self.interval for frame in range(frames or self.bucket.frames)]


@dataclass(frozen=True)
class ProbeResult:
    entry: DatasetEntry
    info: video.VideoInfo | None = None
    item: DatasetItem | None = None
    # Why there is no item.
    reason: str | None = None


@dataclass(frozen=True)
class Prober:
    """Safe on any thread."""

    config: DataConfig
    buckets: Buckets
    memo: Memo

    def inspect(self, entry: DatasetEntry) -> ProbeResult:
        if (longest := max(map(len, entry.captions), default=0)) > MAX_CAPTION:
            reason = f"its caption has {longest} characters, over the limit of {MAX_CAPTION}"
            return ProbeResult(dataclasses.replace(entry, captions=()), reason=reason)
        entry = self._triggered(entry)
        if entry.problem:
            return ProbeResult(entry, reason=entry.problem)
        try:
            digest = self.memo.digest(entry.path)
            key = stable_hash("probe", _PROBE_VERSION, digest)
            info = video.VideoInfo(**self.memo.recall(key, lambda: dataclasses.asdict(video.probe(entry.path))))
        except video.UnusableVideo as error:
            return ProbeResult(entry, reason=str(error))
        except OSError as error:
            if not str(error.filename).startswith(str(entry.path)):
                raise
            return ProbeResult(entry, reason=f"it cannot be read ({error.strerror})")
        outcome = self._place(entry, digest, info)
        return (
            ProbeResult(entry, info, reason=outcome) if isinstance(outcome, str) else ProbeResult(entry, info, outcome)
        )

    def _triggered(self, entry: DatasetEntry) -> DatasetEntry:
        if not (word := (self.config.trigger or "").strip()):
            return entry

        def led(caption: str) -> str:
            has_it = caption.startswith(word) and not caption[len(word) :][:1].isalnum()
            return caption if has_it else f"{word} {caption}".strip()

        return dataclasses.replace(entry, captions=tuple(map(led, entry.captions or ("",))))

    def _place(self, entry: DatasetEntry, digest: str, info: video.VideoInfo) -> DatasetItem | str:
        if info.frames == 1:
            if bucket := self.buckets.choose_still(info.height, info.width):
                return DatasetItem(entry, digest, bucket, self.config.fps or info.fps, 1, 0)
            return "it is a still, and this model cannot train on a single frame"
        own = info.fps if info.timed else self.config.source_fps or self.config.fps
        if own is None:
            return "it is a folder of frames, which has no frame rate. Set data.source_fps"
        fps = self.config.fps or own
        interval = (1 if info.timed else own) / fps
        # The margin keeps a duration that was rounded up from promising one more frame.
        frames = math.ceil(info.duration / interval - 0.05)
        if bucket := self.buckets.choose(frames, info.height, info.width):
            return DatasetItem(entry, digest, bucket, fps, frames, interval)
        shortest = self.buckets.shortest
        way_out = f"; data.fps=null would keep its own {info.frames}" * (info.frames >= shortest)
        return f"it has {frames} frames at {fps:g} fps, and the shortest bucket takes {shortest}{way_out}"


@dataclass(frozen=True)
class Split:
    share: float
    # Clips whose paths give the same match were cut from one video.
    group: str | None

    @classmethod
    def of(cls, config: DataConfig) -> "Split":
        return cls(0.0 if config.holdout_path else config.holdout, config.holdout_group)

    def spares(self, clips: int) -> bool:
        """Whether a dataset of that size has a whole clip to spare."""
        return clips * self.share >= 1

    def holds_out(self, path: Media, digest: str) -> bool:
        """By content unless a group is named, so that a copy or a new name cannot carry a video across."""
        match = re.search(self.group, str(path)) if self.group else None
        origin = (match.groups() or match[0]) if match else digest
        return randomness.chance("held out", origin) < self.share


_SAID = 20
_REMEMBERED = 10_000
# A share of fewer clips than this says little about the rest.
_SAMPLE = 64


class Skips:
    """The record of one dataset. Safe on any thread."""

    def __init__(self, dataset: str, max_share: float, total: int | None) -> None:
        """`total` is None for a stream, whose clips count each time they pass."""
        self._dataset, self._max_share, self._total = dataset, max_share, total
        self._lock = threading.Lock()
        self.reasons: dict[str, str] = {}
        self.seen = self.skipped = 0

    def note(self, name: object, reason: str | None) -> None:
        """Counts a clip that has been looked at, whether or not there is a reason to skip it."""
        with self._lock:
            self.seen += 1
            if reason is not None:
                self._add(str(name), reason)

    def fail(self, name: object, reason: str) -> None:
        """For a clip that looked usable until it was decoded."""
        with self._lock:
            if self._total is None or str(name) not in self.reasons:
                self._add(str(name), reason)
        self.check()

    def check(self) -> None:
        if self._total is not None and self.skipped >= self._total:
            raise self.nothing_left()
        if self.skipped > self._max_share * max(self.seen, min(self._total or _SAMPLE, _SAMPLE)):
            raise UserError(
                f"{self.skipped} of the {self.seen} clips read from {self._dataset} were skipped, more than "
                f"data.max_skipped={self._max_share:g}.{self._example()}\n"
                "`vidtune data` gives every reason. Mend the clips, or raise data.max_skipped."
            )

    def nothing_left(self) -> UserError:
        clips = f"{self._total} videos" if self._total else f"clips in {self._dataset}"
        advice = "If they are too short, lower data.frames or raise data.fps. " * ("shortest" in self._example())
        return UserError(f"None of the {clips} is usable.{self._example()}\n{advice}`vidtune data` gives every reason.")

    def _example(self) -> str:
        with self._lock:
            return next((f" For one, {name}: {reason}." for name, reason in self.reasons.items()), "")

    def _add(self, name: str, reason: str) -> None:
        self.skipped += 1
        if name not in self.reasons and len(self.reasons) < _REMEMBERED:
            self.reasons[name] = reason
            if len(self.reasons) <= _SAID:
                console.warn(f"skipping {name}: {reason}.")
