"""`vidtune train`."""

import contextlib
import importlib.metadata
import resource
import sys
from pathlib import Path
from statistics import fmean

import torch
from torch import nn

from vidtune import console, denoiser, precision
from vidtune.backends.accelerate import AccelerateBackend
from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.jobs.dataset import Dataset
from vidtune.jobs.export import export
from vidtune.jobs.summary import describe_selection
from vidtune.memory.checkpointing import checkpoint_blocks
from vidtune.models.attention import FusedAttention, route_attention
from vidtune.models.encoders import free_memory
from vidtune.models.opening import open_adapter
from vidtune.objectives import Levels
from vidtune.quantisation import quantiser
from vidtune.runs import Run, record
from vidtune.selection.resolve import resolve
from vidtune.training.batches import MicroBatch
from vidtune.training.checkpoints import Checkpoint, Checkpointer
from vidtune.training.loop import fit
from vidtune.training.metrics import MetricsLog
from vidtune.training.optim import make_optimizer

_LIBRARIES = ("vidtune", "torch", "diffusers", "transformers", "accelerate", "peft")


def run(config: Config) -> None:
    job = Training(config)
    job.fit(job.build())
    job.finish()


class Training:
    def __init__(self, config: Config) -> None:
        """Settles everything that can be refused, and says what will happen. No weight is loaded yet."""
        self.config, self.run = config, Run(Path(str(config.run.dir)))
        self.world = world = World.join()
        self.backend = AccelerateBackend(world)
        self.adapter = adapter = open_adapter(config.model)
        self.precision = precision.resolve(config.precision, config.model.native.dtype, world.device)
        if self.precision.quantised:
            quantiser(self.precision.quantised)
        self.levels = Levels(adapter.objective(), config.objective)
        empty = adapter.parts.empty(adapter.denoiser)
        self.selection = resolve(config.select, adapter, empty)
        self.dataset = Dataset(config, adapter, world)
        adapter.parts.weights(adapter.denoiser, empty)  # Refuses missing keys now, not after hours of caching.

        train = config.train
        console.say(f"Run: {self.run.dir}\nModel: {adapter.parts}, {adapter.denoiser} ({type(empty).__name__})")
        console.say(f"Device: {world.ranks} × {world.device.type}; {self.precision}")
        console.say(f"Objective: {type(self.levels.objective).__name__}, {self.levels.describe()}")
        console.say(f"Steps: {train.steps} of {train.batch_size} clips, up to {train.micro_batch} a device at a time")
        counts = describe_selection(config, empty, self.selection)
        self.dataset.describe()
        versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
        self._record(processes=world.ranks, precision=str(self.precision), **counts, versions=versions)
        self.dataset.encode()

    def build(self) -> nn.Module:
        config = self.config
        model = denoiser.build(self.adapter, self.selection, self.precision, self.world.device, config.train.seed)
        precision.shield_from_autocast(model)
        route_attention(model, FusedAttention())
        if config.memory.checkpointing == "all":
            checkpoint_blocks(denoiser.blocks(model, self.adapter).values())
        return model.train()

    def fit(self, model: nn.Module) -> None:
        config, backend, world, adapter = self.config, self.backend, self.world, self.adapter
        optimizer = make_optimizer(denoiser.trainable(model), self.selection.rate, config.optim)
        backend.prepare(model, optimizer, self.precision, config.optim.max_grad_norm)
        self._record(engine=backend.engine)
        cuda = world.device.type == "cuda"

        def loss_of(batch: MicroBatch, wrapped: nn.Module) -> torch.Tensor:
            return batch.loss(wrapped, adapter, world.device, self.precision.compute)

        with contextlib.ExitStack() as stack:
            file = stack.enter_context(self.run.metrics_file.open("a")) if world.rank == 0 else None
            log = MetricsLog(
                file, stack.enter_context(console.Progress("Training", config.train.steps)), config.train.steps
            )
            saver = Checkpointer(self.run, config, backend, self.selection.lora, adapter.parts.commit)
            if cuda:
                torch.cuda.reset_peak_memory_stats()
            fit(config, backend, self.dataset.batches(self.levels), loss_of, (log, saver))
        tenth = max(1, len(log.losses) // 10)
        console.say(f"Loss: {fmean(log.losses[:tenth]):.4f} at the start, {fmean(log.losses[-tenth:]):.4f} at the end")
        self._record(skipped=self.dataset.skipped(), **_peak_memory(cuda))

    def finish(self) -> None:
        self.dataset.encoder.release()
        self.backend.close()
        free_memory()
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
