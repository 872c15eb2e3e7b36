"""How the ranks of a job divide the reading of files among them. This package knows nothing else about ranks."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, TypeVar

from vidtune.errors import UserError

Key = TypeVar("Key")
Value = TypeVar("Value")

# Each rank reads this many files at a time.
THREADS = 8


class Ranks(Protocol):
    """This process's place among the job's ranks. `vidtune.distributed.context.DistContext` implements it."""

    @property
    def rank(self) -> int:
        """This process's index among all of the job's processes."""

    @property
    def world_size(self) -> int:
        """The number of processes in the job."""

    def all_gather_dict(self, entries: Mapping[Key, Value]) -> dict[Key, Value]:
        """Merge every rank's entries into one dictionary."""


def map_over_ranks(work: Callable[[int], Value], indices: Sequence[int], ranks: Ranks | None) -> list[Value]:
    """Return `work(index)` for each index, of which this rank computes only its share, on threads.

    All ranks must call it with the same indices. If `ranks` is None, this process does all the work by itself. An
    error in reading a file is raised on every rank, so that they stay in step and can still save a checkpoint.
    """

    def attempt(index: int) -> Value | UserError | OSError:
        try:
            return work(index)
        except (UserError, OSError) as error:
            return error

    # An index goes to the same rank in every job, so a node that has a cache of its own finds its results there again.
    own = [index for index in indices if ranks is None or index % ranks.world_size == ranks.rank]
    with ThreadPoolExecutor(THREADS) as pool:
        results = dict(zip(own, pool.map(attempt, own), strict=True))
    if ranks and indices:
        results = ranks.all_gather_dict(results)
    values = []
    for index in indices:
        result = results[index]
        if isinstance(result, UserError | OSError):
            raise result
        values.append(result)
    return values
