"""Writes one model in the form that `from_pretrained` of diffusers or transformers loads, without loading it."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from vidtune.loading.parts import LazyWeights, Weights
from vidtune.utils.modules import storage_dtype
from vidtune.utils.tensor_files import write_shards


def save_model(model: Any, weights: Weights, folder: Path) -> None:
    """Create `folder`, and write the config of `model`, which is on the meta device, and its `weights` there."""
    if isinstance(model, transformers.PreTrainedModel):
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        stem = "model"
    else:
        model.save_config(folder)
        stem = "diffusion_pytorch_model"
    write_shards(folder, stem, ((name, weights[name]) for name in _untied_names(model)))


def cast_weights(model: nn.Module, weights: Weights, dtype: torch.dtype) -> Weights:
    """Return `weights` in `dtype`, except for those that are not floats or that the model's class keeps in fp32."""

    def read_and_cast(name: str) -> torch.Tensor:
        tensor = weights[name]
        return tensor.to(storage_dtype(model, name, tensor, dtype))

    return LazyWeights(weights, read_and_cast)


def _untied_names(model: nn.Module) -> list[str]:
    """List the names of the state dict, with only the first of those that share a tensor, as T5's embeddings do."""
    first_names: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), name)
    return list(first_names.values())
