"""Keeps the ranks' forward passes in step during evaluation, when some ranks have more work than others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self, TypeVar

import torch
from torch import nn

from vidtune.denoiser.batch import MicroBatch, padding_sample
from vidtune.denoiser.experts import Experts
from vidtune.distributed.context import DistContext
from vidtune.models.adapter import Adapter

Result = TypeVar("Result")

# What a rank asks for, in place of a denoiser's number, once it has no work left.
_DONE = -1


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
        experts: The pipeline's other denoisers by name, if they are loaded in the same way as `model`.
        inside: Whether a forward pass is under way. It stays true if the pass raised, which may have left the other
            ranks waiting inside theirs.
    """

    model: nn.Module
    adapter: Adapter
    dist: DistContext
    compute: torch.dtype
    experts: Mapping[str, nn.Module] = field(default_factory=dict)
    inside: bool = False

    @classmethod
    def of(cls, trained: nn.Module, adapter: Adapter, dist: DistContext, compute: torch.dtype) -> Self:
        """Wrap what a backend trains, which is one denoiser or all the experts."""
        if not isinstance(trained, Experts):
            return cls(trained, adapter, dist, compute)
        others = {name: model for name, model in trained.items() if name != adapter.denoiser}
        return cls(trained[adapter.denoiser], adapter, dist, compute, others)

    @property
    def models(self) -> dict[str, nn.Module]:
        """The denoisers that `call` can run, by name."""
        return {self.adapter.denoiser: self.model, **self.experts}

    def call(self, use: Callable[[nn.Module], Result], name: str | None = None) -> Result:
        """Return `use(model)`, with the denoiser `name` if one is given. `use` must call the model exactly once."""
        name = name or self.adapter.denoiser
        self._wait_for_turn(list(self.models).index(name))
        self.inside = True
        result = use(self.models[name])
        self.inside = False
        return result

    def finish(self) -> None:
        """Run the cheapest possible forward pass for as long as another rank has work. Every rank must call this."""
        self._wait_for_turn(_DONE)

    def _wait_for_turn(self, wanted: int) -> None:
        """Run dummy passes of the denoisers that other ranks ask for, until it is the turn of the one `wanted`.

        All ranks must gather the same denoiser's weights, so of those that they ask for, the last one goes first.
        """
        while (turn := self.dist.all_reduce_max(wanted)[0]) != wanted:
            dummy = MicroBatch([], padding_sample(self.adapter, self.adapter.objective()))
            dummy.loss(list(self.models.values())[turn], self.adapter, self.dist.device, self.compute)
