"""The scores that come from embeddings: how near samples are to real clips, and to the base model's samples."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch

from vidtune.data import video
from vidtune.data.cache import Cache, stable_hash
from vidtune.data.items import DatasetItem
from vidtune.data.order import window_start
from vidtune.evaluation.scoring.embedder import Embedder
from vidtune.runs.scores import Match, ScoredSample
from vidtune.utils import console
from vidtune.utils.files import atomic

# The frames of a video that are embedded, as shares of its length. The first is left out, since it may be given.
_FRAME_POSITIONS = (1 / 3, 2 / 3, 1)
_CACHE_STAGE = "scoring"
# The copies of training clips that the report shows are at most this high.
_PREVIEW_HEIGHT = 360


class _Window(NamedTuple):
    """One bucket's length of a clip, with the embeddings [F, D] of some of its frames."""

    item: DatasetItem
    start: int
    embedding: torch.Tensor


class Similarities:
    """Compares sample videos with a run's clips. The similarity of two videos is the mean cosine of matching frames.

    Args:
        embedder: The image model.
        cache: Where the clips' embeddings are kept between jobs, if anywhere.
        identity: A hash of the embedder, for the cache's keys.
        run_dir: The run folder, from which the samples' paths start.
        previews: The folder in it for copies of the training clips that samples are nearest to.
    """

    def __init__(self, embedder: Embedder, cache: Cache | None, identity: str, run_dir: Path, previews: Path) -> None:
        self._embedder = embedder
        self._cache = cache
        self._identity = identity
        self._run_dir = run_dir
        self._previews = previews
        self._held_out: list[_Window] = []
        self._training: list[_Window] = []

    def embed_clips(self, held_out: Sequence[DatasetItem], training: Sequence[DatasetItem], variants: int) -> None:
        """Embed the first window of each held-out clip, and each window that training cuts from the others."""
        with console.Progress("Embedding clips", len(held_out) + len(training)) as progress:
            for windows, items, count in ((self._held_out, held_out, 1), (self._training, training, variants)):
                for item in items:
                    if item.encoded is None:
                        # Encoding has already warned of a clip that cannot be decoded.
                        with suppress(video.UnusableVideo):
                            starts = sorted({window_start(item, variant, count) for variant in range(count)})
                            windows += [_Window(item, start, self._embed_window(item, start)) for start in starts]
                    progress.advance()

    def expected_similarity(self) -> float | None:
        """Return how near a real clip typically is to the nearest training clip from another video, if there is one."""
        nearest = []
        for window in self._held_out or self._training:
            others = [other for other in self._training if _video_of(other.item) != _video_of(window.item)]
            if others:
                nearest.append(_nearest(window.embedding, others)[0])
        return median(nearest) if nearest else None

    def score(self, sample: ScoredSample, base: ScoredSample | None) -> None:
        """Fill in a sample's similarities. `base` is the base model's sample from the same seed, for a checkpoint's."""
        embedding = self._embed_sample(sample)
        if sample.kind == "unrelated":
            if base:
                sample.drift = 1 - _similarity(embedding, self._embed_sample(base))
            return
        if sample.kind == "held-out" and self._held_out:
            sample.held_out_similarity = _nearest(embedding, self._held_out)[0]
        if self._training:
            similarity, window = _nearest(embedding, self._training)
            sample.nearest = Match(window.item.entry.name, self._preview(window), similarity)

    def _embed_window(self, item: DatasetItem, start: int) -> torch.Tensor:
        every_time = item.times(start)
        times = [every_time[frame] for frame in _frames_to_embed(len(every_time))]
        key = stable_hash(self._identity, item.digest, item.bucket, times)
        if self._cache and (cached := self._cache.read(_CACHE_STAGE, key)):
            return cached["embedding"]
        embedding = self._embedder.embed(item.read(times))
        if self._cache:
            self._cache.write(_CACHE_STAGE, key, {"embedding": embedding})
        return embedding

    def _embed_sample(self, sample: ScoredSample) -> torch.Tensor:
        # Reading the file back gives samples the compression that real clips have, whichever job made them.
        path = self._run_dir / sample.file
        info = video.probe(path)
        times = [(frame + 0.5) / info.fps for frame in _frames_to_embed(info.frames)]
        return self._embedder.embed(video.read(path, times, (info.height, info.width)))

    def _preview(self, window: _Window) -> str:
        """Write a small copy of a window unless there is one, and return its path in the run folder."""
        item = window.item
        path = self._previews / f"{item.digest[:16]}-{window.start}.mp4"
        if not path.exists():
            scale = min(1, _PREVIEW_HEIGHT / item.bucket.height)
            # Browsers play only even sizes.
            height, width = (2 * max(1, round(side * scale / 2)) for side in item.bucket[1:])
            pixels: np.ndarray = item.read(item.times(window.start), (height, width))
            with atomic(path) as temporary:
                video.write(temporary, pixels, item.fps)
        return str(path.relative_to(self._run_dir))


def _frames_to_embed(length: int) -> list[int]:
    return [round(position * (length - 1)) for position in _FRAME_POSITIONS]


def _video_of(item: DatasetItem) -> str:
    return item.file_digest or item.digest


def _similarity(first: torch.Tensor, second: torch.Tensor) -> float:
    return float((first * second).sum(dim=1).mean())


def _nearest(embedding: torch.Tensor, windows: Sequence[_Window]) -> tuple[float, _Window]:
    return max(((_similarity(embedding, window.embedding), window) for window in windows), key=lambda pair: pair[0])
