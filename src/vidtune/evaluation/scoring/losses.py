"""The scores that come from the denoiser's loss: the held-out loss, and its rise when the conditioning is swapped."""

from collections.abc import Collection, Sequence
from statistics import fmean
from typing import NamedTuple

from vidtune.config.schema import Config
from vidtune.data.cache import Memo
from vidtune.data.items import DatasetItem
from vidtune.data.store import SampleStore
from vidtune.distributed.context import DistContext
from vidtune.evaluation.held_out import HeldOutLoss, encode_held_out_clips, levels_at, noise_levels
from vidtune.evaluation.scoring.inputs import condition_name
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.models.adapter import Adapter
from vidtune.runs.records import FEW_CLIPS, ClipLoss
from vidtune.runs.scores import ClipRise
from vidtune.types import LOSS_MASK, Tensors
from vidtune.utils import console, randomness

# Where in the objective's range the swaps are measured. With less noise the picture itself gives the answer away, and
# with more, the base model's loss depends mostly on how the data's look differs from what it knows.
_SWAP_LEVELS = (0.6, 0.8)
# Each clip is given the caption, and the first frame, of this many others.
_SWAPS = 4
# The number of training clips on which the checkpoints are measured too, if there are too few held-out clips.
_TRAINING_CLIPS_COMPARED = 16


class _Clip(NamedTuple):
    """An encoded clip, with the other clips whose conditioning it is given in turn."""

    item: DatasetItem
    sample: Tensors
    other_captions: list[Tensors]
    other_images: list[Tensors]


class LossProbe:
    """Measures losses on a run's clips. The constructor runs the encoders, so call it before the denoiser is loaded.

    Args:
        config: The run's config.
        adapter: The model family.
        dist: The job's one rank.
        held_out: The held-out clips.
        training: The training clips to check for wrong captions.
        store: The store of the run's training data.
        memo: Its memo.

    Attributes:
        unavailable: Why a swap that the model would take cannot be measured, or None if they all can.
        notes: Sentences on what the figures rest on.
    """

    def __init__(
        self,
        config: Config,
        adapter: Adapter,
        dist: DistContext,
        held_out: Sequence[DatasetItem],
        training: Sequence[DatasetItem],
        store: SampleStore,
        memo: Memo,
    ) -> None:
        self._adapter = adapter
        self._objective = adapter.objective()
        self._levels = noise_levels(adapter, config.validation.levels)
        self._swap_levels = levels_at(adapter, _SWAP_LEVELS)

        text_keys = set(store.encoder.encode_text("")) if adapter.text_parts else set()
        store.encoder.release()
        # The two are encoded apart, because one may come from pre-encoded shards and the other from files.
        encoded = [
            list(encode_held_out_clips(config, adapter, dist, list(items), store, memo).values())
            for items in (held_out, training)
        ]
        everything = encoded[0] + encoded[1]
        self._clips = [_with_swaps(item, sample, everything, text_keys) for item, sample in everything]
        self._held_out = len(encoded[0])
        # A checkpoint may know its training clips' captions by heart, so held-out clips are the better test.
        self._compared = self._held_out + (_TRAINING_CLIPS_COMPARED if self._held_out < FEW_CLIPS else 0)

        self.notes = []
        reasons = []
        if adapter.text_parts and not any(clip.other_captions for clip in self._clips):
            reasons.append("All clips have the same caption, so there is no other to swap in.")
        if adapter.condition_parts and not any(clip.other_images for clip in self._clips):
            reasons.append(f"No two videos share a bucket, so there is no other {condition_name(adapter)} to swap in.")
        self.unavailable = " ".join(reasons) or None
        if any(clip.other_captions or clip.other_images for clip in self._clips):
            if self._compared > self._held_out:
                self.notes.append("Listens is measured on training clips too, which flatters a checkpoint that copies.")
            if len(self._clips) < FEW_CLIPS:
                self.notes.append(f"Listens rests on only {len(self._clips)} clips.")

    def measure(
        self, model: SyncedForward, title: str, every_clip: bool
    ) -> tuple[dict[str, float | None], list[ClipRise]]:
        """Return each held-out clip's loss by its id, and the rises of the compared clips or else of every clip."""
        clips = self._clips if every_clip else self._clips[: self._compared]
        losses, rises = {}, []
        with console.Progress(title, len(clips)) as progress:
            for index, clip in enumerate(clips):
                if index < self._held_out:
                    (measured,) = self._losses(model, clip.item, [clip.sample], self._levels)
                    losses[measured.id] = _mean(measured)
                if clip.other_captions or clip.other_images:
                    rises.append(self._rises(model, clip, compared=index < self._compared))
                progress.advance()
        return losses, rises

    def _rises(self, model: SyncedForward, clip: _Clip, compared: bool) -> ClipRise:
        item, captions = clip.item, len(clip.other_captions)
        # The noise follows from the clip and the level, so only the conditioning differs.
        samples = [clip.sample | swap for swap in ({}, *clip.other_captions, *clip.other_images)]
        own, *swapped = map(_mean, self._losses(model, item, samples, self._swap_levels))

        def rise(losses: list[float | None]) -> float | None:
            finite = [loss for loss in losses if loss is not None]
            return fmean(finite) / own - 1 if own and finite and len(finite) == len(losses) else None

        return ClipRise(item.entry.name, _caption(item), compared, rise(swapped[:captions]), rise(swapped[captions:]))

    def _losses(
        self, model: SyncedForward, item: DatasetItem, samples: list[Tensors], levels: list[float]
    ) -> list[ClipLoss]:
        """Measure several versions of one clip together, so that each expert needs only one turn on the device."""
        clips = {index: (item, sample) for index, sample in enumerate(samples)}
        return HeldOutLoss(self._adapter, self._objective, clips, levels).measure(0, model).clips


def _with_swaps(
    item: DatasetItem, sample: Tensors, clips: Sequence[tuple[DatasetItem, Tensors]], text_keys: Collection[str]
) -> _Clip:
    """Choose, at random but the same in every job, the clips whose captions and first frames a clip is given."""
    image_keys = [key for key in sample if key not in {*text_keys, "mean", "std", LOSS_MASK}]
    captions: dict[str, Tensors] = {}
    images = []
    for other, tensors in sorted(clips, key=lambda clip: randomness.uniform("swap", item.digest, clip[0].digest)):
        if text_keys and _caption(other) not in item.entry.captions and _caption(other) != _caption(item):
            captions.setdefault(_caption(other), {key: tensors[key] for key in text_keys})
        if image_keys and other.bucket == item.bucket and other.digest != item.digest:
            images.append({key: tensors[key] for key in image_keys})
    return _Clip(item, sample, list(captions.values())[:_SWAPS], images[:_SWAPS])


def _caption(item: DatasetItem) -> str:
    return item.entry.captions[0] if item.entry.captions else ""


def _mean(clip: ClipLoss) -> float | None:
    finite = [loss for loss in clip.losses if loss is not None]
    return fmean(finite) if len(finite) == len(clip.losses) else None
