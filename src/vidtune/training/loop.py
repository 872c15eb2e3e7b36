"""The training loop."""

import functools
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import nn

from vidtune import randomness
from vidtune.activity import activity
from vidtune.backends.base import Backend, Metrics
from vidtune.config.schema import Config
from vidtune.training.batches import MicroBatch
from vidtune.training.optim import rate_factor

LossOf = Callable[[MicroBatch, nn.Module], torch.Tensor]


@dataclass
class Step:
    """A step that has been handed to the device, which may still be working on it."""

    number: int
    # This rank's micro-batches, and the loss of each.
    batches: list[MicroBatch]
    losses: list[torch.Tensor]
    # Its line of metrics.jsonl.
    values: Metrics
    # What joins that line divided by the step's seconds.
    amounts: dict[str, float] = field(default_factory=dict)


class Observer(Protocol):
    def step_done(self, step: Step) -> None:
        """Called on every rank. It may add to `step.values`, and must not read a tensor there: that would wait."""


def fit(
    config: Config,
    backend: Backend,
    steps: Iterable[list[MicroBatch]],
    loss_of: LossOf,
    observers: Iterable[Observer],
    done: int = 0,
) -> None:
    """`steps` are those after the first `done`."""
    idle_since = time.perf_counter()
    for number, batches in enumerate(steps, start=done + 1):
        waited = time.perf_counter() - idle_since
        step = take_step(
            config, backend, number, batches, loss_of, rate_factor(config.optim, number, config.train.steps)
        )
        step.values["data_wait"] = round(waited, 6)
        for observer in observers:
            observer.step_done(step)
        idle_since = time.perf_counter()


def take_step(
    config: Config, backend: Backend, number: int, batches: list[MicroBatch], loss_of: LossOf, factor: float
) -> Step:
    world, seed, losses = backend.world, config.train.seed, []
    backend.begin(factor)
    for batch in batches:
        if batch.draws:
            activity.note(f"training on {len(batch.draws)} × bucket {batch.draws[0].item.bucket} (F×H×W)")
        # Dropout layers and stochastic rounding draw from the global generator, so that is keyed too.
        _reseed(world.device, seed, number, [draw.key for draw in batch.draws])
        losses.append(backend.accumulate(functools.partial(_contagious, loss_of, batch), last=batch is batches[-1]))
    _reseed(world.device, seed, number)
    loss = world.total(torch.stack(losses).sum()) / world.team
    return Step(number, batches, losses, {"loss": loss, "lr": config.optim.lr * factor, **backend.step(factor)})


def _contagious(loss_of: LossOf, batch: MicroBatch, model: nn.Module) -> torch.Tensor:
    """Times 1, or times NaN if the loss is not finite. Its gradients then are not either, and all ranks skip."""
    loss = loss_of(batch, model)
    return loss * (loss.detach() * 0 + 1)


def _reseed(device: torch.device, *key: object) -> None:
    # torch.manual_seed would also record a stack trace for each accelerator that is not in use.
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(randomness.seed_for(*key))
