"""From a config to a denoiser on its devices. Training and planning share this path."""

import re

import torch
from torch import nn

from vidtune import denoiser, precision
from vidtune.backends.accelerate import AccelerateBackend
from vidtune.backends.base import Backend
from vidtune.backends.context_parallel import ContextParallel
from vidtune.backends.deepspeed import DeepSpeedBackend
from vidtune.backends.fsdp import FSDPBackend
from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.memory.checkpointing import checkpoint_blocks
from vidtune.models.attention import FusedAttention, Kernel, route_attention
from vidtune.training.optim import make_optimizer

_BACKENDS: dict[str, type[Backend]] = {
    "accelerate": AccelerateBackend,
    "deepspeed": DeepSpeedBackend,
    "fsdp": FSDPBackend,
}


def open_backend(config: Config, world: World, dtypes: precision.Precision) -> Backend:
    return _BACKENDS[config.strategy.backend](config, world, dtypes)


def build(draft: denoiser.Draft, backend: Backend, context: ContextParallel | None) -> nn.Module:
    model, blocks, fused = draft.model, list(draft.blocks.values()), FusedAttention()

    def kernel_for(name: str) -> Kernel:
        shared = context and re.search(context.plan.attention, name)
        return context.attention(fused) if context and shared else fused

    precision.apply_autocast(model, backend.precision.compute, backend.world.device)
    route_attention(model, kernel_for)
    if backend.config.memory.checkpointing == "all":
        checkpoint_blocks(blocks)
    if context:
        context.spread(blocks)
    return backend.load(draft).train()


def optimizer_for(config: Config, draft: denoiser.Draft) -> torch.optim.Optimizer:
    return make_optimizer(denoiser.trainable(draft.model), draft.matrices, draft.selection.rate, config.optim)
