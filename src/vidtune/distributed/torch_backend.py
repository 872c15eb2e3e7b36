"""The optimizer step that DDP and FSDP share, made of PyTorch's own loss scaler, gradient clipping and optimizer."""

from collections.abc import Iterator

import torch
from torch import nn

from vidtune.denoiser.build import trainable_parameters
from vidtune.distributed.base import SCALE_WINDOW, Backend, LossScale, Metrics
from vidtune.optim.state import InitialState, split_state
from vidtune.types import Tensors
from vidtune.utils.torch_compat import grad_scaler_state, set_grad_scaler_state, skip_fused_step_if


class TorchBackend(Backend):
    """A base for the backends that leave each gradient in its parameter's `.grad`.

    It treats every tensor as whole. A subclass that shards them overrides `_gradient_norm`, `_local_shard`,
    `full_tensor` and `load_full_tensor`.
    """

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Keep the model and the optimizer, and create the loss scaler, which is enabled only in fp16."""
        self._model = model
        self._optimizer = optimizer
        self._parameters = trainable_parameters(model)
        self.initial_state = InitialState(optimizer, self._parameters)
        self._scaler = torch.amp.GradScaler(self.dist.device.type, enabled=self.precision.scales_loss)

    def backward(self, loss: torch.Tensor) -> None:
        """Scale the loss and run the backward pass."""
        # PyTorch averages the gradients over the ranks, and this factor makes that a sum.
        self._scaler.scale(loss * self.dist.dp_size).backward()

    def optimizer_step(self) -> Metrics:
        """Unscale and clip the gradients, update the weights if the norm is finite, and clear the gradients."""
        self._scaler.unscale_(self._optimizer)
        parameters = list(self._parameters.values())
        norm = self._gradient_norm([parameter.grad for parameter in parameters if parameter.grad is not None])
        if self.config.optim.max_grad_norm:
            nn.utils.clip_grads_with_norm_(parameters, self.config.optim.max_grad_norm, norm)

        metrics: Metrics = {"grad_norm": norm}
        if self.precision.scales_loss:
            # Unlike get_scale, this does not wait for the device.
            metrics["loss_scale"] = self._scaler.scale(torch.ones((), device=self.dist.device))

        # The norm is of the reduced gradients, so every rank makes the same decision.
        self._update_weights(skip=~norm.isfinite())
        self._scaler.update()
        self._optimizer.zero_grad()
        return metrics

    def _gradient_norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        """Return the global norm of the gradients as a plain scalar tensor."""
        return nn.utils.get_total_norm(gradients)

    def _update_weights(self, skip: torch.Tensor) -> None:
        """Step the optimizer unless `skip`, a boolean scalar on the device, is true."""
        # The kernel of the fused AdamW reads the flag on the device. For any other optimizer the host has to wait.
        if type(self._optimizer) is torch.optim.AdamW and self._optimizer.defaults["fused"]:
            skip_fused_step_if(self._optimizer, skip)
            self._optimizer.step()
        elif not skip:
            self._optimizer.step()

    def local_shards(self, writing: bool = False) -> Iterator[Tensors]:
        """Yield all trainable weights as one group. They are the model's own memory, so `writing` changes nothing."""
        yield {name: self._local_shard(parameter) for name, parameter in self._parameters.items()}

    def optimizer_state(self, name: str) -> Tensors:
        """Return the local shard of each tensor that the optimizer keeps for the parameter."""
        tensors, _ = split_state(self.optimizer_entry(name))
        return {key: self._local_shard(tensor) for key, tensor in tensors.items()}

    def _local_shard(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a detached view of this rank's part of a parameter or of its optimizer state."""
        return tensor.detach()

    def full_tensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """Return `shard`, which is already whole."""
        return shard

    def load_full_tensor(self, name: str, shard: torch.Tensor, full: torch.Tensor) -> None:
        """Copy all of `full` into `shard`."""
        shard.copy_(full)

    def loss_scale(self) -> LossScale | None:
        """Return the scaler's state, or None if it is disabled."""
        state = grad_scaler_state(self._scaler)
        return LossScale(*state) if state else None

    def set_loss_scale(self, state: LossScale) -> None:
        """Load `state` into the scaler, which ignores it if it is disabled."""
        # Another backend may have stored a count of SCALE_WINDOW. PyTorch doubles the scale only when its count
        # reaches that exactly, so from there it never would.
        set_grad_scaler_state(self._scaler, state.scale, min(state.good_steps, SCALE_WINDOW - 1))
