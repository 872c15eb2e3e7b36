"""Cuts a denoiser down to its first blocks, so that a trial export before training runs all of the code cheaply."""

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable
from pathlib import Path
from typing import Any

from torch import nn

from vidtune.denoiser.added_layers import adds_layers
from vidtune.denoiser.build import find_blocks
from vidtune.denoiser.experts import empty_denoiser, selections_by_denoiser
from vidtune.denoiser.lora import Lora
from vidtune.denoiser.selection import Selection
from vidtune.loading.parts import LazyWeights, Parts, Weights
from vidtune.loading.view import PartsView
from vidtune.models.adapter import Adapter

# The config key in which diffusers' transformers keep the length of their first list of blocks.
_DEPTH_KEY = "num_layers"


def abridge(adapter: Adapter, options: dict[str, Any], selection: Selection) -> tuple[Adapter, Lora | None, list[str]]:
    """Cut the denoiser off after the first block that trains. One whose config gives no depth stays whole.

    So does one to which the adapter adds layers, since those may be hooked into any block. Experts that train
    together are cut to the same depth.

    Args:
        adapter: The adapter of the whole model.
        options: `model.options`, with which the new adapter is constructed.
        selection: What the run trains.

    Returns:
        The adapter of the shorter model, the LoRA settings for the layers that remain, and the name prefixes of the
        modules that were left out.
    """
    parts = adapter.parts
    lora = selection.lora
    selections = selections_by_denoiser(adapter, selection)
    depth = abridged_depth(adapter, find_blocks(parts.empty(adapter.denoiser), adapter), selections.values())
    if depth is None:
        return adapter, lora, []

    abridged = type(adapter)(AbridgedParts(parts, list(selections), adapter.abridged_config(depth)), **options)
    # Layers outside the blocks can go with them, such as those of the skip connections between blocks.
    whole, kept = empty_denoiser(adapter), dict(empty_denoiser(abridged).named_modules())
    dropped = [f"{name}." for name, _ in whole.named_modules() if name not in kept and name.rpartition(".")[0] in kept]
    if all(name.startswith(tuple(dropped)) for name in _trained_names(selection)):
        return adapter, lora, []  # Only the later blocks of a branch train.
    if lora:
        targets = [name for name in lora.targets if name in kept]
        lora = dataclasses.replace(lora, targets=targets)
    return abridged, lora, dropped


def abridged_depth(adapter: Adapter, blocks: Iterable[str], selections: Collection[Selection]) -> int | None:
    """Return how many blocks of each list `abridge` keeps, given what each denoiser trains, or None to keep all."""
    by_list = itertools.groupby(blocks, lambda name: name.rpartition(".")[0])
    lists = [[f"{name}." for name in names] for parent, names in by_list if parent != adapter.branch]
    if adapter.parts.config(adapter.denoiser).get(_DEPTH_KEY) != len(lists[0]) or adds_layers(adapter):
        return None
    return max(_first_trained_block(prefixes, own) for prefixes in lists for own in selections) + 1


def _trained_names(selection: Selection) -> list[str]:
    return [*selection.parameters, *(selection.lora.targets if selection.lora else ())]


def _first_trained_block(prefixes: list[str], selection: Selection) -> int:
    """Return the index of the first block in which anything trains, or 0 if nothing in the blocks does."""
    trained = _trained_names(selection)
    for index, prefix in enumerate(prefixes):
        if any(name.startswith(prefix) for name in trained):
            return index
    return 0


class AbridgedParts(PartsView):
    """A view of the components in `whole`, in which those in `denoisers` are shortened by `changes` to their config."""

    def __init__(self, whole: Parts, denoisers: Collection[str], changes: dict[str, Any]) -> None:
        super().__init__(whole)
        self._denoisers = denoisers
        self._changes = changes

    def stored_config(self, name: str) -> dict[str, Any]:
        """Return the whole model's config, with the smaller number of blocks for the denoiser."""
        config = self.base.stored_config(name)
        if name in self._denoisers:
            return config | self._changes
        return config

    def weights(self, name: str, model: nn.Module) -> Weights:
        """Return those of the whole model's weights that `model` has."""
        all_weights = self.base.weights(name, self.base.empty(name))
        return LazyWeights(model.state_dict(), all_weights.__getitem__)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Add the depth to the whole model's identity."""
        return [self.base.identity(name, digest), self._changes]

    def place(self, name: str, folder: Path) -> None:
        """Write nothing. The other components can take tens of gigabytes, and the trial reloads only the denoiser."""

    def placed_bytes(self, name: str) -> int:
        """Return 0, since `place` writes nothing."""
        return 0
