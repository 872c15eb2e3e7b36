"""Exports the layers that an adapter or a loss has added. No stock pipeline takes them, so they get their own files."""

from pathlib import Path

import torch
from torch import nn

from vidtune.denoiser.added_layers import ADAPTER, LOSS, add_adapter_layers, tensors_of
from vidtune.denoiser.selection import Selection
from vidtune.models.adapter import Adapter
from vidtune.utils.tensor_files import StoredTensors, save_tensors

# They are in a subfolder, since loaders take the only safetensors file in a folder for its LoRA.
_FILES = {ADAPTER: "layers/adapter.safetensors", LOSS: "layers/loss.safetensors"}


def write_layers(folder: Path, trained: Selection, metadata: dict[str, str]) -> None:
    """Write the state dicts of the adapter's layers and of the loss into an export, if the run trained any."""
    for owner, file in _FILES.items():
        if tensors := tensors_of(owner, trained.added or {}):
            (folder / file).parent.mkdir(exist_ok=True)
            save_tensors(tensors, folder / file, metadata)


def load_adapter_layers(model: nn.Module, adapter: Adapter, folder: Path, device: torch.device) -> None:
    """Add the adapter's layers to a denoiser that was loaded from the export in `folder`, if that has any."""
    path = folder / _FILES[ADAPTER]
    if path.exists() and (layers := add_adapter_layers(model, adapter)) is not None:
        layers.load_state_dict(dict(StoredTensors.open([path])))
        layers.to(device)


def describe_layers(adapter: Adapter, trained: Selection) -> list[str]:
    """Return sentences about the files of added layers, for the console and the model card."""
    sentences = []
    if tensors_of(ADAPTER, trained.added or {}):
        sentences.append(
            f"The model also needs the layers in `{_FILES[ADAPTER]}`, which neither the stock pipeline nor ComfyUI "
            f"loads. Add them to the denoiser as `{type(adapter).__name__}.add_layers` does, and load that file into "
            "them. `vidtune sample` does so itself."
        )
    if tensors_of(LOSS, trained.added or {}):
        sentences.append(f"`{_FILES[LOSS]}` holds the layers of the training loss. Inference does not need them.")
    return sentences
