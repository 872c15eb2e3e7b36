"""This process's place among the job's ranks, and its device."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from vidtune.errors import UserError

Value = TypeVar("Value")

# Ranks wait for each other through downloads, caching and saving, which can take hours. A rank that dies is
# noticed by its launcher, and a node that dies by the scheduler, not by this timeout.
COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class DistContext:
    device: torch.device
    rank: int = 0
    world_size: int = 1
    # How many neighbouring ranks work on each sample together.
    cp_size: int = 1
    # On this node.
    local_rank: int = 0
    local_world_size: int = 1

    @property
    def dp_rank(self) -> int:
        """Which share of each batch this rank gets."""
        return self.rank // self.cp_size

    @property
    def dp_size(self) -> int:
        return self.world_size // self.cp_size

    @classmethod
    def initialize(cls, cp_size: int = 1) -> "DistContext":
        rank, ranks = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        local_rank, local_ranks = int(os.environ.get("LOCAL_RANK", "0")), int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
        if ranks % cp_size:
            raise UserError(
                f"strategy.context_parallel={cp_size} must divide the number of processes, which is {ranks}."
            )
        device = torch.device("cpu")
        if torch.cuda.is_available():
            if local_rank >= (gpus := torch.cuda.device_count()):
                raise UserError(
                    f"strategy.processes={local_ranks} needs a GPU for each, and there are {gpus}. Lower it."
                )
            device = torch.device("cuda", local_rank)
            torch.cuda.set_device(device)
        if ranks > 1 and not distributed.is_initialized():
            rendezvous = os.environ.get("VIDTUNE_RENDEZVOUS", "env://")
            distributed.init_process_group(_transport(device), rendezvous, COLLECTIVE_TIMEOUT, ranks, rank)
        return cls(device, rank, ranks, cp_size, local_rank, local_ranks)

    def all_reduce_sum(self, value: torch.Tensor) -> torch.Tensor:
        """The sum over ranks, in place."""
        if self.world_size > 1:
            distributed.all_reduce(value)
        return value

    def all_gather(self, value: Value) -> list[Value]:
        """Every rank's value. Also a barrier."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """The largest of each over the ranks. The hosts settle it among themselves, and no GPU is waited for."""
        if self.world_size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return values.tolist()

    def broadcast(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """The first rank's tensor. The others pass None."""
        if self.world_size > 1:
            kind: Any = None if tensor is None else (tensor.shape, tensor.dtype)
            shape, dtype = self.all_gather(kind)[0]
            tensor = torch.empty(shape, dtype=dtype, device=self.device) if tensor is None else tensor.to(self.device)
            distributed.broadcast(tensor.view(-1).view(torch.uint8), 0)
        assert tensor is not None
        return tensor


def require_process_group(device: torch.device) -> None:
    """The sharding libraries need one even when there is one process."""
    if not distributed.is_initialized():
        distributed.init_process_group(_transport(device), store=distributed.HashStore(), rank=0, world_size=1)


def _transport(device: torch.device) -> str:
    # Host tensors and objects go over gloo, so that ranks can agree on something without waiting for their GPUs.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"


def destroy_process_group() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
