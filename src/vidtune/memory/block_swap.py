"""Two ways to run a model while only one or two of its blocks have their weights on the device.

`BlockSwap` holds the frozen weights in pinned host memory, and copies the next block in while the current one runs. It
is fast and supports the backward pass, but the whole model must fit on the host. Training uses it for
`memory.stream_frozen`, and so do a text encoder that is too large for the GPU and an expert that is not being trained.

`load_blocks_on_demand` holds the weights nowhere. It reads a block from its files for each call, in fp32, and drops it
afterwards. That is slow and for inference only, but needs little memory on the host too. It serves to check exports,
to sample from a model that does not fit the GPU, and to run such an expert when the host has no room for it.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Self

import torch
from torch import nn

from vidtune.memory.offload import CopyEvent, CopyStream, pinned, stored_as
from vidtune.utils.modules import assign, placeholder
from vidtune.utils.torch_compat import tensor_leaves


class BlockSwap:
    """Block swap: keeps the blocks' frozen weights on the host, and only the current and the next block on the device.

    Every tensor of the model must be passed through `place` as it is loaded, or through `adopt` once it is quantized.
    A swapped parameter always belongs to the device, but has memory behind it only around its block's turn. Its storage
    is resized, as in FSDP, so that every view of it that autograd has saved stays valid. Nothing is copied back,
    because frozen weights do not change.
    """

    def __init__(self, blocks: Mapping[str, nn.Module], device: torch.device) -> None:
        self._copy_stream = CopyStream(device)
        self._block_of = frozen_parameters(blocks)
        # For each block, its weights as (device tensor, pinned host tensor).
        self._weights: dict[str, list[tuple[torch.Tensor, torch.Tensor]]] = {name: [] for name in blocks}
        # The blocks that have device memory, each with the end of the copy that fills it.
        self._resident: dict[str, CopyEvent] = {}
        # The order is learnt from the calls, since a model need not run its blocks in the order that it lists them.
        self._next: dict[str | None, str] = {}
        self._previous: dict[str, str | None] = {}
        self._last_called: str | None = None

    def __del__(self) -> None:
        # The last call prefetched a block that will never run, and its memory is about to be freed.
        for event in self._resident.values():
            self._copy_stream.wait(event)

    @classmethod
    def attach(cls, blocks: Mapping[str, nn.Module], device: torch.device) -> Self:
        """Create a block swap for `blocks`, and register the hooks that drive it."""
        swap = cls(blocks, device)
        swap._register_hooks(blocks)
        return swap

    def place(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        """Return the device tensor to put in the model under `name`, given the value that has just been read.

        For a frozen parameter of a block the value is copied to pinned memory, and the result has an empty storage.
        """
        device = self._copy_stream.device
        if name not in self._block_of:
            return tensor.to(device)
        on_device = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        on_host = pinned(tensor.shape, tensor.dtype, device).copy_(tensor)
        # Writing through `.data` does not count as an in-place change, which would make autograd refuse the weight.
        self._weights[self._block_of[name]].append((on_device.data, on_host))
        on_device.untyped_storage().resize_(0)
        return on_device

    def adopt(self, name: str, weight: torch.Tensor) -> None:
        """Move a frozen weight of a block from the device to the host, with its scales if it is quantized."""
        device = self._copy_stream.device
        for part in stored_as(weight):
            storage = part.untyped_storage()
            on_device = torch.empty(0, dtype=torch.uint8, device=device).set_(storage)
            on_host = pinned(on_device.shape, torch.uint8, device).copy_(on_device)
            self._weights[self._block_of[name]].append((on_device, on_host))
            storage.resize_(0)

    def _register_hooks(self, blocks: Mapping[str, nn.Module]) -> None:
        for name, block in blocks.items():
            block.register_forward_pre_hook(functools.partial(self._before_forward, name))
            block.register_forward_hook(functools.partial(self._after_forward, name))

    def _before_forward(self, name: str, block: nn.Module, args: object) -> None:
        self._next[self._last_called] = name
        self._previous.setdefault(name, self._last_called)
        self._last_called = name
        self._swap_in(name, upcoming=self._next.get(name))

    def _after_forward(self, name: str, block: nn.Module, args: object, output: object) -> None:
        # The gradient of an output arrives just before the block's backward pass, which runs the blocks in reverse.
        for tensor in tensor_leaves(output):
            if tensor.requires_grad:
                tensor.register_hook(lambda _: self._swap_in(name, upcoming=self._previous[name]))

    def _swap_in(self, name: str, upcoming: str | None) -> None:
        """Make block `name` ready to run, start to copy `upcoming`, and free all other blocks."""
        for other in list(self._resident):
            if other not in (name, upcoming):
                self._free(other)
        for wanted in (name, upcoming):
            if wanted is not None and wanted not in self._resident:
                self._start_copy(wanted)
        self._copy_stream.wait(self._resident[name])

    def _start_copy(self, name: str) -> None:
        for on_device, _ in self._weights[name]:
            on_device.untyped_storage().resize_(on_device.nbytes)
        self._resident[name] = self._copy_stream.copy(self._weights[name])

    def _free(self, name: str) -> None:
        self._copy_stream.wait(self._resident.pop(name))
        for on_device, _ in self._weights[name]:
            on_device.untyped_storage().resize_(0)


def frozen_parameters(blocks: Mapping[str, nn.Module]) -> dict[str, str]:
    """Map the full name of each frozen parameter in `blocks` to the name of its block."""
    block_of = {}
    for block_name, block in blocks.items():
        for name, parameter in block.named_parameters(prefix=block_name):
            if not parameter.requires_grad:
                block_of[name] = block_name
    return block_of


def load_blocks_on_demand(
    model: nn.Module, blocks: Mapping[str, nn.Module], value: Callable[[str], torch.Tensor], device: torch.device
) -> None:
    """Prepare a model on the meta device for inference in fp32, with one block in memory at a time.

    `value(name)` reads one tensor of the state dict. Everything outside the blocks is loaded now. A block's parameters
    are read before each of its calls and dropped after it.
    """
    names_by_block: dict[str, list[str]] = {}
    on_demand: set[str] = set()
    for block_name, block in blocks.items():
        names_by_block[block_name] = [name for name, _ in block.named_parameters(prefix=block_name)]
        on_demand.update(names_by_block[block_name])

    state_dict = model.state_dict()

    def read(name: str) -> torch.Tensor:
        return _to_fp32(value(name), device)

    def drop(name: str) -> torch.Tensor:
        return placeholder(state_dict[name].shape, device)

    for name, tensor in (dict(model.named_buffers()) | state_dict).items():
        if name in on_demand:
            assign(model, name, drop(name))
        elif name in state_dict:
            assign(model, name, read(name))
        else:
            # A buffer that is not persistent is not in the files. The model computed it when it was built.
            assign(model, name, _to_fp32(tensor, device))

    for block_name, block in blocks.items():
        # The hooks hold the parameters themselves, because loading a LoRA afterwards changes their names.
        parameters = {name: model.get_parameter(name) for name in names_by_block[block_name]}
        block.register_forward_pre_hook(functools.partial(_set_data, parameters, read))
        block.register_forward_hook(functools.partial(_set_data, parameters, drop))


def _set_data(parameters: Mapping[str, nn.Parameter], value: Callable[[str], torch.Tensor], *hook_args: object) -> None:
    for name, parameter in parameters.items():
        parameter.data = value(name)


def _to_fp32(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = tensor.to(device)
    return tensor.float() if tensor.is_floating_point() else tensor
