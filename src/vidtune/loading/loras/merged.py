"""A pipeline's components with the LoRAs of `model.loras` merged into their weights, one tensor at a time."""

import contextlib
import functools
import hashlib
import io
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import nn

from vidtune.config.loras import LoraEntry
from vidtune.errors import UserError, require_choice
from vidtune.loading.expert_files import expert_name, has_experts, named_expert, pair_in
from vidtune.loading.loras.pairs import open_loras
from vidtune.loading.loras.reader import LoraFile
from vidtune.loading.loras.updates import Update
from vidtune.loading.parts import LazyWeights, Parts, Weights
from vidtune.loading.saving import save_model
from vidtune.loading.view import PartsView
from vidtune.utils.modules import CPU


class MergedLoraParts(PartsView):
    """The components of `base`, with LoRAs merged in. No weight is read until it is asked for.

    A tensor that changes is computed in fp32, so that it is rounded only once, when it is cast or quantized.

    Args:
        base: The components without the LoRAs.
        entries: The LoRAs, in the order in which they are applied.
        trained: The denoisers that a LoRA is for, unless its entry or its file names one.
        denoisers: The components that an entry may name.
    """

    def __init__(
        self, base: Parts, entries: Iterable[LoraEntry], trained: Sequence[str], denoisers: Collection[str]
    ) -> None:
        super().__init__(base)
        self.is_stock = False
        # Each update with its strength, by component and then by parameter.
        self._updates: dict[str, dict[str, list[tuple[Update, float]]]] = {}
        for entry in entries:
            if entry.component is not None:
                require_choice("model.loras component", entry.component, denoisers)
            self._add(entry, trained)

    @property
    def changed(self) -> list[str]:
        """The names of the components that any LoRA is merged into."""
        return list(self._updates)

    def _add(self, entry: LoraEntry, trained: Sequence[str]) -> None:
        files = self._open(entry, trained)
        for component, file in files.items():
            updates = file.updates(component, self.base.empty(component))
            by_parameter = self._updates.setdefault(component, defaultdict(list))
            for update in updates:
                by_parameter[update.parameter].append((update, entry.strength))
            count = len({update.parameter for update in updates})
            self.notes.append(
                f"The LoRA {file.path} is merged into {count} tensors of {component}, at strength {entry.strength:g}."
            )
        self.notes += dict.fromkeys(note for file in files.values() for note in file.notes)

    def _open(self, entry: LoraEntry, trained: Sequence[str]) -> dict[str, LoraFile]:
        """Return the file that changes each component."""
        path, names = Path(entry.path), self.base.names
        alpha_setting = "`alpha` in its entry of model.loras"
        if not path.exists():  # A run's stored config is not checked again.
            raise UserError(f"The LoRA {path} is gone. Give model.loras again, with the place where it is now.")
        if entry.component is None:
            files = open_loras(path, names, trained, entry.alpha, alpha_setting)
            if has_experts(names) and (named := named_expert(path)) and named not in files:
                self.notes.append(
                    f"Warning: by its name, {path.name} is for the {expert_name(named)} expert. To merge it into that "
                    f"one, add component:{named} to its entry of model.loras."
                )
            return files
        # The entry has the last word, since people do try one expert's LoRA on the other.
        file = LoraFile(pair_in(path).get(entry.component, path), entry.component, entry.alpha, alpha_setting)
        file.require_components(names)
        if file.names_experts:
            raise UserError(
                f"model.loras: component={entry.component} has no effect, since the keys of {path} say which "
                "expert each is for. Remove it."
            )
        return dict.fromkeys(file.components, file)

    def weights(self, name: str, model: nn.Module) -> Weights:
        """Open the base's weights, and merge each when it is read."""
        weights = self.base.weights(name, model)
        if name not in self._updates:
            return weights
        return LazyWeights(weights, lambda key: self._merge(name, key, weights[key]))

    def load_model(self, name: str, dtype: torch.dtype, device: torch.device = CPU) -> Any:
        """Load a frozen model with its LoRAs merged in."""
        if name not in self._updates:
            return self.base.load_model(name, dtype, device)
        if issubclass(self.part_class(name), diffusers.ModelMixin):
            return Parts.load_model(self, name, dtype, device)
        # Only transformers knows how its stored tensors are tied and renamed, so the model is changed once loaded.
        model = self.base.load_model(name, dtype, device)
        for key in self._updates[name]:
            parameter = model.get_parameter(key)
            parameter.data = self._merge(name, key, parameter.data).to(parameter.dtype)
        return model

    def identity(self, name: str, digest: Callable[[Path], str]) -> object:
        """Add the fingerprint of a component's LoRAs to the base's identity. One that has none keeps the base's."""
        identity = self.base.identity(name, digest)
        return [identity, self.fingerprints[name]] if name in self._updates else identity

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        """A hash of the changes to each component that has any. It does not depend on where the files are."""
        fingerprints = {}
        for name, by_parameter in self._updates.items():
            digest = hashlib.sha256()
            for parameter in sorted(by_parameter):
                for update, strength in by_parameter[parameter]:
                    roles = sorted(update.keys)
                    digest.update(repr((parameter, roles, update.scale, strength)).encode())
                    for role in roles:
                        digest.update(update.tensor(role).contiguous().numpy().tobytes())
            fingerprints[name] = digest.hexdigest()
        return fingerprints

    def place(self, name: str, folder: Path) -> None:
        """Put a component into an export. One that has LoRAs is written anew, since its files do not hold them."""
        if name not in self._updates:
            self.base.place(name, folder)
        elif issubclass(self.part_class(name), diffusers.ModelMixin):
            model = self.empty(name)
            save_model(model, self.weights(name, model), folder)
        else:
            with contextlib.redirect_stderr(io.StringIO()):  # transformers draws a progress bar.
                self.load(name).save_pretrained(folder)

    def placed_bytes(self, name: str) -> int:
        """Return the size of the weights that `place` writes. For a denoiser with LoRAs, this is an upper bound."""
        if name not in self._updates:
            return self.base.placed_bytes(name)
        if issubclass(self.part_class(name), diffusers.ModelMixin):
            return self.size(name) * torch.float32.itemsize
        return Parts.placed_bytes(self, name)

    def _merge(self, name: str, key: str, tensor: torch.Tensor) -> torch.Tensor:
        for update, strength in self._updates[name].get(key, ()):
            tensor = update.apply(tensor, strength)
        return tensor
