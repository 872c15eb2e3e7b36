"""Writes LoRA files for diffusers and ComfyUI, and loads LoRAs into pipelines that have no loader of their own."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidtune.denoiser import lora
from vidtune.denoiser.existing_lora import as_peft, why_not_peft, without_zero_differences
from vidtune.errors import UserError
from vidtune.export.local_paths import public_name_of
from vidtune.loading.expert_files import has_experts, named_expert
from vidtune.loading.loras import LoraFile, open_loras
from vidtune.loading.loras.keys import TEXT_ENCODER
from vidtune.loading.loras.peft_config import METADATA_KEY
from vidtune.models.adapter import Adapter, stock_denoiser_name
from vidtune.utils.modules import assign
from vidtune.utils.tensor_files import save_tensors

COMFYUI_LORA = "comfyui_lora.safetensors"


def write_lora(
    path: Path, settings: lora.Lora, tensors: Mapping[str, torch.Tensor], adapter: Adapter, metadata: Mapping[str, str]
) -> None:
    """Write a LoRA file in diffusers' format, with `metadata` in its header."""
    # peft warns of any layer that the loader adds and the settings do not list, and needs to be told its rank.
    added = adapter.lora_loader_additions(settings.targets)
    ranks = settings.ranks | {name: settings.ranks[like] for name, like in added.items() if like in settings.ranks}
    settings = dataclasses.replace(settings, targets=[*settings.targets, *added], ranks=ranks, dropout=0.0)
    # Without these settings in the file's metadata, diffusers would apply the LoRA at scale 1, whatever its alpha.
    recorded = settings.peft_settings() | {"base_model_name_or_path": public_name_of(adapter.parts.origin)}
    prefix = adapter.lora_prefix
    metadata = {**metadata, METADATA_KEY: json.dumps({f"{prefix}.{key}": value for key, value in recorded.items()})}
    save_tensors({f"{prefix}.{name}": tensor for name, tensor in tensors.items()}, path, metadata)


def write_comfyui_lora(
    path: Path, tensors: Mapping[str, torch.Tensor], adapter: Adapter, metadata: Mapping[str, str]
) -> None:
    """Write a LoRA file with the family's original names in place of diffusers', and with `metadata` in its header.

    The scale must be folded into the tensors. Not every loader reads an alpha key, but all of them apply a scale of 1
    if there is none.
    """
    renamed = adapter.original_lora(dict(tensors))
    assert renamed is not None
    save_tensors(renamed, path, dict(metadata))


def load_lora(pipeline: Any, path: str | Path) -> None:
    """Add an exported LoRA to a diffusers pipeline's denoiser, in place.

    Use this for pipelines that have no `load_lora_weights`, such as SVD's and EasyAnimate's. The LoRA's tensors are
    frozen and in fp32, and each goes to the device of the layer that it adapts. With Wan 2.2, a file goes to
    the expert that it records or is named after, and the folder of a run that trained both loads both.

    Args:
        pipeline: The pipeline of the model that the LoRA was trained on.
        path: The export's folder, or the safetensors file in it.

    Raises:
        UserError: The pipeline already has a LoRA, the file cannot be read, or it does not fit the model.
    """
    # A pipeline lists the second expert even if it has none.
    present = [name for name, part in pipeline.components.items() if part is not None]
    named = named_expert(Path(path)) if has_experts(present) else None
    files = open_loras(Path(path), present, [named or stock_denoiser_name(pipeline.components)])
    if TEXT_ENCODER in files:
        raise UserError(f"{path} is also for {TEXT_ENCODER}, and this loads only a LoRA of the denoiser.")
    # Every file is read before any is loaded, so that a refusal leaves the pipeline as it was.
    loras = {name: _read_for(getattr(pipeline, name), name, file) for name, file in files.items()}
    for denoiser, (settings, tensors) in loras.items():
        model = getattr(pipeline, denoiser)
        lora.inject(model, settings)
        for name in lora.adapter_parameters(model):
            stored = lora.stored_name(name)
            device = model.get_submodule(str(lora.target_of(stored))).base_layer.weight.device
            assign(model, name, tensors[stored].to(device, torch.float32), trainable=False)


def _read_for(model: nn.Module, denoiser: str, file: LoraFile) -> tuple[lora.Lora, dict[str, torch.Tensor]]:
    """Return the file's settings and tensors for `model`, which is the pipeline's component `denoiser`."""
    if lora.adapter_parameters(model):
        raise UserError(f"This pipeline's {denoiser} already has a LoRA. Load a fresh pipeline first.")
    updates = without_zero_differences(file.updates(denoiser, model))
    if reason := why_not_peft(updates, model):
        raise UserError(f"{file.path} {reason}, so it cannot be loaded as a LoRA.")
    settings, lazy = as_peft(updates, model.state_dict)
    return settings, dict(lazy)  # They are read now, since peft's layers give the model's weights other names.
