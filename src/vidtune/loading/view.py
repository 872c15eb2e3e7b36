"""The base class of the `Parts` that change something about other `Parts`."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidtune.loading.parts import Parts, Weights
from vidtune.utils.modules import CPU


class PartsView(Parts):
    """The components of `base`, unchanged. A subclass overrides the methods for the components that it changes."""

    def __init__(self, base: Parts) -> None:
        super().__init__(base.origin, base.index)
        self.base = base
        self.commit = base.commit
        self.is_random = base.is_random
        self.is_stock = base.is_stock
        self.reclassed = base.reclassed
        self.notes = list(base.notes)

    def part_class(self, name: str) -> Any:
        """Return the base's class."""
        return self.base.part_class(name)

    def stored_config(self, name: str) -> dict[str, Any]:
        """Return the base's config."""
        return self.base.stored_config(name)

    def weights(self, name: str, model: nn.Module) -> Weights:
        """Open the base's weights."""
        return self.base.weights(name, model)

    def load_model(self, name: str, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        """Load the model as the base does. `Parts.load_model` loads it from this view's `weights` instead."""
        return self.base.load_model(name, dtype, device)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Return the base's identity, so that an unchanged component keeps its cache entries."""
        return self.base.identity(name, digest)

    def place(self, name: str, folder: Path) -> None:
        """Put the base's component into an export."""
        self.base.place(name, folder)

    def placed_bytes(self, name: str) -> int:
        """Return the size of the base's component."""
        return self.base.placed_bytes(name)

    def require_weights_of(self, name: str) -> None:
        """Make sure that the base's weights are on this machine."""
        self.base.require_weights_of(name)

    def _load_processor(self, name: str) -> Any:
        return self.base.load(name)
