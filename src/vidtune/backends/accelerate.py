"""One device, or DDP over several, through Accelerate."""

import contextlib
from collections.abc import Callable

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs
from torch import nn

from vidtune import denoiser
from vidtune.backends.base import Backend
from vidtune.backends.world import World
from vidtune.models.parts import Weights
from vidtune.precision import Precision


class AccelerateBackend(Backend):
    def __init__(self, world: World) -> None:
        super().__init__(world)
        ddp = DistributedDataParallelKwargs(gradient_as_bucket_view=True)
        # Autocast and loss scaling are ours, because on a CPU Accelerate accepts fp16 and then does neither.
        self._accelerator = Accelerator(cpu=world.device.type == "cpu", mixed_precision="no", kwargs_handlers=[ddp])

    def prepare(
        self, model: nn.Module, optimizer: torch.optim.Optimizer, precision: Precision, max_grad_norm: float
    ) -> None:
        self._parameters = denoiser.trainable(model)
        self._model = self._accelerator.prepare_model(model, device_placement=False)
        self._optimizer, self._precision, self._max_grad_norm = optimizer, precision, max_grad_norm
        self._scaler = torch.amp.GradScaler(self.world.device.type, enabled=precision.scales_loss)

    @property
    def engine(self) -> str:
        wrapped = isinstance(self._model, nn.parallel.DistributedDataParallel)
        return type(self._model).__name__ if wrapped else "single device"

    def accumulate(self, loss_of: Callable[[nn.Module], torch.Tensor], last: bool) -> torch.Tensor:
        with contextlib.nullcontext() if last else self._accelerator.no_sync(self._model):
            with self._precision.autocast(self.world.device):
                loss = loss_of(self._model)
            # DDP averages over the ranks.
            self._scaler.scale(loss * self.world.ranks).backward()
        return loss.detach()

    def step(self, rate_factor: float) -> dict[str, torch.Tensor | float]:
        for group in self._optimizer.param_groups:
            group["lr"] = group["base_lr"] * rate_factor
        self._scaler.unscale_(self._optimizer)
        parameters = list(self._parameters.values())
        norm = nn.utils.get_total_norm([value.grad for value in parameters if value.grad is not None])
        if self._max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._max_grad_norm, norm)
        values: dict[str, torch.Tensor | float] = {"grad_norm": norm}
        if self._precision.scales_loss:
            # Unlike get_scale, this does not wait for the device.
            values["loss_scale"] = self._scaler.scale(torch.ones((), device=self.world.device))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return values

    def trained_weights(self) -> Weights:
        return ((name, parameter.detach().cpu()) for name, parameter in self._parameters.items())

    def close(self) -> None:
        self._accelerator.free_memory()
        del self._model, self._optimizer, self._parameters
