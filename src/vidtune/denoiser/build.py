"""Builds the denoiser: first on the meta device, from its config, and then filled with weights one tensor at a time.

Casting, quantizing, sharding and random weights all take this path, so no second copy of the model ever exists.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import nn

from vidtune.config.schema import LossConfig
from vidtune.denoiser import added_layers, lora
from vidtune.denoiser.loss import Loss
from vidtune.denoiser.precision import Precision, quantizer
from vidtune.denoiser.selection import Selection
from vidtune.errors import UserError
from vidtune.loading.parts import Parts
from vidtune.memory.block_swap import BlockSwap, load_blocks_on_demand
from vidtune.models.adapter import Adapter
from vidtune.utils.host_memory import trim_heap
from vidtune.utils.modules import assign, prefetch_tensors, stays_fp32, storage_dtype

_BYTES_BETWEEN_TRIMS = 2**28
_AUTOCAST_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


@dataclass
class MetaDenoiser:
    """The denoiser on the meta device, together with the source of each of its tensors.

    The model already has its LoRA layers, its final dtypes and its `requires_grad` flags, so it can be measured,
    wrapped and sharded before any weight is read. A backend then fills it, with `materialize` or from `values`.
    Make one with `create`.

    Attributes:
        adapter: The model family, whose `parts` hold the pretrained weights.
        selection: What trains, and any values that replace the pretrained ones.
        precision: The dtypes of frozen and trainable weights.
        seed: Seeds the initial weights of the LoRA and of any added layers.
        model: The denoiser itself.
        blocks: The repeated blocks, by name.
        loss: The loss that `loss.name` selects, which is a child of `model`, or None for the family's own.
        matrices: The stored names of the trainable parameters with two or more dimensions, which get weight decay.
    """

    adapter: Adapter
    selection: Selection
    precision: Precision
    seed: int
    model: Any

    @classmethod
    def create(
        cls,
        adapter: Adapter,
        selection: Selection,
        precision: Precision,
        seed: int = 0,
        model: nn.Module | None = None,
        loss: LossConfig | None = None,
    ) -> Self:
        """Build the denoiser on the meta device. If the caller passes such a `model`, that one is changed in place.

        Only a denoiser that is to train is given `loss`.
        """
        if model is None:
            model = adapter.parts.empty(adapter.denoiser)
        meta = cls(adapter, selection, precision, seed, model)
        meta._prepare_model(loss)
        return meta

    def _prepare_model(self, loss: LossConfig | None) -> None:
        self._pretrained = self.adapter.parts.weights(self.adapter.denoiser, self.model)
        if self.selection.lora is not None:
            lora.inject(self.model, self.selection.lora)
        self._dtypes = _cast_and_freeze(self.model, self.selection, self.precision)
        self.blocks = find_blocks(self.model, self.adapter)
        self._add_layers(loss)
        # Sharding hides a parameter's shape, so this is noted now.
        self.matrices = {name for name, parameter in trainable_parameters(self.model).items() if parameter.ndim > 1}

    def _add_layers(self, loss: LossConfig | None) -> None:
        """Add the adapter's and the loss's layers. Their values are set aside, to be filled in like all the others."""
        model, stored = self.model, self.selection.added
        if stored is not None:
            layers = added_layers.add_adapter_layers(model, self.adapter, self.seed)
            if stored:
                added_layers.require_same_layers(self.adapter, layers, stored)
        self.loss: Loss | None = None
        if loss:
            self.loss = added_layers.add_loss(model, self.adapter, loss, self.seed, len(self.blocks))

        self._added_values = {}
        for name, tensor in added_layers.state_of(model).items():
            self._added_values[name] = stored[name] if stored and name in stored else tensor.detach()
            self._dtypes[name] = tensor.dtype
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                self._dtypes[name] = self.precision.trainable if tensor.requires_grad else self.precision.frozen
            assign(model, name, tensor.detach().to("meta", self._dtypes[name]))

    def materialize(self, device: torch.device, swap: BlockSwap | None = None) -> nn.Module:
        """Fill the whole model on one device and return it. With `swap`, the blocks' frozen weights go to the host.

        A layer is quantized on the device as soon as it is complete, so the unquantized model never exists, either
        there or on the host.
        """
        quantize = quantizer(self.precision.quantized) if self.precision.quantized else None
        to_quantize = self.quantizable() if quantize else {}
        for name, tensor in self.values():
            layer_name, _, attribute = name.rpartition(".")
            awaits_quantizing = layer_name in to_quantize and attribute == "weight"
            assign(self.model, name, swap.place(name, tensor) if swap and not awaits_quantizing else tensor.to(device))
            if quantize and layer_name in to_quantize:
                complete = not any(parameter.is_meta for parameter in to_quantize[layer_name].parameters())
                if complete:
                    layer = quantize(to_quantize.pop(layer_name))
                    self.model.set_submodule(layer_name, layer)
                    if swap:
                        swap.adopt(f"{layer_name}.weight", layer.weight)
        move_buffers(self.model, device)
        return self.model

    def values(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yield each name of the state dict with its `value`, in order. A few tensors are read ahead, on threads."""
        bytes_since_trim = 0
        for name, tensor in prefetch_tensors(self.value, self._dtypes):
            bytes_since_trim += tensor.nbytes
            yield name, tensor
            if bytes_since_trim > _BYTES_BETWEEN_TRIMS:
                bytes_since_trim = 0
                trim_heap()

    def value(self, name: str) -> torch.Tensor:
        """Read or initialize one whole tensor of the state dict, on the host and in its final dtype."""
        if name in self._added_values:
            return self._added_values[name].to(self._dtypes[name], copy=True)
        stored_name = lora.stored_name(name)
        lora_target = lora.target_of(stored_name)
        if stored_name in self.selection.initial:
            tensor = self.selection.initial[stored_name]
        elif lora_target:
            assert self.selection.lora
            layer = self.model.get_submodule(lora_target).base_layer
            rank = self.selection.lora.rank_of(lora_target)
            tensor = lora.initial_value(stored_name, rank, layer, self._pretrained, self.seed)
        else:
            tensor = self._pretrained[stored_name]
        return tensor.to(self._dtypes[name])

    def quantizable(self) -> dict[str, nn.Linear]:
        """Return the layers that quantization applies to, by name: the frozen linear layers of the blocks.

        Those that modulate a norm are left out, because they are few and sensitive, as are those that need fp32.
        """
        layers = {}
        for block_name, block in self.blocks.items():
            for name, layer in block.named_modules(prefix=block_name):
                if not isinstance(layer, nn.Linear) or "norm" in name or stays_fp32(self.model, name):
                    continue
                if not any(parameter.requires_grad for parameter in layer.parameters()):
                    layers[name] = layer
        return layers

    def autocast_weights(self) -> list[str]:
        """Name the blocks' fp32 parameters that the forward pass reads only after autocast has rounded them to half.

        They are the weights and biases of linear layers and convolutions, so a sharded job can gather them in the
        compute dtype without changing any result. Layers with a LoRA are left out, because the LoRA's scale and DoRA's
        norm are applied before the rounding.
        """
        if self.precision.compute == torch.float32:
            return []
        names = []
        for block_name, block in self.blocks.items():
            for layer_name, layer in block.named_modules(prefix=block_name):
                has_lora = ".lora_" in layer_name or layer_name.endswith(".base_layer")
                if isinstance(layer, _AUTOCAST_LAYERS) and not has_lora and not stays_fp32(self.model, layer_name):
                    parameters = layer.named_parameters(layer_name, recurse=False)
                    names += [name for name, parameter in parameters if parameter.dtype == torch.float32]
        return names


