"""Runs a model for inference with one block in memory at a time."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from vidtune.memory.offload import CopyStream, Done, pinned
from vidtune.utils.modules import assign, placeholder


def frozen_parameters(blocks: Mapping[str, nn.Module]) -> dict[str, str]:
    """The block that each belongs to, by name."""
    return {
        name: prefix
        for prefix, block in blocks.items()
        for name, value in block.named_parameters(prefix=prefix)
        if not value.requires_grad
    }


class BlockSwap:
    """The parameters stay on the device throughout, but have memory behind them only around their block's turn.

    Resizing their storage, as FSDP does, keeps valid every view of them that autograd has saved.
    """

    def __init__(self, blocks: Mapping[str, nn.Module], device: torch.device) -> None:
        self._link, self._owners = CopyStream(device), frozen_parameters(blocks)
        self._pairs: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {name: [] for name in blocks}
        self._present: dict[str, Done] = {}
        # Learnt from the calls, since a UNet does not run its blocks in the order that it lists them.
        self._after: dict[str | None, str] = {}
        self._before: dict[str, str | None] = {}
        self._last: str | None = None
        for name, block in blocks.items():
            block.register_forward_pre_hook(functools.partial(self._entering, name))
            block.register_forward_hook(functools.partial(self._leaving, name))

    def place(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """The tensor to put in the model, for one that has just been read."""
        device = self._link.device
        if name not in self._owners:
            return tensor.to(device)
        empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        # Writing through `.data` does not count as a change, which would make autograd refuse the saved weight.
        self._pairs[self._owners[name]].append((empty.data, pinned(tensor.shape, tensor.dtype, device).copy_(tensor)))
        empty.untyped_storage().resize_(0)
        return empty

    def _entering(self, name: str, *_: Any) -> None:
        self._after[self._last], self._before[name] = name, self._before.get(name, self._last)
        self._last = name
        self._visit(name, self._after.get(name))

    def _leaving(self, name: str, block: nn.Module, arguments: Any, output: Any) -> None:
        for tensor in tree_leaves(output):
            if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
                tensor.register_hook(lambda _: self._visit(name, self._before[name]))

    def _visit(self, name: str, upcoming: str | None) -> None:
        for done in [other for other in self._present if other not in (name, upcoming)]:
            self._link.wait(self._present.pop(done))
            for target, _ in self._pairs[done]:
                target.untyped_storage().resize_(0)
        for wanted in (name, upcoming):
            if wanted is not None and wanted not in self._present:
                for target, _ in self._pairs[wanted]:
                    target.untyped_storage().resize_(target.nbytes)
                self._present[wanted] = self._link.copy(self._pairs[wanted])
        self._link.wait(self._present[name])


def load_blocks_on_demand(
    model: nn.Module, blocks: Mapping[str, nn.Module], value: Callable[[str], torch.Tensor], device: torch.device
) -> None:
    """Fills an empty model in fp32, except for its blocks, whose parameters are read for each call and then dropped."""
    streamed = {prefix: dict(block.named_parameters(prefix=prefix)) for prefix, block in blocks.items()}
    inside = {name for names in streamed.values() for name in names}
    stored = model.state_dict()
    for name, tensor in (dict(model.named_buffers()) | stored).items():
        if name in inside:
            assign(model, name, placeholder(tensor.shape, device))
        else:
            assign(model, name, _fp32(value(name) if name in stored else tensor, device))
    for prefix, block in blocks.items():
        # Held by object, because loading a LoRA afterwards renames them.
        parameters = {name: model.get_parameter(name) for name in streamed[prefix]}
        block.register_forward_pre_hook(functools.partial(_set, parameters, lambda name: _fp32(value(name), device)))
        block.register_forward_hook(
            functools.partial(_set, parameters, lambda name: placeholder(stored[name].shape, device))
        )


def _set(parameters: Mapping[str, nn.Parameter], value: Callable[[str], torch.Tensor], *_: Any) -> None:
    for name, parameter in parameters.items():
        parameter.data = value(name)


def _fp32(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor.to(device).float() if tensor.is_floating_point() else tensor.to(device)
