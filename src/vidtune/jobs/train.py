"""`vidtune train`."""

import contextlib
import importlib.metadata
import math
import resource
import sys
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from vidtune import console, denoiser, precision
from vidtune.backends.context_parallel import ContextParallel
from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.files import require_space, write_text
from vidtune.freeing import free_memory
from vidtune.jobs import assembly
from vidtune.jobs.dataset import Dataset
from vidtune.jobs.export import export
from vidtune.jobs.summary import describe_selection
from vidtune.models.opening import open_adapter
from vidtune.objectives import Levels
from vidtune.quantisation import quantiser
from vidtune.runs import Run, record
from vidtune.selection.resolve import resolve
from vidtune.training.batches import MicroBatch
from vidtune.training.checkpoints import Checkpoint, Checkpointer
from vidtune.training.loop import fit
from vidtune.training.metrics import MetricsLog

_LIBRARIES = ("vidtune", "torch", "diffusers", "transformers", "accelerate", "peft")


def run(config: Config) -> None:
    job = Training(config)
    job.fit(job.build())
    job.release()
    job.finish()


class Training:
    def __init__(self, config: Config) -> None:
        """Settles everything that can be refused, says what will happen, and fills the cache."""
        self.config, self.run = config, Run(Path(str(config.run.dir)))
        self.world = world = World.join(config.strategy.context_parallel)
        self.adapter = adapter = open_adapter(config.model)
        self.precision = precision.resolve(config.precision, config.model.native.dtype, world.device)
        if self.precision.quantised:
            quantiser(self.precision.quantised)
        self.backend = assembly.open_backend(config, world, self.precision)
        self.context = ContextParallel(adapter, world) if world.team > 1 else None
        self.levels = Levels(adapter.objective(), config.objective)
        empty = adapter.parts.empty(adapter.denoiser)
        self.selection = resolve(config.select, adapter, empty)
        self.dataset = Dataset(config, adapter, world)
        self._describe(empty)
        # Before the cache, so that missing keys are refused now and not after hours of encoding.
        self.draft = denoiser.Draft(adapter, self.selection, self.precision, config.train.seed)
        self.dataset.encode()
        if world.rank == 0:
            self._secure_the_ending()

    def _secure_the_ending(self) -> None:
        """What the last save and the export will need is asked for now, while failing costs no training."""
        config, selection = self.config, self.selection
        trained = sum(value.nbytes for value in denoiser.trainable(self.draft.model).values())
        saves = math.ceil(config.train.steps / (config.checkpoint.every_steps or config.train.steps))
        # An old checkpoint goes only once the new one is whole, and the export is at least as large as one.
        kept = min(saves, config.checkpoint.keep_last)
        size = trained * (kept + (saves > kept or config.run.export))
        require_space(self.run.dir, size, "Saving", "Set run.dir to a larger disk, or lower checkpoint.keep_last.")
        if config.run.export and selection.parameters:
            self.adapter.parts.require_weights()

    def _describe(self, empty: nn.Module) -> None:
        adapter, world, train = self.adapter, self.world, self.config.train
        console.say(f"Run: {self.run.dir}\nModel: {adapter.parts}, {adapter.denoiser} ({type(empty).__name__})")
        teams = f" in teams of {world.team}" if world.team > 1 else ""
        console.say(f"Device: {world.ranks} × {world.device.type}{teams}; {self.precision}")
        console.say(f"Objective: {type(self.levels.objective).__name__}, {self.levels.describe()}")
        console.say(f"Steps: {train.steps} of {train.batch_size} clips, up to {train.micro_batch} a device at a time")
        if (warmup := self.config.optim.warmup_steps or 0) > train.steps:
            console.warn(f"optim.warmup_steps={warmup} outlasts the run, which never reaches optim.lr or its schedule.")
        counts = describe_selection(self.config, empty, self.selection)
        self.dataset.describe()
        libraries = {*_LIBRARIES, self.config.strategy.backend} - {"fsdp"}
        versions = {name: importlib.metadata.version(name) for name in sorted(libraries)}
        self._record(processes=world.ranks, precision=str(self.precision), **counts, versions=versions)

    def build(self) -> nn.Module:
        return assembly.build(self.draft, self.backend, self.context)

    def fit(self, model: nn.Module) -> None:
        config, backend, world, steps = self.config, self.backend, self.world, self.config.train.steps
        backend.prepare(model, assembly.optimizer_for(config, self.draft))
        console.say(f"Engine: {backend.engine}")
        self._record(engine=backend.engine)
        for name, text in backend.files().items() if world.rank == 0 else ():
            write_text(self.run.dir / name, text)

        def loss_of(batch: MicroBatch, wrapped: nn.Module) -> torch.Tensor:
            return batch.loss(wrapped, self.adapter, world.device, self.precision.compute)

        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self.run.metrics_file.open("a")) if world.rank == 0 else None
            log = MetricsLog(file, stack.enter_context(console.Progress("Training", steps)), steps)
            saver = Checkpointer(self.run, config, backend, self.selection.lora, self.adapter.parts.commit)
            if cuda := world.device.type == "cuda":
                torch.cuda.reset_peak_memory_stats()
            fit(config, backend, self.dataset.batches(self.levels), loss_of, (log, saver))
        tenth = max(1, len(log.losses) // 10)
        console.say(f"Loss: {fmean(log.losses[:tenth]):.4f} at the start, {fmean(log.losses[-tenth:]):.4f} at the end")
        self._record(skipped=self.dataset.skipped(), **_peak_memory(cuda))

    def release(self) -> None:
        """The export reads the checkpoint, and has the memory to itself."""
        self.dataset.encoder.release()
        self.backend.close()
        del self.backend, self.draft
        free_memory()

    def finish(self) -> None:
        if self.world.rank == 0:
            console.say(f"Saved {self.run.checkpoints[-1]}")
            if self.config.run.export:
                export(self.config, self.adapter, Checkpoint.open(self.run.checkpoints[-1]), None, self.run.export_dir)
        self._record(status="completed")

    def _record(self, **fields: object) -> None:
        if self.world.rank == 0:
            record(self.run, **fields)


def _peak_memory(cuda: bool) -> dict[str, float]:
    host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks = {"host_peak_gib": host} | ({"gpu_peak_gib": torch.cuda.max_memory_allocated()} if cuda else {})
    return {name: round(size / 2**30, 3) for name, size in peaks.items()}
