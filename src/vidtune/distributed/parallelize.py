"""Turns a denoiser on the meta device into the model that trains: wraps its calls, then has the backend load it."""

import re
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from vidtune.config.schema import Config, MemoryConfig
from vidtune.denoiser.attention import Kernel, route_attention
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.compile import compile_block
from vidtune.denoiser.lora import fuse_lora
from vidtune.denoiser.loss_forward import LossForward
from vidtune.denoiser.precision import apply_autocast
from vidtune.distributed.backends import backend_class
from vidtune.distributed.base import Backend
from vidtune.distributed.context_parallel import ContextParallel
from vidtune.errors import UserError
from vidtune.memory.block_swap import frozen_parameters
from vidtune.memory.chunking import chunk_block
from vidtune.memory.gradient_checkpointing import checkpoint_block
from vidtune.memory.offload import ActivationOffload


def build_denoiser(meta: MetaDenoiser, backend: Backend, context: ContextParallel | None, kernel: Kernel) -> nn.Module:
    """Apply the job's speed and memory optimizations to `meta.model`, load its weights, and return it in train mode.

    Every rank must call this. `kernel` is the attention kernel, and `context` is None without context parallelism.
    """
    config = backend.config
    if config.memory.stream_frozen and not frozen_parameters(meta.blocks):
        raise UserError("memory.stream_frozen=true (block swap) has nothing to swap: the blocks all train. Remove it.")
    policies = checkpointing_policies(config.memory, meta.blocks)
    parallelize(meta, config, backend.dist.device, kernel, context, policies, backend.activation_offload)
    return backend.load(meta).train()


def parallelize(
    meta: MetaDenoiser,
    config: Config,
    device: torch.device,
    kernel: Kernel,
    context: ContextParallel | None,
    policies: Mapping[str, str],
    offload: ActivationOffload | None = None,
) -> ActivationOffload | None:
    """Wrap the calls of `meta.model` in place. The planner traces the same wrappers that training runs.

    The model first gets autocast, fused LoRA layers and the attention kernel. Each block then gets feed-forward
    chunking, gradient checkpointing, torch.compile, CPU offload of activations and context parallelism, in that order.
    Each wraps the one before, so that the compiler sees the checkpoint and the offload stays outside the graph.
    A loss that `loss.name` selects goes around all of that.

    Args:
        meta: The denoiser, whose weights are not loaded yet.
        config: Says which of the optimizations to apply.
        device: The device that the model will run on.
        kernel: The attention kernel.
        context: The context parallelism, or None.
        policies: Each block's checkpointing policy, from `checkpointing_policies`.
        offload: The activation offload to use in place of a new one.

    Returns:
        The activation offload, or None if `memory.offload_activations` is off.
    """
    model, memory = meta.model, config.memory
    block_prefixes = tuple(f"{name}." for name in meta.blocks)

    def kernel_for(module_name: str) -> Kernel | None:
        if config.speed.compile and module_name.startswith(block_prefixes):
            return None  # `compile_block` routes all the attention inside a block.
        if context and re.search(context.plan.attention, module_name):
            return context.wrap_attention(kernel)
        return kernel

    meta.adapter.adjust(model)
    apply_autocast(model, meta.precision.compute, device)
    weights_readable = not backend_class(config).gathers_each_layer(config) and not meta.precision.quantized
    fuse_lora(model, direct=weights_readable)
    route_attention(model, kernel_for)

    if memory.offload_activations and offload is None:
        offload = ActivationOffload(device)
    token_plan = meta.adapter.token_plan()
    for name, block in meta.blocks.items():
        # Only the activations that a checkpointed block keeps are offloaded.
        block_offload = offload if policies[name] != "none" else None
        if memory.chunks > 1:
            chunk_block(block, memory.chunks)
        checkpoint_block(block, policies[name], block_offload)
        if config.speed.compile:
            block_kernel = context.wrap_block_attention(name, block, kernel) if context else kernel
            compile_block(block, block_kernel, token_plan.streams if token_plan else ())
        if block_offload:
            block_offload.attach(block)
    if context:
        context.wrap_blocks(meta.blocks)
    if meta.loss is not None:
        model.forward = LossForward(meta, device, context.gather_video if context else None)
    return offload


def checkpointing_policies(memory: MemoryConfig, blocks: Iterable[str]) -> dict[str, str]:
    """Return the gradient checkpointing policy of each block, by the block's name.

    With `memory.checkpoint_blocks=N`, the first N blocks get `memory.checkpointing` and the rest get "none". The last
    blocks are the ones to leave out, because the backward pass frees their activations first.
    """
    names = list(blocks)
    count = memory.checkpoint_blocks or len(names)
    if count > len(names):
        raise UserError(f"memory.checkpoint_blocks={count} is more than the model's {len(names)} blocks. Lower it.")
    policy = str(memory.checkpointing)  # torch.compile needs a plain string, which `AUTO_CHECKPOINTING` is not.
    return {name: policy if index < count else "none" for index, name in enumerate(names)}
