"""Parts with random weights, from a bundled description or from a folder's configs."""

import contextlib
import io
import math
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

from vidtune.loading.parts import LazyWeights, Parts, Weights
from vidtune.loading.pretrained import FolderParts
from vidtune.utils import randomness


class RandomParts(Parts):
    """Each tensor follows from its name alone, so these weights can be made again instead of stored."""

    def weights(self, name: str, model: nn.Module) -> Weights:
        # Buffers keep the values that the constructor computed.
        state = model.state_dict()
        return LazyWeights(
            state, lambda key: _initial(f"{name}.{key}", state[key].shape) if state[key].is_meta else state[key]
        )

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        return ["random", name, self.index[name], self.stored_config(name)]

    def place(self, name: str, folder: Path) -> None:
        with contextlib.redirect_stderr(io.StringIO()):  # transformers draws a progress bar.
            self.load(name).save_pretrained(folder)


class DescribedParts(RandomParts):
    def __init__(self, origin: str, description: dict[str, Any]) -> None:
        self._parts = description["parts"]
        classes = {name: part["class"] for name, part in self._parts.items()}
        index = {k: ["diffusers" if hasattr(diffusers, kind) else "transformers", kind] for k, kind in classes.items()}
        super().__init__(origin, {"_class_name": description["pipeline"], **index, **description["pipeline_config"]})

    def stored_config(self, name: str) -> dict[str, Any]:
        return self._parts[name]["config"]

    def _load_processor(self, name: str) -> Any:
        return self.part_class(name)(**self.stored_config(name), **_vocabulary(self._parts[name]["class"]))


class RandomisedFolder(RandomParts):
    def __init__(self, folder: FolderParts) -> None:
        super().__init__(f"{folder} (random weights)", folder.index)
        self._folder, self.commit = folder, folder.commit

    def stored_config(self, name: str) -> dict[str, Any]:
        return self._folder.stored_config(name)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        return super().identity(name, digest) if self.has_weights(name) else self._folder.identity(name, digest)

    def _load_processor(self, name: str) -> Any:
        return self._folder.load(name)


def _initial(name: str, shape: torch.Size) -> torch.Tensor:
    if name.endswith("bias"):
        return torch.zeros(shape)
    if len(shape) == 1 or name.endswith("gamma"):
        return torch.ones(shape)
    # A variance of 1 / fan-in keeps activations near unit scale, so that a random VAE gives usable latents.
    bound = math.sqrt(3 / math.prod(shape[1:]))
    return torch.empty(shape).uniform_(-bound, bound, generator=randomness.generator(name))


def _vocabulary(tokenizer_class: str) -> dict[str, Any]:
    """A token for each character stands in for the vocabulary that would have to be downloaded."""
    if tokenizer_class == "T5Tokenizer":
        pieces = ["▁", *sorted(set(string.printable) - set(string.whitespace))]
        return {"vocab": [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")] + [(piece, -1.0) for piece in pieces]}
    if tokenizer_class == "Qwen2Tokenizer":
        tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        return {"vocab": {token: number for number, token in enumerate(tokens)}}
    return {}
