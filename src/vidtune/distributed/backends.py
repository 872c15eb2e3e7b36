"""From a config to a denoiser on its devices."""

import torch

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser, trainable_parameters
from vidtune.denoiser.compile import prepare_compiler
from vidtune.denoiser.precision import Precision
from vidtune.distributed.base import Backend
from vidtune.distributed.context import DistContext
from vidtune.distributed.ddp import AccelerateBackend, StepInBackward
from vidtune.distributed.deepspeed import DeepSpeedBackend
from vidtune.distributed.fsdp import FSDPBackend
from vidtune.errors import import_extra
from vidtune.optim import make_optimizer

_BACKENDS: dict[str, type[Backend]] = {
    "accelerate": AccelerateBackend,
    "deepspeed": DeepSpeedBackend,
    "fsdp": FSDPBackend,
}


def backend_class(config: Config) -> type[Backend]:
    return StepInBackward if config.memory.step_in_backward else _BACKENDS[config.strategy.backend]


def create_backend(config: Config, dist: DistContext, dtypes: Precision) -> Backend:
    if config.speed.compile:
        prepare_compiler()
    if "8bit" in config.memory.optimizer:
        import_extra("bitsandbytes", "8bit")
    return backend_class(config)(config, dist, dtypes)


def build_optimizer(config: Config, meta: MetaDenoiser) -> torch.optim.Optimizer:
    parameters = trainable_parameters(meta.model)
    return make_optimizer(parameters, meta.matrices, meta.selection.rate, config.optim, config.memory)
