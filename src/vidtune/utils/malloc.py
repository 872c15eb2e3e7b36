"""The settings of glibc's malloc for jobs on a CPU, whose tensors it allocates. This module needs no torch.

PyTorch keeps no cache of memory on a CPU. A tensor either gets pages of its own from the kernel, which must then be
faulted in and cleared each time, or a place in the heap, which is fast but leaves gaps between the living tensors.
"""

from collections.abc import Mapping

# A tensor of this size or more gets pages of its own. glibc's own threshold starts lower, and ends here.
MMAP_THRESHOLD = 32 * 2**20

_TUNABLES = {
    "mmap_threshold": MMAP_THRESHOLD,
    # The heap keeps its free memory for the next step. `trim_heap` returns it when another phase needs the room.
    "trim_threshold": 2**40,
    # Aligning a tensor splits a few bytes off either end of its place. In these two caches of small blocks they do
    # not merge with it again, so a freed place is too small for the next tensor of that size, and the heap may triple.
    "tcache_count": 0,
    "mxfast": 0,
    # This asks for transparent huge pages, of which each takes one page fault in place of 512. It needs glibc 2.35.
    "hugetlb": 1,
}


def with_malloc_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return the environment variables with vidtune's settings of malloc added, unless they have some of their own."""
    tunables = environment.get("GLIBC_TUNABLES", "")
    if "glibc.malloc." in tunables or any(name.startswith("MALLOC_") for name in environment):
        return dict(environment)
    own = [f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items()]
    return {**environment, "GLIBC_TUNABLES": ":".join(filter(None, [tunables, *own]))}
