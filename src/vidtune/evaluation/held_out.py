"""The held-out loss, which is measured on the same clips, noise levels and noise at every step of every run."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from vidtune.config.redaction import storable
from vidtune.config.schema import Config
from vidtune.config.text_values import shell_override
from vidtune.data.cache import Memo
from vidtune.data.datasets import Datasets
from vidtune.data.items import DatasetItem
from vidtune.data.order import SampleSpec
from vidtune.data.store import SampleStore
from vidtune.denoiser.batch import MicroBatch, noised_sample
from vidtune.denoiser.experts import trained_adapters
from vidtune.denoiser.loss_mask import is_masked_out
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import ModelEncoder
from vidtune.objectives import Objective
from vidtune.runs.folder import Run
from vidtune.runs.records import FEW_CLIPS, ClipLoss, HeldOutRecord
from vidtune.runs.recovery import stored_config
from vidtune.types import Tensors
from vidtune.utils import console, randomness
from vidtune.utils.console import printable
from vidtune.utils.prefetch import prefetch

# A clip is identified by this many characters of its digest, in the stored results and in the seed of its noise.
_ID_LENGTH = 16

# One rank's share of the held-out clips, each with its encoded sample, by its index in the whole held-out set.
EncodedClips = dict[int, tuple[DatasetItem, Tensors]]


@dataclass
class HeldOutLoss:
    """Measures the loss of each held-out clip at each of a fixed set of noise levels.

    It ignores the run's seed, batch size, dropout and `objective.*` settings, so that runs which differ in them can be
    compared. A clip's loss mask applies, but `loss.mask_floor` does not. If several experts train, each level goes
    to the one that the pipeline uses there.
    """

    adapter: Adapter
    objective: Objective
    clips: EncodedClips
    levels: list[float]

    def measure(self, step: int, model: SyncedForward) -> HeldOutRecord:
        """Measure this rank's clips, and return the losses of all ranks' clips."""
        losses: dict[int, dict[float, float | None]] = {index: {} for index in self.clips}
        # An expert takes all the clips in one turn, since a change of expert may move both between host and device.
        for denoiser, levels in self._levels_by_denoiser().items():
            for index, (item, sample) in self.clips.items():
                losses[index] |= {level: self._loss(model, denoiser, item, sample, level) for level in levels}
            model.finish()
        own = {
            index: ClipLoss(item.digest[:_ID_LENGTH], item.entry.name, [losses[index][level] for level in self.levels])
            for index, (item, _) in self.clips.items()
        }
        by_index = model.dist.all_gather_dict(own)
        experts = tuple(map(self._expert_at, self.levels)) if self.adapter.experts() else ()
        return HeldOutRecord(step, self.levels, [by_index[index] for index in sorted(by_index)], experts)

    def rehearse(self, model: SyncedForward) -> None:
        """Measure only the largest clip, at one level for each expert, which takes as much memory as `measure` does."""
        for denoiser, levels in self._levels_by_denoiser().items():
            if self.clips:
                item, sample = max(self.clips.values(), key=lambda clip: math.prod(clip[0].bucket))
                self._loss(model, denoiser, item, sample, levels[0])
            model.finish()

    def _expert_at(self, level: float) -> str:
        """Name the expert whose range holds a level. As in the pipeline, the boundary belongs to the noisier one."""
        lowest = {name: expert.objective().bounds[0] for name, expert in self.adapter.experts().items()}
        return max((name for name in lowest if lowest[name] <= level), key=lowest.__getitem__)

    def _levels_by_denoiser(self) -> dict[str, list[float]]:
        experts = self.adapter.experts()
        by_denoiser: dict[str, list[float]] = {}
        for level in self.levels:
            adapter = experts[self._expert_at(level)] if experts else self.adapter
            by_denoiser.setdefault(adapter.denoiser, []).append(level)
        return by_denoiser

    def _loss(
        self, model: SyncedForward, denoiser: str, item: DatasetItem, sample: Tensors, level: float
    ) -> float | None:
        # Clips go one at a time, so that not even rounding depends on how the work is batched or shared among ranks.
        generator = randomness.generator("held-out noise", item.digest[:_ID_LENGTH], level)
        batch = MicroBatch([], noised_sample(self.adapter, self.objective, sample, level, 1.0, generator))
        loss_of = functools.partial(batch.loss, adapter=self.adapter, device=model.dist.device, dtype=model.compute)
        loss = float(model.call(loss_of, denoiser))
        return loss if math.isfinite(loss) else None


def prepare_held_out_loss(
    config: Config, adapter: Adapter, dist: DistContext, sources: Datasets, store: SampleStore, memo: Memo
) -> HeldOutLoss | None:
    """Encode the run's held-out clips. Return None if the run is to have no held-out loss.

    This runs the encoders, so call it before the denoiser is loaded. All ranks must call it.
    """
    settings = config.validation
    if not (settings.enabled and settings.clips):
        return None
    clips = encode_held_out_clips(config, adapter, dist, sources.held_out(settings.clips), store, memo)
    if count := sum(dist.all_gather_replicas(len(clips))):
        schedule = describe_schedule(settings.every_steps)
        each = " for each expert" if adapter.experts() else ""
        console.say(f"Held-out loss: {count} clips at {settings.levels} levels{each}, {schedule}")
        if count < FEW_CLIPS and config.checkpoint.keep_best:
            console.say(
                f"With fewer than {FEW_CLIPS} held-out clips, the checkpoint that checkpoint.keep_best keeps may be "
                "the best by chance."
            )
        return HeldOutLoss(adapter, adapter.objective(), clips, noise_levels(adapter, settings.levels))
    if path := config.data.holdout_path:
        command = f"vidtune data {shell_override('data.path', path)}"
        raise UserError(f"data.holdout_path={path} has no usable clip. `{command}` says why.")
    if share := config.data.holdout:
        console.say(
            f"Held-out loss: none, as the dataset is too small to spare clips at data.holdout={share:g}. "
            "Raise that, or set data.holdout_path."
        )
    return None


def noise_levels(adapter: Adapter, count: int) -> list[float]:
    """Return the midpoints of `count` equal parts of the range of each denoiser that trains."""
    return levels_at(adapter, [(part + 0.5) / count for part in range(count)])


def levels_at(adapter: Adapter, shares: Sequence[float]) -> list[float]:
    """Return the noise levels that lie at these shares of the range of each denoiser that trains, in rising order.

    So an expert gets the levels that it would in a run of its own. Levels that were spread evenly over the whole range
    could miss Wan 2.2's high-noise expert, which has an eighth of it or less.
    """
    ranges = sorted(own.objective().bounds for own in trained_adapters(adapter))
    return [round(low + (high - low) * share, 6) for low, high in ranges for share in shares]


def require_same_held_out_clips(run: Run, config: Config, sources: Datasets, dist: DistContext) -> None:
    """Refuse to resume with another `data.holdout_path`, unless it has the clips that the run last measured.

    The losses before and after would not be comparable, and they decide which checkpoint is kept as the best. All ranks
    must call it.
    """
    measured: list[ClipLoss] = []
    searched = 0
    if dist.rank == 0:
        before = stored_config(run) or config
        moved = storable(config).data.holdout_path != before.data.holdout_path
        if moved and (records := sorted(run.validation_dir.glob("step-*.json"))):
            measured = HeldOutRecord.read(records[-1]).clips
            searched = max(before.validation.clips, len(measured))
    measured, searched = dist.from_first_rank((measured, searched))
    present = {item.digest[:_ID_LENGTH] for item in sources.held_out(searched)}
    if absent := [clip.name for clip in measured if clip.id not in present]:
        raise UserError(
            f"data.holdout_path={storable(config).data.holdout_path} lists other clips than those on which {run.dir} "
            f"was validated, such as {printable(absent[0])}.\nRestore it to resume the run, or choose another run.dir."
        )


def encode_held_out_clips(
    config: Config, adapter: Adapter, dist: DistContext, items: list[DatasetItem], store: SampleStore, memo: Memo
) -> EncodedClips:
    """Encode this data-parallel rank's share of `items`, each with its first window of frames and its first caption.

    `store` and `memo` are those of the training data. A clip is left out, with a warning, if it cannot be decoded or
    its loss mask is empty.
    """
    own_items = list(enumerate(items))[dist.dp_rank :: dist.dp_size]
    specs = [SampleSpec(item, 0, 0, item.entry.captions[0] if item.entry.captions else "") for _, item in own_items]
    pre_encoded = any(spec.item.encoded is not None for spec in specs)
    encoder = store.encoder
    if not pre_encoded and config.train.condition_noise is not None:
        # Use the family's default noise on the conditioning, so that runs which differ in theirs take the same test.
        default_noise = dataclasses.replace(config.train, condition_noise=None)
        encoder = ModelEncoder.create(adapter, dataclasses.replace(config, train=default_noise), dist.device)

    own_skips: dict[str, str] = {}

    def skip(spec: SampleSpec, reason: str) -> None:
        own_skips[spec.item.entry.name] = reason

    held_out_store = SampleStore(encoder, None if pre_encoded else store.cache, memo, skip)
    if store.cache:
        held_out_store.share_identity(dist)
    if held_out_store.cache and specs:
        held_out_store.fill(specs)
    samples = [held_out_store.finish(fetched) for fetched in prefetch(held_out_store.fetch, specs, ahead=2)]
    encoder.release()
    for index, (spec, sample) in enumerate(zip(specs, samples, strict=True)):
        if sample and is_masked_out(sample, adapter.given_frames):
            skip(spec, "its loss mask is black in the frames that would be measured")
            samples[index] = None

    for name, reason in dist.all_gather_dict(own_skips).items():
        console.warn(printable(f"skipping the held-out {name}: {reason}."))
    return {index: (item, sample) for (index, item), sample in zip(own_items, samples, strict=True) if sample}


def describe_schedule(every_steps: int | None) -> str:
    """Say when a kind of validation runs, for the summary that a job prints."""
    if every_steps:
        return f"at the start, every {every_steps} steps and at the end"
    return "at the start and at the end"
