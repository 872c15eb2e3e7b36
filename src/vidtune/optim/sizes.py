"""Measures how much memory an optimizer needs, without allocating it."""

import dataclasses
import functools
import math

import torch
from torch import nn

from vidtune.config.schema import Config, MemoryConfig
from vidtune.optim.adamw import state_bytes
from vidtune.optim.factory import has_evaluation_weights, make_optimizer, optimizer_class
from vidtune.optim.probe import quietly
from vidtune.optim.state import split_state

# An optimizer that cannot step on the meta device is measured on real tensors of at most about this many values.
_MAX_REAL_NUMEL = 2**20


class StateMeter:
    """Gives the size of the state that the config's optimizer keeps for a parameter, by taking one step with it.

    Args:
        config: The job's config.
        device: Where to step an optimizer that needs real tensors.
    """

    def __init__(self, config: Config, device: torch.device) -> None:
        self._config = config
        self._device = device
        self._measure = functools.cache(self._measure_shape)

    def __call__(self, parameter: torch.Tensor) -> int:
        """Return the size in bytes. The parameter may be on the meta device."""
        if self._config.optim.name == "adamw":
            return state_bytes(self._config.memory.optimizer, parameter.numel(), parameter.dtype)
        return self._measure(tuple(parameter.shape))

    def _measure_shape(self, shape: tuple[int, ...]) -> int:
        try:
            return self._bytes_after_a_step(shape, torch.device("meta"))
        except Exception:  # Prodigy, for one, reads its tensors' values. The error for that depends on the operation.
            numel = math.prod(shape)
            if numel <= _MAX_REAL_NUMEL:
                return self._bytes_after_a_step(shape, self._device)
            rows = math.ceil(shape[0] * _MAX_REAL_NUMEL / numel)
            return self._bytes_after_a_step((rows, *shape[1:]), self._device) * shape[0] // rows

    def _bytes_after_a_step(self, shape: tuple[int, ...], device: torch.device) -> int:
        weight = nn.Parameter(torch.ones(shape, device=device))
        weight.grad = torch.ones_like(weight)
        config = dataclasses.replace(self._config.optim, groups={})
        with quietly(device):
            optimizer = make_optimizer({"weight": weight}, (), lambda name: None, config, MemoryConfig())
            optimizer.step()
        return sum(tensor.nbytes for tensor in split_state(optimizer.state[weight])[0].values())


def keeps_two_sets_of_weights(config: Config) -> bool:
    """Return whether the optimizer trains other weights than it evaluates, so that a checkpoint holds both."""
    return has_evaluation_weights(optimizer_class(config.optim))
