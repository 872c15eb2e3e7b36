"""Validation during training: the held-out loss and sample videos. docs/validation.md describes both."""

import functools
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import torch

from vidtune.config.schema import Config, ValidationConfig
from vidtune.data import video
from vidtune.data.datasets import Datasets
from vidtune.data.store import SampleStore
from vidtune.distributed.base import Backend
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.held_out import HeldOutLoss, describe_schedule
from vidtune.evaluation.input_videos import save_input_videos
from vidtune.evaluation.real_clips import save_real_clips
from vidtune.evaluation.requests import describe_sizes, plan_requests
from vidtune.evaluation.sampler import Sampler, describe_failure
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.models.adapter import Adapter
from vidtune.runs import records
from vidtune.runs.collapse import VideoStats, check_samples
from vidtune.runs.folder import Run
from vidtune.utils import console
from vidtune.utils.files import atomic

Result = TypeVar("Result")


@dataclass
class ValidationResult:
    """What one validation gives to the callbacks and the loggers.

    Attributes:
        step: The step that was validated, or 0 for the base model.
        metrics: Its line of metrics.jsonl. It has `val_loss` if that was due, and `samples/NAME` if samples were. A
            loss that is not finite is None. Callbacks get the same line on every rank.
        videos: Each sample video's file and caption. Only the first rank has them.
        input_videos: The same for the videos that show the samples' named inputs, such as their control videos.
    """

    step: int
    metrics: dict[str, Any] = field(default_factory=dict)
    videos: list[tuple[Path, str]] = field(default_factory=list)
    input_videos: list[tuple[Path, str]] = field(default_factory=list)


