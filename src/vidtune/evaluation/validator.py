"""Wires validation and tracking to a run. docs/validation.md describes them."""

import functools
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from vidtune.config.schema import Config
from vidtune.data import video
from vidtune.denoiser.precision import Precision
from vidtune.distributed.base import Backend
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.evaluation.held_out import HeldOutLoss
from vidtune.evaluation.requests import plan_requests
from vidtune.evaluation.sampler import Sampler, failure
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.models.adapter import Adapter
from vidtune.objectives import Objective, TimestepSampler
from vidtune.runs import records
from vidtune.runs.folder import Run
from vidtune.training.dataset import Dataset
from vidtune.training.loggers import RunLogger
from vidtune.utils import console
from vidtune.utils.files import atomic

Result = TypeVar("Result")


class Validator:
    """All ranks make every call, except `log`."""

    def __init__(
        self,
        config: Config,
        run: Run,
        adapter: Adapter,
        dist: DistContext,
        dataset: Dataset,
        levels: TimestepSampler,
        precision: Precision,
    ) -> None:
        """Runs the encoders, so it comes before the denoiser is loaded."""
        self._config, self._run, self._adapter, self._dist = config, run, adapter, dist
        self._compute, self._settings = precision.compute, config.validation
        self._tracking = RunLogger(config, run.dir, active=dist.rank == 0)
        self._tracking.require_installed()
        self._loss: HeldOutLoss | None = None
        self._sampler: Sampler | None = None
        if self._settings.enabled:
            self._prepare_loss(dataset, levels.objective)
            self._prepare_samples(dataset)

    def rehearse(self, backend: Backend) -> None:
        if self._loss:
            self._evaluate(backend, self._loss.rehearse)
        if sampler := self._sampler:
            latents = self._evaluate(backend, functools.partial(sampler.denoise, rehearsal=True))
            for _ in sampler.decode(latents.items()):
                pass
            self._give_up_sampling(sampler.failures())

    def forget_after(self, step: int) -> None:
        """Removes the results of weights that no checkpoint holds."""
        if self._dist.rank == 0:
            records.forget_after(self._run.dir, step)

    def due(self, step: int) -> bool:
        return self._measures(step) or self.samples(step)

    def validate(self, step: int, backend: Backend) -> dict[str, Any]:
        """Returns the line for metrics.jsonl, which is empty if only samples were due."""
        first, line = self._dist.rank == 0, {}
        if self._loss and self._measures(step):
            held_out = self._evaluate(backend, functools.partial(self._loss.measure, step))
            line = held_out.line()
            shown = "not finite" if held_out.mean is None else f"{held_out.mean:.4f}"
            console.say(f"Held-out loss at step {step}: {shown}")
            if first:
                held_out.write(self._run.dir)
        if self._sampler and self.samples(step):
            self._sample(self._sampler, step, backend)
        return line

    def log(self, line: Mapping[str, Any]) -> None:
        self._tracking.log(line)

    def state(self) -> dict[str, Any]:
        return self._tracking.state()

    def restore(self, state: Mapping[str, Any] | None) -> None:
        self._tracking.restore(state or {})

    def close(self, failed: bool = False) -> None:
        self._loss = self._sampler = None
        self._tracking.close(failed)

    def _prepare_loss(self, dataset: Dataset, objective: Objective) -> None:
        settings = self._settings
        if not settings.clips:
            return
        clips = dataset.held_out(settings.clips)
        if count := sum(self._dist.all_gather(len(clips))[:: self._dist.cp_size]):
            self._loss = HeldOutLoss(self._adapter, objective, clips, settings.levels)
            console.say(f"Held-out loss: {count} clips at {settings.levels} levels, {_when(settings.every_steps)}")
        elif path := self._config.data.holdout_path:
            raise UserError(f"data.holdout_path={path} has no usable clip. `vidtune data data.path={path}` says why.")
        elif share := self._config.data.holdout:
            console.say(
                f"Held-out loss: none, as the dataset is too small to spare clips at data.holdout={share:g}. "
                "Raise that, or set data.holdout_path."
            )

    def _prepare_samples(self, dataset: Dataset) -> None:
        config, settings = self._config, self._settings
        count = settings.sample_count(config.train.steps)
        try:
            requests = plan_requests(config, self._adapter, count, dataset.sources.examples)
        except UserError as error:
            if settings.asks_for_samples:
                raise
            return self._give_up_sampling([str(error)])
        if requests:
            self._sampler = Sampler(config, self._adapter, self._dist, requests)
            console.say(f"Samples: {count} of {requests[0].clip.bucket}, {_when(settings.sample_every_steps)}")
            self._sampler.prepare(dataset.store)
            self._give_up_sampling(self._sampler.failures())

    def _give_up_sampling(self, failures: list[str]) -> None:
        """Before training, if anything failed. Samples that nobody asked for are no reason to refuse a run."""
        if failures and self._settings.asks_for_samples:
            raise UserError(
                f"{failures[0]}\nIf memory ran out, lower validation.size or validation.frames. "
                "validation.samples=0 trains without samples."
            )
        if failures:
            self._sampler = None
            console.warn(f"this run will have no samples. {failures[0]}")

    def _sample(self, sampler: Sampler, step: int, backend: Backend) -> None:
        folder, films, unwritten = records.sample_folder(self._run.dir, step), {}, []
        for number, pixels in sampler.decode(self._evaluate(backend, sampler.denoise).items()):
            made = sampler.requests[number].video
            try:
                with tempfile.TemporaryDirectory() as scratch:
                    video.write(file := Path(scratch, made.file), pixels, made.fps)
                    films[number] = file.read_bytes()
            except OSError as error:
                unwritten.append(failure(f"Writing {made.file}", error))
        # Only the first rank knows the run folder, or need be able to reach it.
        outcomes = self._dist.all_gather((films, unwritten))
        for text in (*sampler.failures(), *(text for _, texts in outcomes for text in texts)):
            console.warn(f"at step {step}: {text} Training goes on.")
        films = dict(sorted(pair for some, _ in outcomes for pair in some.items()))
        if films and self._dist.rank == 0:
            samples = records.Samples(folder, step, [sampler.requests[number].video for number in films])
            try:
                for made, film in zip(samples.videos, films.values(), strict=True):
                    with atomic(folder / made.file) as draft:
                        draft.write_bytes(film)
                samples.write()
            except OSError as error:
                return console.warn(f"at step {step}: {failure('Writing the samples', error)} Training goes on.")
            console.say(f"Samples at step {step}: {folder}")
            self._tracking.videos(step, [(folder / one.file, one.prompt or one.image or "") for one in samples.videos])

    def _evaluate(self, backend: Backend, use: Callable[[SyncedForward], Result]) -> Result:
        return backend.evaluate(lambda model: use(SyncedForward(model, self._adapter, self._dist, self._compute)))

    def _measures(self, step: int) -> bool:
        return self._loss is not None and self._falls_on(step, self._settings.every_steps)

    def samples(self, step: int) -> bool:
        return self._sampler is not None and self._falls_on(step, self._settings.sample_every_steps)

    def _falls_on(self, step: int, every: int | None) -> bool:
        return step in (0, self._config.train.steps) or bool(every and step % every == 0)


def _when(every: int | None) -> str:
    return f"at the start, every {every} steps and at the end" if every else "at the start and at the end"
