"""Answers a pipeline's calls with the live model, in no more memory than a training batch of one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vidtune import denoiser, precision
from vidtune.memory.streaming import stream_blocks
from vidtune.training.batches import padding
from vidtune.validation.lockstep import Lockstep


class Denoising:
    def __init__(self, live: Lockstep) -> None:
        self._live, self._adapter = live, live.adapter
        self._experts: dict[str, nn.Module] = {}
        blank = padding(live.adapter, live.adapter.objective())
        fed = live.adapter.denoiser_inputs(blank["noisy"], blank["timestep"], blank, live.compute)
        # The arguments that training brings to the compute dtype. Timesteps and tables are not among them.
        self._cast = {name for name, value in fed.items() if getattr(value, "dtype", None) == live.compute}

    def __call__(self, name: str, arguments: dict[str, Any]) -> torch.Tensor:
        """The branches of guidance, which some pipelines batch, are run in turn."""
        rows, predictions = len(next(iter(arguments.values()))), []
        for row in range(rows):
            own = {key: self._row(key, value, row, rows) for key, value in arguments.items()}
            use = _calling(own | {"return_dict": False})
            predictions.append(self._live.call(use) if name == self._adapter.denoiser else use(self._expert(name)))
        return torch.cat(predictions).float()

    def _row(self, key: str, value: Any, row: int, rows: int) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        value = value[row : row + 1] if value.ndim and len(value) == rows else value
        return value.to(self._live.compute) if key in self._cast and value.is_floating_point() else value

    def _expert(self, name: str) -> nn.Module:
        """An expert that is not training is read from its files a block at a time."""
        if name not in self._experts:
            parts, device = self._adapter.parts, self._live.world.device
            self._experts[name] = model = parts.empty(name)
            stream_blocks(model, denoiser.blocks(model, self._adapter), parts.weights(name, model).__getitem__, device)
            precision.apply_autocast(model, self._live.compute, device)
        return self._experts[name]


def _calling(arguments: dict[str, Any]) -> Callable[[nn.Module], torch.Tensor]:
    return lambda model: model(**arguments)[0]
