"""The optimizer and its learning-rate schedule."""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim.adamw import adamw

from vidtune.config.schema import OptimConfig


def rate_factor(config: OptimConfig, step: int, steps: int) -> float:
    """What step 1, 2, … multiplies each learning rate by. It is never 0, so no step is wasted."""
    warmup = config.warmup_steps or 0
    if step <= warmup:
        return step / warmup
    done = (step - 1 - warmup) / (steps - warmup)
    return {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[config.schedule]


def make_optimizer(
    parameters: Mapping[str, nn.Parameter],
    matrices: Container[str],
    rate: Callable[[str], float | None],
    config: OptimConfig,
) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        # Decay would pull gains, biases and mixing factors towards 0, which is not their neutral value.
        decay = config.weight_decay if name in matrices else 0.0
        groups.setdefault((rate(name) or config.lr, decay), []).append(parameter)
    settings = [{"params": members, "lr": lr, "base_lr": lr, "weight_decay": d} for (lr, d), members in groups.items()]
    half = any(parameter.dtype == torch.bfloat16 for parameter in parameters.values())
    kind = RoundingAdamW if half else torch.optim.AdamW
    return kind(settings, betas=(config.betas[0], config.betas[1]), eps=config.eps, fused=True)


class RoundingAdamW(torch.optim.AdamW):
    """AdamW for bf16 weights and moments: each tensor is updated in fp32, then rounded stochastically.

    Rounding to nearest loses any change under 0.4%, which is most updates, and all of the second moment's decay
    at β2 = 0.999. torchao's version rounds only the weights this way.
    """

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)

    def _update(self, parameter: torch.Tensor, gradient: torch.Tensor, group: dict[str, Any]) -> None:
        state = self.state[parameter]
        if not state:
            state["step"] = torch.zeros((), device=parameter.device)
            state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(parameter), torch.zeros_like(parameter)
        stored = (parameter, state["exp_avg"], state["exp_avg_sq"])
        weight, first, second = exact = [tensor.float() for tensor in stored]
        beta1, beta2 = group["betas"]
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "amsgrad", "maximize", "fused")}
        adamw(
            [weight], [gradient.float()], [first], [second], [], [state["step"]], beta1=beta1, beta2=beta2, **settings
        )
        for target, value in zip(stored, exact, strict=True):
            if target.dtype == torch.bfloat16:
                # bf16 is the upper half of an fp32: random lower bits carry into it with just the right probability.
                bits = value.view(torch.int32)
                bits.add_(torch.randint_like(bits, 1 << 16)).bitwise_and_(-(1 << 16))
                target.copy_(value)
