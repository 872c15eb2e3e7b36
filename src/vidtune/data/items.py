"""What becomes of one entry: a bucket, or a reason to skip it."""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from vidtune.config.data import DataConfig
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.data.memo import Memo, key_of
from vidtune.data.sources import Entry
from vidtune.samples import Bucket

MAX_CAPTION = 20_000
_PROBE_VERSION = 2


@dataclass(frozen=True)
class Item:
    """A usable clip."""

    entry: Entry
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
class Verdict:
    entry: Entry
    info: video.VideoInfo | None = None
    item: Item | None = None
    # Why there is no item.
    reason: str | None = None


@dataclass(frozen=True)
class Inspector:
    """Safe on any thread."""

    config: DataConfig
    buckets: Buckets
    memo: Memo

    def inspect(self, entry: Entry) -> Verdict:
        if (longest := max(map(len, entry.captions), default=0)) > MAX_CAPTION:
            reason = f"its caption has {longest} characters, over the limit of {MAX_CAPTION}"
            return Verdict(dataclasses.replace(entry, captions=()), reason=reason)
        entry = self._triggered(entry)
        if entry.problem:
            return Verdict(entry, reason=entry.problem)
        try:
            digest = self.memo.digest(entry.path)
            key = key_of("probe", _PROBE_VERSION, digest)
            info = video.VideoInfo(**self.memo.recall(key, lambda: dataclasses.asdict(video.probe(entry.path))))
        except video.UnusableVideo as error:
            return Verdict(entry, reason=str(error))
        except OSError as error:
            if not str(error.filename).startswith(str(entry.path)):
                raise
            return Verdict(entry, reason=f"it cannot be read ({error.strerror})")
        outcome = self._place(entry, digest, info)
        return Verdict(entry, info, reason=outcome) if isinstance(outcome, str) else Verdict(entry, info, outcome)

    def _triggered(self, entry: Entry) -> Entry:
        if not (word := (self.config.trigger or "").strip()):
            return entry

        def led(caption: str) -> str:
            has_it = caption.startswith(word) and not caption[len(word) :][:1].isalnum()
            return caption if has_it else f"{word} {caption}".strip()

        return dataclasses.replace(entry, captions=tuple(map(led, entry.captions or ("",))))

    def _place(self, entry: Entry, digest: str, info: video.VideoInfo) -> Item | str:
        if info.frames == 1:
            if bucket := self.buckets.choose_still(info.height, info.width):
                return Item(entry, digest, bucket, self.config.fps or info.fps, 1, 0)
            return "it is a still, and this model cannot train on a single frame"
        own = info.fps if info.timed else self.config.source_fps or self.config.fps
        if own is None:
            return "it is a folder of frames, which has no frame rate. Set data.source_fps"
        fps = self.config.fps or own
        interval = (1 if info.timed else own) / fps
        # The margin keeps a duration that was rounded up from promising one more frame.
        frames = math.ceil(info.duration / interval - 0.05)
        if bucket := self.buckets.choose(frames, info.height, info.width):
            return Item(entry, digest, bucket, fps, frames, interval)
        shortest = self.buckets.shortest
        way_out = f"; data.fps=null would keep its own {info.frames}" * (info.frames >= shortest)
        return f"it has {frames} frames at {fps:g} fps, and the shortest bucket takes {shortest}{way_out}"
