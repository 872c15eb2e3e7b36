"""A LoRA layer as one operator.

peft casts the input to fp32 and back, and makes three more tensors of the output's size. Here the low-rank product
is added in place, in both directions, and checkpointing sees one result to keep.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear
from torch import Tensor, nn

from vidtune.models.filling import replace_forward


@torch.library.custom_op("vidtune::adapted_linear", mutates_args=())
def adapted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """x·Wᵀ + b + x·Aᵀ·Bᵀ for rows `x`, and x·Aᵀ."""
    narrow = x @ down.T
    return nn.functional.linear(x, weight, bias).addmm_(narrow, up.T), narrow


@adapted_linear.register_fake
def _shapes(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0]), x.new_empty(x.shape[0], down.shape[0])


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, _, down, up = inputs
    ctx.save_for_backward(x, weight, down, up, output[1])


def _backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    x, weight, down, up, narrow = ctx.saved_tensors
    if ctx.needs_input_grad[0]:
        to_x, to_narrow = adapted_linear(gradient, weight.T, None, up.T, down.T)
    else:
        to_x, to_narrow = None, gradient @ up
    return to_x, None, None, to_narrow.T @ x, gradient.T @ narrow


adapted_linear.register_autograd(_backward, setup_context=_remember)


def streamline(model: nn.Module, direct: bool) -> None:
    """`direct` says that a layer's weights can be read without calling it: none is packed, or gathered by a hook."""
    layers: list[Any] = list(model.modules())
    for layer in layers:
        if hasattr(layer, "cast_input_dtype_enabled"):
            # Autocast would undo the cast at once.
            layer.cast_input_dtype_enabled = False
        if direct and type(layer) is Linear and _is_plain(layer):
            replace_forward(layer, _forward)


def _is_plain(layer: Any) -> bool:
    frozen = not any(value.requires_grad for value in layer.base_layer.parameters())
    return frozen and not layer.lora_variant and isinstance(layer.lora_dropout["default"], nn.Identity)


def _forward(layer: Any, x: Tensor) -> Tensor:
    base, device = layer.base_layer, x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else base.weight.dtype
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
    bias = None if base.bias is None else base.bias.to(dtype)
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    return adapted_linear(rows, base.weight.to(dtype), bias, down.to(dtype), up.to(dtype))[0].unflatten(0, x.shape[:-1])
