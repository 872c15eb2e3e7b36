"""The denoisers that sampling needs but that are not being trained, such as Wan 2.2's other expert."""

import psutil
import torch
from torch import nn

from vidtune.config.schema import Config
from vidtune.denoiser.build import open_block_swapped, open_on_demand
from vidtune.denoiser.experts import trained_adapters
from vidtune.denoiser.precision import apply_autocast
from vidtune.distributed.context import DistContext
from vidtune.models.adapter import Adapter
from vidtune.utils import console
from vidtune.utils.allocation import memory_limit

# The experts stay on the host if they take no more than this share of the memory that is left there.
MAX_HOST_SHARE = 0.8


class FrozenExperts:
    """Opens each frozen expert when it is first called. Create one for each round of sampling, on all ranks at once.

    An expert is read once and kept on the host, with block swap, if there is room. Otherwise each call reads it from
    its files, which for one video of Wan 2.2 adds up to terabytes. Both ways give the same result.

    `videos` is the number of videos that all ranks sample together.
    """

    def __init__(self, config: Config, adapter: Adapter, dist: DistContext, compute: torch.dtype, videos: int) -> None:
        self._adapter = adapter
        self._device = dist.device
        self._compute = compute
        self._models: dict[str, nn.Module] = {}
        # This is measured now, before any of the node's ranks has loaded its copy.
        self._needed = host_bytes(adapter, compute) * ranks_that_sample(config, videos, dist.local_world_size)
        self._has_room = host_has_room(config, self._needed, dist.local_world_size)

    def __getitem__(self, name: str) -> nn.Module:
        if name not in self._models:
            adapter, device = self._adapter, self._device
            if self._has_room:
                model = open_block_swapped(adapter, name, self._compute, device)
            else:
                console.warn(
                    f"the host has no room for {name} ({self._needed / 2**30:.1f} GiB), so each denoising step reads "
                    "it from disk, which is slow. Give the job more memory, or lower validation.samples."
                )
                model = open_on_demand(adapter, adapter.parts, name, device)
            apply_autocast(model, self._compute, device)
            self._models[name] = model
        return self._models[name]


def frozen_denoisers(adapter: Adapter) -> list[str]:
    """List the pipeline's denoisers that do not train."""
    trained = [own.denoiser for own in trained_adapters(adapter)]
    return [name for name in adapter.denoisers() if name not in trained]


def host_bytes(adapter: Adapter, compute: torch.dtype) -> int:
    """Return the size of one copy of the adapter's frozen experts, which is 0 if every denoiser trains."""
    return compute.itemsize * sum(map(adapter.parts.size, frozen_denoisers(adapter)))


def ranks_that_sample(config: Config, videos: int, local_world_size: int) -> int:
    """Return the most ranks of one node that get one of the videos, and so hold a copy of the frozen experts."""
    return min(local_world_size, videos * config.strategy.context_parallel)


def host_has_room(config: Config, size: int, local_world_size: int) -> bool:
    """Return whether this node can hold `size` more bytes of weights for block swap."""
    return size <= MAX_HOST_SHARE * _spare_host_bytes(config, local_world_size)


def _spare_host_bytes(config: Config, local_world_size: int) -> float:
    """Estimate what is left of the job's memory on this node, taking the other ranks to be as large as this one."""
    limit = config.hardware.host_gib * 2**30 if config.hardware.host_gib else memory_limit()
    in_use = local_world_size * psutil.Process().memory_info().rss
    return min(limit - in_use, psutil.virtual_memory().available)
