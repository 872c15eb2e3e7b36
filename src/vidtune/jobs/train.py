"""`vidtune train`: builds the parts of a run from its config, trains, and exports the result.

Every rank runs this. The loop itself is in `training/trainer.py`.
"""

import dataclasses
import functools
import importlib.metadata
from pathlib import Path
from typing import Any

from torch import nn

from vidtune.checkpoint.checkpointer import Checkpointer
from vidtune.checkpoint.format import BaseModel, Checkpoint
from vidtune.checkpoint.resume import (
    find_checkpoint,
    fingerprint_data,
    identify_base,
    open_base,
    record_resume,
    require_same_added_layers,
    require_same_data,
)
from vidtune.checkpoint.state import TrainingState
from vidtune.checkpoint.writer import CheckpointWriter
from vidtune.config.schema import Config
from vidtune.config.validate_shortcuts import runs_trial
from vidtune.data.fingerprint import summarize_contents
from vidtune.denoiser.added_layers import describe_added_layers
from vidtune.denoiser.attention import KernelChoice
from vidtune.denoiser.build import MetaDenoiser, trainable_parameters
from vidtune.denoiser.expert_schedule import ExpertSchedule, schedule_experts
from vidtune.denoiser.experts import (
    Experts,
    create_meta_denoisers,
    empty_denoiser,
    resolve_run_selection,
    trained_adapters,
)
from vidtune.denoiser.precision import Precision, quantizer, resolve_precision
from vidtune.denoiser.prior import require_base_model
from vidtune.denoiser.selection import Selection, describe_selection
from vidtune.denoiser.token_routing import require_routing
from vidtune.distributed.backends import build_optimizer
from vidtune.distributed.base import Backend
from vidtune.distributed.context import DistContext
from vidtune.distributed.context_parallel import ContextParallel
from vidtune.distributed.experts import create_training_backend
from vidtune.distributed.parallelize import build_denoiser
from vidtune.evaluation.clip_stats import measure_real_clips
from vidtune.evaluation.held_out import prepare_held_out_loss, require_same_held_out_clips
from vidtune.evaluation.validator import Validator, prepare_sampler
from vidtune.export.exporter import export_last
from vidtune.export.kept_loras import LoraKeeper
from vidtune.jobs.shortcuts import choose_shortcuts
from vidtune.models.adapter import Adapter
from vidtune.objectives import TimestepSampler
from vidtune.optim.factory import describe_optimizer
from vidtune.optim.groups import describe_groups
from vidtune.optim.schedules import Schedule
from vidtune.planning.choice import with_less_memory, without_compiling
from vidtune.planning.idle_ranks import warn_of_idle_ranks
from vidtune.planning.monitor import MemoryMonitor
from vidtune.planning.spare import Overrides
from vidtune.runs import records
from vidtune.runs.attempts import Attempt
from vidtune.runs.claim import is_finished, record_epoch_size
from vidtune.runs.folder import Run, update_result, write_config
from vidtune.training.callbacks import Callback, StepProfiler, ThroughputMeter, TrainingContext
from vidtune.training.dataloader import DataLoader, DataUnavailable
from vidtune.training.dataset import TrainingDataset
from vidtune.training.ema import create_ema
from vidtune.training.epochs import resolve_epochs
from vidtune.training.fallback import Fallback
from vidtune.training.guards import Guards
from vidtune.training.loggers import RunLogger
from vidtune.training.metrics import MetricsLogger
from vidtune.training.rehearsal import Rehearsal, trial_step
from vidtune.training.trainer import SavedAndStopped, Trainer
from vidtune.training.user_code import StateCheck, UserCode
from vidtune.types import Bucket
from vidtune.utils import console
from vidtune.utils.console import activity
from vidtune.utils.files import write_text
from vidtune.utils.host_memory import free_memory
from vidtune.utils.signals import Interrupted

# The packages whose versions result.json records, beside the backend's own.
_LIBRARIES = ("vidtune", "torch", "diffusers", "transformers", "accelerate", "peft")


