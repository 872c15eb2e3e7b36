"""Copies between a device and pinned host memory, overlapped with compute. On a CPU they are plain copies."""

import mmap
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from vidtune.errors import UserError

Done = torch.cuda.Event | None

_OWN_PAGES_FROM = 2**20


def pinned(shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Host memory that `device` can copy from without waiting. Its contents are undefined."""
    size = torch.Size(shape)
    length = size.numel() * dtype.itemsize
    if device.type != "cuda" or length < _OWN_PAGES_FROM:
        return torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda")
    # PyTorch rounds pinned memory up to a power of two, which for a model's weights wastes tens of GiB.
    pages = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    pages.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(size)
    if int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), length, 0)):
        raise UserError("The host refused to pin more memory. `vidtune plan` says how much this job needs.")
    weakref.finalize(tensor.untyped_storage(), _unpin, tensor.data_ptr(), pages, device).atexit = False
    return tensor


def _unpin(address: int, pages: Any, device: torch.device) -> None:
    """Holding `pages` keeps them mapped until the last copy has ended."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)


class Link:
    """A queue of copies beside the compute stream.

    Device memory is allocated and freed by the compute stream alone. So whoever starts a copy must `wait` for it
    before freeing either side, and the peak then does not depend on how far the host has run ahead.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @torch.no_grad()
    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Done:
        """Fills each first tensor from its second, once the work queued so far has finished."""
        if self._stream is None:
            for target, source in pairs:
                target.copy_(source)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, done: Done) -> None:
        """Makes later device work wait. The host does not."""
        if done is not None:
            torch.cuda.current_stream(self.device).wait_event(done)
