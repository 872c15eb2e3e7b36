"""Runs a model for inference with one block in memory at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn

from vidtune.models.filling import assign, placeholder


def stream_blocks(
    model: nn.Module, blocks: Mapping[str, nn.Module], value: Callable[[str], torch.Tensor], device: torch.device
) -> None:
    """Fills an empty model in fp32, except for its blocks, whose parameters are read for each call and then dropped."""
    streamed = {prefix: dict(block.named_parameters(prefix=prefix)) for prefix, block in blocks.items()}
    inside = {name for names in streamed.values() for name in names}
    stored = model.state_dict()
    for name, tensor in (dict(model.named_buffers()) | stored).items():
        if name in inside:
            assign(model, name, placeholder(tensor.shape, device))
        else:
            assign(model, name, _fp32(value(name) if name in stored else tensor, device))
    for prefix, block in blocks.items():
        # Held by object, because loading a LoRA afterwards renames them.
        parameters = {name: model.get_parameter(name) for name in streamed[prefix]}
        block.register_forward_pre_hook(functools.partial(_set, parameters, lambda name: _fp32(value(name), device)))
        block.register_forward_hook(
            functools.partial(_set, parameters, lambda name: placeholder(stored[name].shape, device))
        )


def _set(parameters: Mapping[str, nn.Parameter], value: Callable[[str], torch.Tensor], *_: Any) -> None:
    for name, parameter in parameters.items():
        parameter.data = value(name)


def _fp32(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device).float() if tensor.is_floating_point() else tensor.to(device)
