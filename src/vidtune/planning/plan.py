"""A plan: what each phase of a job holds, and where."""

import contextlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from vidtune.config.gpus import GPUS, GpuSpec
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
    card: GpuSpec | None = None
    bf16: bool = True

    @property
    def gpu(self) -> bool:
        return self.gpu_bytes > 0

    def __str__(self) -> str:
        host = f"{self.host_bytes / GIB:.0f} GiB" if self.host_bytes < math.inf else "no limit"
        devices = f"{self.name} of {self.gpu_bytes / GIB:.1f} GiB" if self.gpu else "CPU process"
        return f"{self.ranks} × {devices}; host memory: {host}"


def machine_for(config: Config) -> Machine:
    hardware, here = config.hardware, this_machine(config)
    if not (hardware.gpus or hardware.gpu or hardware.gpu_gib):
        return here
    card = GPUS.get(hardware.gpu or "")
    gib = hardware.gpu_gib or (card.gib if card else here.gpu_bytes / GIB)
    if not gib:
        raise UserError(
            f"hardware.gpus={hardware.gpus} needs hardware.gpu_gib or hardware.gpu, as there is no GPU here."
        )
    ranks = hardware.gpus or config.strategy.processes or 1
    host = hardware.host_gib * GIB if hardware.host_gib else math.inf
    name = hardware.gpu or "GPU"
    return Machine(ranks, min(ranks, _GPUS_IN_A_NODE), gib * GIB, host, name, card, card.bf16 if card else True)


def this_machine(config: Config) -> Machine:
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
    card = next((card for name, card in GPUS.items() if name in letters), None)
    asked = hardware.gpu_gib or (GPUS[hardware.gpu].gib if hardware.gpu else math.inf)
    return Machine(ranks, local, min(device.total_memory, asked * GIB), host, device.name, card, device.major >= 8)


def _host_bytes() -> int:
    """A container's limit counts, where there is one."""
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


# For each process, apart from tensors. docs/memory.md sets them beside measurements.
CUDA_CONTEXT = 1.0 * GIB
NCCL_BUFFERS = 1.0 * GIB
FRAGMENTATION = 0.05
PROCESS_ON_CPU = 0.55 * GIB  # The peak of a job on a miniature.
PROCESS_WITH_CUDA = 3.0 * GIB

TRACED, COUNTED, MODELLED, ALLOWED = "traced", "counted", "modelled", "allowance"


class PlanItem(NamedTuple):
    phase: str
    # gpu (each one), host (each node) or disk.
    where: str
    name: str
    size: float
    source: str
    # How many of a node's ranks hold it.
    holders: int = 1


class Phase:
    """Takes one rank's terms. Without a GPU, the device's are the host's."""

    def __init__(self, name: str, machine: Machine) -> None:
        self._name, self._machine = name, machine
        self._items: list[PlanItem] = []

    def device(self, name: str, size: float, source: str) -> None:
        if self._machine.gpu:
            self._items.append(PlanItem(self._name, "gpu", name, size, source))
        else:
            self.host(name, size, source)

    def host(self, name: str, size: float, source: str, once: bool = False) -> None:
        holders = 1 if once else self._machine.local_ranks
        self._items.append(PlanItem(self._name, "host", name, size * holders, source, holders))

    def closed(self) -> list[PlanItem]:
        machine = self._machine
        if machine.gpu:
            tensors = sum(item.size for item in self._items if item.where == "gpu")
            self.device("fragmentation", FRAGMENTATION * tensors, ALLOWED)
            self.device("CUDA context", outside_allocator(machine), ALLOWED)
        self.host("Python and libraries", PROCESS_WITH_CUDA if machine.gpu else PROCESS_ON_CPU, ALLOWED)
        return [item for item in self._items if item.size > 0]


def outside_allocator(machine: Machine) -> float:
    return CUDA_CONTEXT + NCCL_BUFFERS * (machine.ranks > 1)


@dataclass(frozen=True)
class MemoryPlan:
    machine: Machine
    items: list[PlanItem]

    def phases(self, where: str, allowances: bool = True) -> dict[str, float]:
        totals: dict[str, float] = {}
        for item in self.items:
            if item.where == where and (allowances or item.source != ALLOWED):
                totals[item.phase] = totals.get(item.phase, 0) + item.size
        return totals

    def peak(self, where: str, allowances: bool = True) -> float:
        return max(self.phases(where, allowances).values(), default=0)

    def first_rank_host_peak(self) -> float:
        own = [item._replace(size=item.size / item.holders) for item in self.items]
        return MemoryPlan(self.machine, own).peak("host")

    def excesses(self) -> dict[tuple[str, str], float]:
        """The bytes too many, for each place and phase that does not fit."""
        limits = {"gpu": self.machine.gpu_bytes, "host": self.machine.host_bytes}
        sizes = {(where, phase): size - limits[where] for where in limits for phase, size in self.phases(where).items()}
        return {key: excess for key, excess in sizes.items() if excess > 0}

    @property
    def fits(self) -> bool:
        return not self.excesses()

    def shortfall(self) -> str:
        (where, phase), excess = max(self.excesses().items(), key=lambda pair: pair[1])
        need, place = self.phases(where)[phase], "each GPU" if where == "gpu" else "the host"
        return f"{phase} needs {need / GIB:.1f} GiB on {place}, {excess / GIB:.1f} too many."
