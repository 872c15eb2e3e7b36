"""`vidtune train`."""

import importlib.metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidtune.checkpoint.checkpointer import Checkpointer
from vidtune.checkpoint.resume import (
    find_checkpoint,
    identify_base,
    identify_data,
    open_base,
    record_resume,
    require_same_data,
)
from vidtune.checkpoint.state import TrainingState
from vidtune.config.schema import Config
from vidtune.denoiser.batch import MicroBatch
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import quantiser, resolve_precision
from vidtune.denoiser.selection import describe_selection, resolve_selection
from vidtune.distributed.backends import build_optimizer, create_backend
from vidtune.distributed.context import DistContext
from vidtune.distributed.context_parallel import ContextParallel
from vidtune.distributed.parallelize import build_denoiser
from vidtune.evaluation.validator import Validator
from vidtune.export.exporter import export_last
from vidtune.objectives import TimestepSampler
from vidtune.planning.monitor import MemoryMonitor
from vidtune.runs.folder import Run, is_finished, update_result
from vidtune.training.callbacks import Callback, Ema, StepProfiler, ThroughputMeter
from vidtune.training.dataset import Dataset
from vidtune.training.rehearsal import Rehearsal
from vidtune.training.trainer import Supervisor, fit
from vidtune.utils import console
from vidtune.utils.console import activity
from vidtune.utils.files import write_text
from vidtune.utils.host_memory import free_memory
from vidtune.utils.signals import Interrupted

_LIBRARIES = ("vidtune", "torch", "diffusers", "transformers", "accelerate", "peft")


def run(config: Config) -> None:
    # Under a launcher, only the first rank has seen the run folder.
    dist = DistContext.initialize(config.strategy.context_parallel)
    if dist.all_gather(dist.rank == 0 and is_finished(Run(Path(str(config.run.dir))), config))[0]:
        return
    job = Training(config)
    job.fit(job.build())
    job.release()
    job.finish()


