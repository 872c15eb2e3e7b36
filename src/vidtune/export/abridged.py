"""A model cut down to its first blocks, on which an export runs all of its code at a fraction of the cost."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torch import nn

from vidtune.denoiser.build import find_blocks
from vidtune.denoiser.lora import Lora
from vidtune.denoiser.selection import Selection
from vidtune.loading.parts import LazyWeights, Parts, Weights
from vidtune.loading.random_weights import RandomParts
from vidtune.models.adapter import Adapter

# What diffusers' transformers call their number of blocks.
_DEPTH = "num_layers"


class AbridgedParts(Parts):
    def __init__(self, whole: Parts, part: str, depth: int) -> None:
        super().__init__(whole.origin, whole.index)
        self._whole, self._part, self._depth, self.commit = whole, part, depth, whole.commit

    def stored_config(self, name: str) -> dict[str, Any]:
        return self._whole.stored_config(name) | ({_DEPTH: self._depth} if name == self._part else {})

    def weights(self, name: str, model: nn.Module) -> Weights:
        return LazyWeights(model.state_dict(), self._whole.weights(name, self._whole.empty(name)).__getitem__)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        return [self._whole.identity(name, digest), self._depth]

    def place(self, name: str, folder: Path) -> None:
        # Stored parts are linked, which is free. Random ones would have to be made and written.
        if not isinstance(self._whole, RandomParts):
            self._whole.place(name, folder)

    def _load_processor(self, name: str) -> Any:
        return self._whole.load(name)


def abridge(adapter: Adapter, options: dict[str, Any], selection: Selection) -> tuple[Adapter, Lora | None, list[str]]:
    """The adapter and LoRA up to the first block that trains, and the name prefixes of the blocks left out.

    A denoiser that is not a plain stack of blocks, such as a UNet, stays whole.
    """
    parts, lora = adapter.parts, selection.lora
    blocks = [f"{name}." for name in find_blocks(parts.empty(adapter.denoiser), adapter)]
    if parts.config(adapter.denoiser).get(_DEPTH) != len(blocks):
        return adapter, lora, []
    trained = [*selection.parameters, *(lora.targets if lora else ())]
    depth = 1 + next((n for n, block in enumerate(blocks) if any(name.startswith(block) for name in trained)), 0)
    dropped = blocks[depth:]
    if lora:
        lora = dataclasses.replace(lora, targets=[name for name in lora.targets if not name.startswith(tuple(dropped))])
    return type(adapter)(AbridgedParts(parts, adapter.denoiser, depth), **options), lora, dropped
