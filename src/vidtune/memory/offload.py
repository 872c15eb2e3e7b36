"""Parks what checkpointed blocks keep for the backward pass on the host, and fetches it one block ahead."""

import functools
import mmap
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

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


class CopyStream:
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


class _Parked:
    """One storage. It is on the device until its copy has left, and again once it has been fetched."""

    def __init__(self, flat: torch.Tensor, buffer: torch.Tensor, link: CopyStream, earlier: "_Shelf") -> None:
        self.on_device: torch.Tensor | None = flat
        self.on_host = buffer[: flat.nbytes].view(flat.dtype)
        self._link, self.earlier = link, earlier
        self.done = link.copy([(self.on_host, flat)])

    def __del__(self) -> None:
        self._link.wait(self.done)  # It may have been fetched and never used.


_Shelf = list[weakref.ref[_Parked]]


class ActivationOffload:
    def __init__(self, device: torch.device) -> None:
        self._link = CopyStream(device)
        # Host buffers are reused, because pinning is slow. One queue of copies keeps their uses in order.
        self._spare: list[torch.Tensor] = []
        self.host_bytes = 0
        # What the running block and the one before it have parked.
        self._shelf: _Shelf = []
        self._earlier: _Shelf = []
        self._known: weakref.WeakKeyDictionary[Any, weakref.ref[_Parked]] = weakref.WeakKeyDictionary()
        self._weights: set[Any] = set()
        self._smallest = 0

    def attach(self, block: nn.Module) -> None:
        block.forward = functools.partial(self._run, block, block.forward)

    def _run(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        inputs = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        self._smallest = inputs[0].nbytes // 4
        self._weights = {value.untyped_storage() for value in block.parameters()}
        self._earlier, self._shelf = self._shelf, []
        with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
            output = forward(*args, **kwargs)
        # The block before has had this one's whole turn to leave.
        for parked in _living(self._earlier):
            self._link.wait(parked.done)
            parked.on_device = None
        return output

    def pack(self, tensor: torch.Tensor) -> Any:
        storage = tensor.untyped_storage()
        # A small slice of a large tensor is not what keeps that tensor alive.
        if tensor.nbytes < max(self._smallest, storage.nbytes() // 2, 1) or storage in self._weights:
            return tensor.detach()
        parked = self._known[storage]() if storage in self._known else None
        if parked is None or parked.on_host.dtype != tensor.dtype:
            flat = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            buffer = self._buffer(flat.nbytes)
            parked = _Parked(flat, buffer, self._link, self._earlier)
            weakref.finalize(parked, self._spare.append, buffer)
            self._known[storage] = weakref.ref(parked)
            self._shelf.append(self._known[storage])
        return parked, tensor.shape, tensor.stride(), tensor.storage_offset()

    def unpack(self, packed: Any) -> torch.Tensor:
        if isinstance(packed, torch.Tensor):
            return packed
        parked, *layout = packed
        for wanted in (parked, *_living(parked.earlier)):
            if wanted.on_device is None:
                wanted.on_device = torch.empty_like(wanted.on_host, device=self._link.device, pin_memory=False)
                wanted.done = self._link.copy([(wanted.on_device, wanted.on_host)])
        self._link.wait(parked.done)
        return parked.on_device.as_strided(*layout)

    def _buffer(self, size: int) -> torch.Tensor:
        fitting = [(len(buffer), place) for place, buffer in enumerate(self._spare) if len(buffer) >= size]
        if fitting:
            return self._spare.pop(min(fitting)[1])
        # One that is too small makes way, or buckets of rising size would each leave theirs behind.
        self.host_bytes += size - (len(self._spare.pop()) if self._spare else 0)
        return pinned((size,), torch.uint8, self._link.device)


def _living(shelf: _Shelf) -> list[_Parked]:
    return [parked for reference in shelf if (parked := reference()) is not None]
