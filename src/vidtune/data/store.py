"""Gives the encoded sample for a draw: from the cache where it can, and from the encoders where it must."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from vidtune.data import video
from vidtune.data.cache import Cache, Memo, pack, stable_hash, unpack
from vidtune.data.items import DatasetItem
from vidtune.data.order import SampleSpec, window_start
from vidtune.errors import UserError
from vidtune.types import Bucket, Clip, Shapes, Tensors
from vidtune.utils import console
from vidtune.utils.files import require_space
from vidtune.utils.prefetch import prefetch

_DECODED_AHEAD = 4


class Encoder(Protocol):
    # Some of "text", "video" and "condition".
    stages: tuple[str, ...]
    random_condition: bool
    metadata_keys: tuple[str, ...]

    def identity(self, stage: str, digest: Callable[[Path], str]) -> object: ...
    def shapes(self, bucket: Bucket) -> Shapes: ...
    def encode_text(self, caption: str) -> Tensors: ...
    def encode_clip(self, stage: str, clip: Clip) -> Tensors: ...
    def release(self) -> None: ...


@dataclass
class Fetched:
    """As much of a sample as can be had without an encoder."""

    draw: SampleSpec
    tensors: Tensors = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    clip: Clip | None = None
    broken: bool = False


class SampleStore:
    def __init__(
        self, encoder: Encoder, cache: Cache | None, memo: Memo, skip: Callable[[SampleSpec, str], None]
    ) -> None:
        self.encoder, self.cache, self._memo, self._skip = encoder, cache, memo, skip

    @functools.cached_property
    def identity(self) -> dict[str, str]:
        """Of each stage's encoders. It costs a reading of their files, which encoding on the fly does without."""
        return {stage: stable_hash(self.encoder.identity(stage, self._memo.digest)) for stage in self.encoder.stages}

    def fetch(self, draw: SampleSpec) -> Fetched:
        """Reads and decodes. Safe on any thread."""
        if draw.item.encoded is not None:
            return self._unpack(draw)
        fetched = Fetched(draw)
        for stage in self.encoder.stages:
            if self.cache and (tensors := self.cache.read(stage, self._key(stage, draw))):
                fetched.tensors |= tensors
            else:
                fetched.missing.append(stage)
        return self._decode(fetched)

    def finish(self, fetched: Fetched) -> Tensors | None:
        """The whole sample, or None if its video proved broken. Runs encoders if `fetched.missing` is not empty."""
        if fetched.missing:
            self._encode(fetched)
            if self.cache:
                # An entry was damaged or deleted. That is rare, and training needs the memory.
                self.encoder.release()
        return None if fetched.broken else fetched.tensors

    def lacks(self, draws: Iterable[SampleSpec]) -> bool:
        """Whether `fill` would have anything to encode."""
        assert self.cache
        present = functools.cache(Path.exists)
        paths = (self.cache.path(stage, self._key(stage, draw)) for draw in draws for stage in self.encoder.stages)
        return not all(map(present, paths))

    def fill(self, draws: Iterable[SampleSpec], rank: int = 0, ranks: int = 1) -> int:
        """Encodes this rank's share of what the cache lacks, and returns how many entries that was."""
        assert self.cache
        captions, clips = self._absent(draws, rank, ranks)
        size = sum(self._size(job) for job in (*captions, *clips)) * ranks
        require_space(self.cache.folder, size, "The cache", "Set data.cache_dir, or data.cache=false.")
        # Captions first and alone: the text encoder is the largest part by far, and the VAE needs room to work.
        for title, jobs in (("Encoding captions", captions), ("Encoding clips", clips)):
            with console.Progress(title, len(jobs)) as progress:
                # Threads decode the next videos while the encoders work on this one.
                for decoded in prefetch(self._decode_together, _overlapping(jobs), _DECODED_AHEAD):
                    for fetched in decoded:
                        self._encode(fetched)
                        progress.advance()
            self.encoder.release()
        return sum(len(job.missing) for job in (*captions, *clips))

    def pack_item(self, item: DatasetItem, variants: int) -> dict[str, bytes] | None:
        """Every entry that a draw of `item` can need, but for the empty caption. None if its video proves broken."""
        packed: dict[str, bytes] = {}
        captions = [caption for caption in item.entry.captions if caption] or [""]
        draws = [
            SampleSpec(item, number, window_start(item, number, variants), captions[0]) for number in range(variants)
        ]
        for draw in draws + [SampleSpec(item, 0, 0, caption) for caption in captions[1:]]:
            keys = {stage: self._key(stage, draw) for stage in self.encoder.stages if stage != "text" or draw.caption}
            fetched = self._decode(Fetched(draw, missing=[stage for stage, key in keys.items() if key not in packed]))
            if fetched.broken:
                return None
            packed |= {keys[stage]: pack(self._run_encoder(stage, fetched)) for stage in fetched.missing}
        return packed

    def pack_empty_caption(self) -> dict[str, bytes]:
        if "text" not in self.encoder.stages:
            return {}
        return {self._text_key(""): pack(_finite(self.encoder.encode_text(""), "the empty caption"))}

    def _unpack(self, draw: SampleSpec) -> Fetched:
        fetched, packed = Fetched(draw), draw.item.encoded or {}
        for stage in self.encoder.stages:
            if not (tensors := unpack(packed.get(self._key(stage, draw), b""))):
                self._skip(draw, f"its encoded {stage} is damaged. Delete its shard and encode that again")
                return Fetched(draw, broken=True)
            fetched.tensors |= tensors
        return fetched

    def _absent(self, draws: Iterable[SampleSpec], rank: int, ranks: int) -> tuple[list[Fetched], list[Fetched]]:
        assert self.cache
        captions, clips, seen = [], [], set[str]()
        for draw in draws:
            keys = {stage: self._key(stage, draw) for stage in self.encoder.stages}
            new = [stage for stage, key in keys.items() if key not in seen and not self.cache.path(stage, key).exists()]
            seen.update(keys.values())
            # Shares go by key, not by position in a list, which other ranks and jobs are shortening meanwhile.
            if "text" in new and int(keys["text"], 16) % ranks == rank:
                captions.append(Fetched(draw, missing=["text"]))
            if (visual := [stage for stage in new if stage != "text"]) and int(keys["video"], 16) % ranks == rank:
                clips.append(Fetched(draw, missing=visual))
        return captions, clips

    def _size(self, job: Fetched) -> int:
        """An upper bound in bytes."""
        shapes = self.encoder.shapes(job.draw.item.bucket)
        return 4 * sum(
            math.prod(shape) for name, shape in shapes.items() if (name == "text") == ("text" in job.missing)
        )

    def _key(self, stage: str, draw: SampleSpec) -> str:
        if stage == "text":
            return self._text_key(draw.caption)
        if stage == "video":
            return stable_hash(self.identity[stage], _window(draw))
        return stable_hash(self.identity[stage], self._variant(draw), self._metadata(draw))

    def _text_key(self, caption: str) -> str:
        return stable_hash(self.identity["text"], caption)

    def _variant(self, draw: SampleSpec) -> str:
        return stable_hash(_window(draw), draw.variant if self.encoder.random_condition else 0)

    def _metadata(self, draw: SampleSpec) -> dict[str, object]:
        return {key: value for key, value in draw.item.entry.metadata.items() if key in self.encoder.metadata_keys}

    def _decode(self, fetched: Fetched) -> Fetched:
        return self._decode_together([fetched])[0]

    def _decode_together(self, jobs: list[Fetched]) -> list[Fetched]:
        """Copies of the jobs, with their clips. They are windows of one video, in order, and are cut from one read."""
        first, item, length = jobs[0].draw, jobs[0].draw.item, jobs[0].draw.item.bucket.frames
        if not set(jobs[0].missing) - {"text"}:
            return [dataclasses.replace(job, tensors={**job.tensors}) for job in jobs]
        times = item.times(first.start, jobs[-1].draw.start - first.start + length)
        try:
            pixels = torch.from_numpy(video.read(item.entry.path, times, item.bucket[1:]))
        except video.UnusableVideo as error:
            if len(jobs) > 1:  # The damage may have spared some of them.
                return list(map(self._decode, jobs))
            self._skip(first, str(error))
            return [Fetched(first, broken=True)]
        windows = (pixels[job.draw.start - first.start :][:length] for job in jobs)
        return [
            Fetched(
                job.draw,
                {**job.tensors},
                job.missing,
                Clip(window, item.fps, self._metadata(job.draw), self._variant(job.draw)),
            )
            for job, window in zip(jobs, windows, strict=True)
        ]

    def _encode(self, fetched: Fetched) -> None:
        for stage in fetched.missing:
            tensors = self._run_encoder(stage, fetched)
            if self.cache:
                self.cache.write(stage, self._key(stage, fetched.draw), tensors)
            fetched.tensors |= tensors

    def _run_encoder(self, stage: str, fetched: Fetched) -> Tensors:
        if stage == "text":
            tensors = self.encoder.encode_text(fetched.draw.caption)
        else:
            assert fetched.clip
            tensors = self.encoder.encode_clip(stage, fetched.clip)
        return _finite(tensors, fetched.draw.item.entry.path)


def _overlapping(jobs: list[Fetched]) -> Iterator[list[Fetched]]:
    """Groups the windows that share frames. A group spans at most two windows, which bounds its memory."""
    videos: dict[object, list[Fetched]] = {}
    for job in jobs:
        item = job.draw.item
        videos.setdefault((item.digest, item.interval, item.bucket), []).append(job)
    for windows in videos.values():
        group: list[Fetched] = []
        for job in sorted(windows, key=lambda job: job.draw.start):
            if group and job.draw.start - group[0].draw.start > job.draw.item.bucket.frames:
                yield group
                group = []
            group.append(job)
        yield group


def _finite(tensors: Tensors, origin: object) -> Tensors:
    for name, tensor in tensors.items():
        if not tensor.isfinite().all():
            raise UserError(f"Encoding {origin} gave non-finite values in '{name}'. Check the encoders' weights.")
    return tensors


def _window(draw: SampleSpec) -> Sequence[object]:
    item = draw.item
    # A folder of frames is read at an interval that its fps does not tell.
    resampling = [] if item.interval == 1 / item.fps else [item.interval]
    return item.digest, draw.start, item.fps, item.bucket, *resampling
