"""Feed-forward chunking (`memory.chunks`): runs the layers that treat each token alone on parts of the sequence.

Only one chunk's intermediate activations exist at a time, in the forward and in the backward pass. The price is one
more forward pass through those layers.
"""

import functools
from collections.abc import Callable

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def chunk_block(block: nn.Module, chunks: int) -> None:
    """Make the block's feed-forward layers, LayerNorms and RMSNorms process their input in `chunks` parts.

    The setting is a number of chunks rather than a chunk length, because under ZeRO-3 every rank must make the same
    calls, whatever the size of its bucket.
    """
    for module in block.modules():
        if isinstance(module, nn.LayerNorm | nn.RMSNorm) or type(module).__name__ in ("FeedForward", "RMSNorm"):
            module.forward = functools.partial(_chunked_forward, module.forward, chunks)


def _chunked_forward(forward: Callable[..., torch.Tensor], chunks: int, tokens: torch.Tensor) -> torch.Tensor:
    """Apply `forward` to `tokens`, [..., channels], split along the longest axis other than the last."""
    axis = max(range(tokens.ndim - 1), key=tokens.size)
    length = tokens.size(axis)
    # The first `length % chunks` chunks are one token longer than the rest.
    sizes = [length // chunks + (index < length % chunks) for index in range(chunks)]
    if torch.is_grad_enabled():
        # Only the input is kept, and the backward pass recomputes one chunk at a time.
        forward = functools.partial(checkpoint, forward, use_reentrant=False)
    return torch.cat([forward(chunk) for chunk in tokens.split(sizes, axis)], axis)