def _cast_and_freeze(model: nn.Module, selection: Selection, precision: Precision) -> dict[str, torch.dtype]:
    """Give each meta tensor its final dtype and `requires_grad`. Return the dtypes, by name in the state dict."""
    selected = set(selection.parameters)
    selected_modules = {name.rpartition(".")[0] for name in selected}
    selected_norms = {name for name in selected_modules if "Norm" in type(model.get_submodule(name)).__name__}
    dtypes = {}
    for name, tensor in model.state_dict().items():
        stored_name = lora.stored_name(name)
        trains = stored_name in selected or lora.target_of(stored_name) is not None
        # A norm's gain and bias must share a dtype, even if only one of them trains.
        in_selected_norm = stored_name.rpartition(".")[0] in selected_norms
        wanted = precision.trainable if trains or in_selected_norm else precision.frozen
        dtypes[name] = storage_dtype(model, name, tensor, wanted)
        assign(model, name, tensor.to(dtypes[name]), trainable=trains)
    return dtypes


def find_blocks(model: nn.Module, adapter: Adapter) -> dict[str, nn.Module]:
    """Return the model's repeated blocks by name: the modules whose class is listed in `adapter.blocks`."""
    # Sharding gives a block a subclass whose name begins with FSDP.
    blocks = {
        name: module
        for name, module in model.named_modules()
        if type(module).__name__.removeprefix("FSDP") in adapter.blocks
    }
    if not blocks:
        raise UserError(f"{type(adapter).__name__}.blocks names no class in {type(model).__name__}: {adapter.blocks}.")
    return blocks


def trainable_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Return the parameters that require a gradient, under the names that they have in checkpoints and exports."""
    return {
        lora.stored_name(name): parameter for name, parameter in model.named_parameters() if parameter.requires_grad
    }


def move_buffers(model: nn.Module, device: torch.device) -> None:
    """Move the model's buffers to `device`. Unlike `model.to`, this leaves sharded or swapped parameters alone."""
    for name, buffer in model.named_buffers():
        assign(model, name, buffer.to(device))


def open_block_swapped(adapter: Adapter, name: str, dtype: torch.dtype, device: torch.device) -> nn.Module:
    """Return the adapter's denoiser `name`, frozen and in `dtype`. Its blocks stay on the host between their calls."""
    model = adapter.parts.empty(name)
    weights = adapter.parts.weights(name, model)
    dtypes = {key: storage_dtype(model, key, tensor, dtype) for key, tensor in model.state_dict().items()}
    swap = BlockSwap.attach(find_blocks(model, adapter), device)
    for key, tensor in prefetch_tensors(lambda key: weights[key].to(dtypes[key]), dtypes):
        assign(model, key, swap.place(key, tensor))
    move_buffers(model, device)
    return model


def open_on_demand(adapter: Adapter, parts: Parts, name: str, device: torch.device) -> nn.Module:
    """Return the denoiser `name` of `parts`, in fp32. Each block reads its weights when it is called, then drops them.

    `parts` may be the adapter's own, or those of an export of the same model.
    """
    model = parts.empty(name)
    weights = parts.weights(name, model)
    load_blocks_on_demand(model, find_blocks(model, adapter), weights.__getitem__, device)
    return model
