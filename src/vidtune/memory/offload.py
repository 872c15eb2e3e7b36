"""CPU offload of activations (`memory.offload_activations`), with the pinned memory and copy stream that it needs.

Block swap and the paged optimizer use the last two as well. On a CPU everything here still runs, with plain copies.
"""

import contextlib
import functools
import mmap
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from vidtune.errors import UserError
from vidtune.utils.torch_compat import inner_tensors, tensor_leaves

# The end of a copy. It is None on a CPU, where a copy has ended when its call returns.
CopyEvent = torch.cuda.Event | None

# Smaller buffers come from PyTorch's own allocator of pinned memory.
MIN_MAPPED_BYTES = 2**20


class ActivationOffload:
    """Moves the tensors that checkpointed blocks save for the backward pass to pinned host memory.

    A block's tensors are copied out while the next block runs forward. In the backward pass they are prefetched one
    block ahead. One instance serves all the blocks of a model.

    Attributes:
        host_bytes: The size of all host buffers, whether they are in use or spare.
    """

    def __init__(self, device: torch.device) -> None:
        self.host_bytes = 0
        self._copy_stream = CopyStream(device)
        # Host buffers are reused, because pinning is slow. All copies share one stream, which keeps the uses in order.
        self._spare_buffers: list[torch.Tensor] = []
        # What the running block and the one before it have offloaded.
        self._current_block: _BlockStorages = []
        self._previous_block: _BlockStorages = []
        # Several saved tensors may be views of one storage, which is copied only once.
        self._by_storage: weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[_OffloadedStorage]]
        self._by_storage = weakref.WeakKeyDictionary()
        # The running block's weights stay on the device, and so do tensors that are small beside its input.
        self._weight_storages: set[torch.UntypedStorage] = set()
        self._min_bytes = 0

    def attach(self, block: nn.Module) -> None:
        """Offload what `block` saves. Call it after checkpointing and compiling have wrapped the block's `forward`."""
        block.forward = functools.partial(self._forward, block, block.forward)

    def _forward(self, block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        inputs = tensor_leaves((args, kwargs))
        self._min_bytes = inputs[0].nbytes // 4
        self._weight_storages = {part.untyped_storage() for weight in block.parameters() for part in stored_as(weight)}
        self._previous_block = self._current_block
        self._current_block = []
        with torch.autograd.graph.saved_tensors_hooks(self.pack, self.unpack):
            output = forward(*args, **kwargs)
        # The previous block's copies have had this block's whole forward pass to finish.
        for offloaded in _still_alive(self._previous_block):
            offloaded.free_device_memory()
        return output

    def pack(self, tensor: torch.Tensor) -> "PackedTensor":
        """Start to offload a saved tensor, and return the handle that `unpack` takes.

        A weight or a small tensor stays on the device, and is its own handle.
        """
        storage = tensor.untyped_storage()
        # A small slice of a large storage is not what keeps that storage alive, so offloading it would free nothing.
        if tensor.nbytes < max(self._min_bytes, storage.nbytes() // 2, 1) or storage in self._weight_storages:
            return tensor.detach()
        offloaded = self._by_storage[storage]() if storage in self._by_storage else None
        if offloaded is None or offloaded.on_host.dtype != tensor.dtype:
            flat = tensor.detach().as_strided((storage.nbytes() // tensor.itemsize,), (1,), 0)
            buffer = self._host_buffer(flat.nbytes)
            offloaded = _OffloadedStorage(flat, buffer, self._copy_stream, self._previous_block)
            offloaded.start_copy_to_host()
            weakref.finalize(offloaded, self._spare_buffers.append, buffer)
            self._by_storage[storage] = weakref.ref(offloaded)
            self._current_block.append(self._by_storage[storage])
        return offloaded, tensor.shape, tensor.stride(), tensor.storage_offset()

    def unpack(self, packed: "PackedTensor") -> torch.Tensor:
        """Return the tensor behind a handle, on the device, and start to prefetch the previous block's tensors."""
        if isinstance(packed, torch.Tensor):
            return packed
        offloaded, shape, stride, offset = packed
        on_device = offloaded.prefetch()
        for upcoming in _still_alive(offloaded.previous_block):
            upcoming.prefetch()
        self._copy_stream.wait(offloaded.last_copy)
        return on_device.as_strided(shape, stride, offset)

    def _host_buffer(self, size: int) -> torch.Tensor:
        """Return the smallest spare uint8 buffer of at least `size` bytes, or else a new one."""
        spare = self._spare_buffers
        fitting = [(len(buffer), index) for index, buffer in enumerate(spare) if len(buffer) >= size]
        if fitting:
            _, index = min(fitting)
            return spare.pop(index)
        if spare:
            # One that is too small is dropped. Otherwise buckets of rising size would each leave their buffers behind.
            self.host_bytes -= len(spare.pop())
        self.host_bytes += size
        return pinned((size,), torch.uint8, self._copy_stream.device)


class _OffloadedStorage:
    """One storage, as a flat tensor. It is on the device until its copy has left, and again once it is prefetched."""

    def __init__(
        self, flat: torch.Tensor, buffer: torch.Tensor, copy_stream: "CopyStream", previous_block: "_BlockStorages"
    ) -> None:
        self._copy_stream = copy_stream
        self.last_copy: CopyEvent = None
        self.on_device: torch.Tensor | None = flat
        self.on_host = buffer[: flat.nbytes].view(flat.dtype)
        self.previous_block = previous_block

    def start_copy_to_host(self) -> None:
        assert self.on_device is not None
        self.last_copy = self._copy_stream.copy([(self.on_host, self.on_device)])

    def free_device_memory(self) -> None:
        self._copy_stream.wait(self.last_copy)
        self.on_device = None

    def prefetch(self) -> torch.Tensor:
        """Return the device tensor, starting the copy back if need be. Wait for `last_copy` before reading it."""
        if self.on_device is None:
            self.on_device = torch.empty_like(self.on_host, device=self._copy_stream.device, pin_memory=False)
            self.last_copy = self._copy_stream.copy([(self.on_device, self.on_host)])
        return self.on_device

    def __del__(self) -> None:
        # It may have been prefetched and never used, so its copy may still be running.
        self._copy_stream.wait(self.last_copy)


# The references are weak, because only the autograd graph may keep an activation alive.
_BlockStorages = list[weakref.ref[_OffloadedStorage]]
# A tensor that stayed on the device, or an offloaded storage with the shape, strides and offset of a view of it.
PackedTensor = torch.Tensor | tuple[_OffloadedStorage, torch.Size, tuple[int, ...], int | torch.SymInt]


def _still_alive(references: _BlockStorages) -> list[_OffloadedStorage]:
    storages = [reference() for reference in references]
    return [storage for storage in storages if storage is not None]


class CopyStream:
    """A CUDA stream on which copies between host and device overlap with the compute stream.

    Only the compute stream allocates and frees device memory, so that the peak does not depend on how far the CPU has
    run ahead. Whoever starts a copy must therefore `wait` for it before freeing its source or its target.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    @torch.no_grad()
    def copy(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> CopyEvent:
        """Queue a copy for each (target, source). The copies start once the compute queued so far has finished."""
        if self._stream is None:
            for target, source in pairs:
                target.copy_(source)
            return None
        self._stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._stream.record_event()

    def wait(self, event: CopyEvent) -> None:
        """Make later work on the compute stream wait for a copy. The CPU does not wait."""
        if event is not None:
            torch.cuda.current_stream(self.device).wait_event(event)


def stored_as(weight: torch.Tensor) -> list[torch.Tensor]:
    """Return the plain tensors that hold a weight: the weight itself, or its quantized values and their scales.

    NF4's two code books and its one offset are left out. They take about 1 KiB, and may be shared between layers.
    """
    parts = inner_tensors(weight)
    # NF4 quantizes its scales too, so they have scales of their own.
    nf4_state = getattr(weight, "quant_state", None)
    while nf4_state is not None:
        parts.append(nf4_state.absmax)
        nf4_state = nf4_state.state2
    return parts


def pinned(shape: Iterable[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return an uninitialized host tensor for asynchronous copies to and from `device`. It is pinned only for CUDA."""
    size = torch.Size(shape)
    nbytes = size.numel() * dtype.itemsize
    if device.type != "cuda" or nbytes < MIN_MAPPED_BYTES:
        return torch.empty(size, dtype=dtype, pin_memory=device.type == "cuda")
    # PyTorch rounds pinned memory up to a power of two, which for a model's weights wastes tens of GiB. So a large
    # tensor gets pages of its own, which are registered with CUDA.
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(OSError):  # Some kernels are built without huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    tensor = torch.frombuffer(pages, dtype=dtype).view(size)
    error_code = int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), nbytes, 0))
    if error_code != 0:
        raise UserError("The host refused to pin more memory. `vidtune plan` says how much this job needs.")
    finalizer = weakref.finalize(tensor.untyped_storage(), _unpin, tensor.data_ptr(), pages, device)
    finalizer.atexit = False
    return tensor


def _unpin(address: int, pages: mmap.mmap, device: torch.device) -> None:
    """Unregister a freed tensor's memory. Holding `pages` keeps it mapped until the last copy has ended."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)