class Training:
    def __init__(self, config: Config) -> None:
        """Settles everything that can be refused, says what will happen, and fills the cache."""
        self.config, self.run = config, Run(Path(str(config.run.dir)))
        self.dist = dist = DistContext.initialize(config.strategy.context_parallel)
        self.resumed = resumed = find_checkpoint(self.run, dist)
        self.done = resumed.step if resumed else 0
        self.forecast = MemoryMonitor(config, dist)
        self.forecast.start()
        self.adapter = adapter = open_base(config.model, resumed)
        self.precision = resolve_precision(config.precision, config.model.native.dtype, dist.device)
        if self.precision.quantised:
            quantiser(self.precision.quantised)
        self.backend = create_backend(config, dist, self.precision)
        self.context = ContextParallel(adapter, dist) if dist.cp_size > 1 else None
        self.levels = TimestepSampler(adapter.objective(), config.objective)
        empty = adapter.parts.empty(adapter.denoiser)
        self.selection = resolve_selection(config.select, adapter, empty)
        self._attention = self.forecast.attention(self.precision.compute)
        self.dataset = Dataset(config, adapter, dist)
        self._facts = self._describe(empty)
        # Before the cache, so that missing keys are refused now and not after hours of encoding.
        self.meta = self._new_draft(empty)
        self._base, self._data = identify_base(adapter, resumed), identify_data(self.dataset.sources)
        if resumed and dist.rank == 0:
            require_same_data(self.run, config, resumed, self._data)
        if config.run.export and self.selection.parameters and dist.rank == 0:
            adapter.parts.require_weights()  # A pipeline needs parts that training may never load.
        activity.note("running the encoders")
        self.watching = Validator(config, self.run, adapter, dist, self.dataset, self.levels, self.precision)
        self._rehearsal = Rehearsal(config, self.run, adapter, self.selection, self._base, self._loss_of, self.done)
        self._rehearsed = False
        self._fill_cache()

    def _describe(self, empty: nn.Module) -> dict[str, Any]:
        """Returns what result.json says of the job."""
        adapter, dist, train = self.adapter, self.dist, self.config.train
        console.say(f"Run: {self.run.dir}\nModel: {adapter.parts}, {adapter.denoiser} ({type(empty).__name__})")
        teams = f" in teams of {dist.cp_size}" if dist.cp_size > 1 else ""
        console.say(f"Device: {dist.world_size} × {dist.device.type}{teams}; {self.precision}")
        console.say(f"Attention: {self._attention}")
        console.say(f"Objective: {type(self.levels.objective).__name__}, {self.levels.describe()}")
        console.say(f"Steps: {train.steps} of {train.batch_size} clips, up to {train.micro_batch} a device at a time")
        if (warmup := self.config.optim.warmup_steps or 0) > train.steps:
            console.warn(f"optim.warmup_steps={warmup} outlasts the run, which never reaches optim.lr or its schedule.")
        counts = describe_selection(self.config, empty, self.selection)
        self.dataset.describe()
        libraries = {*_LIBRARIES, *self.backend.libraries}
        versions = {name: importlib.metadata.version(name) for name in sorted(libraries)}
        settings = {"precision": str(self.precision), "attention": self._attention.name}
        return {"processes": dist.world_size, **settings, **counts, "versions": versions}

    def _new_draft(self, empty: nn.Module | None = None) -> MetaDenoiser:
        return MetaDenoiser(self.adapter, self.selection, self.precision, self.config.train.seed, empty)

    def _fill_cache(self) -> None:
        if self.config.run.rehearse and self.dataset.lacks_entries(self.done):
            # Encoding can take hours, so the rehearsal comes first. The encoders then need the denoiser's memory.
            self._prepare(self.build())
            self.release()
            self.backend, self.meta = create_backend(self.config, self.dist, self.precision), self._new_draft()
        activity.note("running the encoders")
        self.dataset.encode(self.done)

    def build(self) -> nn.Module:
        activity.note("loading the denoiser")
        return build_denoiser(self.meta, self.backend, self.context, self._attention.kernel)

    def _prepare(self, model: nn.Module) -> TrainingState:
        config, backend, rehearsal = self.config, self.backend, self._rehearsal
        backend.prepare(model, build_optimizer(config, self.meta))
        bucket = self.dataset.largest_bucket() if config.run.rehearse else None
        rehearsal.prime(backend, bucket)
        state = TrainingState(backend, Ema(backend, config.ema.decay) if config.ema.decay else None)
        if self._rehearsed:
            rehearsal.require_disk(state)  # The cache may have taken the room.
        elif bucket:
            rehearsal.perform(state, bucket, self.watching)
            self._rehearsed = True
        return state

    def fit(self, model: nn.Module, *observers: Callback) -> None:
        """`observers` see each step before it is logged."""
        config, backend, resumed = self.config, self.backend, self.resumed
        self.forecast.training_begins()
        state = self._prepare(model)
        steps = self.dataset.batches(self.levels, resumed.state["position"] if resumed else None)
        if resumed:
            activity.note(f"restoring step {resumed.step}")
            state.restore(resumed)
        self._open_record()
        observers = (*self._meters(), *observers, *filter(None, [state.ema]))
        saver = Checkpointer(state, self.selection.lora, self._base, config.checkpoint.background_gib)
        supervisor = Supervisor(config, self.run, state, saver, self.watching, self._data_state, resumed)
        try:
            with supervisor.supervising():
                fit(config, backend, steps, self._loss_of, (*observers, supervisor), self.done)
        except Interrupted:
            self.watching.close()
            self.dist.all_gather(None)  # When one rank ends the rest are cut short, so none may still be writing.
            raise
        except Exception:
            self.watching.close(failed=True)
            raise
        self.watching.close()
        self._record(skipped=self.dataset.skipped(), **self.forecast.peaks())

    def _meters(self) -> list[Callback]:
        dist, profiled = self.dist, self.config.speed.profile_step
        meters: list[Callback] = [
            ThroughputMeter(self.adapter, self.config.train.batch_size, self.forecast.sample_cost(self.adapter))
        ]
        if profiled and dist.rank == 0:
            meters.append(
                StepProfiler(profiled, self.done, self.run.dir / "profile.json.gz", dist.device.type == "cuda")
            )
        return meters

    def _open_record(self) -> None:
        first = self.dist.rank == 0
        if self.resumed and first:
            record_resume(self.run, self.config, self.resumed)
        self.watching.forget_after(self.done if self.resumed else -1)
        self.watching.restore(self.run.result.get("tracker") if first else None)
        console.say(f"Engine: {self.backend.engine}")
        self._record(**self._facts, engine=self.backend.engine, tracker=self.watching.state())
        for name, text in self.backend.files().items() if first else ():
            write_text(self.run.dir / name, text)

    def _data_state(self) -> dict[str, Any]:
        return {"dataset": self._data, "position": self.dataset.position()}

    def _loss_of(self, batch: MicroBatch, wrapped: nn.Module) -> torch.Tensor:
        return batch.loss(wrapped, self.adapter, self.dist.device, self.precision.compute)

    def release(self) -> None:
        """The export reads the checkpoint, and has the memory to itself."""
        self.dataset.encoder.release()
        self.backend.close()
        del self.backend, self.meta
        free_memory()

    def finish(self) -> None:
        if self.dist.rank == 0:
            console.say(f"Saved {self.run.checkpoints[-1]}")
            if self.config.run.export:
                export_last(self.config, self.adapter, self.run)
        self._record(status="completed")

    def _record(self, **fields: object) -> None:
        if self.dist.rank == 0:
            update_result(self.run, **fields)
