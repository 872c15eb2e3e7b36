"""Observers of a run's speed."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch

from vidtune import console
from vidtune.models.adapter import Adapter

if TYPE_CHECKING:
    from vidtune.training.loop import Step


class Work(NamedTuple):
    """A sample's arithmetic without recomputation, in seconds at the GPU's peak rate."""

    per_token: float
    per_pair_of_tokens: float


class Meter:
    """Takes the other ranks' clips to be as long as this one's: a step's clips are dealt by length."""

    def __init__(self, adapter: Adapter, batch_size: int, work: Work | None) -> None:
        self._adapter, self._batch_size, self._work = adapter, batch_size, work

    def step_done(self, step: "Step") -> None:
        tokens = [self._adapter.tokens(batch.tensors["noisy"].shape[2:]) for batch in step.batches for _ in batch.draws]
        step.amounts["tokens_per_second"] = self._batch_size * sum(tokens) / max(1, len(tokens))
        if work := self._work:
            step.amounts["utilisation"] = sum(n * work.per_token + n * n * work.per_pair_of_tokens for n in tokens)


class Profile:
    """Writes a torch profiler trace of one step."""

    def __init__(self, number: int, done: int, path: Path, cuda: bool) -> None:
        self._number, self._path, self._cuda = number, path, cuda
        kinds = torch.profiler.ProfilerActivity
        self._profiler = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * cuda], record_shapes=True)
        if number <= done:
            console.warn(f"speed.profile_step={number} was taken before this job, so no trace is written.")
        self._between_steps(done, resumed=True)

    def step_done(self, step: "Step") -> None:
        self._between_steps(step.number)

    def _between_steps(self, done: int, resumed: bool = False) -> None:
        if self._cuda and self._number in (done, done + 1):
            torch.cuda.synchronize()
        if done + 1 == self._number:
            self._profiler.start()
        elif done == self._number and not resumed:
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._path))
            console.say(f"Profile of step {done}: {self._path}")
