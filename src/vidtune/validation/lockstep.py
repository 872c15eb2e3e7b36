"""A sharded model is called by all ranks or by none, however unevenly they have shared out the work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from vidtune.backends.world import World
from vidtune.models.adapter import Adapter
from vidtune.training.batches import MicroBatch, padding

Result = TypeVar("Result")


@dataclass
class Lockstep:
    model: nn.Module
    adapter: Adapter
    world: World
    compute: torch.dtype
    # Stays true if a call raised, which may have left other ranks waiting inside theirs.
    inside: bool = False

    def call(self, use: Callable[[nn.Module], Result]) -> Result:
        """`use` must call the model once."""
        self._anyone(busy=True)
        self.inside = True
        result = use(self.model)
        self.inside = False
        return result

    def finish(self) -> None:
        """Makes the cheapest possible calls for as long as another rank has work. All ranks must end with this."""
        while self._anyone(busy=False):
            idle = MicroBatch([], padding(self.adapter, self.adapter.objective()))
            idle.loss(self.model, self.adapter, self.world.device, self.compute)

    def _anyone(self, busy: bool) -> bool:
        if self.world.ranks == 1:
            return busy
        return bool(self.world.total(torch.tensor(int(busy), device=self.world.device)))
