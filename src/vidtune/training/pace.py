"""Follows how fast a job really trains, for the progress bar and to correct the estimate of its time."""

from collections import deque
from collections.abc import Mapping
from statistics import fmean
from typing import Any

import psutil
import torch

from vidtune.planning.timing import TimeEstimate, format_seconds, format_step

_STEPS_AVERAGED = 20
# The estimate is corrected after this many steps of a job.
_STEPS_BEFORE_CORRECTION = 6
# These run the denoiser, so they are taken to be as much faster or slower than estimated as the steps are.
_VALIDATION_PHASES = ("held-out loss", "sampling")


class Pace:
    """The time and the throughput of a job's latest steps. As a string, it is what the progress bar shows of them."""

    def __init__(self, last_step: int, estimate: TimeEstimate | None) -> None:
        self._last_step = last_step
        self._estimate = estimate
        self._steps_taken = 0
        self._seconds: deque[float] = deque(maxlen=_STEPS_AVERAGED)
        self._tokens: deque[float] = deque(maxlen=_STEPS_AVERAGED)
        self._process = psutil.Process()

    def add(self, line: Mapping[str, Any]) -> str | None:
        """Take in a step's line of metrics.jsonl. Once in a job, return a sentence about the time that is left."""
        self._steps_taken += 1
        if self._steps_taken == 2:
            # The first step also waits for the first clips, and may compile.
            self._seconds.clear()
            self._tokens.clear()
        self._seconds.append(line["seconds"])
        self._tokens.append(line["seconds"] * line.get("tokens_per_second", 0))
        if self._steps_taken == _STEPS_BEFORE_CORRECTION and line["step"] < self._last_step:
            return self._time_left(self._last_step - line["step"])
        return None

    def __str__(self) -> str:
        tokens_per_second = sum(self._tokens) / sum(self._seconds)
        on_gpu = torch.cuda.is_initialized()
        memory = torch.cuda.max_memory_reserved() if on_gpu else self._process.memory_info().rss
        return (
            f"{format_step(fmean(self._seconds))} s/step, {tokens_per_second:,.0f} tokens/s, {memory / 2**30:.1f} GiB"
        )

    def _time_left(self, steps_left: int) -> str:
        seconds, estimate = fmean(self._seconds), self._estimate
        text = f"Time left: about {format_seconds(steps_left * seconds)} of training at {format_step(seconds)} s/step"
        if estimate is None:
            return f"{text}."
        text += f" (the estimate was {format_step(estimate.step_seconds)})"
        training = estimate.phases["training"]
        validation = sum(estimate.phases[name].high for name in _VALIDATION_PHASES if name in estimate.phases)
        if validation:
            text += f", and up to {format_seconds(validation / training.high * steps_left * seconds)} of validation"
        return f"{text}."
