"""What happens between steps: the record, the guards, validation, checkpoints and signals."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from vidtune.checkpoint.checkpointer import Checkpointer
from vidtune.checkpoint.format import Checkpoint
from vidtune.checkpoint.state import TrainingState
from vidtune.config.schema import Config
from vidtune.denoiser.batch import MicroBatch
from vidtune.distributed.base import Backend
from vidtune.evaluation.validator import Validator
from vidtune.optim import lr_multiplier
from vidtune.runs.folder import Run, held_out_losses, step_name, step_of, update_result
from vidtune.training.callbacks import Callback, StepOutput
from vidtune.training.guards import SkipGuard, UpdateProbe
from vidtune.training.metrics import MetricsLogger, Readout
from vidtune.utils import console, randomness
from vidtune.utils.console import activity
from vidtune.utils.files import remove
from vidtune.utils.signals import Interrupted, catching_signals

LossOf = Callable[[MicroBatch, nn.Module], torch.Tensor]


def fit(
    config: Config,
    backend: Backend,
    steps: Iterable[list[MicroBatch]],
    loss_of: LossOf,
    observers: Iterable[Callback],
    done: int = 0,
) -> None:
    """`steps` are those after the first `done`."""
    idle_since = time.perf_counter()
    for number, batches in enumerate(steps, start=done + 1):
        waited = time.perf_counter() - idle_since
        step = take_step(
            config, backend, number, batches, loss_of, lr_multiplier(config.optim, number, config.train.steps)
        )
        step.values["data_wait"] = round(waited, 6)
        for observer in observers:
            observer.step_done(step)
        idle_since = time.perf_counter()


def take_step(
    config: Config, backend: Backend, number: int, batches: list[MicroBatch], loss_of: LossOf, factor: float
) -> StepOutput:
    dist, seed, losses = backend.dist, config.train.seed, []
    backend.set_lr(factor)
    for batch in batches:
        if batch.draws:
            activity.note(f"training on {len(batch.draws)} × bucket {batch.draws[0].item.bucket} (F×H×W)")
        # Dropout layers and stochastic rounding draw from the global generator, so that is keyed too.
        _reseed(dist.device, seed, number, [draw.key for draw in batch.draws])
        with backend.accumulate(sync=batch is batches[-1]) as model:
            backend.backward(loss := _contagious(loss_of, batch, model))
        losses.append(loss.detach())
    _reseed(dist.device, seed, number)
    loss = dist.all_reduce_sum(torch.stack(losses).sum()) / dist.cp_size
    return StepOutput(
        number, batches, losses, {"loss": loss, "lr": config.optim.lr * factor, **backend.optimizer_step()}
    )


def _contagious(loss_of: LossOf, batch: MicroBatch, model: nn.Module) -> torch.Tensor:
    """Times 1, or times NaN if the loss is not finite. Its gradients then are not either, and all ranks skip."""
    loss = loss_of(batch, model)
    return loss * (loss.detach() * 0 + 1)


def _reseed(device: torch.device, *key: object) -> None:
    # torch.manual_seed would also record a stack trace for each accelerator that is not in use.
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(randomness.seed_for(*key))


class Supervisor:
    """Runs on every rank. Its decisions follow from the step, or from values that the ranks have agreed on."""

    def __init__(
        self,
        config: Config,
        run: Run,
        state: TrainingState,
        saver: Checkpointer,
        watching: Validator,
        data_state: Callable[[], dict[str, Any]],
        resumed: Checkpoint | None,
    ) -> None:
        self._config, self._run, self._state, self._saver, self._watching = config, run, state, saver, watching
        self._dist, self._data_state = state.backend.dist, data_state
        self._done = self._saved = resumed.step if resumed else 0
        in_a_row = resumed.state["skipped_in_a_row"] if resumed else 0
        self._skips = SkipGuard(self._dist, config.guards.max_skipped_steps, in_a_row)
        self._probe = UpdateProbe(config, state.backend, self._done)
        self._journal = MetricsLogger(config, run, watching, self._done) if self._dist.rank == 0 else None
        self._lines = self._journal.file.lines if self._journal else []
        self._waiting: Readout | None = None
        self._signals: list[int] = []
        self._save_owed = False
        self._clock = self._saved_at = time.perf_counter()

    @contextlib.contextmanager
    def supervising(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if journal := self._journal:
                stack.callback(journal.file.close)
                stack.enter_context(journal.progress)
            # The validation of a saved step comes after its checkpoint, and a kill may have come between them.
            validated = any(line["step"] == self._done and "loss" not in line for line in self._lines)
            if self._watching.due(self._done) and not self._dist.all_gather(validated)[0]:
                self._validate(self._done)
            self._signals = stack.enter_context(catching_signals())
            stack.callback(self._saver.close)
            self._clock = time.perf_counter()
            yield
            self._saver.wait()
            if journal:
                self._prune()
                journal.conclude()
            if self._skips.in_a_row >= self._config.train.steps:
                raise self._skips.stop(self._config.train.steps)
            self._stop_if(*self._dist.all_reduce_max(max(self._signals, default=0)))

    def step_done(self, step: StepOutput) -> None:
        settings, number = self._config.checkpoint, step.number
        self._probe.step_done(step)
        self._settle()
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        step.values |= {"seconds": round(seconds, 6)} | {name: size / seconds for name, size in step.amounts.items()}
        self._waiting = Readout(step)
        self._saver.check()
        overdue = 0 < settings.every_minutes * 60 <= now - self._saved_at
        signal, overdue_anywhere = self._dist.all_reduce_max(max(self._signals, default=0), int(overdue))
        self._save_owed |= bool(overdue_anywhere or (settings.every_steps and number % settings.every_steps == 0))
        # Sampling is long, and on a sharded model a failure in it ends the job.
        self._save_owed |= self._watching.samples(number)
        ending, validating = signal or number == self._config.train.steps, self._watching.due(number)
        if not (ending or validating or self._save_owed):
            return
        self._settle()
        # While steps are being skipped the weights may be ruined, and must not push out the last good checkpoint.
        if ending or (self._save_owed and not self._skips.in_a_row):
            self._save(number)
        self._stop_if(signal)
        if validating:
            self._validate(number)
        self._clock = time.perf_counter()

    def _settle(self) -> None:
        """Logs and judges the step whose numbers are on their way."""
        readout, self._waiting = self._waiting, None
        if readout is None:
            return
        step, (values, losses) = readout.step, readout.read()
        if self._journal:
            skipped = {} if math.isfinite(values["grad_norm"]) else {"skipped": True}
            self._journal.write({"step": step.number, **values, **skipped})
        if warning := self._probe.check(step.number, values):
            console.warn(warning)
        self._skips.check(step, values, losses)

    def _validate(self, step: int) -> None:
        activity.note(f"validating at step {step}")
        with self._state.averaged():
            line = self._watching.validate(step, self._state.backend)
        if line and self._journal:
            self._journal.write(line)
        if step != self._saved and self._dist.all_reduce_max(int(step == self._best(also=step)))[0]:
            self._save(step)

    def _save(self, step: int) -> None:
        activity.note(f"saving step {step}")
        if self._journal:
            self._journal.file.sync()

        def saved() -> None:
            update_result(self._run, step=step)
            self._prune()

        rest = self._data_state() | {"skipped_in_a_row": self._skips.in_a_row}
        self._saver.save(self._run.checkpoint_dir / step_name(step), step, rest, saved)
        self._saved, self._saved_at, self._save_owed = step, time.perf_counter(), False

    def _best(self, also: int) -> int | None:
        """The step with the lowest held-out loss, of those that are saved and `also`."""
        if not (self._journal and self._config.checkpoint.keep_best):
            return None
        losses = held_out_losses(list(self._lines))
        steps = {*map(step_of, self._run.checkpoints), also} & losses.keys()
        return min(sorted(steps), key=losses.__getitem__, default=None)

    def _prune(self) -> None:
        best = self._best(also=0)
        for folder in self._run.checkpoints[: -self._config.checkpoint.keep_last]:
            if step_of(folder) != best:
                remove(folder)

    def _stop_if(self, signal: int) -> None:
        if signal:
            self._saver.wait()
            raise Interrupted(signal)