def run(
    config: Config, requests: str | None = None, attempt: list[Any] | None = None, own_parent: bool = False
) -> None:
    """Train the run in `config.run.dir`, resuming from its latest checkpoint if it has one.

    Args:
        config: The job's config. The settings that it leaves to vidtune are filled in.
        requests: The folder in which the parent looks for a request to start the job again with other settings.
        attempt: The fields of the `Attempt` that this is, if it follows such a request.
        own_parent: Whether each rank has a parent of its own, as under torchrun.
    """
    repeated = Attempt(*attempt) if attempt else None
    dist = DistContext.initialize(config.strategy.context_parallel, repeated.number if repeated else 0)
    job = TrainingJob(config, dist, Fallback(dist, Path(requests) if requests else None, repeated, own_parent))
    if job.is_finished():
        return
    job.preflight()
    with job.fallback.listening():
        job.precompute()
        denoiser = job.load_denoiser()
        with job.fallback.on_failure():
            job.train(denoiser)
    del denoiser
    job.release()
    job.export()


class TrainingJob:
    """The phases of a training job, in the order in which `run` calls them, and the parts that they share.

    The order makes mistakes cheap. Whatever can be refused is refused before weights are loaded, and whatever can fail
    late is rehearsed before the dataset is encoded. The encoders and the denoiser are loaded in turn, so that with a
    cache they never share the GPU.
    """

    # `preflight` sets these.
    checkpoint: Checkpoint | None  # The one to resume from.
    start_step: int
    monitor: MemoryMonitor
    chosen: Overrides  # The values that vidtune chose for the settings that the user left open.
    adapter: Adapter
    precision: Precision
    backend: Backend
    context_parallel: ContextParallel | None
    experts: ExpertSchedule | None
    timesteps: TimestepSampler | ExpertSchedule
    schedule: Schedule
    selection: Selection  # The parameters that train, or the layers that get a LoRA.
    attention: KernelChoice
    dataset: TrainingDataset
    meta_denoisers: list[MetaDenoiser]  # There is one, unless several experts train.
    base: BaseModel
    data_fingerprint: str
    lora_keeper: LoraKeeper | None
    user_code: UserCode
    logger: RunLogger
    # `precompute` sets this.
    validator: Validator

    def __init__(self, config: Config, dist: DistContext, fallback: Fallback | None = None) -> None:
        self.config = config
        self.dist = dist
        self.fallback = fallback or Fallback(dist)
        self.run = Run(Path(str(config.run.dir)))
        self._summary: dict[str, Any] = {}
        self._rehearsed = False

    def is_finished(self) -> bool:
        """Return whether the run has already been completed. Only the first rank needs to see the run folder."""
        return self.dist.from_first_rank(self.dist.rank == 0 and is_finished(self.run, self.config))

    def preflight(self) -> None:
        """Resolve and check every setting, and print what will be trained. This loads no model."""
        config, dist = self.config, self.dist
        resolve_epochs(config, dist)
        if config.train.epochs and dist.rank == 0:
            record_epoch_size(self.run, config)
        self.schedule = Schedule(config.optim, config.train.steps)
        self.checkpoint = find_checkpoint(self.run, dist)
        self.start_step = self.checkpoint.step if self.checkpoint else 0
        resumed_lora = self.checkpoint.lora if self.checkpoint else None
        self.monitor = MemoryMonitor(config, dist, resumed_lora)
        self._settle_open_settings()
        dist = self.dist  # strategy=auto may have chosen context parallelism.
        self.monitor.start(self.start_step)

        self.adapter = adapter = open_base(config.model, self.checkpoint)
        require_base_model(config, adapter)
        require_routing(config, adapter)
        self.precision = resolve_precision(config.precision, config.model.native.dtype, dist.device)
        if self.precision.quantized:
            quantizer(self.precision.quantized)  # This refuses the job if the quantization library is missing.
        self.experts = schedule_experts(config, adapter)
        self.backend = create_training_backend(config, dist, self.precision, adapter)
        self.context_parallel = ContextParallel(adapter, dist) if dist.cp_size > 1 else None
        self.timesteps = self.experts or TimestepSampler(adapter.objective(), config.objective)
        self.user_code = UserCode.open(config, dist)
        meta_model = empty_denoiser(adapter)
        self.selection = resolve_run_selection(config.select, adapter, meta_model, resumed_lora)
        self.lora_keeper = LoraKeeper(config, adapter, self.run) if config.checkpoint.keep_lora else None
        if self.lora_keeper:
            self.lora_keeper.require_possible(self.selection)
        resumed = self.run if self.checkpoint else None
        self.attention = self.monitor.choose_attention(self.precision.compute, resumed, adapter.masked_attention)
        self.dataset = TrainingDataset.open(config, adapter, dist)
        if self.checkpoint:
            self.dataset.resume(self.checkpoint.state["position"])
        self._summary = self._describe(meta_model)

        # This matches the stored weights to the model, so that missing keys are refused before hours of encoding.
        self.meta_denoisers = self._create_meta_denoisers(meta_model)
        models = [meta.model for meta in self.meta_denoisers]
        self._summary["trainable_parameters"] += describe_added_layers(models, config.loss)
        for line in describe_groups(trainable_parameters(meta_model), self.selection.learning_rate, config.optim):
            console.say(line)
        self.base = identify_base(adapter, self.checkpoint)
        self.data_fingerprint = fingerprint_data(self.dataset.sources)
        if dist.rank == 0:
            self._summary["dataset"] = summarize_contents(self.dataset.sources.listed, adapter.inputs)
        if self.checkpoint and dist.rank == 0:
            require_same_data(self.run, config, self.checkpoint, self.data_fingerprint)
            require_same_added_layers(self.checkpoint, meta_model)
        if self.checkpoint:
            require_same_held_out_clips(self.run, config, self.dataset.sources, dist)
        if config.run.export and self.selection.parameters and dist.rank == 0:
            adapter.parts.require_weights()  # An exported pipeline needs parts that training may never load.
        self.logger = RunLogger(config, self.run.dir, active=dist.rank == 0, own=self.user_code.logger)
        self.logger.require_installed()

    def precompute(self) -> None:
        """Encode the validation inputs, and fill the cache with the latents and text embeddings that the run needs."""
        config, adapter, dist, dataset = self.config, self.adapter, self.dist, self.dataset
        activity.note("running the encoders")
        held_out_loss = prepare_held_out_loss(config, adapter, dist, dataset.sources, dataset.store, dataset.memo)
        sampler = prepare_sampler(config, adapter, dist, dataset.sources, dataset.store)
        self.validator = Validator(config, self.run, adapter, dist, self.precision.compute, held_out_loss, sampler)
        if sampler:
            self.validator.real_clips = measure_real_clips(dataset.sources, decode=dist.rank == 0)

        if config.run.rehearse and dataset.needs_encoding(self.start_step):
            # Encoding can take hours, so it is worth loading the denoiser an extra time to rehearse before it.
            denoiser = self.load_denoiser()
            with self.fallback.on_failure(), self.fallback.if_killed():
                self.rehearse(self.build_trainer(denoiser))
            del denoiser
            self.release()
            self.backend = create_training_backend(config, dist, self.precision, adapter)
            self.meta_denoisers = self._create_meta_denoisers(empty_denoiser(adapter))

        activity.note("running the encoders")
        dataset.precompute(self.start_step)

    def load_denoiser(self) -> nn.Module:
        """Load this rank's share of the denoiser, with its LoRA, gradient checkpointing and offloading applied."""
        activity.note("loading the denoiser")
        models = {
            meta.adapter.denoiser: build_denoiser(meta, self.backend, self.context_parallel, self.attention.kernel)
            for meta in self.meta_denoisers
        }
        return Experts(models) if self.experts else models[self.adapter.denoiser]

    def train(self, denoiser: nn.Module, *callbacks: Callback) -> None:
        """Run the training loop, from the checkpoint if there is one. `callbacks` run after the built-in ones."""
        self.monitor.training_begins()
        with self.fallback.if_killed():
            trainer = self.build_trainer(denoiser, *callbacks)
            self.rehearse(trainer)
        dist = self.dist
        context = TrainingContext(
            self.config, self.run, self.adapter, denoiser, dist.device, dist.rank, dist.world_size, self.backend
        )
        for callback in self.user_code.callbacks:
            callback.context = context
        if self.checkpoint:
            trainer.load_checkpoint(self.checkpoint)
        else:
            self.backend.reset_optimizer()
        if runs_trial(self.config.speed):
            self._summary |= choose_shortcuts(trainer, denoiser, self.dataset, self.monitor, self.checkpoint)
        self._record_start()
        try:
            trainer.train()
        except SavedAndStopped:
            self.logger.close(failed=False)
            self._update_result(status="interrupted")
            self.dist.barrier()  # The first rank to exit ends the others, so none may still be writing.
            raise
        except Interrupted:
            # This came before the loop, and to this rank alone. The others may be in any collective call.
            self.logger.close(failed=False)
            raise
        except DataUnavailable:
            self.logger.close(failed=True)
            self.dist.barrier()
            raise
        except Exception:
            self.logger.close(failed=True)
            raise
        finally:
            self.validator.close()
        self.logger.close(failed=False)
        self._update_result(skipped=self.dataset.report_skipped(), **self.monitor.peaks())

    def build_trainer(self, denoiser: nn.Module, *callbacks: Callback) -> Trainer:
        """Build a Trainer around the denoiser, and allocate the optimizer's state and the EMA."""
        config, dist, backend = self.config, self.dist, self.backend
        models = denoiser.values() if isinstance(denoiser, Experts) else [denoiser]
        for model, meta in zip(models, self.meta_denoisers, strict=True):
            backend.prepare(model, build_optimizer(config, meta, is_expert=bool(self.experts)))
        ema = create_ema(backend, config.ema.decay)
        state = TrainingState(backend, ema)
        writer = CheckpointWriter(state, self.selection.lora, self.base, config.checkpoint.background_gib, config)
        metrics = MetricsLogger(config, self.run, self.logger, dist.rank == 0, self.monitor.estimate)
        on_saved = self.lora_keeper.write if self.lora_keeper else None
        checkpointer = Checkpointer(
            config.checkpoint, self.run, state, writer, self.data_fingerprint, metrics.held_out_losses, on_saved
        )
        trainer = Trainer(
            config=config,
            dist=dist,
            adapter=self.adapter,
            backend=backend,
            schedule=self.schedule,
            ema=ema,
            dataloader=DataLoader(config, self.dataset, self.timesteps, dist),
            validator=self.validator,
            checkpointer=checkpointer,
            metrics=metrics,
            guards=Guards(config, backend),
            user_code=self.user_code,
            callbacks=[*self._builtin_callbacks(), *self.user_code.callbacks, StateCheck(self.user_code), *callbacks],
            experts=self.experts,
        )

        trial_step(trainer, self._rehearsal_bucket)
        if ema:
            ema.initialize()
        return trainer

    def rehearse(self, trainer: Trainer) -> None:
        """Try the largest step, validation, a checkpoint and the export, once in a job, unless `run.rehearse=false`."""
        rehearsal = Rehearsal(trainer, self.run, self.selection, self.base, self.start_step)
        if self._rehearsed:
            rehearsal.require_disk_space()  # The cache may have taken the room since then.
        elif self._rehearsal_bucket:
            rehearsal.perform(self._rehearsal_bucket)
            self._rehearsed = True

    def release(self) -> None:
        """Free the denoiser, the optimizer and the encoders, so that the next phase has the memory to itself."""
        self.dataset.encoder.release()
        self.backend.close()
        del self.backend, self.meta_denoisers
        for callback in self.user_code.callbacks:
            vars(callback).pop("context", None)  # It holds the model.
        free_memory()

    def export(self) -> None:
        """Export the last checkpoint, unless `run.export` is false, and mark the run as completed."""
        if self.dist.rank == 0:
            console.say(f"Saved {self.run.checkpoints[-1]}")
            if self.config.run.export:
                export_last(self.config, self.adapter, self.run)
        self._update_result(status="completed", **self.monitor.peaks())  # The export may have raised a peak.

    def _settle_open_settings(self) -> None:
        """Choose what the user has left to vidtune, and the settings to fall back to if that choice fails."""
        config, fallback = self.config, self.fallback
        asked = dataclasses.replace(config)
        given = fallback.attempt.overrides if fallback.attempt else None
        self.chosen = self.monitor.settle(self.run if self.checkpoint else None, given)
        self.dist = dataclasses.replace(self.dist, cp_size=config.strategy.context_parallel)
        if self.chosen:
            # The ranks must agree, and only the first knows the lossy settings that a resumed run keeps.
            leaner = with_less_memory(asked, self.chosen, self.monitor.machine) if self.dist.rank == 0 else None
            fallback.leaner = self.dist.from_first_rank(leaner)
            fallback.uncompiled = without_compiling(self.chosen)

    @functools.cached_property
    def _rehearsal_bucket(self) -> Bucket | None:
        return self.dataset.largest_drawn_bucket() if self.config.run.rehearse else None

    def _create_meta_denoisers(self, model: nn.Module) -> list[MetaDenoiser]:
        return create_meta_denoisers(self.config, self.adapter, self.selection, self.precision, model)

    def _builtin_callbacks(self) -> list[Callback]:
        callbacks: list[Callback] = [ThroughputMeter(self.adapter, self.config.train.batch_size, self.monitor)]
        profiled_step = self.config.speed.profile_step
        if profiled_step and self.dist.rank == 0:
            callbacks.append(StepProfiler(profiled_step, self.run.dir / "profile.json.gz", self.dist.device))
        return callbacks

    def _describe(self, meta_model: nn.Module) -> dict[str, Any]:
        """Print the model, the devices, the selection and the data, and return what result.json records of them."""
        config, adapter, dist, train = self.config, self.adapter, self.dist, self.config.train
        components = " and ".join(own.denoiser for own in trained_adapters(adapter))
        model_class = adapter.parts.part_class(adapter.denoiser).__name__
        console.say(f"Run: {self.run.dir}\nModel: {adapter.parts}, {components} ({model_class})")
        adapter.parts.say_notes()
        groups = f" in context-parallel groups of {dist.cp_size}" if dist.cp_size > 1 else ""
        console.say(f"Device: {dist.world_size} × {dist.device.type}{groups}; {self.precision}")
        console.say(f"Attention: {self.attention}")
        levels = self.timesteps.describe(self.dataset.sources.all_buckets)
        console.say(f"Objective: {type(self.timesteps.objective).__name__}, {levels}")
        if self.experts:
            self.experts.announce()
        console.say(f"Steps: {train.steps} of {train.batch_size} clips, up to {train.micro_batch} a device at a time")
        if train.epochs:
            console.say(f"Epochs: {train.epochs:g} of {train.epoch_size:,} clips")
        if config.optim.name != "adamw":
            console.say(f"Optimizer: {describe_optimizer(config.optim)}")
        warn_of_idle_ranks(config, adapter, dist.world_size)
        warmup = config.optim.warmup_steps or 0
        if warmup > train.steps:
            console.warn(f"optim.warmup_steps={warmup} outlasts the run, which never reaches optim.lr or its schedule.")
        parameter_counts = describe_selection(config, meta_model, self.selection)
        self.dataset.describe()
        libraries = sorted({*_LIBRARIES, *self.backend.libraries})
        return {
            "processes": dist.world_size,
            "precision": str(self.precision),
            "attention": self.attention.name,
            "chosen": list(self.chosen),
            **parameter_counts,
            "versions": {name: importlib.metadata.version(name) for name in libraries},
        }

    def _record_start(self) -> None:
        """Bring the run folder up to date with this job. It comes last, so that a refused job changes nothing there."""
        if self.dist.rank != 0:
            return
        if self.checkpoint:
            record_resume(self.run, self.config, self.checkpoint)
        else:
            write_config(self.run.dir, self.config)  # It now has the settings that the job chose.
        # Held-out losses and samples from after the checkpoint are of weights that no longer exist.
        records.delete_after_step(self.run.dir, self.start_step if self.checkpoint else -1)
        if self.lora_keeper:
            self.lora_keeper.catch_up(self.start_step)
        self.logger.restore(self.run.result.get("tracker") or {})
        console.say(f"Engine: {self.backend.engine}")
        self._update_result(**self._summary, engine=self.backend.engine, tracker=self.logger.state())
        for name, text in self.backend.files().items():
            write_text(self.run.dir / name, text)

    def _update_result(self, **fields: object) -> None:
        if self.dist.rank == 0:
            update_result(self.run, **fields)
