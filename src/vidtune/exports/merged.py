"""The base model's tensors with the training applied, and the pipeline folder around them."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path

import diffusers
import torch

from vidtune.models.adapter import Adapter
from vidtune.selection.lora import Lora
from vidtune.selection.resolve import Selection
from vidtune.shards import write_shards


def merged_weights(adapter: Adapter, trained: Selection) -> Iterator[tuple[str, torch.Tensor]]:
    """Changed tensors are fp32, since half precision would round small changes away. The rest are as stored."""
    adapted = {f"{target}.weight" for target in trained.lora.targets} if trained.lora else set()
    for name, tensor in adapter.parts.weights(adapter.denoiser, adapter.parts.empty(adapter.denoiser)).items():
        if name in trained.initial:
            tensor = trained.initial[name]
        if trained.lora and name in adapted:
            tensor = _merge(tensor.float(), name.removesuffix(".weight"), trained.lora, trained.initial)
        yield name, tensor


def _merge(weight: torch.Tensor, layer: str, lora: Lora, tensors: Mapping[str, torch.Tensor]) -> torch.Tensor:
    down, up = (tensors[f"{layer}.lora_{half}.weight"].float() for half in "AB")
    weight = torch.addmm(weight, up, down, alpha=lora.scale)
    if lora.dora:
        # DoRA keeps each row's direction and gives it a learned length (Liu et al. 2024, equation 5).
        weight *= (tensors[f"{layer}.lora_magnitude_vector"] / weight.norm(dim=1))[:, None]
    return weight


def write_pipeline(folder: Path, adapter: Adapter, trained: Selection) -> None:
    parts = adapter.parts
    for name in parts.names:
        if name != adapter.denoiser:
            parts.place(name, folder / name)
    parts.empty(adapter.denoiser).save_config(folder / adapter.denoiser)
    write_shards(folder / adapter.denoiser, "diffusion_pytorch_model", merged_weights(adapter, trained))
    index = {
        **parts.index,
        "_class_name": adapter.pipeline_class().__name__,
        "_diffusers_version": diffusers.__version__,
    }
    (folder / "model_index.json").write_text(json.dumps(index, indent=2))
