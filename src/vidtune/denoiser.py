"""Builds the denoiser: empty from its config, then filled tensor by tensor.

Casting, quantising and random weights share this one path, and no second copy of the model ever exists.
"""

from collections.abc import Collection

import torch
from torch import nn

from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.models.parts import assign, stays_fp32, storage_dtype
from vidtune.precision import Precision
from vidtune.quantisation import quantiser
from vidtune.selection import lora
from vidtune.selection.resolve import Selection


def build(
    adapter: Adapter, selection: Selection, precision: Precision, device: torch.device, seed: int = 0
) -> nn.Module:
    """The model with exactly the selected parameters trainable."""
    model = adapter.parts.empty(adapter.denoiser)
    _fill(model, adapter, set(selection.parameters), precision, device)
    if selection.lora is not None:
        lora.inject(model, selection.lora, seed)
    adapters, trained = lora.adapter_parameters(model), set(selection.parameters)
    for name, parameter in model.named_parameters():
        stored = lora.stored_name(name)
        if name in adapters and not stays_fp32(model, name):
            parameter.data = parameter.data.to(precision.trainable)
        if stored in selection.initial:
            parameter.data.copy_(selection.initial[stored])
        parameter.requires_grad_(name in adapters or stored in trained)
    return model


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    """By stored name."""
    return {lora.stored_name(name): value for name, value in model.named_parameters() if value.requires_grad}


def blocks(model: nn.Module, adapter: Adapter) -> dict[str, nn.Module]:
    found = {name: module for name, module in model.named_modules() if type(module).__name__ in adapter.blocks}
    if not found:
        raise UserError(f"{type(adapter).__name__}.blocks names no class in {type(model).__name__}: {adapter.blocks}.")
    return found


def _fill(model: nn.Module, adapter: Adapter, trained: set[str], precision: Precision, device: torch.device) -> None:
    convert = quantiser(precision.quantised) if precision.quantised else None
    waiting = quantisable(model, adapter, trained) if convert else {}
    for name, tensor in adapter.parts.weights(adapter.denoiser, model):
        dtype = precision.trainable if name in trained else precision.frozen
        assign(model, name, tensor.to(device, storage_dtype(model, name, tensor, dtype)))
        path = name.rpartition(".")[0]
        if convert and path in waiting and not any(value.is_meta for value in waiting[path].parameters()):
            model.set_submodule(path, convert(waiting.pop(path)))
    for name, buffer in model.named_buffers():
        assign(model, name, buffer.to(device))


def quantisable(model: nn.Module, adapter: Adapter, trained: Collection[str]) -> dict[str, nn.Linear]:
    """The frozen linear layers of the blocks, except those that modulate a norm, which are few and sensitive."""
    return {
        name: layer
        for prefix, block in blocks(model, adapter).items()
        for name, layer in block.named_modules(prefix=prefix)
        if isinstance(layer, nn.Linear)
        and "norm" not in name
        and not stays_fp32(model, name)
        and not any(key in trained for key, _ in layer.named_parameters(prefix=name))
    }
