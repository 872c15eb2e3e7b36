"""Chooses the backend that a config names, and builds the optimizer for it.

Code outside this package should ask `backend_class(config)` how a strategy behaves, and not compare
`strategy.backend` or `strategy.stage` itself.
"""

import torch

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser, trainable_parameters
from vidtune.denoiser.compile import prepare_compiler
from vidtune.denoiser.precision import Precision
from vidtune.distributed.base import Backend
from vidtune.distributed.context import DistContext
from vidtune.distributed.ddp import DDPBackend, StepInBackwardBackend
from vidtune.distributed.deepspeed import DeepSpeedBackend
from vidtune.distributed.fsdp import FSDPBackend
from vidtune.errors import import_extra
from vidtune.optim.factory import make_optimizer
from vidtune.optim.probe import check_optimizer

# By the value of `strategy.backend`.
_BACKENDS: dict[str, type[Backend]] = {
    "accelerate": DDPBackend,
    "deepspeed": DeepSpeedBackend,
    "fsdp": FSDPBackend,
}


def create_backend(config: Config, dist: DistContext, precision: Precision) -> Backend:
    """Return the config's backend, set up and ready to load the denoiser. Every rank must call this.

    Raises UserError if a package is missing or the backend or the optimizer cannot run this job. No weight has been
    read by then.
    """
    if config.speed.compile:
        prepare_compiler(fp8=precision.quantized == "fp8")
    if "8bit" in config.memory.optimizer:
        import_extra("bitsandbytes", "8bit")
    check_optimizer(config, dist.device)
    backend = backend_class(config)(config, dist, precision)
    backend.setup()
    return backend


def backend_class(config: Config) -> type[Backend]:
    """Return the class of the backend that trains `config`. The planner must have settled `strategy=auto` first."""
    if config.memory.step_in_backward:
        return StepInBackwardBackend
    return _BACKENDS[config.strategy.backend]


def build_optimizer(config: Config, meta: MetaDenoiser, is_expert: bool = False) -> torch.optim.Optimizer:
    """Return the optimizer for the denoiser's trainable parameters.

    Call this after `Backend.load`, which replaces the parameters that are on the meta device. `is_expert` says that
    the denoiser is one of several that train. `optim.groups` then matches names that start with its component, as the
    checkpoints have them, and so can give each expert its own learning rate.
    """
    prefix = f"{meta.adapter.denoiser}." if is_expert else ""
    parameters = {prefix + name: parameter for name, parameter in trainable_parameters(meta.model).items()}
    matrices = {prefix + name for name in meta.matrices}

    def selected_rate(name: str) -> float | None:
        return meta.selection.learning_rate(name.removeprefix(prefix))

    return make_optimizer(parameters, matrices, selected_rate, config.optim, config.memory)
