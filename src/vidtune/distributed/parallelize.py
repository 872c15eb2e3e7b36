"""Wraps an empty denoiser's calls for a job: precision, attention, chunks, checkpointing, compiling, offload."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from vidtune.config.schema import Config, MemoryConfig
from vidtune.denoiser.attention import Kernel, route_attention
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.compile import compile_block
from vidtune.denoiser.lora import fuse_lora
from vidtune.denoiser.precision import apply_autocast
from vidtune.distributed.base import Backend
from vidtune.distributed.context_parallel import ContextParallel
from vidtune.errors import UserError
from vidtune.memory.block_swap import frozen_parameters
from vidtune.memory.chunking import chunk_block
from vidtune.memory.gradient_checkpointing import checkpoint_block
from vidtune.memory.offload import ActivationOffload


def checkpointing_policies(memory: MemoryConfig, blocks: Iterable[str]) -> dict[str, str]:
    """Each block's degree of checkpointing. The last are spared, as their activations are the first to be freed."""
    names = list(blocks)
    count = memory.checkpoint_blocks or len(names)
    if count > len(names):
        raise UserError(f"memory.checkpoint_blocks={count} is more than the model's {len(names)} blocks. Lower it.")
    return {name: memory.checkpointing if place < count else "none" for place, name in enumerate(names)}


def parallelize(
    meta: MetaDenoiser,
    config: Config,
    device: torch.device,
    kernel: Kernel,
    context: ContextParallel | None,
    degree_of: Mapping[str, str],
) -> ActivationOffload | None:
    """From the inside out. Returns the offload, if there is one."""
    model, memory, compute = meta.model, config.memory, meta.precision.compute

    def kernel_for(name: str) -> Kernel | None:
        # A compiled block routes all that is inside it.
        if config.speed.compile and name.startswith(tuple(f"{block}." for block in meta.blocks)):
            return None
        return context.attention(kernel) if context and re.search(context.plan.attention, name) else kernel

    meta.adapter.adjust(model)
    apply_autocast(model, compute, device)
    fuse_lora(model, direct=config.strategy.stage != 3 and not meta.precision.quantised)
    route_attention(model, kernel_for)
    offload = ActivationOffload(device) if memory.offload_activations else None
    tokens = meta.adapter.token_plan()
    for name, block in meta.blocks.items():
        parks = offload if degree_of[name] != "none" else None
        if memory.chunks > 1:
            chunk_block(block, memory.chunks)
        checkpoint_block(block, degree_of[name], parks)
        if config.speed.compile:
            compile_block(block, kernel, tokens.streams if tokens else ())
        if parks:
            parks.attach(block)
    if context:
        context.spread(list(meta.blocks.values()))
    return offload


def build_denoiser(meta: MetaDenoiser, backend: Backend, context: ContextParallel | None, kernel: Kernel) -> nn.Module:
    config, device = backend.config, backend.dist.device
    if config.memory.stream_frozen and not frozen_parameters(meta.blocks):
        raise UserError("memory.stream_frozen=true has nothing to stream: every block trains whole. Remove it.")
    parallelize(meta, config, device, kernel, context, checkpointing_policies(config.memory, meta.blocks))
    return backend.load(meta).train()
