"""A plan: what each phase of a job holds, and where."""

from dataclasses import dataclass
from typing import NamedTuple

from vidtune.planning.machine import GIB, Machine

# For each process, apart from tensors. docs/memory.md sets them beside measurements.
CUDA_CONTEXT = 1.0 * GIB
NCCL_BUFFERS = 1.0 * GIB
FRAGMENTATION = 0.05
PROCESS_ON_CPU = 0.55 * GIB  # The peak of a job on a miniature.
PROCESS_WITH_CUDA = 3.0 * GIB

TRACED, COUNTED, MODELLED, ALLOWED = "traced", "counted", "modelled", "allowance"


class Item(NamedTuple):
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
        self._items: list[Item] = []

    def device(self, name: str, size: float, source: str) -> None:
        if self._machine.gpu:
            self._items.append(Item(self._name, "gpu", name, size, source))
        else:
            self.host(name, size, source)

    def host(self, name: str, size: float, source: str, once: bool = False) -> None:
        holders = 1 if once else self._machine.local_ranks
        self._items.append(Item(self._name, "host", name, size * holders, source, holders))

    def closed(self) -> list[Item]:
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
class Plan:
    machine: Machine
    items: list[Item]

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
        return Plan(self.machine, own).peak("host")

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
