"""Keeps the ranks' forward passes in step during evaluation, when some ranks have more work than others."""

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
    """Calls the live denoiser so that every rank makes the same number of forward passes.

    A sharded model gathers its weights from all ranks in each forward pass, so no rank can call it alone. Each rank
    therefore uses `call` for its own work and then `finish`, which runs dummy passes until every rank is done.

    Attributes:
        model: The denoiser.
        adapter: Its adapter.
        dist: The ranks that share it.
        compute: The compute dtype.
        inside: Whether a forward pass is under way. It stays true if the pass raised, which may have left the other
            ranks waiting inside theirs.
    """

    model: nn.Module
    adapter: Adapter
    dist: DistContext
    compute: torch.dtype
    inside: bool = False

    def call(self, use: Callable[[nn.Module], Result]) -> Result:
        """Return `use(model)`. `use` must call the model exactly once."""
        self._any_rank_busy(busy=True)
        self.inside = True
        result = use(self.model)
        self.inside = False
        return result

    def finish(self) -> None:
        """Run the cheapest possible forward pass for as long as another rank has work. Every rank must call this."""
        while self._any_rank_busy(busy=False):
            dummy = MicroBatch([], padding_sample(self.adapter, self.adapter.objective()))
            dummy.loss(self.model, self.adapter, self.dist.device, self.compute)

    def _any_rank_busy(self, busy: bool) -> bool:
        """Tell the other ranks whether this one has work, and learn whether any has. This is a collective call."""
        if self.dist.world_size == 1:
            return busy
        return bool(self.dist.all_reduce_sum(torch.tensor(int(busy), device=self.dist.device)))
