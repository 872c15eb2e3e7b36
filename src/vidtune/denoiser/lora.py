"""A LoRA layer as one operator.

peft casts the input to fp32 and back, and makes three more tensors of the output's size. Here the low-rank product
is added in place, in both directions, and checkpointing sees one result to keep.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.lora import Linear
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from vidtune.errors import UserError
from vidtune.types import Tensors
from vidtune.utils import randomness
from vidtune.utils.modules import replace_forward

FILE_NAME = "pytorch_lora_weights.safetensors"
METADATA_KEY = "lora_adapter_metadata"

# The end of each tensor's name in a live model, and in a file.
_SUFFIXES = {
    ".lora_A.default.weight": ".lora_A.weight",
    ".lora_B.default.weight": ".lora_B.weight",
    ".lora_magnitude_vector.default.weight": ".lora_magnitude_vector",
}


@dataclass(frozen=True)
class Lora:
    targets: list[str]
    rank: int
    alpha: float
    dropout: float = 0.0
    dora: bool = False
    rslora: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rslora else self.rank)

    def peft_settings(self) -> dict[str, Any]:
        return {
            "target_modules": self.targets,
            "r": self.rank,
            "lora_alpha": self.alpha,
            "lora_dropout": self.dropout,
            "use_dora": self.dora,
            "use_rslora": self.rslora,
        }


def inject(model: nn.Module, lora: Lora) -> None:
    """Adds the adapters on the meta device, for the caller to fill."""
    peft.inject_adapter_in_model(peft.LoraConfig(**lora.peft_settings()), model, low_cpu_mem_usage=True)


def starting_value(name: str, rank: int, layer: nn.Linear, base: Mapping[str, torch.Tensor], seed: int) -> torch.Tensor:
    """As peft starts an adapter, which leaves the output unchanged, but keyed, so that all devices start alike."""
    if name.endswith(".lora_A.weight"):
        bound = 1 / math.sqrt(layer.in_features)
        return torch.empty(rank, layer.in_features).uniform_(-bound, bound, generator=randomness.generator(seed, name))
    if name.endswith(".lora_B.weight"):
        return torch.zeros(layer.out_features, rank)
    return base[f"{target_of(name)}.weight"].float().norm(dim=1)


def adapter_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in model.named_parameters() if name.endswith(tuple(_SUFFIXES))}


def stored_name(live_name: str) -> str:
    """A parameter's name in checkpoints and exports, where peft's wrappers leave no trace."""
    for live, stored in _SUFFIXES.items():
        if live_name.endswith(live):
            return live_name.removesuffix(live) + stored
    return live_name.replace(".base_layer.", ".")


def target_of(name: str) -> str | None:
    """The adapted module that a stored tensor belongs to, or None if the tensor is no part of a LoRA."""
    return next((name.removesuffix(suffix) for suffix in _SUFFIXES.values() if name.endswith(suffix)), None)


def read_lora(path: Path, pipeline: Any = None) -> tuple[Lora, Tensors]:
    """A LoRA file or its folder. A stock `pipeline` class converts the foreign formats that it knows."""
    path = path / FILE_NAME if path.is_dir() else path
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.offset_keys()}
            recorded = json.loads((file.metadata() or {}).get(METADATA_KEY, "{}"))
        if hasattr(pipeline, "lora_state_dict"):
            tensors = pipeline.lora_state_dict(tensors)
    except (SafetensorError, OSError, ValueError, KeyError) as error:
        raise UserError(f"{path} cannot be read as a LoRA in safetensors format: {str(error)[:200]}") from error
    tensors = {_without_prefix(key): tensor for key, tensor in tensors.items()}
    return _describe(path, tensors, {_without_prefix(key): value for key, value in recorded.items()}), tensors


def require_fit(source: str, lora: Lora, tensors: Tensors, model: nn.Module) -> None:
    shapes = {name: layer.weight.shape for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    for name in lora.targets:
        down, up = (tensors.get(f"{name}.lora_{half}.weight") for half in "AB")
        if down is None or up is None or (len(up), down.shape[1]) != shapes.get(name):
            raise UserError(f"{source} does not fit this model at {name}. Use the model that it was trained on.")


def _without_prefix(key: str) -> str:
    return key.removeprefix("transformer.").removeprefix("unet.")


def _describe(path: Path, tensors: Tensors, recorded: dict[str, Any]) -> Lora:
    if strangers := [key for key in tensors if target_of(key) is None]:
        raise UserError(f"{path} holds {strangers[0]}, which is not a LoRA tensor in diffusers' format.")
    ranks = {len(tensor) for key, tensor in tensors.items() if key.endswith(".lora_A.weight")}
    if len(ranks) != 1 or recorded.get("alpha_pattern"):
        raise UserError(f"{path} must have one rank and one alpha for all its layers; it has ranks {sorted(ranks)}.")
    rank = ranks.pop()
    return Lora(
        targets=list(dict.fromkeys(str(target_of(key)) for key in tensors)),
        rank=rank,
        # With no record of alpha, diffusers applies a LoRA at scale 1.
        alpha=recorded.get("lora_alpha", rank),
        dora=any(key.endswith(".lora_magnitude_vector") for key in tensors),
        rslora=recorded.get("use_rslora", False),
    )


@torch.library.custom_op("vidtune::adapted_linear", mutates_args=())
def adapted_linear(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    """x·Wᵀ + b + x·Aᵀ·Bᵀ for rows `x`, and x·Aᵀ."""
    narrow = x @ down.T
    return nn.functional.linear(x, weight, bias).addmm_(narrow, up.T), narrow


@adapted_linear.register_fake
def _shapes(x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape[0], weight.shape[0]), x.new_empty(x.shape[0], down.shape[0])


def _remember(ctx: Any, inputs: Any, output: Any) -> None:
    x, weight, _, down, up = inputs
    ctx.save_for_backward(x, weight, down, up, output[1])


def _backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor | None, ...]:
    x, weight, down, up, narrow = ctx.saved_tensors
    if ctx.needs_input_grad[0]:
        to_x, to_narrow = adapted_linear(gradient, weight.T, None, up.T, down.T)
    else:
        to_x, to_narrow = None, gradient @ up
    return to_x, None, None, to_narrow.T @ x, gradient.T @ narrow


adapted_linear.register_autograd(_backward, setup_context=_remember)


def fuse_lora(model: nn.Module, direct: bool) -> None:
    """`direct` says that a layer's weights can be read without calling it: none is packed, or gathered by a hook."""
    layers: list[Any] = list(model.modules())
    for layer in layers:
        if hasattr(layer, "cast_input_dtype_enabled"):
            # Autocast would undo the cast at once.
            layer.cast_input_dtype_enabled = False
        if direct and type(layer) is Linear and _is_plain(layer):
            replace_forward(layer, _forward)


def _is_plain(layer: Any) -> bool:
    frozen = not any(value.requires_grad for value in layer.base_layer.parameters())
    return frozen and not layer.lora_variant and isinstance(layer.lora_dropout["default"], nn.Identity)


def _forward(layer: Any, x: Tensor) -> Tensor:
    base, device = layer.base_layer, x.device.type
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else base.weight.dtype
    down, up = layer.lora_A["default"].weight, layer.lora_B["default"].weight * layer.scaling["default"]
    bias = None if base.bias is None else base.bias.to(dtype)
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    return adapted_linear(rows, base.weight.to(dtype), bias, down.to(dtype), up.to(dtype))[0].unflatten(0, x.shape[:-1])
