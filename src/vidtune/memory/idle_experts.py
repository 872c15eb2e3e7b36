"""CPU offload of the expert that is not in use (`memory.offload_idle_expert`).

Only the memory behind the frozen weights moves. Their tensors stay as they are and their storages are resized, as in
block swap, so this works for quantized weights too, and no wrapper or optimizer has to know. Trainable weights and
optimizer state stay on the device.
"""

import functools
import itertools
import weakref
from collections import defaultdict

import torch
from torch import UntypedStorage, nn

from vidtune.memory.offload import pinned, stored_as


class IdleExperts:
    """Keeps the frozen weights of one expert on the device, and those of the others in pinned host memory.

    Calling an expert brings it to the device. The two experts trade places tensor by tensor, so the device never holds
    both, and neither does the host. Load each expert between `make_room` and `add`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # The reference is weak, because each model refers to this object through its hook.
        self._on_device: weakref.ref[nn.Module] | None = None
        # For each idle expert, its empty storages on the device, each with the host buffer that has its contents.
        self._idle: weakref.WeakKeyDictionary[nn.Module, list[tuple[UntypedStorage, UntypedStorage]]]
        self._idle = weakref.WeakKeyDictionary()
        # Host buffers by size. They are reused, because pinning is slow.
        self._spare: defaultdict[int, list[UntypedStorage]] = defaultdict(list)

    def make_room(self) -> None:
        """Send the expert that is on the device to the host, if there is one."""
        self._exchange(None)

    def add(self, model: nn.Module) -> None:
        """Take charge of an expert that has just been loaded onto the device."""
        self.make_room()
        for parameter in model.parameters():
            # On a CPU, a weight may still be a view of the file that it was read from.
            is_plain = type(parameter) is nn.Parameter and not parameter.requires_grad
            if is_plain and not parameter.untyped_storage().resizable():
                parameter.data = parameter.data.clone()
        model.register_forward_pre_hook(functools.partial(_bring_before_call, self), prepend=True)
        self._on_device = weakref.ref(model)

    def bring(self, model: nn.Module) -> None:
        """Give an expert its weights back, in exchange for those of the one that is on the device."""
        if model in self._idle:
            self._exchange(model)

    def _exchange(self, arriving: nn.Module | None) -> None:
        leaving = self._on_device() if self._on_device else None
        if self._device.type == "cuda":
            # Block swap may still be filling a block on its own stream. The copies below share the compute stream,
            # which keeps the uses of each buffer in order.
            torch.cuda.synchronize(self._device)
        outgoing = _frozen_storages(leaving) if leaving is not None else []
        incoming = self._idle.pop(arriving) if arriving is not None else []
        sent = []
        for storage, received in itertools.zip_longest(outgoing, incoming):
            if storage is not None:
                sent.append((storage, self._send(storage)))
            if received is not None:
                self._receive(*received)
        if leaving is not None:
            self._idle[leaving] = sent
        self._on_device = weakref.ref(arriving) if arriving is not None else None

    def _send(self, storage: UntypedStorage) -> UntypedStorage:
        size = storage.nbytes()
        spare = self._spare[size]
        buffer = spare.pop() if spare else pinned((size,), torch.uint8, self._device).untyped_storage()
        buffer.copy_(storage, non_blocking=True)
        storage.resize_(0)
        return buffer

    def _receive(self, storage: UntypedStorage, buffer: UntypedStorage) -> None:
        storage.resize_(buffer.nbytes())
        storage.copy_(buffer, non_blocking=True)
        self._spare[buffer.nbytes()].append(buffer)


def _bring_before_call(experts: IdleExperts, model: nn.Module, args: object) -> None:
    experts.bring(model)


def _frozen_storages(model: nn.Module) -> list[UntypedStorage]:
    """List the memory of the model's frozen weights, without the blocks that block swap holds on the host already."""
    frozen = (parameter for parameter in model.parameters() if not parameter.requires_grad)
    storages = dict.fromkeys(tensor.untyped_storage() for parameter in frozen for tensor in stored_as(parameter))
    return [storage for storage in storages if storage.nbytes() and storage.resizable()]
