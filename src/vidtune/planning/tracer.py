"""Counts the memory and the work of code that runs on fake tensors."""

import math
import weakref
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

from vidtune.memory.checkpointing import is_attention
from vidtune.speed.attention import SMALL


def fake_mode() -> FakeTensorMode:
    """Its tensors must be on the CPU. Meta tensors get no autocast, and the attention whose memory is quadratic."""
    return FakeTensorMode(allow_non_fake_inputs=True)


class Tracer(TorchDispatchMode):
    """Enter it inside `fake_mode`. Tensors that were made before it was entered are not counted."""

    def __init__(self, gpu: bool) -> None:
        super().__init__()
        self._gpu, self._counted = gpu, set[int]()
        self.live = self.peak = 0
        self.attention_flops = self.other_flops = self.traffic = 0
        # The queries of the dearest self-attention, as [B, heads, tokens, width].
        self.attention_shape, self._dearest = SMALL, 0

    def elsewhere(self) -> int:
        """How many of the live bytes are not on the device."""
        return 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if func.namespace == "prim" or func.is_view:
            return output
        inputs, outputs = _tensors((args, kwargs)), _tensors(output)
        given = {tensor.untyped_storage()._cdata for tensor in inputs}
        for storage in (tensor.untyped_storage() for tensor in outputs):
            if storage._cdata not in given and storage._cdata not in self._counted:
                self._counted.add(storage._cdata)
                self.live += storage.nbytes()
                weakref.finalize(storage, self._freed, storage._cdata, storage.nbytes())
        self.peak = max(self.peak, self.live - self.elsewhere() + self._workspace(func, inputs, outputs))
        self._count_work(func, args, kwargs or {}, output, inputs + outputs)
        return output

    def _freed(self, key: int, size: int) -> None:
        self._counted.discard(key)
        self.live -= size

    def _workspace(self, func: Any, inputs: list[torch.Tensor], outputs: list[torch.Tensor]) -> int:
        """What kernels are known to allocate out of the dispatcher's sight."""
        if "convolution" in func._name:
            return inputs[0].nbytes + sum(tensor.nbytes for tensor in outputs[:1])  # Copies in another layout.
        if self._gpu and is_attention(func) and "backward" in func._name:
            return 4 * inputs[0].numel()  # The queries' gradient is summed in fp32.
        return 0

    def _count_work(self, func: Any, args: Any, kwargs: Any, output: Any, tensors: list[torch.Tensor]) -> None:
        if is_attention(func):
            backward = "backward" in func._name
            query, key = args[backward], args[backward + 1]
            # The usual count: two products forward and four backward, whatever the kernel recomputes.
            flops = (8 if backward else 4) * query.numel() * key.shape[-2]
            self.attention_flops += flops
            if query.shape == key.shape and not backward and flops > self._dearest:
                self.attention_shape, self._dearest = tuple(query.shape), flops
        elif func.namespace == "vidtune":
            rows, weight, _, down, up = args
            self.other_flops += 2 * len(rows) * sum(math.prod(matrix.shape) for matrix in (weight, down, up))
        elif func._overloadpacket in flop_registry:
            self.other_flops += flop_registry[func._overloadpacket](*args, **kwargs, out_val=output)
        elif "empty" not in func._name and "view" not in func._name:
            self.traffic += sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]
