"""The step for the backends that leave gradients on the parameters: PyTorch's own scaler, clipping and optimizer."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from vidtune.denoiser.build import trainable_parameters
from vidtune.distributed.base import SCALE_WINDOW, Backend, LossScale, Metrics
from vidtune.types import Tensors


class TorchBackend(Backend):
    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._model, self._optimizer, self._parameters = model, optimizer, trainable_parameters(model)
        self._scaler = torch.amp.GradScaler(self.dist.device.type, enabled=self.precision.scales_loss)

    def backward(self, loss: torch.Tensor) -> None:
        # DDP and FSDP average the gradients over the ranks, and this makes that a sum.
        self._scaler.scale(loss * self.dist.dp_size).backward()

    def optimizer_step(self) -> Metrics:
        self._scaler.unscale_(self._optimizer)
        parameters = list(self._parameters.values())
        norm = _whole(nn.utils.get_total_norm([value.grad for value in parameters if value.grad is not None]))
        if limit := self.config.optim.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        values: Metrics = {"grad_norm": norm}
        if self.precision.scales_loss:
            # Unlike get_scale, this does not wait for the device.
            values["loss_scale"] = self._scaler.scale(torch.ones((), device=self.dist.device))
        # The norm is of the reduced gradients, so every rank decides alike.
        self._update(skip=~norm.isfinite())
        self._scaler.update()
        self._optimizer.zero_grad()
        return values

    def _update(self, skip: torch.Tensor) -> None:
        optimizer: Any = self._optimizer
        # The fused kernel reads this flag on the device. For any other optimizer the host has to wait for it.
        if type(optimizer) is torch.optim.AdamW:
            optimizer.found_inf = skip.float()  # type: ignore[attr-defined]
            optimizer.step()
        elif not skip:
            optimizer.step()

    def _reshard(self) -> None:
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def local_shards(self, writing: bool = False) -> Iterator[Tensors]:
        yield {name: _local(parameter) for name, parameter in self._parameters.items()}

    def optimizer_state(self, name: str) -> Tensors:
        state = self._optimizer.state.get(self._parameters[name], {})
        return {key: _local(value) for key, value in state.items() if isinstance(value, torch.Tensor)}

    def full_tensor(self, name: str, piece: torch.Tensor) -> torch.Tensor:
        like = self._parameters[name]
        if not (isinstance(like, DTensor) and piece.ndim):
            return piece
        layout = like.device_mesh, like.placements
        return DTensor.from_local(piece, *layout, shape=like.shape, stride=like.stride()).full_tensor()

    def load_full_tensor(self, name: str, piece: torch.Tensor, whole: torch.Tensor) -> None:
        like = self._parameters[name]
        if isinstance(like, DTensor) and piece.ndim:
            whole = distribute_tensor(whole, like.device_mesh, like.placements, src_data_rank=None).to_local()
        piece.copy_(whole)

    def loss_scale(self) -> LossScale | None:
        state = self._scaler.state_dict()
        return LossScale(state["scale"], state["_growth_tracker"]) if state else None

    def set_loss_scale(self, state: LossScale) -> None:
        changes = {"scale": state.scale, "_growth_tracker": min(state.good_steps, SCALE_WINDOW - 1)}
        self._scaler.load_state_dict(self._scaler.state_dict() | changes)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return (tensor._local_tensor if isinstance(tensor, DTensor) else tensor).detach()
