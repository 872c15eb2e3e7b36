"""The cores and the memory that this process may use, which under SLURM or in a container are not the whole machine's.

This module does not import torch, so that the launcher can use it.
"""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_OWN_CGROUPS = Path("/proc/self/cgroup")
_CGROUP_MOUNT = Path("/sys/fs/cgroup")


def memory_limit() -> int:
    """Return the bytes of host memory that this job may use on this node: all of it, or the lowest cgroup limit."""
    limits = [psutil.virtual_memory().total]
    for folder in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):  # These are the names in cgroup v2 and v1.
            with contextlib.suppress(OSError, ValueError):  # Without a limit, the file is missing or says "max".
                limits.append(int((folder / name).read_text()))
    return min(limits)


def available_memory() -> int:
    """Return the bytes of host memory that this job can still take, beside what it and other processes hold now."""
    amounts = [psutil.virtual_memory().available]
    for folder in _cgroup_folders("memory"):
        for limit, usage, cache in (
            ("memory.max", "memory.current", ("active_file", "inactive_file")),
            ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
        ):
            with contextlib.suppress(OSError, ValueError):
                unused = int((folder / limit).read_text()) - int((folder / usage).read_text())
                # The usage includes cached files, which the kernel drops when memory is needed.
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                amounts.append(unused + sum(int(statistics.get(name, 0)) for name in cache))
    return min(amounts)


def allowed_cores() -> set[int]:
    """Return the numbers of the cores on which this process may run."""
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def core_count() -> int:
    """Return how many cores this process can keep busy. SLURM limits which it may use, and a container for how long."""
    counts = [len(allowed_cores())]
    for folder in _cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (folder / name).read_text().split())
                if quota > 0:  # In cgroup v1, -1 means no limit.
                    counts.append(math.ceil(quota / period))
    return min(counts)


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folder of this process's cgroup and those of its ancestors, since the limits of all of them apply.

    Some may not exist: a container can have its own cgroup mounted as the root, while the path is still the host's.
    """
    if not _OWN_CGROUPS.exists():
        return
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        # cgroup v2 has one tree, whose line names no controller. In v1, each controller has a tree of its own.
        if not controllers:
            root = _CGROUP_MOUNT
        elif controller in controllers.split(","):
            root = _CGROUP_MOUNT / controller
        else:
            continue
        own = PurePosixPath(path.lstrip("/"))
        for cgroup in (own, *own.parents):
            yield root / cgroup
