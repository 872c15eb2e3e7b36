"""Gives memory that is no longer used back to the system."""

import ctypes
import gc
import sys

import torch

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """glibc keeps the holes that freed tensors leave between living ones, which adds up to a large part of a model."""
    if _TRIM:
        _TRIM(0)


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    trim_heap()
