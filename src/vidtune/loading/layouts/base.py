"""How a layout is described: for each tensor of a model, where a file stores it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import nn


class Source(NamedTuple):
    """Where a file stores one tensor of a model.

    Attributes:
        key: The stored tensor's name, without the file's prefix.
        extract: Makes the model's tensor from the stored one, for example by taking a third of a fused projection. It
            also works on meta tensors, which is how shapes are checked. None takes the tensor as it is.
    """

    key: str
    extract: Callable[[torch.Tensor], torch.Tensor] | None = None


@dataclass(frozen=True)
class Layout:
    """One way to name and arrange the tensors of a model class.

    Attributes:
        name: What users call it, as in "the file is in {name}".
        source: Takes the model, on the meta device, and a name in its state dict.
    """

    name: str
    source: Callable[[nn.Module, str], Source]


def rename(name: str, substitutions: Mapping[str, str]) -> str:
    """Apply each regular expression and its replacement to `name`, in order."""
    for pattern, replacement in substitutions.items():
        name = re.sub(pattern, replacement, name)
    return name
