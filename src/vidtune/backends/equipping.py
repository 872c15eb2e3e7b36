"""Wraps an empty denoiser's calls for a job: precision, attention, chunks, checkpointing, compiling, offload."""

import re
from collections.abc import Iterable, Mapping

import torch

from vidtune import precision
from vidtune.backends.context_parallel import ContextParallel
from vidtune.config.resources import MemoryConfig
from vidtune.config.schema import Config
from vidtune.denoiser import Draft
from vidtune.errors import UserError
from vidtune.hosting.activations import ActivationOffload
from vidtune.memory.checkpointing import checkpoint_block
from vidtune.memory.chunking import chunk_block
from vidtune.models.attention import Kernel, route_attention
from vidtune.speed.compiling import compile_block
from vidtune.speed.lora import streamline


def degrees(memory: MemoryConfig, blocks: Iterable[str]) -> dict[str, str]:
    """Each block's degree of checkpointing. The last are spared, as their activations are the first to be freed."""
    names = list(blocks)
    count = memory.checkpoint_blocks or len(names)
    if count > len(names):
        raise UserError(f"memory.checkpoint_blocks={count} is more than the model's {len(names)} blocks. Lower it.")
    return {name: memory.checkpointing if place < count else "none" for place, name in enumerate(names)}


def equip(
    draft: Draft,
    config: Config,
    device: torch.device,
    kernel: Kernel,
    context: ContextParallel | None,
    degree_of: Mapping[str, str],
) -> ActivationOffload | None:
    """From the inside out. Returns the offload, if there is one."""
    model, memory, compute = draft.model, config.memory, draft.precision.compute

    def kernel_for(name: str) -> Kernel | None:
        # A compiled block routes all that is inside it.
        if config.speed.compile and name.startswith(tuple(f"{block}." for block in draft.blocks)):
            return None
        return context.attention(kernel) if context and re.search(context.plan.attention, name) else kernel

    draft.adapter.adjust(model)
    precision.apply_autocast(model, compute, device)
    streamline(model, direct=config.strategy.stage != 3 and not draft.precision.quantised)
    route_attention(model, kernel_for)
    offload = ActivationOffload(device) if memory.offload_activations else None
    tokens = draft.adapter.token_plan()
    for name, block in draft.blocks.items():
        parks = offload if degree_of[name] != "none" else None
        if memory.chunks > 1:
            chunk_block(block, memory.chunks)
        checkpoint_block(block, degree_of[name], parks)
        if config.speed.compile:
            compile_block(block, kernel, tokens.streams if tokens else ())
        if parks:
            parks.attach(block)
    if context:
        context.spread(list(draft.blocks.values()))
    return offload
