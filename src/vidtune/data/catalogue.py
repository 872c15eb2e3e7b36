"""What becomes of each entry of a source. A video is opened only when the run first needs to know."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from vidtune import console
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.data.memo import Memo, key_of
from vidtune.data.sources import Entry
from vidtune.samples import Bucket

_NAMED_SKIPS = 20


@dataclass(frozen=True)
class Item:
    """A usable video."""

    entry: Entry
    digest: str
    bucket: Bucket
    fps: float
    # How many frames it has when read at `fps`.
    frames: int


class Catalogue:
    def __init__(self, entries: Sequence[Entry], buckets: Buckets, fps: float | None, memo: Memo) -> None:
        self.entries, self._buckets, self._fps, self._memo = entries, buckets, fps, memo
        self.skipped: dict[Path, str] = {}
        self._items: dict[int, Item | None] = {}

    def items(self, indices: Iterable[int]) -> list[Item]:
        """Those of the entries that are usable. The others are reported."""
        indices = list(indices)
        if new := [index for index in indices if index not in self._items]:
            with ThreadPoolExecutor() as pool:
                for index, outcome in zip(new, pool.map(self._inspect, new), strict=True):
                    if isinstance(outcome, str):
                        self.skip(self.entries[index].path, outcome)
                    self._items[index] = None if isinstance(outcome, str) else outcome
        return [item for index in indices if (item := self._items[index])]

    def skip(self, path: Path, reason: str) -> None:
        if path not in self.skipped:
            self.skipped[path] = reason
            if len(self.skipped) <= _NAMED_SKIPS:
                console.warn(f"skipping {path}: {reason}.")

    def _inspect(self, index: int) -> Item | str:
        entry = self.entries[index]
        try:
            digest = self._memo.digest(entry.path)
            found = self._memo.recall(key_of("probe", digest), lambda: dataclasses.asdict(video.probe(entry.path)))
        except video.UnusableVideo as error:
            return str(error)
        except OSError as error:
            if error.filename != str(entry.path):
                raise
            return f"it cannot be read ({error.strerror})"
        info = video.VideoInfo(**found)
        fps = self._fps or info.fps
        # The margin keeps a duration that was rounded up from promising one more frame.
        frames = math.ceil(info.duration * fps - 0.05)
        if bucket := self._buckets.choose(frames, info.height, info.width):
            return Item(entry, digest, bucket, fps, frames)
        shortest = min(bucket.frames for bucket in self._buckets.all)
        return f"it has {frames} frames at {fps:g} fps, and the shortest bucket takes {shortest}"
