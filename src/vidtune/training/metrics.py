"""A step's numbers, from the device to metrics.jsonl."""

import json
import math
import os
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from vidtune.config.schema import Config
from vidtune.evaluation.validator import Validator
from vidtune.runs.folder import Run, held_out_losses, update_result
from vidtune.training.callbacks import StepOutput
from vidtune.training.guards import DivergenceGuard
from vidtune.utils import console
from vidtune.utils.files import write_text

Line = dict[str, Any]


class Readout:
    """A step's numbers on their way to the host. Read a step later, they have arrived and nothing waits."""

    def __init__(self, step: StepOutput) -> None:
        self.step, device = step, step.losses[0].device
        sent = {name: v for name, v in step.values.items() if isinstance(v, torch.Tensor) and v.device == device}
        self._names = list(sent)
        numbers = torch.stack([value.detach().float().reshape(()) for value in (*sent.values(), *step.losses)])
        # A plain read would queue behind the whole of the next step. This copy has pinned memory and an event.
        self._numbers = numbers.to("cpu", non_blocking=device.type == "cuda")
        self._arrival = torch.cuda.current_stream().record_event() if device.type == "cuda" else None

    def read(self) -> tuple[dict[str, float], list[float]]:
        """The step's values, and the loss of each of this rank's micro-batches."""
        if self._arrival:
            self._arrival.synchronize()
        numbers = self._numbers.tolist()
        values = self.step.values | dict(zip(self._names, numbers, strict=False))
        return {name: float(value) for name, value in values.items()}, numbers[len(self._names) :]


class MetricsFile:
    def __init__(self, path: Path, step: int) -> None:
        """Drops whatever was logged after `step`, since those steps will be taken again."""
        self.lines = _lines_until(path, step) if step else []
        write_text(path, "".join(json.dumps(line) + "\n" for line in self.lines), durable=True)
        self._file = path.open("ab", buffering=0)

    def write(self, line: Line) -> Line:
        """Returns the line as it was written. JSON has no infinity or NaN, so those become null."""
        line = {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in line.items()}
        text = memoryview(json.dumps(line).encode() + b"\n")
        while text:
            text = text[self._file.write(text) :]
        self.lines.append(line)
        return line

    def sync(self) -> None:
        """Before a checkpoint, which must never be ahead of the metrics."""
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()


def _lines_until(path: Path, step: int) -> list[Line]:
    lines = []
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            if (line := json.loads(text))["step"] <= step:
                lines.append(line)
        except (ValueError, KeyError, TypeError):
            continue  # Cut short by a crash.
    return lines


class MetricsLogger:
    """The first rank's record of the run: metrics.jsonl, the tracker and the progress bar."""

    def __init__(self, config: Config, run: Run, watching: Validator, done: int) -> None:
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
        held_out = held_out_losses(self.file.lines)
        best = min(held_out, key=held_out.__getitem__, default=None)
        last = held_out.get(self.file.lines[-1]["step"]) if self.file.lines else None
        skipped = sum("skipped" in line for line in self.file.lines)
        if skipped:
            console.say(f"Skipped steps: {skipped}")
        update_result(
            self._run, skipped_steps=skipped, val_loss=last, best_val_loss=best and held_out[best], best_step=best
        )

    def _follow(self, line: Line) -> str | None:
        if line.get("loss") is not None:
            self._losses.append(line["loss"])
        return self._divergence.check(line["step"], line.get("loss"))
