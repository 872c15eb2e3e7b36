"""`MemoryPlan`, which lists what each phase of a job holds in memory, and `Machine`, the hardware that it is for.

All sizes are in bytes. "The host" is a node's CPU memory.
"""

import math
import os
from dataclasses import dataclass
from typing import NamedTuple

import torch

from vidtune.config.gpus import GPUS, GpuSpec
from vidtune.config.schema import Config
from vidtune.distributed.backends import backend_class
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.utils.allocation import memory_limit

GIB = 2**30

# How a size was found: by running the code on fake tensors, by adding up the model's tensors, by a formula, or by
# taking a fixed figure. `vidtune plan --json` prints these words.
TRACED = "traced"
COUNTED = "counted"
MODELLED = "modelled"
ALLOWED = "allowance"

# What each process needs apart from its tensors. docs/memory.md compares these allowances with measurements.
CUDA_CONTEXT = 1.0 * GIB
NCCL_FIRST_GROUP = 1.0 * GIB
NCCL_FURTHER_GROUP = 0.7 * GIB
NCCL_ALL_TO_ALL_GROUP = 3.0 * GIB  # Context parallelism connects each pair of its ranks, with buffers for every pair.
FRAGMENTATION = 0.05  # As a share of the tensors on the GPU.
HEAP_GAPS = 0.2  # As a share of the tensors that come and go in the heap of a job on a CPU.
WIDE_HEAP_GAPS = 0.6  # The share for the jobs whose heap fragments more: see `Planner.training`.
PROCESS_ON_CPU = 0.58 * GIB  # A job on a miniature model peaks a little below this.
DEEPSPEED_ON_CPU = 0.06 * GIB
PROCESS_WITH_CUDA = 3.0 * GIB
COMPILER_ON_CPU = 0.12 * GIB
COMPILER_WITH_CUDA = 2.0 * GIB  # This includes the processes that compile Triton's kernels.

_GPUS_PER_NODE = 8


class PlanItem(NamedTuple):
    """One line of a plan: something that takes up space during one phase of the job.

    Attributes:
        phase: The phase, such as "loading" or "training".
        where: "gpu", "host" or "disk".
        name: What takes the space, such as "weights".
        size: The bytes on each GPU, on each node's host, or on the disk.
        source: How the size was found: `TRACED`, `COUNTED`, `MODELLED` or `ALLOWED`.
        holders: For an item on the host, the number of the node's ranks whose copies `size` adds up.
    """

    phase: str
    where: str
    name: str
    size: float
    source: str
    holders: int = 1


@dataclass(frozen=True)
class MemoryPlan:
    """The memory that a job needs on a machine. Phases do not overlap, so the peak is the largest phase's total."""

    machine: "Machine"
    items: list[PlanItem]

    def phases(self, where: str, allowances: bool = True) -> dict[str, float]:
        """Return each phase's total on "gpu", "host" or "disk". With `allowances=False`, only tensors count."""
        totals: dict[str, float] = {}
        for item in self.items:
            if item.where == where and (allowances or item.source != ALLOWED):
                totals[item.phase] = totals.get(item.phase, 0) + item.size
        return totals

    def peak(self, where: str, allowances: bool = True) -> float:
        """Return the largest of the phases' totals in one place, or 0 if nothing is there."""
        return max(self.phases(where, allowances).values(), default=0)

    def first_rank_host_peak(self) -> float:
        """Return the host memory of rank 0 alone, which also holds everything that a node needs only once."""
        own_items = [item._replace(size=item.size / item.holders) for item in self.items]
        return MemoryPlan(self.machine, own_items).peak("host")

    @property
    def fits(self) -> bool:
        """Whether every phase fits in GPU memory and in host memory. Disk space is not checked."""
        return not self._excesses()

    def shortfall(self) -> str:
        """Return a sentence about the phase that is furthest over its limit. The plan must be one that does not fit."""
        excesses = self._excesses()
        where, phase = max(excesses, key=lambda key: excesses[key])
        needed, excess = self.phases(where)[phase], excesses[where, phase]
        place = "each GPU" if where == "gpu" else "the host"
        return f"{phase} needs {needed / GIB:.1f} GiB on {place}, {excess / GIB:.1f} too many."

    def _excesses(self) -> dict[tuple[str, str], float]:
        """Return the bytes over the limit, for each place and phase that does not fit."""
        excesses = {}
        for where, limit in (("gpu", self.machine.gpu_bytes), ("host", self.machine.host_bytes)):
            for phase, size in self.phases(where).items():
                if size > limit:
                    excesses[where, phase] = size - limit
        return excesses


class PhaseBuilder:
    """Collects the items of one phase. Sizes are given for one rank, and those of 0 are left out of the result."""

    def __init__(self, name: str, machine: "Machine", config: Config) -> None:
        self._name = name
        self._machine = machine
        self._config = config
        self._items: list[PlanItem] = []

    def on_device(self, name: str, size: float, source: str) -> None:
        """Add something that each rank holds on its GPU, or on the host if the machine has no GPU."""
        if self._machine.gpu:
            self._items.append(PlanItem(self._name, "gpu", name, size, source))
        else:
            self.on_host(name, size, source)

    def on_host(self, name: str, size: float, source: str, once: bool = False) -> None:
        """Add something that each of a node's ranks holds on the host, or with `once`, that only one of them does."""
        holders = 1 if once else self._machine.local_world_size
        self._items.append(PlanItem(self._name, "host", name, size * holders, source, holders))

    def heap_gaps(self, small_tensors: float, share: float = HEAP_GAPS) -> None:
        """On a CPU, add the allowance for the gaps between so many bytes of short-lived tensors in the heap."""
        if not self._machine.gpu:
            self.on_host("fragmentation", share * small_tensors, ALLOWED)

    def finish(self) -> list[PlanItem]:
        """Add the allowances that every phase needs, and return the phase's items. Call this only once."""
        machine = self._machine
        if machine.gpu:
            tensors = sum(item.size for item in self._items if item.where == "gpu")
            self.on_device("fragmentation", FRAGMENTATION * tensors, ALLOWED)
            self.on_device("CUDA context", machine.outside_allocator(self._config), ALLOWED)
        on_cpu = PROCESS_ON_CPU + (DEEPSPEED_ON_CPU if self._config.strategy.backend == "deepspeed" else 0)
        self.on_host("Python and libraries", PROCESS_WITH_CUDA if machine.gpu else on_cpu, ALLOWED)
        return [item for item in self._items if item.size > 0]


