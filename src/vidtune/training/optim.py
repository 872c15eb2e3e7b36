"""The optimizer and its learning-rate schedule."""

import math
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import nn

from vidtune.config.resources import MemoryConfig
from vidtune.config.schema import OptimConfig
from vidtune.memory.optimizers import TensorwiseAdamW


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
    memory: MemoryConfig,
) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in parameters.items():
        # Decay would pull gains, biases and mixing factors towards 0, which is not their neutral value.
        decay = config.weight_decay if name in matrices else 0.0
        groups.setdefault((rate(name) or config.lr, decay), []).append(parameter)
    settings = [{"params": members, "lr": lr, "base_lr": lr, "weight_decay": d} for (lr, d), members in groups.items()]
    shared: dict[str, Any] = {"betas": (config.betas[0], config.betas[1]), "eps": config.eps, "fused": True}
    half = any(parameter.dtype == torch.bfloat16 for parameter in parameters.values())
    if half or memory.optimizer != "adamw" or memory.step_in_backward:
        return TensorwiseAdamW(settings, memory.optimizer, **shared)
    return torch.optim.AdamW(settings, **shared)
