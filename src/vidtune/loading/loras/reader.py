"""Opens a LoRA's file or folder, and matches its tensors to a model. Every key is used, named in a note, or refused."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from vidtune.errors import UserError
from vidtune.loading.expert_files import recorded_expert
from vidtune.loading.layouts.base import Source
from vidtune.loading.loras.keys import EXPERTS, TEXT_ENCODER, LayerNames, is_lora, parse_key
from vidtune.loading.loras.peft_config import PeftConfig
from vidtune.loading.loras.updates import DIFFERENCE, MAGNITUDES, METHODS, Update
from vidtune.loading.weight_files import WeightFile, open_weights
from vidtune.loading.weight_files.base import LazyTensor

# The names that diffusers and peft give to the LoRA in a folder, which may hold other weights too.
_USUAL_FILES = ("pytorch_lora_weights.safetensors", "adapter_model.safetensors", "pytorch_lora_weights.bin")
# The roles of the tensors that are added as they are, and the parameters of their layer that each may be for.
_ADDED_WHOLE = {
    "diff": ("weight", ""),
    "diff_b": ("bias",),
    "diff_m": ("modulation", "scale_shift_table"),
    "up_bias": ("bias",),
}
# The roles whose first dimension is the rank.
_RANKED = ("down", "lokr_w2_b", "lokr_w1_b", "hada_w1_b")

# The file's key for each tensor of one layer, by role.
Roles = dict[str, str]
Tensors = dict[str, Tensor]


class LoraFile:
    """A LoRA on disk. Opening it reads only the names and shapes of its tensors.

    Args:
        path: The file, its folder, or the folder of a trainer's sharded checkpoint.
        denoiser: The component that the keys are for, unless they name an expert or the text encoder.
        alpha: The alpha of the layers that record none. None takes each layer's rank, which is a scale of 1.
        alpha_setting: How the user gives `alpha`, such as "select.alpha", for messages.
        convert: Rewrites the whole state dict first, as a diffusers pipeline's `lora_state_dict` does.

    Attributes:
        components: The names of the pipeline's components that the file changes.
        names_experts: Whether the keys themselves say which of Wan 2.2's experts they are for.
        recorded_expert: The component of the expert that the file's metadata names, if it does. `open_loras` uses it.
        notes: Sentences for the user about what was assumed or not used. `updates` adds to them.

    Raises:
        UserError: The file cannot be read, or holds anything but a LoRA.
    """

    def __init__(
        self,
        path: Path,
        denoiser: str,
        alpha: float | None = None,
        alpha_setting: str = "alpha",
        convert: Callable[[Tensors], Tensors] | None = None,
    ) -> None:
        self.path = path
        self._file = open_weights(next((path / name for name in _USUAL_FILES if (path / name).is_file()), path))
        if convert:
            self._file = _converted(self._file, convert)
        self.recorded_expert = recorded_expert(self._file)
        self._alpha = alpha
        self._alpha_setting = alpha_setting
        self.notes = list(self._file.notes)

        parsed = {key: parse_key(key) for key in self._file}
        self._explain_other_tensors([key for key, parts in parsed.items() if parts is None])
        self.names_experts = any(parts and parts.component in EXPERTS.values() for parts in parsed.values())
        if self.names_experts:
            denoiser = EXPERTS["1"]  # Beside `transformer_2`, a plain `transformer` is the first expert.
        self._layers: dict[str, dict[str, Roles]] = defaultdict(lambda: defaultdict(dict))
        for key, parts in parsed.items():
            if parts is not None:
                earlier = self._layers[parts.component or denoiser][parts.layer].setdefault(parts.role, key)
                if earlier != key:
                    raise UserError(f"{path} holds two adapters, in {earlier} and {key}. Save each to its own file.")
        self.components = sorted(self._layers)

    def require_components(self, names: Collection[str]) -> None:
        """Raise a `UserError` if the file changes a component that is not among the pipeline's `names`."""
        for component in self.components:
            if component not in names:
                raise UserError(
                    f"{self.path} does not fit this model, which has no {component} for {self.first_key(component)}. "
                    "Use the model that it was trained on."
                )

    def first_key(self, component: str) -> str:
        """Return one of the keys that change a component, as an example for a message."""
        return min(key for roles in self._layers[component].values() for key in roles.values())

    def updates(self, component: str, model: nn.Module) -> list[Update]:
        """Return the changes to one of `components`, in the order of the model's parameters.

        Args:
            component: The component's name.
            model: That component, without any LoRA. It may be on the meta device.

        Raises:
            UserError: A tensor has no place in the model, or the given alpha contradicts the file.
        """
        layers = self._layers[component]
        names = LayerNames(model, layers)
        config = PeftConfig.find(self._file, component)
        shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
        updates: list[Update] = []
        # The alpha of each layer whose scale depends on one, or None if it is not recorded.
        recorded: list[float | None] = []
        for layer, roles in layers.items():
            rank, alpha = self._recorded_scale(roles, config, names.without_prefix(layer))
            if rank is not None:
                recorded.append(alpha)
            for leaves, keys, is_scaled in self._split(roles):
                whole = names.parameter(layer, *leaves)
                files = {whole: self._file} if whole else self._unfused(keys, names.fused(layer))
                if not files:
                    raise self._misfit(keys, f"its {component} has no such layer")
                for parameter, file in files.items():
                    update = Update(parameter, file, keys)
                    if is_scaled and rank is not None:
                        neutral = math.sqrt(rank) if config.rslora else rank
                        update = Update(parameter, file, keys, rank, alpha or self._alpha or neutral, config.rslora)
                    if not update.fits(shapes[parameter]):
                        raise self._misfit(keys, f"{parameter} has the shape {list(shapes[parameter])}")
                    updates.append(update)
        self._require_one_name_each(updates)
        self._explain_alpha(component, recorded)
        order = {name: position for position, name in enumerate(shapes)}
        return sorted(updates, key=lambda update: order[update.parameter])

    def _unfused(self, keys: Roles, parts: Mapping[str, Source]) -> dict[str, WeightFile]:
        """Return a view of the file for each weight in a fused layer. They share its A, and each has its rows of B."""
        if parts and keys.keys() != {"down", "up"}:
            raise UserError(
                f"{self.path} has {min(keys.values())} for a layer that diffusers splits in several, and only a plain "
                "LoRA can be split.\nMerge the file into its base model with the program that trained it."
            )
        return {name: _with_rows(self._file, keys["up"], source) for name, source in parts.items()}

    def _split(self, roles: Roles) -> Iterator[tuple[tuple[str, ...], Roles, bool]]:
        """Yield each update of a layer: the parameters that it may be for, its keys, and whether alpha applies."""
        factors = {role: key for role, key in roles.items() if role not in (*_ADDED_WHOLE, "alpha")}
        if factors or roles.keys() == {"alpha"}:
            if frozenset(factors).difference(MAGNITUDES) not in METHODS:
                raise UserError(
                    f"{self.path} has {', '.join(sorted(roles.values()))} for one layer, which is not one whole LoRA, "
                    "LoKr or LoHa. Save or download it again."
                )
            yield ("weight",), factors, True
        for role, leaves in _ADDED_WHOLE.items():
            if role in roles:
                # peft's bias belongs to B, and is scaled with it.
                yield leaves, {"diff": roles[role]}, role == "up_bias"

    def _recorded_scale(self, roles: Roles, config: PeftConfig, layer: str) -> tuple[int | None, float | None]:
        """Return a layer's rank, or None if it is added whole, and its alpha, or None if that is not recorded."""
        shapes = [self._file.shapes[roles[role]] for role in _RANKED if role in roles]
        rank = next((shape[0] for shape in shapes if shape and shape[0]), None)
        if rank is None and "lokr_w1" in roles and config.rank(layer):
            rank = int(config.rank(layer) or 0)  # Unlike LyCORIS, peft scales even a LoKr of two whole factors.
        if rank is None:
            return None, None
        alpha: float | None
        if "alpha" in roles:
            stored = self._file[roles["alpha"]]
            alpha = float(stored) if stored.numel() == 1 else math.nan
        elif config.rank(layer) in (None, rank):
            alpha = config.alpha(layer)
        else:
            alpha = None  # The settings are another LoRA's, or from before this one was resized.
        if alpha is not None and not 0 < alpha < math.inf:
            raise UserError(f"{self.path} gives {layer} an alpha of {alpha}, which must be one number above 0.")
        return rank, alpha

    def _explain_alpha(self, component: str, recorded: list[float | None]) -> None:
        """Say what was assumed for the layers that record no alpha, and refuse a given alpha that has no effect."""
        unrecorded = recorded.count(None)
        if self._alpha is None and unrecorded:
            layers = "" if unrecorded == len(recorded) else f" for {unrecorded} of its {len(recorded)} layers"
            note = (
                f"{self.path} records no alpha{layers}, so a scale of 1 is assumed, as if alpha equaled the rank. "
                f"If it was trained with another alpha, give that as {self._alpha_setting}."
            )
            if note not in self.notes:
                self.notes.append(note)
        if self._alpha is not None and not unrecorded and set(recorded) != {self._alpha} and component != TEXT_ENCODER:
            reason = f"records its own, {recorded[0]:g}" if recorded else "is added whole"
            raise UserError(
                f"{self._alpha_setting} is for a LoRA that records no alpha, and {self.path} {reason}. Remove it."
            )

    def _explain_other_tensors(self, others: list[str]) -> None:
        """Refuse tensors that are no part of a LoRA, unless the file is a snapshot of the whole adapted model."""
        if not is_lora(self._file):
            raise UserError(
                f"{self.path} is not a LoRA: it holds {min(self._file)}, which is not a LoRA tensor. "
                "Give a whole model as model.path or in model.components."
            )
        is_snapshot = self._file.partial or any(".base_layer." in key for key in others)
        refused = [key for key in others if not is_snapshot or "lora_" in key or "modules_to_save" in key]
        if refused:
            raise UserError(
                f"{self.path} holds {refused[0]}, which is not a LoRA tensor that vidtune can apply. "
                "Merge the file into its base model with the program that trained it, and use that model."
            )
        if others:
            self.notes.append(
                f"{self.path} also holds {len(others)} tensors that are no part of its LoRA, such as {others[0]}. "
                "They are taken to be the frozen base model's, and are not read."
            )

    def _require_one_name_each(self, updates: list[Update]) -> None:
        """Refuse a file that has a layer under two names, as one that was padded out for several loaders does."""
        seen: dict[tuple[str, bool], Update] = {}
        for update in updates:
            earlier = seen.setdefault((update.parameter, update.method == DIFFERENCE), update)
            if earlier is not update:
                first, second = (min(one.keys.values()) for one in (earlier, update))
                raise UserError(f"{self.path} changes {update.parameter} twice, in {first} and {second}. Remove one.")

    def _misfit(self, keys: Roles, reason: str) -> UserError:
        tensors = ", ".join(f"{key} {list(self._file.shapes[key])}" for key in sorted(keys.values())[:2])
        return UserError(
            f"{self.path} does not fit this model at {tensors}: {reason}.\nUse the model that it was trained on."
        )


def _with_rows(file: WeightFile, key: str, source: Source) -> WeightFile:
    """Return a view of the file in which the tensor `key` has only the rows that `source` takes."""
    extract = source.extract
    assert extract is not None
    shape = tuple(extract(torch.empty(file.shapes[key], device="meta")).shape)

    def read(name: str) -> Tensor:
        return extract(file[name]).clone() if name == key else file[name]

    return dataclasses.replace(file, shapes={**file.shapes, key: shape}, read=read)


def _converted(file: WeightFile, convert: Callable[[Tensors], Tensors]) -> WeightFile:
    converted = convert(dict(file))
    tensors = {key: LazyTensor(tuple(tensor.shape), tensor.dtype, tensor.clone) for key, tensor in converted.items()}
    note = f"The {len(file)} tensors of {file.path} became {len(tensors)} in the pipeline's own `lora_state_dict`."
    return WeightFile.of(file.path, tensors, file.files, metadata=file.metadata, notes=[*file.notes, note])
