"""Reads and writes the folder in which EasyAnimate V3 was released.

The folder looks like a diffusers pipeline, but diffusers cannot load it. Its model_index.json names PixArt-α's classes
and leaves out the image encoder, whose folder also holds the config of its image processor. Upstream's code passes its
own classes and scheduler in their place, and so does this module. Exports go back to the released layout.
"""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidtune.errors import UserError
from vidtune.loading.layouts.matching import match
from vidtune.loading.original_formats import is_easyanimate_v3
from vidtune.loading.parts import Parts, Weights
from vidtune.loading.pretrained import FolderParts, HubParts
from vidtune.loading.weight_files import open_weights
from vidtune.models.easyanimate_v3.objective import BETA_END, BETA_START, TIMESTEPS
from vidtune.utils.files import read_json
from vidtune.utils.modules import CPU

# What the folder really holds.
INDEX = {
    "_class_name": "EasyAnimateV3Pipeline",
    "tokenizer": ["transformers", "T5Tokenizer"],
    "text_encoder": ["transformers", "T5EncoderModel"],
    "vae": ["vidtune", "EasyAnimateV3VAE"],
    "transformer": ["vidtune", "EasyAnimateV3Transformer"],
    "scheduler": ["diffusers", "EulerDiscreteScheduler"],
    "image_encoder": ["transformers", "CLIPVisionModelWithProjection"],
    "image_processor": ["transformers", "CLIPImageProcessor"],
}
# What its model_index.json says. Upstream's pipeline reads this file, and fails on any class that it cannot import.
_RELEASED_INDEX = {
    "_class_name": "PixArtAlphaPipeline",
    "_diffusers_version": "0.22.0.dev0",
    "scheduler": ["diffusers", "DPMSolverMultistepScheduler"],
    "text_encoder": ["transformers", "T5EncoderModel"],
    "tokenizer": ["transformers", "T5Tokenizer"],
    "transformer": ["diffusers", "Transformer2DModel"],
    "vae": ["diffusers", "AutoencoderKL"],
}
# The `_class_name` in each network's own config.json.
_RELEASED_CLASSES = {"transformer": "Transformer3DModel", "vae": "AutoencoderKL"}
_SCHEDULER = {
    "num_train_timesteps": TIMESTEPS,
    "beta_start": BETA_START,
    "beta_end": BETA_END,
    "beta_schedule": "linear",
    "steps_offset": 1,
}
_PROCESSOR_CONFIG = "preprocessor_config.json"


def corrected(parts: FolderParts) -> FolderParts:
    """Return the components of the same folder or repository as they really are if it holds V3, and else `parts`."""
    if not is_easyanimate_v3(parts.folder):
        return parts
    release_class = _HubRelease if isinstance(parts, HubParts) else _Release
    return release_class(parts.origin, INDEX, parts.folder)


class _Release(FolderParts):
    """The components of a folder in the released layout."""

    def stored_config(self, name: str) -> dict[str, Any]:
        """Read a component's config. The scheduler's is fixed, since upstream never reads the folder's."""
        return dict(_SCHEDULER) if name == "scheduler" else super().stored_config(name)

    def weight_files(self, name: str) -> list[Path]:
        """List a model's safetensors files, or else its pickled weights, which upstream's loader reads too."""
        try:
            return super().weight_files(name)
        except UserError:
            pickled = self._pickle_file(name)
            if not pickled.is_file():
                raise
            return [pickled]

    def weights(self, name: str, model: nn.Module) -> Weights:
        """Open a model's weights. A pickle is read without running any of its code."""
        if not self._is_pickled(name):
            return super().weights(name, model)
        found = match(open_weights(self._pickle_file(name)), model)
        self._require_match(name, found.missing, found.unexpected, found.mismatched)
        return found.weights

    def load_model(self, name: str, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        """Load a frozen model. A pickled one is filled from `weights`, so that transformers never unpickles it."""
        loader = Parts.load_model if self._is_pickled(name) else FolderParts.load_model
        return loader(self, name, dtype, device)

    def place(self, name: str, folder: Path) -> None:
        """Copy a component into an export. A scheduler that the folder lacks is written from its config."""
        if name == "scheduler" and not self._config_files(name):
            self.load(name).save_pretrained(folder)
        else:
            super().place(name, folder)

    def _pickle_file(self, name: str) -> Path:
        """Return the place of the model's pickled weights, whether or not it has any."""
        stem = "diffusion_pytorch_model" if name in _RELEASED_CLASSES else "pytorch_model"
        return self.folder / name / f"{stem}.bin"

    def _is_pickled(self, name: str) -> bool:
        return self.weight_files(name)[0].suffix == ".bin"

    def _load_processor(self, name: str) -> Any:
        if name != "image_processor":
            return super()._load_processor(name)
        (config,) = self._config_files(name)
        return self.part_class(name).from_pretrained(config.parent)

    def _config_files(self, name: str) -> list[Path]:
        if name != "image_processor":
            return super()._config_files(name)
        config = self.folder / "image_encoder" / _PROCESSOR_CONFIG
        if not config.is_file():
            raise UserError(f"{config} is missing. Download the model again.")
        return [config]


class _HubRelease(_Release, HubParts):
    """The components of a hub repository in the released layout."""

    def _pickle_file(self, name: str) -> Path:
        path = super()._pickle_file(name)
        if not path.is_file():
            self._download_files(name, [path.name])
        return path


def restore_layout(folder: Path) -> None:
    """Turn a pipeline in diffusers' layout, or as much of one as `folder` holds, into the released layout."""
    if (folder / "model_index.json").is_file():
        _write_json(folder / "model_index.json", _RELEASED_INDEX)
    for name, class_name in _RELEASED_CLASSES.items():
        path = folder / name / "config.json"
        if path.is_file() and (config := read_json(path)).get("_class_name") == INDEX[name][1]:
            _write_json(path, config | {"_class_name": class_name})
    processor = folder / "image_processor"
    if processor.is_dir():
        (folder / "image_encoder").mkdir(exist_ok=True)
        (processor / _PROCESSOR_CONFIG).replace(folder / "image_encoder" / _PROCESSOR_CONFIG)
        processor.rmdir()


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
