"""Copies cache entries between nodes that each have a cache of their own, so that each entry is encoded only once."""

import math
from collections.abc import Mapping

from vidtune.data.cache import Cache, pack, unpack
from vidtune.data.store import CacheEntry
from vidtune.distributed.context import DistContext
from vidtune.utils import console

# A rank receives this many entries at a time, which bounds the memory that they take.
_ENTRIES_PER_ROUND = 8


def exchange_entries(cache: Cache, holders: Mapping[CacheEntry, int], dist: DistContext) -> int:
    """Fetch the entries that this node's cache lacks from the other nodes. All ranks must call it.

    Nothing is sent if the nodes share a cache. An entry that nobody has, because its clip is damaged, is passed over.

    Args:
        cache: This rank's cache.
        holders: The entries that the run needs, each with the rank that has encoded it or found it in its own cache.
            It must be the same on all ranks.
        dist: This rank's place in the job.

    Returns:
        The number of entries that were copied, over all nodes.
    """
    own_share = list(holders)[dist.local_rank :: dist.local_world_size]
    lacking = [entry for entry in own_share if holders[entry] != dist.rank and not cache.path(*entry).exists()]
    # Every rank takes part in every round, since another may need what it holds.
    (rounds,) = dist.all_reduce_max(math.ceil(len(lacking) / _ENTRIES_PER_ROUND))
    copied = 0
    with console.Progress("Copying the cache between nodes", rounds) as progress:
        for start in range(0, rounds * _ENTRIES_PER_ROUND, _ENTRIES_PER_ROUND):
            wanted = lacking[start : start + _ENTRIES_PER_ROUND]
            requests = [[entry for entry in wanted if holders[entry] == rank] for rank in range(dist.world_size)]
            replies = [_read_entries(cache, request) for request in dist.all_to_all(requests)]
            for reply in dist.all_to_all(replies):
                for entry, data in reply.items():
                    if tensors := unpack(data):
                        cache.write(*entry, tensors)
                        copied += 1
            progress.advance()
    return sum(dist.all_gather(copied))


def _read_entries(cache: Cache, entries: list[CacheEntry]) -> dict[CacheEntry, bytes]:
    """Return those of the entries that the cache has undamaged, serialized."""
    return {entry: pack(tensors) for entry in entries if (tensors := cache.read(*entry))}
