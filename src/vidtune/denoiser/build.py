"""Builds the denoiser: empty from its config, then filled tensor by tensor.

Casting, quantising, sharding and random weights share this one path, and no second copy of the model ever exists.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from vidtune.denoiser import lora
from vidtune.denoiser.precision import Precision, quantiser
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.utils.host_memory import trim_heap
from vidtune.utils.modules import Place, assign, read_ahead, stays_fp32, storage_dtype

_BYTES_BETWEEN_TRIMS = 2**28


@dataclass
class MetaDenoiser:
    """The model on the meta device, with its final dtypes, adapters and trainable set, and a value for each tensor."""

    adapter: Adapter
    selection: Selection
    precision: Precision
    seed: int = 0
    # The empty denoiser, if the caller has one to give up.
    model: Any = None

    def __post_init__(self) -> None:
        self.model = self.model or self.adapter.parts.empty(self.adapter.denoiser)
        self._base = self.adapter.parts.weights(self.adapter.denoiser, self.model)
        if self.selection.lora is not None:
            lora.inject(self.model, self.selection.lora)
        selected, self._dtypes = set(self.selection.parameters), {}
        owners = {name.rpartition(".")[0] for name in selected}
        norms = {owner for owner in owners if "Norm" in type(self.model.get_submodule(owner)).__name__}
        for name, empty in self.model.state_dict().items():
            stored = lora.stored_name(name)
            trains = stored in selected or lora.target_of(stored) is not None
            # A norm's gain and bias must share a dtype, even if only one of them trains.
            beside = stored.rpartition(".")[0] in norms
            wanted = self.precision.trainable if trains or beside else self.precision.frozen
            self._dtypes[name] = storage_dtype(self.model, name, empty, wanted)
            assign(self.model, name, empty.to(self._dtypes[name]), trainable=trains)
        self.blocks = find_blocks(self.model, self.adapter)
        # Sharding hides a parameter's shape, so this is noted now.
        self.matrices = {name for name, value in trainable_parameters(self.model).items() if value.ndim > 1}

    def value(self, name: str) -> torch.Tensor:
        """Read or made now, on the host."""
        stored = lora.stored_name(name)
        if stored in self.selection.initial:
            tensor = self.selection.initial[stored]
        elif layer := lora.target_of(stored):
            assert self.selection.lora
            base = self.model.get_submodule(layer).base_layer
            tensor = lora.starting_value(stored, self.selection.lora.rank, base, self._base, self.seed)
        else:
            tensor = self._base[stored]
        return tensor.to(self._dtypes[name])

    def values(self) -> Iterator[tuple[str, torch.Tensor]]:
        unreleased = 0
        for name, tensor in read_ahead(self.value, self._dtypes):
            unreleased += tensor.nbytes
            yield name, tensor
            if unreleased > _BYTES_BETWEEN_TRIMS:
                unreleased = 0
                trim_heap()

    def materialize(self, device: torch.device, place: Place | None = None) -> nn.Module:
        """The whole model on one device."""
        convert = quantiser(self.precision.quantised) if self.precision.quantised else None
        waiting = self.quantisable() if convert else {}
        for name, tensor in self.values():
            assign(self.model, name, place(name, tensor) if place else tensor.to(device))
            path = name.rpartition(".")[0]
            if convert and path in waiting and not any(value.is_meta for value in waiting[path].parameters()):
                self.model.set_submodule(path, convert(waiting.pop(path)))
        move_buffers(self.model, device)
        return self.model

    def quantisable(self) -> dict[str, nn.Linear]:
        """The frozen linear layers of the blocks, except those that modulate a norm, which are few and sensitive."""
        return {
            name: layer
            for prefix, block in self.blocks.items()
            for name, layer in block.named_modules(prefix=prefix)
            if isinstance(layer, nn.Linear)
            and "norm" not in name
            and not stays_fp32(self.model, name)
            and not any(value.requires_grad for value in layer.parameters())
        }


def move_buffers(model: nn.Module, device: torch.device) -> None:
    for name, buffer in model.named_buffers():
        assign(model, name, buffer.to(device))


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """By stored name."""
    return {lora.stored_name(name): value for name, value in model.named_parameters() if value.requires_grad}


def find_blocks(model: nn.Module, adapter: Adapter) -> dict[str, nn.Module]:
    found = {name: module for name, module in model.named_modules() if type(module).__name__ in adapter.blocks}
    if not found:
        raise UserError(f"{type(adapter).__name__}.blocks names no class in {type(model).__name__}: {adapter.blocks}.")
    return found
