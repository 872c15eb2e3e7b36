"""This process's place among the job's ranks, and its device."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from vidtune.errors import UserError

Value = TypeVar("Value")

# Ranks wait for each other through downloads and caching, which can take hours. A rank that dies is noticed
# by the launcher, not by this timeout.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    ranks: int = 1
    # How many neighbouring ranks work on each sample together.
    team: int = 1

    @property
    def replica(self) -> int:
        """Which share of each batch this rank gets."""
        return self.rank // self.team

    @property
    def replicas(self) -> int:
        return self.ranks // self.team

    @classmethod
    def join(cls) -> "World":
        device = torch.device("cpu")
        if torch.cuda.is_available():
            processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
            if processes > gpus:
                raise UserError(f"strategy.processes={processes} needs a GPU for each, and there are {gpus}. Lower it.")
            device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
            torch.cuda.set_device(device)
        if os.environ.get("WORLD_SIZE", "1") == "1":
            return cls(device)
        if not distributed.is_initialized():
            distributed.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=_PATIENCE)
        return cls(device, distributed.get_rank(), distributed.get_world_size())

    def total(self, value: torch.Tensor) -> torch.Tensor:
        """The sum over ranks, in place."""
        if self.ranks > 1:
            distributed.all_reduce(value)
        return value

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value. Also a barrier."""
        values: list[Any] = [value] * self.ranks
        if self.ranks > 1:
            distributed.all_gather_object(values, value)
        return values


def leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
