"""Gives memory that is no longer used back to the system."""

import ctypes
import gc
import sys

import torch

# Only glibc has this function.
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def free_memory() -> None:
    """Collect garbage, empty PyTorch's CUDA cache and trim the heap. Call it after dropping a model."""
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()


def trim_heap() -> None:
    """Return the heap's free pages to the system.

    glibc keeps the holes that freed tensors leave between living ones, and they add up to a large part of a model.
    """
    if _malloc_trim:
        _malloc_trim(0)
