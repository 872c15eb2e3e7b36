"""A sharded model is called by all ranks or by none, however unevenly they have shared out the work."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from vidtune.denoiser.batch import MicroBatch, padding_sample
from vidtune.distributed.context import DistContext
from vidtune.models.adapter import Adapter

Result = TypeVar("Result")


@dataclass
class SyncedForward:
    model: nn.Module
    adapter: Adapter
    dist: DistContext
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
            idle = MicroBatch([], padding_sample(self.adapter, self.adapter.objective()))
            idle.loss(self.model, self.adapter, self.dist.device, self.compute)

    def _anyone(self, busy: bool) -> bool:
        if self.dist.world_size == 1:
            return busy
        return bool(self.dist.all_reduce_sum(torch.tensor(int(busy), device=self.dist.device)))
