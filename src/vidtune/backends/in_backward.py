"""One device, with each weight updated as soon as it has its gradient, so that the gradients never exist together."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vidtune.backends.accelerate import AccelerateBackend
from vidtune.backends.base import Metrics, set_rates
from vidtune.backends.world import World
from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.precision import Precision


class StepInBackward(AccelerateBackend):
    """A step whose loss is not finite is skipped. A gradient that is not finite counts as zero, since by then the
    later layers have been updated."""

    _optimizer: Any

    def __init__(self, config: Config, world: World, precision: Precision) -> None:
        super().__init__(config, world, precision)
        require_alone(world.ranks, precision)
        self._norms: list[torch.Tensor] = []

    def prepare(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        super().prepare(model, optimizer)
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(functools.partial(self._update_now, group))
            for group in optimizer.param_groups
            for parameter in group["params"]
        ]

    @property
    def engine(self) -> str:
        return f"{super().engine}, stepping in the backward pass"

    def begin(self, rate_factor: float) -> None:
        set_rates(self._optimizer, rate_factor)

    def accumulate(self, loss_of: Callable[[nn.Module], torch.Tensor], last: bool) -> torch.Tensor:
        loss = loss_of(self._model)
        if loss.isfinite():
            loss.backward()
        return loss.detach()

    def _update_now(self, group: dict[str, Any], parameter: torch.Tensor) -> None:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        self._norms.append(torch.linalg.vector_norm(gradient, dtype=torch.float32))
        self._optimizer.update(parameter, gradient.nan_to_num_(0, 0, 0), group)

    def step(self, rate_factor: float) -> Metrics:
        norms, self._norms = self._norms, []
        self._optimizer.step()  # No gradient is left: this only waits for paged state.
        return {"grad_norm": torch.stack(norms).norm() if norms else math.nan}

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        super().close()


def require_alone(ranks: int, precision: Precision) -> None:
    if ranks > 1:
        raise UserError("memory.step_in_backward=true leaves no time to average gradients. Set strategy.processes=1.")
    if precision.scales_loss:
        raise UserError("memory.step_in_backward=true cannot undo a step that overflows in fp16. Use precision=bf16.")
