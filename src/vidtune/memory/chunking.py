"""Runs the layers that treat each token alone on pieces of the sequence, in both directions."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def chunk_block(block: nn.Module, chunks: int) -> None:
    for module in block.modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm) or type(module).__name__ in ("FeedForward", "RMSNorm"):
            module.forward = functools.partial(_in_pieces, module.forward, chunks)


def _in_pieces(forward: Callable[..., Any], chunks: int, tokens: torch.Tensor) -> torch.Tensor:
    """A count, not a length: under ZeRO-3 every rank must make the same calls, whatever its bucket."""
    axis = max(range(tokens.ndim - 1), key=tokens.size)
    length = tokens.size(axis)
    pieces = tokens.split([length // chunks + (number < length % chunks) for number in range(chunks)], axis)
    # Only the input is kept, and the backward pass recomputes one piece at a time.
    run = functools.partial(checkpoint, forward, use_reentrant=False) if torch.is_grad_enabled() else forward
    return torch.cat([run(piece) for piece in pieces], axis)
