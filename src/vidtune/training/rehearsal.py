"""Does once, before the first step, everything that could fail later. It changes no weight."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vidtune.checkpoint.checkpointer import Checkpointer
from vidtune.checkpoint.format import BaseModel, Checkpoint
from vidtune.checkpoint.state import TrainingState
from vidtune.config.schema import Config
from vidtune.denoiser.batch import MicroBatch, collate, padding_sample
from vidtune.denoiser.selection import Selection
from vidtune.distributed.base import Backend
from vidtune.evaluation.validator import Validator
from vidtune.export.abridged import abridge
from vidtune.export.exporter import write_export
from vidtune.models.adapter import Adapter
from vidtune.runs.folder import Run
from vidtune.training.trainer import LossOf, take_step
from vidtune.types import Bucket
from vidtune.utils import console
from vidtune.utils.console import activity
from vidtune.utils.files import free_space, require_space, scratch
from vidtune.utils.modules import CPU


@dataclass
class Rehearsal:
    config: Config
    run: Run
    adapter: Adapter
    selection: Selection
    base: BaseModel
    loss_of: LossOf
    # The steps that earlier jobs took.
    done: int

    def prime(self, backend: Backend, bucket: Bucket | None, accumulating: bool = False) -> None:
        """A step at a rate of 0 on samples of weight 0: a micro-batch from `bucket`, or one of the smallest size.

        Every job takes one. It makes the optimizer allocate its state, for a checkpoint to be copied into. And DDP
        regroups its gradients after its first step, which would otherwise round differently after each resume.
        """
        train = self.config.train
        each = math.ceil(train.batch_size / backend.dist.dp_size)
        clips, calls = min(each, train.micro_batch) if bucket else 1, min(each, 2) if accumulating else 1
        activity.note(f"rehearsing a step on {clips} × bucket {bucket or self.adapter.geometry().smallest()} (F×H×W)")
        row, scale = padding_sample(self.adapter, self.adapter.objective(), bucket), backend.loss_scale()
        batches = [MicroBatch([], collate([row] * clips, backend.dist.device)) for _ in range(calls)]
        take_step(self.config, backend, 0, batches, self.loss_of, 0.0)
        # Gradients of 0 leave Adam's moments at 0, so only the counts have to be set back.
        for group in backend.local_shards():
            for name in group:
                if (count := backend.optimizer_state(name).get("step")) is not None:
                    count.zero_()
        if scale:
            backend.set_loss_scale(scale)

    def perform(self, state: TrainingState, bucket: Bucket, watching: Validator) -> None:
        """After `prime`, so that memory is at its peak: optimizer state, EMA and accumulated gradients."""
        backend, start = state.backend, time.perf_counter()
        self.prime(backend, bucket, accumulating=True)
        self.require_disk(state)
        with _rehearsing("validation"), state.averaged():
            watching.rehearse(backend)
        self._save_and_export(state)
        endings = ["a checkpoint", *["the export"] * self.config.run.export]
        console.say(
            f"Rehearsed a step on {bucket}, {', '.join(endings)} and validation in {time.perf_counter() - start:.0f} s"
        )

    def require_disk(self, state: TrainingState) -> None:
        size, settings, left = sum(state.sizes()), self.config.checkpoint, self.config.train.steps - self.done
        if state.backend.dist.rank != 0:
            return
        present = sum(path.stat().st_size for folder in self.run.checkpoints for path in folder.iterdir())

        def needed(saves: int, kept: int) -> int:
            count = saves + len(self.run.checkpoints)
            # An old checkpoint goes only once the new one is whole, and the export is written after the last.
            return max(size * min(count, kept + 1), size * min(count, kept) + self._export_size(state)) - present

        remedy = f"Set run.dir to a larger disk, or lower checkpoint.keep_last (each takes {size / 2**30:.1f} GiB)."
        certain = math.ceil(left / (settings.every_steps or self.config.train.steps))
        require_space(self.run.dir, needed(certain, settings.keep_last), "Saving", remedy)
        # How many saves the clock or the held-out loss will ask for is not known yet.
        if (most := needed(left, settings.keep_last + settings.keep_best)) > free_space(self.run.dir):
            console.warn(f"checkpoints may come to need {most / 2**30:.1f} GiB, which is more than is free. {remedy}")

    def _export_size(self, state: TrainingState) -> int:
        """In fp32, which is an upper bound."""
        if not self.config.run.export:
            return 0
        if self.selection.parameters:
            return 4 * self.adapter.parts.size(self.adapter.denoiser)
        return 4 * sum(map(state.backend.numel, state.backend.parameter_names))

    def _save_and_export(self, state: TrainingState) -> None:
        """Of the first block that trains, with all that lies outside the blocks."""
        config, backend = self.config, state.backend
        adapter, lora, dropped = abridge(self.adapter, config.model.options, self.selection)
        kept = {name for name in backend.parameter_names if not name.startswith(tuple(dropped))}
        # The small checkpoint takes the path that the real ones will.
        limit = config.checkpoint.background_gib
        background_gib = limit if sum(state.sizes()) <= limit * 2**30 else 0
        with scratch(self.run.dir / "rehearsal") as folder:
            with _rehearsing("a checkpoint"):
                saver = Checkpointer(TrainingState(backend, state.ema, kept), lora, self.base, background_gib)
                checkpoint = _save(saver, folder / "checkpoint", backend.dist.rank)
            if checkpoint and config.run.export:
                with _rehearsing("the export"):
                    # On the host, since the GPU still holds what the real export will have to itself.
                    write_export(config, adapter, checkpoint, None, folder / "export", device=CPU)
        backend.dist.all_gather(None)


def _save(saver: Checkpointer, folder: Path, rank: int) -> Checkpoint | None:
    saver.save(folder, 0, {})
    saver.wait()
    saver.close()
    if rank != 0:
        return None
    checkpoint = Checkpoint.open(folder)
    checkpoint.verify()
    return checkpoint


@contextmanager
def _rehearsing(what: str) -> Iterator[None]:
    activity.note(f"rehearsing {what}")
    try:
        yield
    except Exception as error:
        way_out = " run.export=false trains without it." * (what == "the export")
        error.add_note(f"This came up while rehearsing {what}, before any training.{way_out}")
        raise
