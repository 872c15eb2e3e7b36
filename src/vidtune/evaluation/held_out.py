"""Held-out loss: the same clips, levels and noise at every step of every run."""

import functools
import math
from collections.abc import Mapping

from vidtune.data.items import DatasetItem
from vidtune.denoiser.batch import MicroBatch, noised_sample
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.models.adapter import Adapter
from vidtune.objectives import Objective
from vidtune.runs.records import ClipLoss, HeldOut
from vidtune.types import Tensors
from vidtune.utils import randomness

_ID_LENGTH = 16


class HeldOutLoss:
    """It ignores the run's seed, batch size, dropout and `objective.*`, so that runs which differ in them compare."""

    def __init__(
        self, adapter: Adapter, objective: Objective, clips: Mapping[int, tuple[DatasetItem, Tensors]], levels: int
    ) -> None:
        """`clips` is this replica's share, encoded, by place in the whole set."""
        self._adapter, self._objective, self._clips = adapter, objective, clips
        low, high = objective.bounds
        self.levels = [round(low + (high - low) * (slot + 0.5) / levels, 6) for slot in range(levels)]

    def measure(self, step: int, model: SyncedForward) -> HeldOut:
        """All ranks get the whole result."""
        own = {}
        for place, (item, sample) in self._clips.items():
            losses = [self._loss(model, item, sample, level) for level in self.levels]
            own[place] = ClipLoss(item.digest[:_ID_LENGTH], str(item.entry.path), losses)
        model.finish()
        found = {place: clip for some in model.dist.all_gather(own) for place, clip in some.items()}
        return HeldOut(step, self.levels, [found[place] for place in sorted(found)])

    def rehearse(self, model: SyncedForward) -> None:
        if largest := max(self._clips.values(), key=lambda clip: math.prod(clip[0].bucket), default=None):
            self._loss(model, *largest, self.levels[0])
        model.finish()

    def _loss(self, model: SyncedForward, item: DatasetItem, sample: Tensors, level: float) -> float | None:
        # One at a time, so that not even rounding depends on how the work was batched or shared.
        generator = randomness.generator("held-out noise", item.digest[:_ID_LENGTH], level)
        batch = MicroBatch([], noised_sample(self._adapter, self._objective, sample, level, 1.0, generator))
        use = functools.partial(batch.loss, adapter=self._adapter, device=model.dist.device, dtype=model.compute)
        loss = float(model.call(use))
        return loss if math.isfinite(loss) else None