@dataclass
class Validator:
    """Measures the held-out loss and generates sample videos, and stores both in the run folder.

    Each is due for the base model, at its own interval, and after the last step. All ranks must make every call.
    """

    config: Config
    run: Run
    adapter: Adapter
    dist: DistContext
    dtype: torch.dtype  # The dtype that the denoiser computes in.
    held_out_loss: HeldOutLoss | None  # From `prepare_held_out_loss`.
    sampler: Sampler | None  # From `prepare_sampler`.
    real_clips: Sequence[VideoStats] = ()  # From `measure_real_clips`. The checks for collapse compare with them.
    _has_real_clips: bool = field(default=False, init=False)
    _input_videos: list[tuple[Path, str]] = field(default_factory=list, init=False)

    def due(self, step: int) -> bool:
        """Return whether the held-out loss or the samples are due after `step`."""
        return self.loss_due(step) or self.samples_due(step)

    def loss_due(self, step: int) -> bool:
        """Return whether the held-out loss is due after `step`."""
        return self.held_out_loss is not None and self._falls_on(step, self.config.validation.every_steps)

    def samples_due(self, step: int) -> bool:
        """Return whether sample videos are due after `step`."""
        return self.sampler is not None and self._falls_on(step, self.config.validation.sample_every_steps)

    def validate(self, step: int, backend: Backend) -> ValidationResult:
        """Do whatever is due after `step`, with the weights that the backend's model has now."""
        result = ValidationResult(step)
        if self.held_out_loss and self.loss_due(step):
            held_out = self._evaluate(backend, functools.partial(self.held_out_loss.measure, step))
            result.metrics = held_out.metrics_line()
            console.say(f"Held-out loss at step {step}: {held_out.describe()}")
            if self.dist.rank == 0:
                held_out.write(self.run.dir)
        if self.sampler and self.samples_due(step):
            files = self._generate_videos(self.sampler, step, backend)
            if files and self.dist.rank == 0:
                result.videos = self._store_videos(self.sampler, step, files)
            if result.videos:
                result.input_videos = self._input_videos
                result.metrics |= self._check_for_collapse(step)
        return result

    def rehearse(self, backend: Backend) -> None:
        """Run a small part of each kind of validation at its peak memory, so that a failure comes before training."""
        if self.held_out_loss:
            self._evaluate(backend, self.held_out_loss.rehearse)
        if self.sampler:
            latents = self._evaluate(backend, functools.partial(self.sampler.denoise, rehearsal=True))
            for _ in self.sampler.decode(latents.items()):
                pass
            if failures := self.sampler.failures():
                _give_up_sampling(self.config.validation, failures[0])
                self.sampler = None

    def close(self) -> None:
        """Free the encoded clips and prompts."""
        self.held_out_loss = None
        self.sampler = None

    def _generate_videos(self, sampler: Sampler, step: int, backend: Backend) -> dict[int, bytes]:
        """Return the file of every rank's videos, by the index of the request. A video that fails is only warned of."""
        own_files: dict[int, bytes] = {}
        own_failures: list[str] = []
        for index, pixels in sampler.decode(self._evaluate(backend, sampler.denoise).items()):
            record = sampler.requests[index].video
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    path = Path(scratch, record.file)
                    video.write(path, pixels, record.fps)
                    own_files[index] = path.read_bytes()
            except OSError as error:
                own_failures.append(describe_failure(f"Writing {record.file}", error))

        # The files travel as bytes, because only the first rank has to be able to reach the run folder.
        by_rank = self.dist.all_gather((own_files, own_failures))
        files: dict[int, bytes] = {}
        failures = list(sampler.failures())
        for files_of_rank, failures_of_rank in by_rank:
            files |= files_of_rank
            failures += failures_of_rank
        for text in failures:
            console.warn(f"at step {step}: {text} Training goes on.")
        return dict(sorted(files.items()))

    def _store_videos(self, sampler: Sampler, step: int, files: dict[int, bytes]) -> list[tuple[Path, str]]:
        """Write the videos into the run folder, and return the path and the caption of each."""
        folder = records.sample_folder(self.run.dir, step)
        samples = records.SampleIndex(folder, step, [sampler.requests[index].video for index in files])
        try:
            for record, contents in zip(samples.videos, files.values(), strict=True):
                with atomic(folder / record.file) as temporary:
                    temporary.write_bytes(contents)
            samples.write()
        except OSError as error:
            console.warn(f"at step {step}: {describe_failure('Writing the samples', error)} Training goes on.")
            return []
        if not self._has_real_clips:
            save_real_clips(self.run.dir, sampler.requests)
            self._input_videos = save_input_videos(self.run.dir, sampler.requests)
            self._has_real_clips = True
        console.say(f"Samples at step {step}: {folder}")
        return [(folder / record.file, record.prompt or record.image or "") for record in samples.videos]

    def _check_for_collapse(self, step: int) -> dict[str, Any]:
        """Check the step's stored samples, warn if they have collapsed, and return the values for metrics.jsonl."""
        try:
            base_folder = records.sample_folder(self.run.dir, 0)
            base = records.SampleIndex.open(base_folder) if base_folder.is_dir() else None
            samples = records.SampleIndex.open(records.sample_folder(self.run.dir, step))
            collapse = check_samples(samples, base, self.real_clips)
        except UserError as error:
            console.warn(f"at step {step}: the samples were not checked for collapse. {error} Training goes on.")
            return {}
        if collapse.fault:
            console.warn(
                f"at step {step}: the samples are {collapse.fault}, so the run may have collapsed. If they look so to "
                "you too, lower optim.lr, or use an earlier checkpoint."
            )
        return {"step": step, **collapse.metrics()}

    def _evaluate(self, backend: Backend, use: Callable[[SyncedForward], Result]) -> Result:
        """Call `use` with the denoiser in eval mode and without gradients."""
        return backend.evaluate(lambda model: use(SyncedForward.of(model, self.adapter, self.dist, self.dtype)))

    def _falls_on(self, step: int, every: int | None) -> bool:
        return step in (0, self.config.train.steps) or bool(every and step % every == 0)


def prepare_sampler(
    config: Config, adapter: Adapter, dist: DistContext, sources: Datasets, store: SampleStore
) -> Sampler | None:
    """Choose the run's sample videos and encode their prompts. Return None if the run is to have no samples.

    This runs the encoders, so call it before the denoiser is loaded. All ranks must call it.
    """
    settings = config.validation
    if not settings.enabled:
        return None
    count = settings.sample_count(config.train.steps)
    try:
        requests = plan_requests(config, adapter, count, sources.examples)
    except UserError as error:
        if settings.asks_for_samples:
            raise
        _give_up_sampling(settings, str(error))
        return None
    if not requests:
        return None
    sampler = Sampler(config, adapter, dist, requests)
    console.say(f"Samples: {count} of {describe_sizes(requests)}, {describe_schedule(settings.sample_every_steps)}")
    if store.cache:
        store.share_identity(dist)
    sampler.prepare(store)
    if failures := sampler.failures():
        _give_up_sampling(settings, failures[0])
        return None
    return sampler


def _give_up_sampling(settings: ValidationConfig, reason: str) -> None:
    """Refuse a run whose config asks for samples that cannot be made. If they are only the default, just warn."""
    if settings.asks_for_samples:
        sizes = "the sizes of the prompts" if settings.prompt_settings else "validation.size or validation.frames"
        raise UserError(f"{reason}\nIf memory ran out, lower {sizes}. validation.samples=0 trains without samples.")
    console.warn(f"this run will have no samples. {reason}")
