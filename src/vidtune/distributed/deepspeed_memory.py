"""Keeps DeepSpeed from holding more memory than its tensors need, on the GPU and on the host."""

from typing import NamedTuple

import torch

from vidtune.memory.offload import pinned
from vidtune.utils.torch_compat import view_base


def pin_without_rounding(
    device: torch.device, tensor: torch.Tensor, make_copy: bool = True, match_shape: bool = True
) -> torch.Tensor:
    """Return a pinned tensor like `tensor`. With `device` bound, this replaces the accelerator's `pin_memory`.

    That one uses PyTorch's allocator, which rounds each of ZeRO's flat buffers up to a power of two, and never gives a
    freed one back. The setting that ends the rounding exists only from torch 2.13 on.
    """
    result = pinned(tensor.shape, tensor.dtype, device)
    if make_copy:
        result.copy_(tensor)
    return result if match_shape else result.view(-1)


def release_saved_weights() -> torch.autograd.graph.saved_tensors_hooks:
    """Return a context for a forward pass under ZeRO-3, in which autograd does not keep gathered weights alive.

    ZeRO-3 releases a weight by replacing the parameter's data. But a linear layer saves a transposed view of that data
    for its backward pass, and so each rank would come to hold the whole of every block that is not checkpointed. Here
    the parameter is saved instead, and the view is taken again once the backward pass has gathered it.

    DeepSpeed's own remedy, `zero3_linear_wrap`, would keep the input of every frozen layer, which is often larger.
    """
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


class _WeightView(NamedTuple):
    """A view of a ZeRO-3 parameter. `offset` counts from the parameter's first element, wherever that is gathered."""

    parameter: torch.Tensor
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int


def _pack(tensor: torch.Tensor) -> torch.Tensor | _WeightView:
    if _is_zero3_parameter(tensor):
        return tensor
    base = view_base(tensor)
    if base is not None and _is_zero3_parameter(base):
        return _WeightView(base, tensor.shape, tensor.stride(), int(tensor.storage_offset() - base.storage_offset()))
    # An operator's own output would otherwise form a reference cycle with the node that saves it.
    return tensor.detach()


def _unpack(packed: torch.Tensor | _WeightView) -> torch.Tensor:
    if isinstance(packed, torch.Tensor):
        return packed
    gathered = packed.parameter.detach()
    return gathered.as_strided(packed.shape, packed.stride, gathered.storage_offset() + packed.offset)


def _is_zero3_parameter(tensor: torch.Tensor) -> bool:
    return hasattr(tensor, "ds_id")
