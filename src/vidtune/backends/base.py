"""What the loop needs from a backend."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import nn

from vidtune.backends.world import World
from vidtune.models.parts import Weights
from vidtune.precision import Precision


class Backend(ABC):
    def __init__(self, world: World) -> None:
        self.world = world

    @abstractmethod
    def prepare(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, precision: Precision, max_grad_norm: float
    ) -> None: ...

    @property
    @abstractmethod
    def engine(self) -> str:
        """Read from the live wrapper, since libraries fall back to another without a word."""

    @abstractmethod
    def accumulate(self, loss_of: Callable[[nn.Module], torch.Tensor], last: bool) -> torch.Tensor:
        """Forward and backward for one micro-batch. Gradients are *summed* over calls and ranks. Returns the loss."""

    @abstractmethod
    def step(self, rate_factor: float) -> dict[str, torch.Tensor | float]:
        """Clips, updates and clears the gradients. Returns `grad_norm` (before clipping) and any other metrics."""

    @abstractmethod
    def trained_weights(self) -> Weights:
        """The trainable parameters, whole and on the host, by stored name."""

    @abstractmethod
    def close(self) -> None:
        """Lets go of the model and the optimizer."""
