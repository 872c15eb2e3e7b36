"""Applies a rotary position embedding in fewer passes over the queries and keys than diffusers takes."""

import torch


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    """Rotate each pair of neighboring channels by its own angle, in fp32.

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
