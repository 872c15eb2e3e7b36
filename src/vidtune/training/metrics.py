"""Carries each step's metrics from the GPU to metrics.jsonl, the progress bar and TensorBoard or wandb."""

import contextlib
import json
import math
import os
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, BinaryIO

import torch

from vidtune.config.schema import Config
from vidtune.denoiser.batch import PRIOR_TERM
from vidtune.errors import UserError
from vidtune.evaluation.validator import ValidationResult
from vidtune.planning.timing import TimeEstimate
from vidtune.runs.folder import Run, best_step, held_out_losses, update_result
from vidtune.runs.records import HeldOutRecord, held_out_records
from vidtune.runs.recovery import stored_metrics
from vidtune.training.callbacks import StepMetrics, StepOutput
from vidtune.training.closing_line import closing_line
from vidtune.training.guards import DivergenceGuard
from vidtune.training.loggers import RunLogger
from vidtune.training.pace import Pace
from vidtune.utils import console
from vidtune.utils.files import write_text

# One line of metrics.jsonl. It is either a training step's, which has `loss`, or a validation's, which has not.
Line = dict[str, Any]


class MetricsLogger:
    """Times the steps and logs their metrics, one step late so that reading them never stalls the GPU.

    Every rank records and flushes its steps, because the guards need the numbers everywhere. Only the first rank
    writes anything, and on the others the history stays empty.
    """

    def __init__(
        self, config: Config, run: Run, logger: RunLogger, is_first_rank: bool, estimate: TimeEstimate | None = None
    ) -> None:
        self._config = config
        self._run = run
        self._logger = logger
        self._is_first_rank = is_first_rank
        # The experts' losses are of different sizes, so each has its own guard. A run without experts has the key None.
        self._divergence = defaultdict[str | None, DivergenceGuard](lambda: DivergenceGuard(config.guards.divergence))
        self._latest_losses = defaultdict[str | None, deque[float]](lambda: deque(maxlen=20))
        # Every line of metrics.jsonl, and the finite training losses among them, by expert.
        self._history: list[Line] = []
        self._losses = defaultdict[str | None, list[float]](list)
        self._file: BinaryIO | None = None
        self._progress: console.Progress | None = None
        self._pending: _PendingMetrics | None = None
        self._step_began = 0.0
        self._pace = Pace(config.train.steps, estimate)

    @contextlib.contextmanager
    def open(self, step: int, validation_due: bool = False, keep_validation: bool = True) -> Iterator[None]:
        """Open metrics.jsonl and show the progress bar. Lines after `step` are dropped, since they will be redone.

        `validation_due` says that the job will validate `step` if the file has no held-out loss for it. Without
        `keep_validation`, the file loses any that it has.
        """
        if not self._is_first_rank:
            yield
            return
        path = self._run.metrics_file
        for line in stored_metrics(self._run, step, validation_due) if step else []:
            if keep_validation or line["step"] < step or "loss" in line:
                self._remember(line)
        write_text(path, "".join(json.dumps(line) + "\n" for line in self._history), durable=True)
        with (
            path.open("ab", buffering=0) as self._file,
            console.Progress("Training", self._config.train.steps, step) as self._progress,
        ):
            yield

    def restart_clock(self) -> None:
        """Start timing the next step from now."""
        self._step_began = time.perf_counter()

    def record(self, output: StepOutput) -> None:
        """Add the step's duration to its metrics, and start copying them to the CPU. The next `flush` logs them."""
        now = time.perf_counter()
        seconds = now - self._step_began
        self._step_began = now
        output.metrics["seconds"] = round(seconds, 6)
        for name, amount in output.per_second.items():
            output.metrics[name] = amount / seconds
        self._pending = _PendingMetrics.start(output)

    def flush(self) -> StepMetrics | None:
        """Wait for the recorded step's metrics, log them and return them. Return None if no step is pending."""
        if self._pending is None:
            return None
        result = self._pending.wait()
        self._pending = None
        line: Line = {"step": result.step, **result.metrics}
        for name in line.keys() & {"epoch", "prior_clips"}:
            line[name] = int(line[name])
        if result.expert:
            line |= {"expert": result.expert, f"loss_{result.expert}": line["loss"]}
        if result.skipped:
            line["skipped"] = True
        self._write(line)
        return result

    def log_validation(self, result: ValidationResult) -> None:
        """Log a validation's sample videos and held-out loss, whichever it has."""
        if result.videos:
            self._logger.videos(result.step, [*result.videos, *result.input_videos])
        if "loss" in result.metrics:
            raise UserError("A callback adds 'loss' to a validation's metrics, where it would mark a step. Rename it.")
        if result.metrics:
            # Whole numbers stay whole, and None stands for a loss that was not finite.
            line = {
                name: value if value is None or type(value) is int else _as_float(name, value)
                for name, value in result.metrics.items()
            }
            self._write({"step": result.step, **line})

    def has_validation(self, step: int) -> bool:
        """Return whether a validation has been logged for `step`."""
        return any(line["step"] == step and "loss" not in line for line in self._history)

    def held_out_losses(self) -> dict[int, float]:
        """Return the held-out loss of each validated step. The thread that writes checkpoints may call this."""
        return held_out_losses(list(self._history))

    def sync_to_disk(self) -> None:
        """Make the lines written so far survive a power cut."""
        if self._file:
            os.fsync(self._file.fileno())

    def summarize(self) -> None:
        """Print how the loss changed over the run, and add the final and the best held-out loss to result.json."""
        if not self._is_first_rank:
            return
        if line := closing_line(self._held_out_up_to_the_end(), self._losses):
            console.say(line)
        skipped = sum("skipped" in line for line in self._history)
        if skipped:
            console.say(f"Skipped steps: {skipped}")
        held_out = self.held_out_losses()
        update_result(
            self._run,
            skipped_steps=skipped,
            val_loss=held_out.get(self._history[-1]["step"]) if self._history else None,
            best_val_loss=min(held_out.values(), default=None),
            best_step=best_step(held_out, held_out.keys()),
        )

    def _held_out_up_to_the_end(self) -> list[HeldOutRecord]:
        """Return the run's held-out losses, or none if the last step has none, as when a resume turned them off."""
        try:
            held_out = held_out_records(self._run.dir)
        except UserError:
            return []  # A damaged record must not fail a run that has finished. The report names the file.
        return held_out if held_out and held_out[-1].step == self._config.train.steps else []

    def _write(self, line: Line) -> None:
        if self._file is None or self._progress is None:
            return
        line = {name: _null_if_not_finite(value) for name, value in line.items()}
        # An unbuffered write may take only part of the text.
        unwritten = memoryview(json.dumps(line).encode() + b"\n")
        while unwritten:
            unwritten = unwritten[self._file.write(unwritten) :]
        self._logger.log(line)
        if warning := self._remember(line):
            console.warn(warning)
        if "loss" in line:
            if correction := self._pace.add(line):
                console.say(correction)
            self._progress.advance(self._status(line))

    def _status(self, line: Line) -> str:
        """Return what the progress bar shows after a step."""
        parts = sorted(f"{expert or 'loss'} {fmean(losses):.4f}" for expert, losses in self._latest_losses.items())
        if "epoch" in line:
            total = self._config.train.epochs
            parts.append(f"epoch {line['epoch']}/{math.ceil(total)}" if total else f"epoch {line['epoch']}")
        return ", ".join([*parts, f"lr {line['lr']:.2g}", str(self._pace)])

    def _remember(self, line: Line) -> str | None:
        """Add a line to the history, and return a warning if the loss has begun to diverge with it."""
        self._history.append(line)
        expert, loss = line.get("expert"), line.get("loss")
        if loss is not None:
            self._losses[expert].append(loss)
            self._latest_losses[expert].append(loss)
        warning = self._divergence[expert].check(line["step"], _loss_on_data(line, self._config.train.batch_size))
        return f"for the {expert} expert, {warning}" if warning and expert else warning


