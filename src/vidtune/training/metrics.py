"""metrics.jsonl and the progress bar."""

import json
import math
import time
from typing import TextIO

import torch

from vidtune import console
from vidtune.errors import UserError


class MetricsLog:
    """Reads each step's values one step late, by when the device has them and nothing waits."""

    def __init__(self, file: TextIO | None, progress: console.Progress, steps: int) -> None:
        self._file, self._progress, self._steps = file, progress, steps
        self._waiting: tuple[int, dict[str, torch.Tensor | float]] | None = None
        self._clock = time.perf_counter()
        self.losses: list[float] = []

    def step_done(self, step: int, values: dict[str, torch.Tensor | float]) -> None:
        self._write()
        now = time.perf_counter()
        self._waiting, self._clock = (step, values | {"seconds": round(now - self._clock, 6)}), now
        if step == self._steps:
            self._write()

    def _write(self) -> None:
        if self._waiting is None:
            return
        step, values = self._waiting
        self._waiting = None
        numbers = {name: float(value) for name, value in values.items()}
        if self._file:
            # JSON has no infinity, which is the gradient norm of a step that loss scaling skipped.
            line = {"step": step} | {name: value if math.isfinite(value) else None for name, value in numbers.items()}
            print(json.dumps(line), file=self._file, flush=True)
        if not math.isfinite(numbers["loss"]):
            raise UserError(f"The loss is {numbers['loss']} at step {step}. Lower optim.lr, or leave precision=fp16.")
        self.losses.append(numbers["loss"])
        recent = self.losses[-20:]
        self._progress.advance(f"loss {sum(recent) / len(recent):.4f}")
