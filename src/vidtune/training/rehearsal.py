"""A dry run of everything that could fail hours into a run: the largest step, validation, saving and the export.

It happens before the first step, and changes no weight. `run.rehearse=false` turns off all of it but `trial_step`.
"""

import math
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass

from vidtune.checkpoint.format import BaseModel, Checkpoint
from vidtune.checkpoint.state import TrainingState
from vidtune.checkpoint.writer import CheckpointWriter
from vidtune.config.optimizers import OPTIMIZERS
from vidtune.config.validate_shortcuts import routing_ratios
from vidtune.denoiser.experts import trained_adapters
from vidtune.denoiser.selection import Selection
from vidtune.export.abridged import abridge
from vidtune.export.exporter import write_export
from vidtune.export.formats import other_components_bytes
from vidtune.export.trained import TrainedWeights
from vidtune.runs.folder import Run
from vidtune.training.trainer import Trainer
from vidtune.types import Bucket
from vidtune.utils import console
from vidtune.utils.console import activity
from vidtune.utils.files import format_size, free_space, require_space, scratch
from vidtune.utils.modules import CPU

# A save that takes longer is warned of. This is the time that submitit gives a job by default.
_SLOW_SAVE_SECONDS = 120


def trial_step(trainer: Trainer, bucket: Bucket | None, accumulate: bool = False, routed: float = 0.0) -> None:
    """Take a step at a learning rate of 0 on samples of weight 0. `Backend.reset_optimizer` later undoes it.

    Every job takes one, for two reasons. It makes the optimizer allocate its state, so that memory and checkpoints have
    their real size. And DDP regroups its gradients after its first step, which would otherwise round differently after
    a resume. A run of several experts takes such a step on each.

    Args:
        trainer: A trainer that has not yet trained or loaded a checkpoint.
        bucket: The shape of a full micro-batch, or None for one sample of the smallest size.
        accumulate: Whether to take two micro-batches if the run does, so that the second runs beside the gradients.
        routed: The share of the tokens that token routing drops.
    """
    train, adapter, backend = trainer.config.train, trainer.adapter, trainer.backend
    samples_per_rank = math.ceil(train.batch_size / trainer.dist.dp_size)
    size = min(samples_per_rank, train.micro_batch) if bucket else 1
    count = min(samples_per_rank, 2) if accumulate else 1
    activity.note(f"rehearsing a step on {size} × bucket {bucket or adapter.geometry().smallest()} (F×H×W)")
    micro_batches = [trainer.dataloader.trial_batch(bucket, size, routed) for _ in range(count)]

    experts: list[str | None] = [*trainer.experts.components] if trainer.experts else [None]
    loss_scale = backend.loss_scale()
    # The built-in optimizers are known to leave the weights alone in such a step.
    with nullcontext() if trainer.config.optim.name in OPTIMIZERS else backend.restoring_weights():
        for expert in experts:
            trainer.train_step(micro_batches, lr_scale=0.0, expert=expert)
    if loss_scale:
        backend.set_loss_scale(loss_scale)


