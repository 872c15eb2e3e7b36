"""Replaces models of a pipeline with weights from the user's own files, which are read in place and never copied."""

import inspect
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vidtune.errors import UserError
from vidtune.loading.layouts.identify import describe
from vidtune.loading.layouts.matching import Match, is_ema, match
from vidtune.loading.layouts.wan import EXPERTS, is_vace_branch
from vidtune.loading.parts import LazyWeights, Parts, Weights, cast_weights, describe_misfit
from vidtune.loading.saving import save_model
from vidtune.loading.tokenizer_files import EMBEDDED_VOCABULARY
from vidtune.loading.view import PartsView
from vidtune.loading.weight_files import WeightFile
from vidtune.utils.files import read_json
from vidtune.utils.modules import CPU


def match_component(file: WeightFile, model: nn.Module, name: str) -> Match:
    """Look for the component `name` in a file. If the file holds that model twice, a prefix with its name wins."""
    found = match(file, model)
    for prefix in found.other_prefixes:
        if _is_named(prefix, name) and not _is_named(found.prefix, name):
            return match(file, model, prefix)
    return found


def folder_name(file: WeightFile) -> str:
    """Return the name of the folder that holds the weights, which in a release says which expert they are."""
    return (file.path if file.path.is_dir() else file.path.parent).name


def is_usable(file: WeightFile, found: Match) -> bool:
    """Return whether a file holds a model. A trainer's checkpoint or VACE's branch may lack the frozen weights."""
    return found.fits or (found.is_subset and (file.partial or is_vace_branch(found.weights, found.missing)))


