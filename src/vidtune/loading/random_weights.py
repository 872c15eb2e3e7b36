"""Components with random weights, for `model.weights=random` and `model.weights=miniature`.

Their classes and configs come from a description that ships with vidtune, or from a pretrained model's folder.
"""

import contextlib
import io
import math
import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
from tokenizers import Tokenizer
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel
from torch import nn

from vidtune.loading.parts import OWN_CLASSES, LazyWeights, Parts, Weights
from vidtune.loading.pretrained import FolderParts
from vidtune.utils import randomness


class RandomParts(Parts):
    """Components with random weights. Each tensor is seeded by its name, so it can be made again instead of stored."""

    is_random = True

    def weights(self, name: str, model: nn.Module) -> Weights:
        """Return random fp32 parameters, and the buffers that the model's constructor computed."""
        state = model.state_dict()

        def make(key: str) -> torch.Tensor:
            if state[key].is_meta:
                return _random_parameter(f"{name}.{key}", state[key].shape)
            return state[key]

        return LazyWeights(state, make)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Identify a component by its name, class and config, which determine its weights."""
        return ["random", name, self.index[name], self.stored_config(name)]

    def place(self, name: str, folder: Path) -> None:
        """Make the component and save it, since there are no files to copy."""
        with contextlib.redirect_stderr(io.StringIO()):  # transformers draws a progress bar.
            self.load(name).save_pretrained(folder)


class DescribedParts(RandomParts):
    """Random components from a description in the format that `bundled` returns. They need no files or downloads."""

    def __init__(self, origin: str, description: dict[str, Any]) -> None:
        self._parts = description["parts"]
        index = {"_class_name": description["pipeline"]}
        for name, part in self._parts.items():
            library = "diffusers" if hasattr(diffusers, part["class"]) else "transformers"
            index[name] = ["vidtune" if part["class"] in OWN_CLASSES else library, part["class"]]
        super().__init__(origin, index | description["pipeline_config"])

    def stored_config(self, name: str) -> dict[str, Any]:
        """Return the config that the description gives."""
        return self._parts[name]["config"]

    def _load_processor(self, name: str) -> Any:
        return self.part_class(name)(**self.stored_config(name), **_vocabulary_arguments(self._parts[name]["class"]))


class RandomisedFolder(RandomParts):
    """A pretrained pipeline's configs, tokenizers and image processors, with random weights in place of its own."""

    def __init__(self, folder: FolderParts) -> None:
        super().__init__(f"{folder} (random weights)", folder.index)
        self._folder = folder
        self.commit = folder.commit

    def stored_config(self, name: str) -> dict[str, Any]:
        """Read the config from the pretrained pipeline."""
        return self._folder.stored_config(name)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Identify a model as random, and any other component as the pretrained pipeline's."""
        if self.has_weights(name):
            return super().identity(name, digest)
        return self._folder.identity(name, digest)

    def _load_processor(self, name: str) -> Any:
        return self._folder.load(name)


def _random_parameter(name: str, shape: torch.Size) -> torch.Tensor:
    """Return zeros for a bias, ones for a norm's gain, and otherwise uniform values that are seeded by `name`."""
    if name.endswith("bias"):
        return torch.zeros(shape)
    if len(shape) == 1 or name.endswith("gamma"):
        return torch.ones(shape)
    # A variance of 1 / fan-in keeps activations near unit scale, so that a random VAE gives usable latents.
    bound = math.sqrt(3 / math.prod(shape[1:]))
    return torch.empty(shape).uniform_(-bound, bound, generator=randomness.generator(name))


def _vocabulary_arguments(tokenizer_class: str) -> dict[str, Any]:
    """Return the arguments that give a tokenizer one token for each character, so that nothing is downloaded."""
    if tokenizer_class == "T5Tokenizer":
        special = [(token, 0.0) for token in ("<pad>", "</s>", "<unk>")]
        characters = ["▁", *sorted(set(string.printable) - set(string.whitespace))]
        return {"vocab": special + [(character, -1.0) for character in characters]}
    if tokenizer_class == "Qwen2Tokenizer":
        tokens = [*sorted(ByteLevel.alphabet()), "<|endoftext|>", "<|im_start|>", "<|im_end|>"]
        return {"vocab": _numbered(tokens)}
    if tokenizer_class == "CLIPTokenizer":
        # CLIP pools at the token with the highest number, which must be the last of the text.
        characters = [byte + ending for ending in ("", "</w>") for byte in sorted(ByteLevel.alphabet())]
        return {"vocab": _numbered([*characters, "<|startoftext|>", "<|endoftext|>"])}
    if tokenizer_class == "PreTrainedTokenizerFast":
        # A description can list the phrases of a long prompt template as special tokens, to leave room for a caption.
        tokenizer = Tokenizer(BPE(_numbered(sorted(ByteLevel.alphabet())), []))
        tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False)
        return {"tokenizer_object": tokenizer}
    return {}


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}