@dataclass
class Rehearsal:
    """Rehearses one trainer's run. All ranks must make the same calls."""

    trainer: Trainer
    run: Run
    selection: Selection
    base: BaseModel
    start_step: int  # The step that this job resumes after, or 0.

    def perform(self, bucket: Bucket) -> None:
        """Rehearse a step on `bucket`, validation, a checkpoint and the export, and check the free disk space.

        Call it once the optimizer's state and the EMA are allocated, so that memory is at its peak.
        """
        trainer, started = self.trainer, time.perf_counter()
        trial_step(trainer, bucket, accumulate=True)
        if ratios := routing_ratios(trainer.config.speed):
            with _rehearsing("token routing"):
                trial_step(trainer, bucket, routed=max(ratios))
        self.require_disk_space()
        with _rehearsing("validation"), trainer.ema_weights():
            trainer.validator.rehearse(trainer.backend)
        self._save_and_export()
        saving = "a checkpoint, the export" if trainer.config.run.export else "a checkpoint"
        console.say(f"Rehearsed a step on {bucket}, {saving} and validation in {time.perf_counter() - started:.0f} s")

    def require_disk_space(self) -> None:
        """Refuse a run whose checkpoints and export cannot fit on the disk, and warn of one whose may not."""
        config = self.trainer.config
        size = self._checkpoint_bytes()  # This may be a collective call, so it comes before the other ranks leave.
        if self.trainer.dist.rank != 0:
            return
        existing = self.run.checkpoints
        existing_bytes = sum(path.stat().st_size for folder in existing for path in folder.iterdir())
        export_bytes = self._export_bytes()
        settings, steps_left = config.checkpoint, config.train.steps - self.start_step
        certain_saves = math.ceil(steps_left / (settings.every_steps or config.train.steps))
        kept_lora_bytes = certain_saves * self._lora_bytes() if settings.keep_lora else 0

        def bytes_needed(saves: int, kept: int) -> int:
            count = saves + len(existing)
            # An old checkpoint is deleted only once the new one is whole, and the export is written after the last.
            while_saving = size * min(count, kept + 1)
            while_exporting = size * min(count, kept) + export_bytes
            return max(while_saving, while_exporting) + kept_lora_bytes - existing_bytes

        remedy = f"Set run.dir to a larger disk, or lower checkpoint.keep_last (each takes {format_size(size)})."
        require_space(self.run.dir, bytes_needed(certain_saves, settings.keep_last), "Saving", remedy)
        # How many saves the clock or the held-out loss will ask for is not known yet.
        most = bytes_needed(steps_left, settings.keep_last + settings.keep_best)
        if most > free_space(self.run.dir):
            console.warn(f"checkpoints may come to need {format_size(most)}, which is more than is free. {remedy}")

    def _checkpoint_bytes(self) -> int:
        return sum(self.trainer.checkpointer.state.sizes())

    def _export_bytes(self) -> int:
        """Return the export's size with the denoiser in fp32, which is an upper bound."""
        adapter = self.trainer.adapter
        if not self.trainer.config.run.export:
            return 0
        if self.selection.parameters:
            trained = sum(adapter.parts.size(own.denoiser) for own in trained_adapters(adapter))
            return 4 * trained + other_components_bytes(adapter)
        return self._lora_bytes()

    def _lora_bytes(self) -> int:
        backend = self.trainer.backend
        return 4 * sum(map(backend.numel, backend.parameter_names))

    def _save_and_export(self) -> None:
        """Save and export a model cut down to its first trainable block and all that lies outside the blocks."""
        config, backend, dist = self.trainer.config, self.trainer.backend, self.trainer.dist
        adapter, lora, dropped_prefixes = abridge(self.trainer.adapter, config.model.options, self.selection)
        kept = {name for name in backend.parameter_names if not name.startswith(tuple(dropped_prefixes))}
        state = TrainingState(backend, self.trainer.ema, only=kept)
        # The small checkpoint is written in the background only if the real ones will be.
        limit = config.checkpoint.background_gib
        background_gib = limit if self._checkpoint_bytes() <= limit * 2**30 else 0

        with scratch(self.run.dir / "rehearsal") as folder:
            checkpoint = None
            with _rehearsing("a checkpoint"):
                with closing(CheckpointWriter(state, lora, self.base, background_gib)) as writer:
                    started = time.perf_counter()
                    writer.write(folder / "checkpoint", 0, {})
                    writer.wait()
                    seconds = time.perf_counter() - started
                if not background_gib:
                    self._warn_if_saving_is_slow(seconds, sum(state.sizes()))
                if dist.rank == 0:
                    checkpoint = Checkpoint.open(folder / "checkpoint")
                    checkpoint.verify()
            if checkpoint and config.run.export:
                with _rehearsing("the export", way_out=" run.export=false trains without it."):
                    # This runs on the CPU, since training still holds the GPU that the real export will have to itself.
                    write_export(config, adapter, TrainedWeights.of(checkpoint), None, folder / "export", device=CPU)
        dist.barrier()  # The other ranks wait for the first one's export.

    def _warn_if_saving_is_slow(self, rehearsed_seconds: float, rehearsed_bytes: int) -> None:
        """Estimate from the small checkpoint how long training will wait for a real one."""
        size = self._checkpoint_bytes()
        seconds = rehearsed_seconds * size / rehearsed_bytes
        if seconds > _SLOW_SAVE_SECONDS:
            console.warn(
                f"at the rehearsal's speed, training will wait about {seconds / 60:.0f} min for each checkpoint of "
                f"{format_size(size)}. A scheduler must send its signal to stop at least that long before it kills "
                "the job. To wait less, put run.dir on a faster disk that all nodes share, or save less often with "
                "checkpoint.every_minutes and checkpoint.every_steps."
            )


@contextmanager
def _rehearsing(what: str, way_out: str = "") -> Iterator[None]:
    """Tell the user, if an error comes up, that it was in the rehearsal and cost no training."""
    activity.note(f"rehearsing {what}")
    try:
        yield
    except Exception as error:
        error.add_note(f"This came up while rehearsing {what}, before any training.{way_out}")
        raise