class ComponentFiles(PartsView):
    """The components of `base`, in which the models named in `files` have their weights from those files.

    Every config stays the base's, since most files have none. The constructor reads no tensor.

    Attributes:
        incomplete: The names of the models that still take any of their weights from the base.

    Raises:
        UserError: A file does not have the names and shapes of its model.
    """

    def __init__(self, base: Parts, files: Mapping[str, WeightFile]) -> None:
        super().__init__(base)
        self._files = files
        self._matches = {name: self._checked_match(name) for name in files}
        self.incomplete = [
            name for name in self.names if self.has_weights(name) and (name not in files or self._matches[name].missing)
        ]
        self.is_random = base.is_random and bool(self.incomplete)
        self.is_stock = False
        for name in files:
            self.notes += self._notes_on_component(name)
        for file in {file.path: file for file in files.values()}.values():
            self.notes += [*file.notes, *self._notes_on_unused_tensors(file)]

    def weights(self, name: str, model: nn.Module) -> Weights:
        """Open a model's weights under its own names. Any that a trainer left out come from the base."""
        if name not in self._files:
            return super().weights(name, model)
        found = self._matches[name]
        if not found.missing:
            return found.weights
        frozen, missing = self.base.weights(name, model), set(found.missing)
        return LazyWeights(frozen, lambda key: frozen[key] if key in missing else found.weights[key])

    def load_model(self, name: str, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        """Load a replaced model one tensor at a time, and any other as the base does."""
        loader = Parts.load_model if name in self._files else PartsView.load_model
        return loader(self, name, dtype, device)

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Identify a replaced model by its config and its files' contents, so that moving them does not change it."""
        if name not in self._files:
            return super().identity(name, digest)
        # A config also records where and by which version it was saved.
        config = {key: value for key, value in self.stored_config(name).items() if not key.startswith("_")}
        identity = [name, config, [digest(path) for path in self._files[name].files]]
        return [*identity, super().identity(name, digest)] if name in self.incomplete else identity

    def place(self, name: str, folder: Path) -> None:
        """Write a replaced model in diffusers' format. One that was quantized gets the dtype that it runs in."""
        if name not in self._files:
            super().place(name, folder)
            return
        model = self.empty(name)
        weights = self.weights(name, model)
        if self._files[name].quantization:
            weights = cast_weights(model, weights, self.dtype_at(self.size(name)))
        save_model(model, weights, folder)

    def placed_bytes(self, name: str) -> int:
        """Return the size of a replaced model in half precision, which is the least that `place` writes."""
        return 2 * self.size(name) if name in self._files else super().placed_bytes(name)

    def require_weights_of(self, name: str) -> None:
        """Make sure that the base's weights are on this machine, unless the files replace all of them."""
        if name in self.incomplete:
            super().require_weights_of(name)

    def _checked_match(self, name: str) -> Match:
        file = self._files[name]
        found = match_component(file, self.empty(name), name)
        if not is_usable(file, found):
            faults = describe_misfit(found.missing, found.unexpected, found.mismatched)
            evidence = f"Its tensors do not fit: {faults}" if found.weights else "It has none of its tensors"
            raise UserError(f"{file.path} is not the {name} of {self.base}. {evidence}.\n{self._advice(file, name)}")
        rivals = [prefix for prefix in found.other_prefixes if not is_ema(prefix)]
        if rivals and not _is_named(found.prefix, name):
            raise UserError(
                f"{file.path} holds several models like the {name}, under the prefixes "
                f"{', '.join(map(repr, [found.prefix, *rivals]))}.\nTake one out with `vidtune convert` and --prefix."
            )
        return found

    def _advice(self, file: WeightFile, name: str) -> str:
        """Say what to do about a file that is not the component `name`. It may be another one of this pipeline."""
        for other in self.names:
            if other != name and self.has_weights(other) and match(file, self.empty(other)).fits:
                return f"It holds the {other}. Give the {name}'s own file as model.components.{name}."
        return describe(file) or "Give a complete file of that model, or choose its preset with model=."

    def _notes_on_component(self, name: str) -> list[str]:
        file, found = self._files[name], self._matches[name]
        notes = [f"The {name} is read from {file.path}, in {found.layout.name}."]
        if file.quantization:
            notes.append(
                f"Warning: the {name} is stored in {file.quantization}, which is lossy. It is dequantized as it is "
                "read, but that does not bring back the precision of the released weights."
            )
        if found.missing:
            notes.append(
                f"The checkpoint lacks {len(found.missing)} of its tensors (such as {found.missing[0]}), as it does if "
                f"they were frozen. They come from {self.base}."
            )
        if found.other_prefixes:
            copies = ", ".join(map(repr, found.other_prefixes))
            notes.append(f"Its prefix is {found.prefix!r}. `vidtune convert` with --prefix takes out {copies} instead.")
        # Wan 2.2's two experts have the same keys and shapes, so only a file's name can tell them apart.
        for expert, component in EXPERTS.items():
            is_named_so = expert in file.path.name.lower() or folder_name(file) == f"{expert}_model"
            if name in EXPERTS.values() and name != component and is_named_so:
                notes.append(f"Warning: by its name, that is the {expert} expert, which is Wan 2.2's {component}.")
        if differing := self._differing_config_keys(name):
            notes.append(
                f"Warning: the config.json there differs in {', '.join(differing)} from the config of {self.base}, "
                "which is the one that is used."
            )
        return notes

    def _notes_on_unused_tensors(self, file: WeightFile) -> list[str]:
        matches = [self._matches[name] for name, other in self._files.items() if other.path == file.path]
        unused = set(file).difference([EMBEDDED_VOCABULARY], *(found.used.values() for found in matches))
        if not unused:
            return []
        groups = sorted({".".join(key.split(".")[:2]) for key in unused})
        listing = ", ".join(groups[:5]) + (", …" if len(groups) > 5 else "")
        return [f"{len(unused)} tensors in {file.path.name} are not needed, and are left out: {listing}."]

    def _differing_config_keys(self, name: str) -> list[str]:
        """List the arguments of the model's class to which a config in the user's folder gives other values."""
        path = self._files[name].path / "config.json"
        if not path.is_file():
            return []
        own, used = read_json(path), self.config(name)
        arguments = inspect.signature(self.part_class(name).__init__).parameters
        # JSON has lists where a class's defaults have tuples.
        return [key for key in own if key in arguments and own[key] != json.loads(json.dumps(used.get(key)))]


def _is_named(prefix: str, name: str) -> bool:
    return name in prefix.split(".")
