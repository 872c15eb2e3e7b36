"""What happens between steps: the record, the guards, validation, checkpoints and signals."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from statistics import fmean
from typing import Any

from vidtune import console, runs
from vidtune.activity import activity
from vidtune.config.schema import Config
from vidtune.files import remove
from vidtune.jobs.watching import Watching
from vidtune.processes import Interrupted, catching_signals
from vidtune.runs import Run
from vidtune.training.checkpoints import Checkpoint
from vidtune.training.guards import DivergenceGuard, SkipGuard, UpdateProbe
from vidtune.training.loop import Step
from vidtune.training.metrics import Line, MetricsFile, Readout
from vidtune.training.saving import Saver
from vidtune.training.state import TrainingState


class Journal:
    """The first rank's record of the run: metrics.jsonl, the tracker and the progress bar."""

    def __init__(self, config: Config, run: Run, watching: Watching, done: int) -> None:
        self._run, self._watching = run, watching
        self.file = MetricsFile(run.metrics_file, done)
        self.progress = console.Progress("Training", config.train.steps, done)
        self._divergence, self._losses = DivergenceGuard(config.guards.divergence), list[float]()
        for line in self.file.lines:
            self._follow(line)

    def write(self, line: Line) -> None:
        line = self.file.write(line)
        self._watching.log(line)
        if warning := self._follow(line):
            console.warn(warning)
        if "loss" in line:
            self.progress.advance(f"loss {fmean(self._losses[-20:]):.4f}" if self._losses else "")

    def conclude(self) -> None:
        if losses := self._losses:
            tenth = max(1, len(losses) // 10)
            console.say(f"Loss: {fmean(losses[:tenth]):.4f} at the start, {fmean(losses[-tenth:]):.4f} at the end")
        held_out = runs.held_out_losses(self.file.lines)
        best = min(held_out, key=held_out.__getitem__, default=None)
        last = held_out.get(self.file.lines[-1]["step"]) if self.file.lines else None
        skipped = sum("skipped" in line for line in self.file.lines)
        if skipped:
            console.say(f"Skipped steps: {skipped}")
        runs.record(
            self._run, skipped_steps=skipped, val_loss=last, best_val_loss=best and held_out[best], best_step=best
        )

    def _follow(self, line: Line) -> str | None:
        if line.get("loss") is not None:
            self._losses.append(line["loss"])
        return self._divergence.check(line["step"], line.get("loss"))


class Supervisor:
    """Runs on every rank. Its decisions follow from the step, or from values that the ranks have agreed on."""

    def __init__(
        self,
        config: Config,
        run: Run,
        state: TrainingState,
        saver: Saver,
        watching: Watching,
        data_state: Callable[[], dict[str, Any]],
        resumed: Checkpoint | None,
    ) -> None:
        self._config, self._run, self._state, self._saver, self._watching = config, run, state, saver, watching
        self._world, self._data_state = state.backend.world, data_state
        self._done = self._saved = resumed.step if resumed else 0
        in_a_row = resumed.state["skipped_in_a_row"] if resumed else 0
        self._skips = SkipGuard(self._world, config.guards.max_skipped_steps, in_a_row)
        self._probe = UpdateProbe(config, state.backend, self._done)
        self._journal = Journal(config, run, watching, self._done) if self._world.rank == 0 else None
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
            if self._watching.due(self._done) and not self._world.gather(validated)[0]:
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
            self._stop_if(*self._world.most(max(self._signals, default=0)))

    def step_done(self, step: Step) -> None:
        settings, number = self._config.checkpoint, step.number
        self._probe.step_done(step)
        self._settle()
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        step.values |= {"seconds": round(seconds, 6)} | {name: size / seconds for name, size in step.amounts.items()}
        self._waiting = Readout(step)
        self._saver.check()
        overdue = 0 < settings.every_minutes * 60 <= now - self._saved_at
        signal, overdue_anywhere = self._world.most(max(self._signals, default=0), int(overdue))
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
        if step != self._saved and self._world.most(int(step == self._best(also=step)))[0]:
            self._save(step)

    def _save(self, step: int) -> None:
        activity.note(f"saving step {step}")
        if self._journal:
            self._journal.file.sync()

        def saved() -> None:
            runs.record(self._run, step=step)
            self._prune()

        rest = self._data_state() | {"skipped_in_a_row": self._skips.in_a_row}
        self._saver.save(self._run.checkpoint_dir / f"step-{step:08d}", step, rest, saved)
        self._saved, self._saved_at, self._save_owed = step, time.perf_counter(), False

    def _best(self, also: int) -> int | None:
        """The step with the lowest held-out loss, of those that are saved and `also`."""
        if not (self._journal and self._config.checkpoint.keep_best):
            return None
        losses = runs.held_out_losses(list(self._lines))
        steps = {*map(runs.step_of, self._run.checkpoints), also} & losses.keys()
        return min(sorted(steps), key=losses.__getitem__, default=None)

    def _prune(self) -> None:
        best = self._best(also=0)
        for folder in self._run.checkpoints[: -self._config.checkpoint.keep_last]:
            if runs.step_of(folder) != best:
                remove(folder)

    def _stop_if(self, signal: int) -> None:
        if signal:
            self._saver.wait()
            raise Interrupted(signal)
