"""The hardware that a plan is for: what `hardware.*` describes, or else what is here."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from vidtune.config.resources import CARDS, Card
from vidtune.config.schema import Config
from vidtune.errors import UserError

GIB = 2**30
_GPUS_IN_A_NODE = 8


@dataclass(frozen=True)
class Machine:
    ranks: int
    local_ranks: int
    # Of each GPU, or 0 if there is none, and of each node.
    gpu_bytes: float
    host_bytes: float
    name: str = "CPU"
    card: Card | None = None
    bf16: bool = True

    @property
    def gpu(self) -> bool:
        return self.gpu_bytes > 0

    def __str__(self) -> str:
        host = f"{self.host_bytes / GIB:.0f} GiB" if self.host_bytes < math.inf else "no limit"
        devices = f"{self.name} of {self.gpu_bytes / GIB:.1f} GiB" if self.gpu else "CPU process"
        return f"{self.ranks} × {devices}; host memory: {host}"


def machine_for(config: Config) -> Machine:
    hardware, here = config.hardware, present(config)
    if not (hardware.gpus or hardware.gpu or hardware.gpu_gib):
        return here
    card = CARDS.get(hardware.gpu or "")
    gib = hardware.gpu_gib or (card.gib if card else here.gpu_bytes / GIB)
    if not gib:
        raise UserError(
            f"hardware.gpus={hardware.gpus} needs hardware.gpu_gib or hardware.gpu, as there is no GPU here."
        )
    ranks = hardware.gpus or config.strategy.processes or 1
    host = hardware.host_gib * GIB if hardware.host_gib else math.inf
    name = hardware.gpu or "GPU"
    return Machine(ranks, min(ranks, _GPUS_IN_A_NODE), gib * GIB, host, name, card, card.bf16 if card else True)


def present(config: Config) -> Machine:
    """What is here, with no more memory than `hardware.*` allows."""
    hardware, gpus = config.hardware, 0 if config.hardware.gpus == 0 else torch.cuda.device_count()
    ranks = int(os.environ.get("WORLD_SIZE", "0"))
    ranks = ranks or config.strategy.processes or gpus or 1
    local = min(ranks, gpus or ranks)
    host = hardware.host_gib * GIB if hardware.host_gib else _host_bytes()
    if not gpus:
        return Machine(ranks, local, 0, host)
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    letters = "".join(filter(str.isalnum, device.name.lower()))
    card = next((card for name, card in CARDS.items() if name in letters), None)
    asked = hardware.gpu_gib or (CARDS[hardware.gpu].gib if hardware.gpu else math.inf)
    return Machine(ranks, local, min(device.total_memory, asked * GIB), host, device.name, card, device.major >= 8)


def _host_bytes() -> int:
    """A container's limit counts, where there is one."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)
