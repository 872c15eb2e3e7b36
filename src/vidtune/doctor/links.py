"""The doctor's check of the links between ranks."""

import time
from collections.abc import Iterator

import torch
from torch import distributed

from vidtune.distributed.context import DistContext
from vidtune.doctor.findings import FAILED, PASSED, WARNING, Finding

_BYTES_ON_GPU = 2**28
_BYTES_ON_CPU = 2**24
# Below this, GPUs are probably talking through sockets on ordinary Ethernet. PCIe alone gives several times as much.
_SLOW_GB_PER_SECOND = 2


def check_links(dist: DistContext) -> Finding:
    """Check the result of each kind of collective on every rank, and measure the bandwidth of an all-reduce."""
    if dist.world_size == 1:
        return Finding(PASSED, "there is one rank, so the strategies run with nothing to exchange")
    wrong = [f"{name} on rank {dist.rank}" for name, result, expected in _collectives(dist) if result != expected]
    bandwidth, intact = _all_reduce_bandwidth(dist)
    if not intact:
        wrong.append(f"a large all-reduce on rank {dist.rank}")
    wrong = [name for of_rank in dist.all_gather(wrong) for name in of_rank]
    if wrong:
        return Finding(FAILED, f"wrong values came from {', '.join(wrong[:8])}")

    on_gpus = dist.device.type == "cuda"
    library = "NCCL" if on_gpus else "gloo"
    detail = f"{dist.world_size} ranks exchange the right values over {library}, at {bandwidth} GB/s"
    values = {"ranks": dist.world_size, "bus_gb_per_second": bandwidth}
    if on_gpus and bandwidth < _SLOW_GB_PER_SECOND:
        remedy = "Check NCCL_SOCKET_IFNAME and NCCL_IB_DISABLE. On such links, prefer a LoRA under strategy=ddp."
        return Finding(WARNING, detail, remedy, values)
    return Finding(PASSED, detail, values=values)


def _collectives(dist: DistContext) -> Iterator[tuple[str, list[float], list[int]]]:
    """Run each kind of collective that training uses, and yield its name, its result and the right result."""
    rank, size, ranks = dist.rank, dist.world_size, range(dist.world_size)

    def own_row() -> torch.Tensor:
        """This rank's row of a table in which row r, column c holds `r * size + c`."""
        return torch.arange(rank * size, (rank + 1) * size, dtype=torch.float64, device=dist.device)

    column_sums = [sum(row * size + column for row in ranks) for column in ranks]
    yield "all-reduce", dist.all_reduce_sum(own_row()).tolist(), column_sums

    rows = [torch.zeros_like(own_row()) for _ in ranks]
    distributed.all_gather(rows, own_row())
    yield "all-gather", torch.cat(rows).tolist(), list(range(size * size))

    column = torch.zeros_like(own_row())
    distributed.all_to_all_single(column, own_row())
    yield "all-to-all", column.tolist(), [row * size + rank for row in ranks]

    yield "broadcast", dist.broadcast(own_row() if rank == 0 else None).tolist(), list(ranks)


def _all_reduce_bandwidth(dist: DistContext) -> tuple[float, bool]:
    """Return the bus bandwidth of a large all-reduce in GB/s, and whether its sums were right."""
    size = _BYTES_ON_GPU if dist.device.type == "cuda" else _BYTES_ON_CPU
    tensor = torch.empty(size // 4, device=dist.device)
    seconds, intact = [], True
    for _ in range(4):
        tensor.fill_(dist.rank + 1)[0].item()  # Reading a value waits for the GPU.
        dist.barrier()
        started = time.perf_counter()
        dist.all_reduce_sum(tensor)[0].item()
        seconds.append(time.perf_counter() - started)
        intact &= bool((tensor == sum(range(1, dist.world_size + 1))).all())
    # In a ring, each rank sends and receives this many bytes.
    moved = 2 * size * (dist.world_size - 1) / dist.world_size
    return round(moved / 1e9 / min(seconds), 2), intact
