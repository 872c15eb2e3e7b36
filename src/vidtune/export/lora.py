"""Writes LoRA files in diffusers' format, and loads them into pipelines that have no LoRA loader of their own."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from vidtune.denoiser import lora
from vidtune.errors import UserError
from vidtune.models.adapter import stock_denoiser_name
from vidtune.utils.modules import assign
from vidtune.utils.tensor_files import save_tensors


def write_lora(folder: Path, settings: lora.Lora, tensors: Mapping[str, torch.Tensor], prefix: str, base: str) -> None:
    """Write a LoRA file into `folder`. `prefix` is `Adapter.lora_prefix`, and `base` names the base model."""
    # Without these settings in the file's metadata, diffusers would apply the LoRA at scale 1, whatever its alpha.
    recorded = dataclasses.replace(settings, dropout=0.0).peft_settings() | {"base_model_name_or_path": base}
    metadata = {lora.METADATA_KEY: json.dumps({f"{prefix}.{key}": value for key, value in recorded.items()})}
    save_tensors({f"{prefix}.{name}": tensor for name, tensor in tensors.items()}, folder / lora.FILE_NAME, metadata)


def load_lora(pipeline: Any, path: str | Path) -> None:
    """Add an exported LoRA to a diffusers pipeline's denoiser, in place.

    Use this for pipelines that have no `load_lora_weights`, such as SVD's and EasyAnimate's. The LoRA's tensors are
    frozen and in fp32, and each goes to the device of the layer that it adapts.

    Args:
        pipeline: The pipeline of the model that the LoRA was trained on.
        path: The export's folder, or the safetensors file in it.

    Raises:
        UserError: The pipeline already has a LoRA, the file cannot be read, or it does not fit the model.
    """
    model = getattr(pipeline, stock_denoiser_name(pipeline.components))
    if lora.adapter_parameters(model):
        raise UserError("This pipeline already has a LoRA. Load a fresh pipeline first.")
    settings, tensors = lora.read_lora(Path(path))
    lora.require_fit(str(path), settings, tensors, model)
    lora.inject(model, settings)
    for name in lora.adapter_parameters(model):
        stored = lora.stored_name(name)
        device = model.get_submodule(str(lora.target_of(stored))).base_layer.weight.device
        assign(model, name, tensors[stored].to(device, torch.float32), trainable=False)
