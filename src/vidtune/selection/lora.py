"""LoRA adapters through peft: their settings, their injection and their files."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError, safe_open
from torch import nn

from vidtune import randomness
from vidtune.errors import UserError
from vidtune.samples import Tensors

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
