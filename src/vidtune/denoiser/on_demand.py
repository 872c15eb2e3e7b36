"""Opens a stored denoiser for inference, with only one of its blocks in memory at a time."""

import torch
from torch import nn

from vidtune.denoiser.build import find_blocks
from vidtune.loading.parts import Parts
from vidtune.memory.block_swap import load_blocks_on_demand
from vidtune.models.adapter import Adapter


def open_on_demand(adapter: Adapter, parts: Parts, name: str, device: torch.device) -> nn.Module:
    """Return the denoiser `name` of `parts`, in fp32. Each block reads its weights when it is called, then drops them.

    `parts` may be the adapter's own, or those of an export of the same model.
    """
    model = parts.empty(name)
    weights = parts.weights(name, model)
    load_blocks_on_demand(model, find_blocks(model, adapter), weights.__getitem__, device)
    return model