@dataclass(frozen=True)
class Machine:
    """The hardware that a plan is for, which may span several nodes.

    Attributes:
        world_size: The number of ranks.
        local_world_size: The number of ranks on each node.
        gpu_bytes: The memory of each GPU, or 0 if the job runs on CPUs.
        host_bytes: The host memory of each node, which is infinite if it is not known.
        name: The GPU's name, for display.
        gpu_spec: The GPU's specification, if its type is a known one.
        bf16: Whether the device supports bf16.
    """

    world_size: int
    local_world_size: int
    gpu_bytes: float
    host_bytes: float
    name: str = "CPU"
    gpu_spec: GpuSpec | None = None
    bf16: bool = True

    @property
    def gpu(self) -> bool:
        """Whether the ranks have GPUs."""
        return self.gpu_bytes > 0

    def outside_allocator(self, config: Config) -> float:
        """Return the allowance for GPU memory that PyTorch's allocator does not see.

        That is the CUDA context, and the buffers that NCCL keeps for each of the job's process groups.
        """
        if self.world_size == 1:
            return CUDA_CONTEXT
        groups = backend_class(config).process_group_count(config, self.world_size, self.local_world_size)
        all_to_all = NCCL_ALL_TO_ALL_GROUP if config.strategy.context_parallel > 1 else 0
        return CUDA_CONTEXT + NCCL_FIRST_GROUP + (groups - 1) * NCCL_FURTHER_GROUP + all_to_all

    def __str__(self) -> str:
        host = f"{self.host_bytes / GIB:.0f} GiB" if self.host_bytes < math.inf else "no limit"
        devices = f"{self.name} of {self.gpu_bytes / GIB:.1f} GiB" if self.gpu else "CPU process"
        return f"{self.world_size} × {devices}; host memory: {host}"


def machine_for(config: Config) -> Machine:
    """Return the machine that `hardware.*` describes, or this one if those keys describe no GPU."""
    hardware = config.hardware
    here = this_machine(config)
    if not (hardware.gpus or hardware.gpu or hardware.gpu_gib):
        return here

    gpu_spec = GPUS.get(hardware.gpu or "")
    gpu_gib = hardware.gpu_gib or (gpu_spec.gib if gpu_spec else here.gpu_bytes / GIB)
    if not gpu_gib:
        raise UserError(
            f"hardware.gpus={hardware.gpus} needs hardware.gpu_gib or hardware.gpu, as there is no GPU here."
        )
    world_size = hardware.gpus or config.strategy.processes or 1
    return Machine(
        world_size=world_size,
        local_world_size=min(world_size, _GPUS_PER_NODE),
        gpu_bytes=gpu_gib * GIB,
        host_bytes=hardware.host_gib * GIB if hardware.host_gib else math.inf,
        name=hardware.gpu or "GPU",
        gpu_spec=gpu_spec,
        bf16=gpu_spec.bf16 if gpu_spec else True,
    )


def this_machine(config: Config, dist: DistContext | None = None) -> Machine:
    """Return the machine that this process runs on.

    `hardware.gpu_gib` or `hardware.gpu` can lower its GPU memory, `hardware.host_gib` replaces its host memory, and
    `hardware.gpus=0` hides its GPUs. A job that has started its ranks passes `dist`, which knows how they are placed.
    """
    hardware = config.hardware
    # With a driver that is too old, torch counts GPUs that it cannot use.
    gpus = torch.cuda.device_count() if hardware.gpus != 0 and torch.cuda.is_available() else 0
    if dist:
        world_size, local_world_size = dist.world_size, dist.local_world_size
    else:
        world_size = int(os.environ.get("WORLD_SIZE", "0")) or config.strategy.processes or gpus or 1
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", "0")) or min(world_size, gpus or world_size)
    host_bytes = hardware.host_gib * GIB if hardware.host_gib else memory_limit()
    if not gpus:
        return Machine(world_size, local_world_size, gpu_bytes=0, host_bytes=host_bytes)

    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    # "NVIDIA GeForce RTX 4090" becomes "nvidiageforcertx4090", which contains the known type "rtx4090".
    compact_name = "".join(filter(str.isalnum, device.name.lower()))
    gpu_spec = next((spec for name, spec in GPUS.items() if name in compact_name), None)
    limit_gib = hardware.gpu_gib or (GPUS[hardware.gpu].gib if hardware.gpu else math.inf)
    return Machine(
        world_size=world_size,
        local_world_size=local_world_size,
        gpu_bytes=min(device.total_memory, limit_gib * GIB),
        host_bytes=host_bytes,
        name=device.name,
        gpu_spec=gpu_spec,
        bf16=device.major >= 8,
    )
