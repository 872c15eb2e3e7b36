"""Gives the encoded sample for a draw: from the cache where it can, and from the encoders where it must."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from vidtune import console
from vidtune.data import video
from vidtune.data.cache import Cache
from vidtune.data.memo import Memo, key_of
from vidtune.data.order import Draw
from vidtune.data.prefetch import prefetch
from vidtune.errors import UserError
from vidtune.files import require_space
from vidtune.samples import Bucket, Clip, Shapes, Tensors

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

    draw: Draw
    tensors: Tensors = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    clip: Clip | None = None
    broken: bool = False


class SampleStore:
    def __init__(self, encoder: Encoder, cache: Cache | None, memo: Memo, skip: Callable[[Path, str], None]) -> None:
        self.encoder, self.cache, self._skip = encoder, cache, skip
        self._identity = {stage: key_of(encoder.identity(stage, memo.digest)) for stage in encoder.stages if cache}

    def fetch(self, draw: Draw) -> Fetched:
        """Reads and decodes. Safe on any thread."""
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

    def fill(self, draws: Iterable[Draw], rank: int = 0, ranks: int = 1) -> int:
        """Encodes this rank's share of what the cache lacks, and returns how many entries that was."""
        assert self.cache
        captions, clips = self._absent(draws, rank, ranks)
        size = sum(self._size(job) for job in (*captions, *clips)) * ranks
        require_space(self.cache.folder, size, "The cache", "Set data.cache_dir, or data.cache=false.")
        # Captions first and alone: the text encoder is the largest part by far, and the VAE needs room to work.
        for title, jobs in (("Encoding captions", captions), ("Encoding clips", clips)):
            with console.Progress(title, len(jobs)) as progress:
                copies = (Fetched(job.draw, missing=job.missing) for job in jobs)
                for fetched in prefetch(self._decode, copies, _DECODED_AHEAD):
                    self._encode(fetched)
                    progress.advance()
            self.encoder.release()
        return sum(len(job.missing) for job in (*captions, *clips))

    def _absent(self, draws: Iterable[Draw], rank: int, ranks: int) -> tuple[list[Fetched], list[Fetched]]:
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

    def _key(self, stage: str, draw: Draw) -> str:
        if stage == "text":
            return key_of(self._identity[stage], draw.caption)
        if stage == "video":
            return key_of(self._identity[stage], _window(draw))
        return key_of(self._identity[stage], self._variant(draw), self._metadata(draw))

    def _variant(self, draw: Draw) -> str:
        return key_of(_window(draw), draw.variant if self.encoder.random_condition else 0)

    def _metadata(self, draw: Draw) -> dict[str, object]:
        return {key: value for key, value in draw.item.entry.metadata.items() if key in self.encoder.metadata_keys}

    def _decode(self, fetched: Fetched) -> Fetched:
        draw, item = fetched.draw, fetched.draw.item
        if set(fetched.missing) - {"text"}:
            times = [(draw.start + frame) / item.fps for frame in range(item.bucket.frames)]
            try:
                pixels = video.read(item.entry.path, times, (item.bucket.height, item.bucket.width))
            except video.UnusableVideo as error:
                self._skip(item.entry.path, str(error))
                return Fetched(draw, broken=True)
            fetched.clip = Clip(torch.from_numpy(pixels), item.fps, self._metadata(draw), self._variant(draw))
        return fetched

    def _encode(self, fetched: Fetched) -> None:
        for stage in fetched.missing:
            tensors = self._run_encoder(stage, fetched)
            if self.cache:
                self.cache.write(stage, self._key(stage, fetched.draw), tensors)
            fetched.tensors |= tensors

    def _run_encoder(self, stage: str, fetched: Fetched) -> Tensors:
        path = fetched.draw.item.entry.path
        if stage == "text":
            tensors = self.encoder.encode_text(fetched.draw.caption)
        else:
            assert fetched.clip
            tensors = self.encoder.encode_clip(stage, fetched.clip)
        for name, tensor in tensors.items():
            if not tensor.isfinite().all():
                raise UserError(f"Encoding {path} gave non-finite values in '{name}'. Check the encoders' weights.")
        return tensors


def _window(draw: Draw) -> Sequence[object]:
    return draw.item.digest, draw.start, draw.item.fps, draw.item.bucket
