"""What the loop needs from a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import nn

from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.denoiser import Draft
from vidtune.precision import Precision

Metrics = dict[str, torch.Tensor | float]


class Backend(ABC):
    """Every rank must make the same calls, in the same order."""

    def __init__(self, config: Config, world: World, precision: Precision) -> None:
        """Refuses what the backend cannot do. No weight has been loaded yet."""
        self.config, self.world, self.precision = config, world, precision

    @abstractmethod
    def load(self, draft: Draft) -> nn.Module:
        """Fills the model, or this rank's shard of it, tensor by tensor."""

    @abstractmethod
    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None: ...

    @property
    @abstractmethod
    def engine(self) -> str:
        """Read from the live wrapper, since libraries fall back to another without a word."""

    def files(self) -> dict[str, str]:
        """Text to keep in the run folder, by file name."""
        return {}

    @abstractmethod
    def accumulate(self, loss_of: Callable[[nn.Module], torch.Tensor], last: bool) -> torch.Tensor:
        """Forward and backward for a micro-batch; returns its loss. Gradients *sum* over calls and replicas."""

    @abstractmethod
    def step(self, rate_factor: float) -> Metrics:
        """Clips, updates and clears the gradients. Returns `grad_norm` (before clipping) and any other metrics."""

    @abstractmethod
    def trained_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The trainable parameters by stored name, each gathered in its turn. Every rank must read to the end."""

    def close(self) -> None:  # noqa: B027
        """Undoes whatever would keep the model alive once the backend is dropped."""


def set_rates(optimizer: torch.optim.Optimizer, factor: float) -> None:
    for group in optimizer.param_groups:
        group["lr"] = group["base_lr"] * factor
