"""This process's place among the job's ranks, and the collectives that code outside the backends needs."""

import contextlib
import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import distributed

from vidtune.distributed.devices import select_device
from vidtune.distributed.threads import share_cores
from vidtune.errors import UserError
from vidtune.utils.torch_compat import set_default_group_timeout

Key = TypeVar("Key")
Value = TypeVar("Value")

# Ranks wait for each other through downloads, caching and saving, which can take hours. A rank that dies is
# noticed by its launcher, and a node that dies by the scheduler, not by this timeout.
COLLECTIVE_TIMEOUT = timedelta(hours=12)
# The port on which the ranks meet if their launcher names none. It is torchrun's default too.
DEFAULT_PORT = "29500"


@dataclass(frozen=True)
class DistContext:
    """This process's rank and device, with collectives over all of the job's ranks.

    A job gets its context from `initialize`. `DistContext(device)` describes a single process. Its collectives return
    at once and need no process group, so callers do not have to treat that case apart. With more processes, every rank
    must call the same collectives in the same order.

    Consecutive ranks form context-parallel groups of `cp_size`. The ranks of a group work on the same samples, and the
    groups are data-parallel with each other. With `world_size=4` and `cp_size=2`, ranks 0 and 1 have `dp_rank` 0, and
    ranks 2 and 3 have `dp_rank` 1.

    Attributes:
        device: This rank's GPU, or the CPU.
        rank: This process's index among all of the job's processes.
        world_size: The number of processes in the job.
        cp_size: The number of ranks that share the tokens of each sample. It is 1 without context parallelism.
        local_rank: This process's index on its node, which is also the index of its GPU.
        local_world_size: The number of processes on this node.
    """

    device: torch.device
    rank: int = 0
    world_size: int = 1
    cp_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1

    @classmethod
    def initialize(cls, cp_size: int = 1, attempt: int = 0) -> "DistContext":
        """Read this process's place from the environment, select its GPU and join the job's process group.

        The variables are torchrun's: `RANK`, `WORLD_SIZE`, `LOCAL_RANK` and `LOCAL_WORLD_SIZE`. Without them the
        process is alone, and no process group is made. A second call reuses the group that the first one joined.
        Wrappers around srun and mpirun often leave out `LOCAL_WORLD_SIZE`, and the ranks then work it out together.

        Args:
            cp_size: The value of `strategy.context_parallel`.
            attempt: How many times the job has been started again with other settings.

        Returns:
            This process's context.

        Raises:
            UserError: If `cp_size` does not divide the world size, or the node has GPUs but none for this process.
        """
        rank = int(os.environ.get("RANK", "0"))
        world_size = int(os.environ.get("WORLD_SIZE", "1"))
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        local_world_size = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        if world_size % cp_size:
            raise UserError(
                f"strategy.context_parallel={cp_size} must divide the number of processes, which is {world_size}."
            )

        device = select_device(local_rank, local_world_size)

        if world_size > 1 and not distributed.is_initialized():
            os.environ.setdefault("MASTER_PORT", DEFAULT_PORT)
            set_default_group_timeout(COLLECTIVE_TIMEOUT)
            url = os.environ.get("VIDTUNE_RENDEZVOUS", "env://")
            meeting: dict[str, Any] = {"init_method": url}
            if attempt:
                # torchrun's store outlives the workers, and still holds the addresses of the earlier ones.
                store, _, _ = next(distributed.rendezvous(url, rank, world_size, timeout=COLLECTIVE_TIMEOUT))
                store.set_timeout(COLLECTIVE_TIMEOUT)
                meeting = {"store": distributed.PrefixStore(f"attempt-{attempt}", store)}
            distributed.init_process_group(
                _process_group_backend(device), timeout=COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank, **meeting
            )
        if "LOCAL_WORLD_SIZE" not in os.environ:
            (local_world_size,) = cls(device, rank, world_size).all_reduce_max(local_rank + 1)
        context = cls(device, rank, world_size, cp_size, local_rank, local_world_size)
        share_cores(context.all_gather)
        return context

    @property
    def dp_rank(self) -> int:
        """The data-parallel rank, which says which share of each global batch this process gets."""
        return self.rank // self.cp_size

    @property
    def dp_size(self) -> int:
        """The number of shares into which each global batch is divided."""
        return self.world_size // self.cp_size

    def all_reduce_sum(self, value: torch.Tensor) -> torch.Tensor:
        """Sum a tensor over all ranks, in place.

        Args:
            value: A tensor on the CPU or on this rank's device, with the same shape and dtype on every rank.

        Returns:
            `value`, which now holds the sum. Each rank of a context-parallel group has contributed to it.
        """
        if self.world_size > 1:
            distributed.all_reduce(value)
        return value

    def from_first_rank(self, value: Value) -> Value:
        """Return the first rank's `value` on every rank. The others' values are ignored."""
        return self.all_gather(value)[0]

    def barrier(self) -> None:
        """Wait until every rank has got here. This goes through the CPUs, so no GPU is waited for."""
        self.all_gather(None)

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """Find the maximum of some integers over all ranks. This runs on the CPUs, and does not wait for any GPU.

        Args:
            *numbers: This rank's values. Every rank must pass the same number of them.

        Returns:
            For each position, the largest value that any rank passed.
        """
        if self.world_size == 1:
            return list(numbers)
        values = torch.tensor(numbers)
        distributed.all_reduce(values, distributed.ReduceOp.MAX)
        return values.tolist()

    def all_gather(self, value: Value) -> list[Value]:
        """Collect a Python object from every rank.

        Args:
            value: This rank's object, which must be picklable.

        Returns:
            Every rank's object, in the order of the ranks.
        """
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def all_gather_replicas(self, value: Value) -> list[Value]:
        """Collect one object for each data-parallel rank, from the first rank of each context-parallel group.

        Use this for counts of data, which the ranks of a group share and would otherwise count several times.
        """
        return self.all_gather(value)[:: self.cp_size]

    def all_gather_dict(self, entries: Mapping[Key, Value]) -> dict[Key, Value]:
        """Merge every rank's entries into one dictionary, in the order of the ranks."""
        return {key: value for of_rank in self.all_gather(entries) for key, value in of_rank.items()}

    def all_to_all(self, values: list[Value]) -> list[Value]:
        """Send each rank its own Python object, and return the one that each rank sent to this one.

        Args:
            values: A picklable object for each rank, in the order of the ranks.
        """
        if self.world_size == 1:
            return values
        messages = [pickle.dumps(value) for value in values]
        sent_sizes = torch.tensor([len(message) for message in messages])
        sizes = torch.empty_like(sent_sizes)
        distributed.all_to_all_single(sizes, sent_sizes)
        sent = torch.frombuffer(bytearray().join(messages), dtype=torch.uint8)
        received = torch.empty(int(sizes.sum()), dtype=torch.uint8)
        distributed.all_to_all_single(received, sent, sizes.tolist(), sent_sizes.tolist())
        # As in `all_gather`, these pickles come only from the job's own ranks.
        return [pickle.loads(message.numpy().data) for message in received.split(sizes.tolist())]

    def broadcast(self, tensor: torch.Tensor | None) -> torch.Tensor:
        """Send a tensor from rank 0 to all ranks, which need not know its shape or dtype.

        Args:
            tensor: A contiguous tensor on rank 0, and None on every other rank.

        Returns:
            Rank 0's tensor, on this rank's device. A single process gets its own tensor back, wherever that is.
        """
        if self.world_size == 1:
            assert tensor is not None
            return tensor
        description: Any = None if tensor is None else (tensor.shape, tensor.dtype)
        shape, dtype = self.from_first_rank(description)
        tensor = torch.empty(shape, dtype=dtype, device=self.device) if tensor is None else tensor.to(self.device)
        # Raw bytes can be sent whatever dtypes gloo and NCCL support.
        distributed.broadcast(tensor.view(-1).view(torch.uint8), 0)
        return tensor


def require_process_group(device: torch.device) -> None:
    """Create a process group of one rank if there is no group yet. The sharding libraries always need one."""
    if not distributed.is_initialized():
        backend = _process_group_backend(device)
        distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)


def leave_process_group() -> None:
    """Wait until every rank has done its work, and then leave the job's process group, if there is one.

    A torchrun whose own ranks have ended waits only five minutes for the other nodes. If it then exits with the
    rendezvous store, it ends the first rank too, which may still be exporting.
    """
    if distributed.is_initialized():
        # This fails if another rank has failed or been stopped, and that rank reports the reason.
        with contextlib.suppress(RuntimeError):
            distributed.all_reduce(torch.zeros(1))
        distributed.destroy_process_group()


def _process_group_backend(device: torch.device) -> str:
    # Host tensors and objects go over gloo, so that ranks can agree on something without waiting for their GPUs.
    return "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
