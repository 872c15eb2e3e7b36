"""How near samples are to real clips and to the base model's samples, by their embeddings and by their pixels.

Copies need both measures. Embeddings see through a crop or a mirror, but they find a blurred copy less similar than a
sharp clip of something else, whereas the correlation of thumbnails does not mind the blur.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from vidtune.data import video
from vidtune.data.cache import Cache, stable_hash
from vidtune.data.items import DatasetItem
from vidtune.data.order import window_start
from vidtune.evaluation.scoring.embedder import Embedder
from vidtune.runs.scores import Match, Nearness, ScoredSample
from vidtune.types import Tensors
from vidtune.utils import console
from vidtune.utils.files import atomic

# The frames of a video that are compared, as shares of its length. The first is left out, since it may be given.
_FRAME_POSITIONS = (1 / 3, 2 / 3, 1)
_THUMBNAIL_SIDE = 16
# A training clip whose pixels correlate this well with a sample's is its nearest, whatever the embeddings say.
_SAME_PICTURE = 0.9
# Without held-out clips, this many training windows stand in for them.
_WINDOWS_COMPARED = 64
_CACHE_STAGE = "scoring"
# The copies of training clips that the report shows are at most this high.
_PREVIEW_HEIGHT = 360


class _Window(NamedTuple):
    """One bucket's length of a clip, with the features of some of its frames."""

    item: DatasetItem
    start: int
    features: Tensors


class Similarities:
    """Compares sample videos with a run's clips, frame by matching frame.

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
                            windows += [_Window(item, start, self._window_features(item, start)) for start in starts]
                    progress.advance()

    def expected_nearness(self) -> Nearness | None:
        """Return how near a real clip typically is to the training clips from other videos, if there are any."""
        similarities, correlations = [], []
        for window in self._held_out or self._training[:_WINDOWS_COMPARED]:
            others = [other for other in self._training if _video_of(other.item) != _video_of(window.item)]
            if pairs := [_nearness(window.features, other.features) for other in others]:
                similarities.append(max(pair.similarity for pair in pairs))
                correlations.append(max(pair.correlation for pair in pairs))
        return Nearness(median(similarities), median(correlations)) if similarities else None

    def score(self, sample: ScoredSample, base: ScoredSample | None) -> None:
        """Fill in a sample's similarities. `base` is the base model's sample from the same seed, for a checkpoint's."""
        features = self._sample_features(sample)
        if sample.kind == "unrelated":
            if base:
                sample.drift = 1 - _nearness(features, self._sample_features(base)).similarity
            return
        if sample.kind == "held-out" and self._held_out:
            sample.held_out_similarity = max(_nearness(features, clip.features).similarity for clip in self._held_out)
        if pairs := [(_nearness(features, window.features), window) for window in self._training]:
            nearness, window = max(pairs, key=lambda pair: pair[0].correlation)
            if nearness.correlation < _SAME_PICTURE:
                nearness, window = max(pairs, key=lambda pair: pair[0].similarity)
            sample.nearest = Match(window.item.entry.name, self._preview(window), nearness)

    def _window_features(self, item: DatasetItem, start: int) -> Tensors:
        every_time = item.times(start)
        times = [every_time[frame] for frame in _frames_to_compare(len(every_time))]
        key = stable_hash(self._identity, item.digest, item.bucket, times)
        if self._cache and (cached := self._cache.read(_CACHE_STAGE, key)):
            return cached
        features = self._features(item.read(times))
        if self._cache:
            self._cache.write(_CACHE_STAGE, key, features)
        return features

    def _sample_features(self, sample: ScoredSample) -> Tensors:
        # Reading the file back gives samples the compression that real clips have, whichever job made them.
        path = self._run_dir / sample.file
        info = video.probe(path)
        times = [(frame + 0.5) / info.fps for frame in _frames_to_compare(info.frames)]
        return self._features(video.read(path, times, (info.height, info.width)))

    def _features(self, frames: np.ndarray) -> Tensors:
        """Return each frame's `embedding`, and its `thumbnail` without the mean. Both are [F, D], of length 1."""
        pixels = torch.from_numpy(frames).permute(0, 3, 1, 2).float()
        thumbnails = functional.adaptive_avg_pool2d(pixels, _THUMBNAIL_SIDE).flatten(1)
        # The epsilon gives a flat frame a correlation of 0 with any other.
        centered = functional.normalize(thumbnails - thumbnails.mean(dim=1, keepdim=True), dim=1, eps=1)
        return {"embedding": self._embedder.embed(frames), "thumbnail": centered.contiguous()}

    def _preview(self, window: _Window) -> str:
        """Write a small copy of a window unless there is one, and return its path in the run folder."""
        item = window.item
        path = self._previews / f"{item.digest[:16]}-{window.start}.mp4"
        if not path.exists():
            scale = min(1, _PREVIEW_HEIGHT / item.bucket.height)
            # Browsers play only even sizes.
            height, width = (2 * max(1, round(side * scale / 2)) for side in item.bucket[1:])
            pixels = item.read(item.times(window.start), (height, width))
            with atomic(path) as temporary:
                video.write(temporary, pixels, item.fps)
        return str(path.relative_to(self._run_dir))


def _frames_to_compare(length: int) -> list[int]:
    return [round(position * (length - 1)) for position in _FRAME_POSITIONS]


def _video_of(item: DatasetItem) -> str:
    return item.file_digest or item.digest


def _nearness(first: Tensors, second: Tensors) -> Nearness:
    return Nearness(*(float((first[key] * second[key]).sum(dim=1).mean()) for key in ("embedding", "thumbnail")))
