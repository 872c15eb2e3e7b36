"""Decides what becomes of each listed clip: it is trained on, held out for validation, or skipped with a reason."""

import dataclasses
import math
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from vidtune.config.schema import DataConfig
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.data.cache import Memo, stable_hash
from vidtune.data.inputs import AlignedInput, ClipFile, align, own_times, read_input, unusable_input
from vidtune.data.sources import DatasetEntry
from vidtune.data.spans import Excerpt, locate
from vidtune.data.trigger import PLACEHOLDER, starting_with, with_trigger
from vidtune.errors import UserError
from vidtune.types import LOSS_MASK, Bucket, Input
from vidtune.utils import console
from vidtune.utils.console import printable

MAX_CAPTION_CHARACTERS = 20_000
# Part of the key under which a probe is remembered. Raise it when `video.probe` would measure a file differently.
_PROBE_VERSION = 2

_MAX_SKIPS_PRINTED = 20
_MAX_SKIPS_REMEMBERED = 10_000
# The share of skipped clips is taken over at least this many, since fewer say little about the rest.
_MIN_CLIPS_JUDGED = 64


@dataclass(frozen=True)
class DatasetItem:
    """A clip that has been probed and found usable.

    Attributes:
        entry: Its path, captions and metadata. The captions include the trigger word, if there is one.
        digest: A hash of its file's content, its span, its crop and the inputs that the model is given with it.
            Renaming or moving the files does not change it. Nor does a loss mask, so that runs with and without one
            are validated on the same noise.
        bucket: The size (frames, height, width) at which it is trained on.
        fps: The frame rate to which it is resampled.
        frames: The number of frames that the whole clip has at `fps`. This is at least `bucket.frames`.
        interval: The distance between two of those frames, in seconds for a video and in files for a folder of frames.
        excerpt: The frames of its file that it has, or None if it has all. The times are in the unit of `interval`.
        file_digest: A hash of its whole file's content, if that is not `digest`.
        encoded: Its serialized cache entries by cache key, if it came from an encoded shard.
        inputs: How each of its named inputs goes with it. Their files are in `entry.inputs`.
        video_digest: A hash of only its file's content, its span and its crop, if that is not `digest`.
    """

    entry: DatasetEntry
    digest: str
    bucket: Bucket
    fps: float
    frames: int
    interval: float
    excerpt: Excerpt | None = None
    file_digest: str | None = None
    encoded: Mapping[str, bytes] | None = field(default=None, repr=False)
    inputs: Mapping[str, AlignedInput] = field(default_factory=dict)
    video_digest: str | None = None

    def times(self, start: int, frames: int | None = None) -> list[float]:
        """Return the times to give `video.read` for `frames` frames from `start`, or else for one bucket's length."""
        first, last = (self.excerpt.start, self.excerpt.last) if self.excerpt else (0, math.inf)
        return [min(last, first + (start + frame) * self.interval) for frame in range(frames or self.bucket.frames)]

    def read(self, times: Sequence[float], size: tuple[int, int] | None = None) -> np.ndarray:
        """Decode the frames at some of its `times`, at `size` or else at its bucket's size. See `video.read`."""
        return video.read(self.entry.path, times, size or (self.bucket.height, self.bucket.width), self.entry.crop)

    def read_input(
        self, name: str, times: Sequence[float], size: tuple[int, int] | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """Decode what goes with `read(times, size)` of one of its `inputs`, in the form that `Clip.inputs` holds."""
        entry, aligned = self.entry, self.inputs[name]
        files = entry.inputs[name]
        picture = video.probe(entry.path).size if entry.crop else None
        try:
            times = own_times(aligned, files[0], entry.path, times)
            return read_input(aligned.kind, files, times, size or self.bucket[1:], entry.crop, picture)
        except video.UnusableVideo as error:
            raise unusable_input(name, files, error) from error


@dataclass(frozen=True)
class ProbeResult:
    """What probing found out about a listed clip. It has either an `item` or a `reason`.

    Attributes:
        entry: The clip that was probed.
        info: Its size and length, within its crop and its span, if it could be measured.
        item: The clip with its bucket, if it is usable.
        reason: Why it is not usable, worded to follow its name, as in "it is empty".
        has_empty_caption: Whether its dataset gives it a caption with no text. `entry` may have the trigger word.
    """

    entry: DatasetEntry
    info: video.VideoInfo | None = None
    item: DatasetItem | None = None
    reason: str | None = None
    has_empty_caption: bool = False


@dataclass(frozen=True)
class Measurement:
    """What reading a clip's file found: its hash with its size and length, or else the reason why it is unusable.

    This is the costly part of probing, so one rank makes it and sends it to the others.
    """

    digest: str = ""
    info: video.VideoInfo | None = None
    reason: str | None = None
    excerpt: Excerpt | None = None
    inputs: Mapping[str, AlignedInput] = field(default_factory=dict)


@dataclass(frozen=True)
class Prober:
    """Measures listed clips and assigns their buckets. It is thread-safe.

    `inputs` are all the named inputs that the model takes, the loss mask among them.
    """

    config: DataConfig
    buckets: Buckets
    memo: Memo
    inputs: Mapping[str, Input] = field(default_factory=dict)

    def probe(self, entry: DatasetEntry) -> ProbeResult:
        """Hash and measure a clip, and return it as a `DatasetItem` or with the reason why it cannot be used.

        Only the first frame of a video is decoded, so damage further on shows only when the clip is encoded.
        """
        return self.assign_bucket(entry, self.measure(entry))

    def measure(self, entry: DatasetEntry) -> Measurement:
        """Do the half of `probe` that reads the clip's file."""
        longest = max(map(len, entry.captions), default=0)
        if longest > MAX_CAPTION_CHARACTERS:
            reason = f"its caption has {longest} characters, over the limit of {MAX_CAPTION_CHARACTERS}"
            return Measurement(reason=reason)
        if entry.problem:
            return Measurement(reason=entry.problem)
        if placeholder := unfilled_placeholder(entry, self.config):
            return Measurement(reason=f"its caption has the placeholder {placeholder}. Set data.trigger")
        try:
            digest, info = self._measure_file(entry.path)
            excerpt = self._locate(entry, digest, info)
            inputs = self._align_inputs(entry, ClipFile(entry.path, info, excerpt))
        except video.UnusableVideo as error:
            return Measurement(reason=str(error))
        return Measurement(digest, info, excerpt=excerpt, inputs=inputs)

    def _measure_file(self, path: video.Media) -> tuple[str, video.VideoInfo]:
        try:
            digest = self.memo.digest(path)
            key = stable_hash("probe", _PROBE_VERSION, digest)
            fields = self.memo.get_or_compute(key, lambda: dataclasses.asdict(video.probe(path)))
        except OSError as error:
            # An error about another file, such as one in the cache, is not this clip's fault.
            if not str(error.filename).startswith(str(path)):
                raise
            raise video.UnusableVideo(f"it cannot be read ({error.strerror})") from error
        return digest, video.VideoInfo(**fields)

    def _align_inputs(self, entry: DatasetEntry, clip: ClipFile) -> dict[str, AlignedInput]:
        aligned = {}
        for name, declared in self.inputs.items():
            if name in entry.inputs:
                aligned[name] = align(name, declared, entry.inputs[name], clip, self._measure_file)
            elif declared.required:
                raise video.UnusableVideo(f"it has no {name}, which this model needs")
        return aligned

    def _locate(self, entry: DatasetEntry, digest: str, info: video.VideoInfo) -> Excerpt | None:
        span = entry.span
        if span is None:
            return None
        # A folder of frames counts its time in files, and a span may be in seconds.
        per_second = 1.0 if info.timed else self._folder_fps()

        def find() -> Excerpt | None:
            found = locate(span, video.frame_boundaries(entry.path) / per_second)
            if found is None or info.timed:
                return found
            first = round(found.start * per_second)
            return Excerpt(first, first + found.frames - 1, first + found.frames, found.frames)

        key = stable_hash("span", _PROBE_VERSION, digest, dataclasses.astuple(span), per_second)
        stored = self.memo.get_or_compute(key, find)
        return Excerpt(*stored) if stored else None

    def _folder_fps(self) -> float:
        if fps := self.config.source_fps or self.config.fps:
            return fps
        raise video.UnusableVideo("it is a folder of frames, which has no frame rate. Set data.source_fps")

    def assign_bucket(self, entry: DatasetEntry, measured: Measurement) -> ProbeResult:
        """Do the rest of `probe`, which reads no file."""
        has_empty_caption = entry.captions == ("",)
        if any(len(caption) > MAX_CAPTION_CHARACTERS for caption in entry.captions):
            entry = dataclasses.replace(entry, captions=())  # The reason says enough, and reports print captions.
        else:
            entry = _with_trigger(entry, self.config)
        info, excerpt = measured.info, measured.excerpt
        if info is None:
            return ProbeResult(entry, reason=measured.reason)
        is_still = info.frames == 1
        if excerpt:
            info = dataclasses.replace(info, frames=excerpt.frames, duration=excerpt.end - excerpt.start)
        try:
            if entry.crop:
                crop = _checked_crop(_scaled_crop(entry.crop, entry.crop_reference, info), info)
                entry = dataclasses.replace(entry, crop=crop, crop_reference=None)
            if entry.crop:
                info = dataclasses.replace(info, width=entry.crop.width, height=entry.crop.height)
            item = (
                self._as_still(entry, measured.digest, info)
                if is_still
                else self._as_video(entry, measured.digest, info)
            )
        except video.UnusableVideo as error:
            return ProbeResult(entry, info, reason=str(error))
        if excerpt or entry.crop:
            digest = stable_hash(measured.digest, excerpt, entry.crop)
            item = dataclasses.replace(item, digest=digest, excerpt=excerpt, file_digest=measured.digest)
        item = _with_inputs(item, measured.inputs)
        return ProbeResult(entry, info, item, has_empty_caption=has_empty_caption)

    def _as_still(self, entry: DatasetEntry, digest: str, info: video.VideoInfo) -> DatasetItem:
        bucket = self.buckets.choose_still(info.height, info.width)
        if bucket is None:
            raise video.UnusableVideo("it is a still, and this model cannot train on a single frame")
        return DatasetItem(entry, digest, bucket, fps=self.config.fps or info.fps, frames=1, interval=0)

    def _as_video(self, entry: DatasetEntry, digest: str, info: video.VideoInfo) -> DatasetItem:
        if info.timed:
            fps = self.config.fps or info.fps
            interval = 1 / fps
        else:
            fps = self.config.fps or self._folder_fps()
            interval = self._folder_fps() / fps
        # The margin keeps a duration that was rounded up from promising one more frame.
        frames = math.ceil(info.duration / interval - 0.05)
        if bucket := self.buckets.choose(frames, info.height, info.width):
            return DatasetItem(entry, digest, bucket, fps, frames, interval)
        reason = f"it has {frames} frames at {fps:g} fps, and the shortest bucket takes {self.buckets.shortest}"
        if info.frames >= self.buckets.shortest:
            reason += f"; data.fps=null would keep its own {info.frames}"
        raise video.UnusableVideo(reason)


def _with_inputs(item: DatasetItem, inputs: Mapping[str, AlignedInput]) -> DatasetItem:
    """Give an item its inputs. Those that the model sees make it another sample, though of the same video."""
    seen = {name: aligned.digest for name, aligned in inputs.items() if name != LOSS_MASK}
    if not seen:
        return dataclasses.replace(item, inputs=inputs)
    return dataclasses.replace(
        item,
        inputs=inputs,
        digest=stable_hash(item.digest, seen),
        video_digest=item.digest,
        file_digest=item.file_digest or item.digest,
    )


def _scaled_crop(crop: video.Crop, reference: tuple[int, int] | None, info: video.VideoInfo) -> video.Crop:
    """Return a crop in the file's own pixels, if it was measured in a picture of the width and height `reference`."""
    if reference is None:
        return crop
    left, right = (round(x * info.width / reference[0]) for x in (crop.x, crop.x + crop.width))
    top, bottom = (round(y * info.height / reference[1]) for y in (crop.y, crop.y + crop.height))
    return video.Crop(left, top, right - left, bottom - top)


def _checked_crop(crop: video.Crop, info: video.VideoInfo) -> video.Crop | None:
    """Return a crop that lies within the picture, or None if it is the whole picture."""
    x, y, width, height = crop
    if min(x, y) < 0 or min(width, height) < 1 or x + width > info.width or y + height > info.height:
        raise video.UnusableVideo(
            f"its crop of {width}x{height} at x={x}, y={y} is not within its {info.width}x{info.height} picture"
        )
    return None if (width, height) == (info.width, info.height) else crop


def _with_trigger(entry: DatasetEntry, config: DataConfig) -> DatasetEntry:
    """Put the trigger word in place of `[trigger]`, or else first. It also stands in for a missing caption."""
    word = (config.trigger or "").strip()
    if not word:
        return entry
    captions = [
        with_trigger(caption, word)
        if config.conventions and PLACEHOLDER.search(caption)
        else starting_with(caption, word)
        for caption in entry.captions or ("",)
    ]
    return dataclasses.replace(entry, captions=tuple(captions))


def unfilled_placeholder(entry: DatasetEntry, config: DataConfig) -> str | None:
    """Return the placeholder in a clip's captions, such as "[trigger]", if there is no trigger word to put there."""
    if not config.conventions or (config.trigger or "").strip():
        return None
    return next((match[0] for caption in entry.captions if (match := PLACEHOLDER.search(caption))), None)


class SkipLog:
    """Counts and reports the skipped clips of one dataset, and stops a run that loses too many. It is thread-safe.

    Attributes:
        seen: The number of clips that have been probed.
        skipped: The number of clips that have been skipped.
        reasons: The reason for each skipped clip, by name. Only the first 10,000 are kept.
    """

    def __init__(self, dataset: str, max_share: float, total: int | None) -> None:
        """`total` is the number of clips, or None for a streaming dataset, whose clips count again in each epoch."""
        self._dataset = dataset
        self._max_share = max_share
        self._total = total
        self._lock = threading.Lock()
        self.seen = 0
        self.skipped = 0
        self.reasons: dict[str, str] = {}

    def note(self, name: object, reason: str | None) -> None:
        """Count a clip that has been probed, and count it as skipped too if there is a `reason`."""
        with self._lock:
            self.seen += 1
            if reason is not None:
                self._add(str(name), reason)

    def fail(self, name: object, reason: str) -> None:
        """Skip a clip that passed its probe but could not be decoded, and then `check` the count."""
        with self._lock:
            if self._total is None or str(name) not in self.reasons:
                self._add(str(name), reason)
        self.check()

    def check(self) -> None:
        """Raise `UserError` if every clip has been skipped, or a larger share than `data.max_skipped`."""
        if self._total is not None and self.skipped >= self._total:
            raise self.nothing_left()
        at_least = min(self._total or _MIN_CLIPS_JUDGED, _MIN_CLIPS_JUDGED)
        if self.skipped > self._max_share * max(self.seen, at_least):
            raise UserError(
                f"{self.skipped} of the {self.seen} clips read from {self._dataset} were skipped, more than "
                f"data.max_skipped={self._max_share:g}.{self._first_reason()}\n"
                "`vidtune data` gives every reason. Fix the clips, or raise data.max_skipped."
            )

    def nothing_left(self) -> UserError:
        """Return the error to raise when the dataset has no usable clip."""
        clips = f"{self._total} videos" if self._total else f"clips in {self._dataset}"
        example = self._first_reason()
        advice = "`vidtune data` gives every reason."
        if "shortest" in example:
            advice = f"If they are too short, lower data.frames or raise data.fps. {advice}"
        return UserError(f"None of the {clips} is usable.{example}\n{advice}")

    def _first_reason(self) -> str:
        """Return a sentence about the first skipped clip with a space before it, or "" if there is none."""
        with self._lock:
            if not self.reasons:
                return ""
            name, reason = next(iter(self.reasons.items()))
        return printable(f" For one, {name}: {reason}.")

    def _add(self, name: str, reason: str) -> None:
        self.skipped += 1
        if name not in self.reasons and len(self.reasons) < _MAX_SKIPS_REMEMBERED:
            self.reasons[name] = reason
            if len(self.reasons) <= _MAX_SKIPS_PRINTED:
                console.warn(printable(f"skipping {name}: {reason}."))
