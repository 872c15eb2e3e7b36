"""`Metric`, the interface of a measure of the sample videos, and the code that applies a run's metrics."""

from abc import ABC, abstractmethod
from collections.abc import Container, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from vidtune.checkpoint.own_state import Stateful
from vidtune.data import video
from vidtune.errors import UserError
from vidtune.runs.records import SampleIndex, SampleVideo

# In metrics.jsonl, the name of each figure that is measured on the samples starts with this.
PREFIX = "samples/"


class Metric(Stateful, ABC):
    """A measure of the sample videos, which `validation.metrics` names by its class path.

    The constructor's parameters are the entry's `options`. A metric exists on the first rank only. It is called
    without gradients after each set of samples, while the denoiser still takes up its memory on the GPU.
    """

    @abstractmethod
    def __call__(self, videos: Sequence[torch.Tensor], requests: Sequence[SampleVideo]) -> Mapping[str, float]:
        """Measure one set of sample videos.

        Args:
            videos: Each video as uint8 RGB [frames, height, width, 3] on the CPU, as read back from its MP4 file.
            requests: What each video was sampled from, such as its `prompt` and its `seed`.

        Returns:
            Figures by name. Each is logged as `samples/NAME`, in the same line as the step's held-out loss.
        """


def measure_samples(metrics: Sequence[Metric], folder: Path, taken: Container[str] = ()) -> dict[str, float]:
    """Apply the metrics to the sample videos in `folder`, and return their figures under the names that are logged.

    `taken` holds the names that the step's line has already.
    """
    if not metrics:
        return {}
    requests = SampleIndex.open(folder).videos
    videos = [read_whole(folder / request.file) for request in requests]
    figures: dict[str, float] = {}
    for metric in metrics:
        with torch.no_grad():
            returned = metric(videos, requests)
        for name, value in _as_floats(metric, returned).items():
            if PREFIX + name in figures or PREFIX + name in taken:
                raise UserError(f"{type(metric).__name__} returns {name}, which another metric also logs. Rename it.")
            figures[PREFIX + name] = value
    return figures


def read_whole(path: Path) -> torch.Tensor:
    """Return every frame of a video that has a constant frame rate, as uint8 [F, H, W, 3]."""
    info = video.probe(path)
    middles = (np.arange(info.frames) + 0.5) / info.fps
    return torch.from_numpy(video.read(path, middles.tolist(), (info.height, info.width)))


def _as_floats(metric: Metric, returned: Any) -> dict[str, float]:
    try:
        return {str(name): float(value) for name, value in returned.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError):
        raise UserError(f"{type(metric).__name__} must return a dict of single numbers, by name.") from None
