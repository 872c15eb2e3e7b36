"""LoRA files: writing them, and loading one into a pipeline that has no loader of its own."""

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
    # Without this record diffusers would apply the LoRA at scale 1, whatever its alpha.
    recorded = dataclasses.replace(settings, dropout=0.0).peft_settings() | {"base_model_name_or_path": base}
    metadata = {lora.METADATA_KEY: json.dumps({f"{prefix}.{key}": value for key, value in recorded.items()})}
    save_tensors({f"{prefix}.{name}": tensor for name, tensor in tensors.items()}, folder / lora.FILE_NAME, metadata)


def load_lora(pipeline: Any, path: str | Path) -> None:
    """Puts an exported LoRA (its folder or file) on a pipeline. For SVD and EasyAnimate, which cannot load one."""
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