@dataclass
class _PendingMetrics:
    """A step's scalar tensors on their way to the CPU, in one copy. By the end of the next step they have arrived."""

    output: StepOutput
    values: dict[str, float]  # Every metric, with NaN in place of those that have yet to arrive.
    # `numbers` holds the metrics of these names, followed by the loss of each micro-batch.
    names: list[str]
    numbers: torch.Tensor
    arrival: torch.cuda.Event | None

    @classmethod
    def start(cls, output: StepOutput) -> "_PendingMetrics":
        device = output.losses[0].device
        tensors = {
            name: value
            for name, value in output.metrics.items()
            if isinstance(value, torch.Tensor) and value.device == device and value.numel() == 1
        }
        # The rest is read now, since a callback may change a tensor of its own in place before this step is logged.
        values = {name: math.nan if name in tensors else _as_float(name, one) for name, one in output.metrics.items()}
        numbers = torch.stack([value.detach().float().reshape(()) for value in (*tensors.values(), *output.losses)])
        # A later `.item()` would queue behind the whole of the next step. This copy has pinned memory and an event.
        numbers = numbers.to("cpu", non_blocking=device.type == "cuda")
        arrival = torch.cuda.current_stream().record_event() if device.type == "cuda" else None
        return cls(output, values, list(tensors), numbers, arrival)

    def wait(self) -> StepMetrics:
        if self.arrival:
            self.arrival.synchronize()
        numbers, count = self.numbers.tolist(), len(self.names)
        values = self.values | dict(zip(self.names, numbers[:count], strict=True))
        return StepMetrics(self.output.step, self.output.batches, numbers[count:], values, self.output.expert)


def _loss_on_data(line: Line, batch_size: int) -> float | None:
    """Return the mean loss of a step's ordinary clips, or None if it has none that count.

    A regularization clip's loss begins at 0, and that of an empty mask is 0, so either would pass for a lowest loss.
    """
    ordinary_clips = batch_size - line.get("prior_clips", 0)
    if not (line.get("loss") and ordinary_clips):
        return None
    return (line["loss"] - (line.get(PRIOR_TERM) or 0.0)) * (batch_size / ordinary_clips)


def _as_float(name: str, value: Any) -> float:
    """Return the number in a scalar of Python, NumPy or PyTorch."""
    try:
        return float(value.detach() if isinstance(value, torch.Tensor) else value)
    except (TypeError, ValueError, RuntimeError):
        shape = f" of shape {list(value.shape)}" if hasattr(value, "shape") else ""
        raise UserError(
            f"A callback logs {name} as a {type(value).__name__}{shape}. Each metric must be a single number."
        ) from None


def _null_if_not_finite(value: object) -> object:
    """JSON has no infinity or NaN, so those are written as null."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
