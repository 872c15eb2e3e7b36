"""The step for the backends that leave gradients on the parameters: PyTorch's own scaler, clipping and optimizer."""

from collections.abc import Callable, Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from vidtune import denoiser
from vidtune.backends.base import Backend, Metrics, set_rates


class NativeBackend(Backend):
    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer, self._parameters = model, optimizer, denoiser.trainable(model)
        self._scaler = torch.amp.GradScaler(self.world.device.type, enabled=self.precision.scales_loss)

    def accumulate(self, loss_of: Callable[[nn.Module], torch.Tensor], last: bool) -> torch.Tensor:
        loss = loss_of(self._model)
        # Gradients are averaged over the ranks.
        self._scaler.scale(loss * self.world.replicas).backward()
        return loss.detach()

    def step(self, rate_factor: float) -> Metrics:
        set_rates(self._optimizer, rate_factor)
        self._scaler.unscale_(self._optimizer)
        parameters = list(self._parameters.values())
        norm = _whole(nn.utils.get_total_norm([value.grad for value in parameters if value.grad is not None]))
        if limit := self.config.optim.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        values: Metrics = {"grad_norm": norm}
        if self.precision.scales_loss:
            # Unlike get_scale, this does not wait for the device.
            values["loss_scale"] = self._scaler.scale(torch.ones((), device=self.world.device))
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        return values

    def trained_weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        return ((name, _whole(parameter.detach())) for name, parameter in self._parameters.items())


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
