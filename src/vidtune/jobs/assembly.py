"""From a config to a denoiser on its devices."""

import torch
from torch import nn

from vidtune import denoiser, precision
from vidtune.backends.accelerate import AccelerateBackend
from vidtune.backends.base import Backend
from vidtune.backends.context_parallel import ContextParallel
from vidtune.backends.deepspeed import DeepSpeedBackend
from vidtune.backends.equipping import degrees, equip
from vidtune.backends.fsdp import FSDPBackend
from vidtune.backends.in_backward import StepInBackward
from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.errors import UserError, import_extra
from vidtune.hosting.weights import frozen_parameters
from vidtune.models.attention import Kernel
from vidtune.speed.compiling import prepare_compiler
from vidtune.training.optim import make_optimizer

_BACKENDS: dict[str, type[Backend]] = {
    "accelerate": AccelerateBackend,
    "deepspeed": DeepSpeedBackend,
    "fsdp": FSDPBackend,
}


def open_backend(config: Config, world: World, dtypes: precision.Precision) -> Backend:
    if config.speed.compile:
        prepare_compiler()
    if "8bit" in config.memory.optimizer:
        import_extra("bitsandbytes", "8bit")
    kind = StepInBackward if config.memory.step_in_backward else _BACKENDS[config.strategy.backend]
    return kind(config, world, dtypes)


def build(draft: denoiser.Draft, backend: Backend, context: ContextParallel | None, kernel: Kernel) -> nn.Module:
    config, device = backend.config, backend.world.device
    if config.memory.stream_frozen and not frozen_parameters(draft.blocks):
        raise UserError("memory.stream_frozen=true has nothing to stream: every block trains whole. Remove it.")
    equip(draft, config, device, kernel, context, degrees(config.memory, draft.blocks))
    return backend.load(draft).train()


def optimizer_for(config: Config, draft: denoiser.Draft) -> torch.optim.Optimizer:
    parameters = denoiser.trainable(draft.model)
    return make_optimizer(parameters, draft.matrices, draft.selection.rate, config.optim, config.memory)
