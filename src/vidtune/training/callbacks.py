"""An exponential moving average of the trainable weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import torch

from vidtune.denoiser.batch import MicroBatch
from vidtune.distributed.base import Backend, Metrics
from vidtune.models.adapter import Adapter
from vidtune.planning.monitor import SampleCost
from vidtune.types import Tensors
from vidtune.utils import console


@dataclass
class StepOutput:
    """A step that has been handed to the device, which may still be working on it."""

    number: int
    # This rank's micro-batches, and the loss of each.
    batches: list[MicroBatch]
    losses: list[torch.Tensor]
    # Its line of metrics.jsonl.
    values: Metrics
    # What joins that line divided by the step's seconds.
    amounts: dict[str, float] = field(default_factory=dict)


class Callback(Protocol):
    def step_done(self, step: StepOutput) -> None:
        """Called on every rank. It may add to `step.values`, and must not read a tensor there: that would wait."""


class Ema:
    """Each rank averages its own pieces, in fp32 and where they live, so nothing is sent."""

    def __init__(self, backend: Backend, decay: float) -> None:
        self._backend, self._decay = backend, decay
        # The sum of the steps' weights so far. Dividing by it, as Adam does, gives the starting point no weight.
        self.mass = 0.0
        self.pieces = {
            name: piece.to(torch.float32, copy=True)
            for group in backend.local_shards()
            for name, piece in group.items()
        }

    def step_done(self, step: StepOutput) -> None:
        self.mass = self._decay * self.mass + (1 - self._decay)
        share = (1 - self._decay) / self.mass
        for group in self._backend.local_shards():
            alike = {name: piece for name, piece in group.items() if _alike(piece, self.pieces[name])}
            if alike:
                torch._foreach_lerp_([self.pieces[name] for name in alike], list(alike.values()), share)
            for name in group.keys() - alike.keys():
                self.pieces[name].lerp_(group[name].to(self.pieces[name]), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it the model has the averaged weights. The two change places, so that no third copy is needed."""
        rounded: Tensors = {}
        for group in self._backend.local_shards(writing=True):
            for name, piece in group.items():
                if piece.dtype == torch.float32:
                    _exchange(piece, self.pieces[name])
                else:
                    rounded[name] = piece.to("cpu", copy=True)
                    piece.copy_(self.pieces[name])
        # No `finally`: an error ends the job, and collective calls on the way out could only hang it.
        yield
        for group in self._backend.local_shards(writing=True):
            for name, piece in group.items():
                if name in rounded:
                    piece.copy_(rounded[name])
                else:
                    _exchange(piece, self.pieces[name])


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device)


def _exchange(first: torch.Tensor, second: torch.Tensor) -> None:
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)


class ThroughputMeter:
    """Takes the other ranks' clips to be as long as this one's: a step's clips are dealt by length."""

    def __init__(self, adapter: Adapter, batch_size: int, work: SampleCost | None) -> None:
        self._adapter, self._batch_size, self._work = adapter, batch_size, work

    def step_done(self, step: "StepOutput") -> None:
        tokens = [self._adapter.tokens(batch.tensors["noisy"].shape[2:]) for batch in step.batches for _ in batch.draws]
        step.amounts["tokens_per_second"] = self._batch_size * sum(tokens) / max(1, len(tokens))
        if work := self._work:
            step.amounts["utilisation"] = sum(n * work.per_token + n * n * work.per_pair_of_tokens for n in tokens)


class StepProfiler:
    """Writes a torch profiler trace of one step."""

    def __init__(self, number: int, done: int, path: Path, cuda: bool) -> None:
        self._number, self._path, self._cuda = number, path, cuda
        kinds = torch.profiler.ProfilerActivity
        self._profiler = torch.profiler.profile(activities=[kinds.CPU, *[kinds.CUDA] * cuda], record_shapes=True)
        if number <= done:
            console.warn(f"speed.profile_step={number} was taken before this job, so no trace is written.")
        self._between_steps(done, resumed=True)

    def step_done(self, step: "StepOutput") -> None:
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
