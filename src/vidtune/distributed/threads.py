"""Shares a node's cores among the ranks that run on it."""

import os
import socket
from collections.abc import Callable
from typing import Any

import torch

from vidtune.utils.allocation import allowed_cores, core_count


def share_cores(all_gather: Callable[[Any], list[Any]]) -> None:
    """Lower PyTorch's number of threads to this rank's share of the cores, unless `OMP_NUM_THREADS` is set.

    Some launchers bind each rank to cores of its own, and others let all of a node's ranks use the same ones. So the
    ranks compare their cores. Every rank must call this, with `DistContext.all_gather`.
    """
    host, cores = socket.gethostname(), allowed_cores()
    places = all_gather((host, cores))
    if "OMP_NUM_THREADS" not in os.environ:
        sharing = sum(other_host == host and not cores.isdisjoint(other_cores) for other_host, other_cores in places)
        torch.set_num_threads(max(1, min(torch.get_num_threads(), core_count() // sharing)))
