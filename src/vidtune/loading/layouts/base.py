"""How a layout is described: for each tensor of a model, where a file stores it."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Source(NamedTuple):
    """Where a file stores one tensor of a model.

    Attributes:
        key: The stored tensor's name, without the file's prefix.
        extract: Makes the model's tensor from the stored one, for example by taking a third of a fused projection. It
            also works on meta tensors, which is how shapes are checked. None takes the tensor as it is.
        takes_rows: Whether `extract` only picks or reorders rows, and so applies to a LoRA's B matrix as well.
    """

    key: str
    extract: Callable[[torch.Tensor], torch.Tensor] | None = None
    takes_rows: bool = False


@dataclass(frozen=True)
class Layout:
    """One way to name and arrange the tensors of a model class.

    Attributes:
        name: What users call it, as in "the file is in {name}".
        source: Takes the model, on the meta device, and a name in its state dict.
        is_unneeded: Takes the model and a stored name that none of its tensors comes from. It says whether files in
            this layout are known to hold that tensor although the model does without it.
    """

    name: str
    source: Callable[[Any, str], Source]
    is_unneeded: Callable[[Any, str], bool] = lambda model, key: False


def rename(name: str, substitutions: Mapping[str, str]) -> str:
    """Apply each regular expression and its replacement to `name`, in order."""
    for pattern, replacement in substitutions.items():
        name = re.sub(pattern, replacement, name)
    return name


def third_of_qkv(projection: str) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return the function that takes the rows of "q", "k" or "v" from the weight or bias of a fused projection."""
    return lambda fused: fused.unflatten(0, (3, -1))["qkv".index(projection)]
