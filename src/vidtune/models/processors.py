"""What vidtune's own attention processors share. They give the results of diffusers' processors in less time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

# Takes the arguments of `scaled_dot_product_attention`, with tensors of [B, heads, tokens, head width].
Kernel = Callable[..., torch.Tensor]


class Processor:
    """An attention processor whose `__call__` takes a `Kernel` as the keyword argument `kernel`."""

    def replace(self, model: nn.Module, stock: type) -> None:
        """Take the place of each of the model's processors of the class `stock`. One that the user set is kept."""
        layers: list[Any] = list(model.modules())
        for layer in layers:
            if type(getattr(layer, "processor", None)) is stock:
                layer.set_processor(self)


def attend(
    kernel: Kernel | None, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None
) -> torch.Tensor:
    """Run attention on tensors of [B, tokens, heads, head width], and return [B, tokens, width]."""
    if kernel is None:
        kernel = nn.functional.scaled_dot_product_attention
    output = kernel(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask=mask)
    return output.transpose(1, 2).flatten(2)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Apply a rotary embedding: rotate each pair of neighboring channels by its own angle, in fp32.

    Args:
        x: The queries or the keys, [B, tokens, heads, head width].
        cos: The angles' cosines, one for each pair, broadcastable to [B, tokens, heads, head width / 2].
        sin: Their sines.

    Returns:
        A tensor with the shape and the dtype of `x`.
    """
    pairs = x.float().unflatten(-1, (-1, 2))
    if torch.compiler.is_compiling():
        # The compiler generates no code for complex numbers, and fuses these operators into one kernel anyway.
        first, second = pairs.unbind(-1)
        rotated = torch.stack([first * cos - second * sin, first * sin + second * cos], dim=-1)
    else:
        rotated = torch.view_as_real(torch.view_as_complex(pairs) * torch.complex(cos.float(), sin.float()))
    return rotated.flatten(-2).to(x.dtype)
