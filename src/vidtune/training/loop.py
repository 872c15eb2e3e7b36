"""The training loop."""

import functools
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import nn

from vidtune import randomness
from vidtune.backends.base import Backend
from vidtune.config.schema import Config
from vidtune.training.batches import MicroBatch
from vidtune.training.optim import rate_factor


class Observer(Protocol):
    def step_done(self, step: int, values: dict[str, torch.Tensor | float]) -> None: ...


def fit(
    config: Config,
    backend: Backend,
    steps: Iterable[list[MicroBatch]],
    loss_of: Callable[[MicroBatch, nn.Module], torch.Tensor],
    observers: Iterable[Observer],
) -> None:
    seed = config.train.seed
    for step, batches in enumerate(steps, start=1):
        loss = torch.zeros((), device=backend.world.device)
        for batch in batches:
            # Dropout layers and stochastic rounding draw from the global generator, so that is keyed too.
            _reseed(backend.world.device, seed, step, [draw.key for draw in batch.draws])
            loss += backend.accumulate(functools.partial(loss_of, batch), last=batch is batches[-1])
        _reseed(backend.world.device, seed, step)
        factor = rate_factor(config.optim, step, config.train.steps)
        values = {
            "loss": backend.world.total(loss) / backend.world.team,
            "lr": config.optim.lr * factor,
            **backend.step(factor),
        }
        for observer in observers:
            observer.step_done(step, values)


def _reseed(device: torch.device, *key: object) -> None:
    # torch.manual_seed would also record a stack trace for each accelerator that is not in use.
    generator = torch.cuda.default_generators[device.index or 0] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(randomness.seed_for(*key))
