"""Recomputes each block's activations in the backward pass instead of keeping them."""

import functools
from collections.abc import Iterable

from torch import nn
from torch.utils.checkpoint import checkpoint


def checkpoint_blocks(blocks: Iterable[nn.Module]) -> None:
    """Diffusers' own switch skips some blocks. Wrapping `forward`, not the module, keeps parameter names."""
    for block in blocks:
        # The reentrant kind would drop the gradients of a block whose inputs all come from frozen layers.
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
