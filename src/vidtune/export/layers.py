"""Exports the layers that an adapter or a loss has added. No stock pipeline takes them, so they get their own files."""

from pathlib import Path

import torch
from torch import nn

from vidtune.denoiser.added_layers import ADAPTER, LOSS, add_adapter_layers, tensors_of
from vidtune.export.formats import ExportFormat
from vidtune.loading.expert_files import file_for_expert
from vidtune.utils.tensor_files import StoredTensors, save_tensors

# They are in a subfolder, since loaders take the only safetensors file in a folder for its LoRA.
_FILES = {ADAPTER: "layers/adapter.safetensors", LOSS: "layers/loss.safetensors"}


def write_layers(folder: Path, export: ExportFormat) -> None:
    """Write the state dicts of the adapter's layers and of the loss into an export, if the run trained any."""
    for owner in _FILES:
        for share in _shares_with(owner, export):
            path = folder / _file(owner, share)
            path.parent.mkdir(exist_ok=True)
            save_tensors(tensors_of(owner, share.trained.added or {}), path, share.metadata)


def load_adapter_layers(model: nn.Module, share: ExportFormat, folder: Path, device: torch.device) -> None:
    """Add the adapter's layers to a denoiser that was loaded from the export in `folder`, if that has any."""
    path = folder / _file(ADAPTER, share)
    if path.exists() and (layers := add_adapter_layers(model, share.adapter)) is not None:
        layers.load_state_dict(dict(StoredTensors.open([path])))
        layers.to(device)


def describe_layers(export: ExportFormat) -> list[str]:
    """Return sentences about the files of added layers, for the console and the model card."""
    sentences = [
        f"The model also needs the layers in `{_file(ADAPTER, share)}`, which neither the stock pipeline nor ComfyUI "
        f"loads. Add them to the denoiser as `{type(share.adapter).__name__}.add_layers` does, and load that file into "
        "them. `vidtune sample` does so itself."
        for share in _shares_with(ADAPTER, export)
    ]
    for share in _shares_with(LOSS, export):
        sentences.append(f"`{_file(LOSS, share)}` holds the layers of the training loss. Inference does not need them.")
    return sentences


def _shares_with(owner: str, export: ExportFormat) -> list[ExportFormat]:
    return [share for share in export.per_denoiser() if tensors_of(owner, share.trained.added or {})]


def _file(owner: str, share: ExportFormat) -> str:
    return file_for_expert(_FILES[owner], share.expert)
