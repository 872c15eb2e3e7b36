"""An exponential moving average (EMA) of the trainable weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from vidtune.distributed.base import Backend
from vidtune.distributed.experts import ExpertsBackend
from vidtune.types import Tensors
from vidtune.utils import torch_compat


class EMA:
    """Each rank averages its own local shards, in fp32 and on their own device, so nothing is sent between ranks.

    Attributes:
        shards: The average of this rank's shard of each trainable parameter, by name. `initialize` fills it.
        mass: The total weight of the steps so far, 1 − decay ** steps. Dividing by it, as in Adam's bias correction,
            gives the initial weights no share in the average, so that even a short run has a useful EMA.
    """

    def __init__(self, backend: Backend, decay: float) -> None:
        self._backend = backend
        self._decay = decay
        self.shards: Tensors = {}
        self.mass: Any = 0.0

    def initialize(self) -> None:
        """Allocate the average as a copy of the current weights."""
        for group in self._backend.local_shards():
            for name, shard in group.items():
                self.shards[name] = shard.to(torch.float32, copy=True)

    def update(self) -> None:
        """Move the average towards the current weights. Call this once after each step."""
        self.mass = self._move_towards(self._backend.local_shards(), self.mass)

    def _move_towards(self, groups: Iterator[Tensors], mass: float) -> float:
        """Add these weights to their averages, which have `mass` so far, and return the new mass."""
        mass = self._decay * mass + (1 - self._decay)
        share = (1 - self._decay) / mass
        for group in groups:
            # Shards with the average's dtype and device are updated together, which saves kernel launches.
            averages, shards = [], []
            for name, shard in group.items():
                average = self.shards[name]
                if shard.dtype == average.dtype and shard.device == average.device:
                    averages.append(average)
                    shards.append(shard)
                else:
                    average.lerp_(shard.to(average), share)
            if shards:
                torch_compat.foreach_lerp_(averages, shards, share)
        return mass

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Give the model the averaged weights for the duration of the context.

        fp32 weights change places with their average, so that no third copy is needed. Narrower weights would round
        the average, so they are set aside on the CPU instead.
        """
        set_aside: Tensors = {}
        for group in self._backend.local_shards(writing=True):
            for name, shard in group.items():
                if shard.dtype == torch.float32:
                    _swap(shard, self.shards[name])
                else:
                    set_aside[name] = shard.to("cpu", copy=True)
                    shard.copy_(self.shards[name])
        # There is no `finally`, because an error ends the job, and collective calls on the way out could only hang it.
        yield
        for group in self._backend.local_shards(writing=True):
            for name, shard in group.items():
                if name in set_aside:
                    shard.copy_(set_aside[name])
                else:
                    _swap(shard, self.shards[name])


class ExpertsEMA(EMA):
    """Averages each expert over its own steps alone, so `mass` has a number for each component that has trained."""

    _backend: ExpertsBackend

    def __init__(self, backend: ExpertsBackend, decay: float) -> None:
        super().__init__(backend, decay)
        self.mass = {}

    def update(self) -> None:
        """Move the average of the expert that has just trained."""
        active = self._backend.active
        # This is a new dictionary, since a checkpoint that is still being written holds the old one.
        self.mass = self.mass | {active: self._move_towards(self._backend.active_shards(), self.mass.get(active, 0.0))}


def create_ema(backend: Backend, decay: float | None) -> EMA | None:
    """Return the kind of EMA that suits the backend, or None without a `decay`."""
    if not decay:
        return None
    return ExpertsEMA(backend, decay) if isinstance(backend, ExpertsBackend) else EMA(backend, decay)


def _swap(first: torch.Tensor, second: torch.Tensor) -> None:
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)
