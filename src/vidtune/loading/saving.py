"""Writes one model in the form that `from_pretrained` of diffusers or transformers loads, without loading it."""

from pathlib import Path
from typing import Any

import transformers
from torch import nn

from vidtune.loading.parts import Weights, weights_stem
from vidtune.utils.tensor_files import write_shards


def save_model(model: Any, weights: Weights, folder: Path) -> None:
    """Create `folder`, and write the config of `model`, which is on the meta device, and its `weights` there."""
    if isinstance(model, transformers.PreTrainedModel):
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
    else:
        model.save_config(folder)
    write_shards(folder, weights_stem(type(model)), ((name, weights[name]) for name in _untied_names(model)))


def _untied_names(model: nn.Module) -> list[str]:
    """List the names of the state dict, with only the first of those that share a tensor, as T5's embeddings do."""
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), name)
    return list(first_names.values())
