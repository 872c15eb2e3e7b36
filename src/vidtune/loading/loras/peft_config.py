"""Finds the peft settings that were saved with a LoRA, which say how strongly it was applied in training."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from peft.utils.other import get_pattern_key

from vidtune.errors import UserError
from vidtune.loading.loras.keys import TEXT_ENCODER
from vidtune.loading.weight_files import WeightFile
from vidtune.utils.files import read_json

# The key in a file's metadata under which diffusers keeps the settings, each with its component's name before it.
METADATA_KEY = "lora_adapter_metadata"
_FINETRAINERS_KEY = "lora_config"
_PEFT_FILE = "adapter_config.json"
# These initializations move a part of each pretrained weight into the LoRA, which then fits only what is left.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq")


@dataclass(frozen=True)
class PeftConfig:
    """The settings that were saved for one component of a LoRA.

    Attributes:
        path: The file that holds them, for messages.
        values: The fields of peft's config. It is empty if the trainer saved none.
    """

    path: Path
    values: dict[str, Any]

    @classmethod
    def find(cls, file: WeightFile, component: str) -> Self:
        """Look in the metadata that diffusers and finetrainers write, and then in peft's file beside the weights."""
        path = file.path
        values: dict[str, Any] = {}
        if METADATA_KEY in file.metadata:
            values = _values_for(component, _read_metadata(file, METADATA_KEY))
        elif _FINETRAINERS_KEY in file.metadata:
            values = _read_metadata(file, _FINETRAINERS_KEY)
        elif beside := _config_beside(file):
            path, values = beside, read_json(beside)
        initialization = str(values.get("init_lora_weights"))
        if initialization.lower().startswith(_CHANGES_THE_BASE):
            raise UserError(
                f"{path} says that the LoRA began with init_lora_weights={initialization}, which changes the base "
                "model's weights. Save it again with peft's path_initial_model_for_weight_conversion, or merge it."
            )
        return cls(path, values)

    @property
    def rslora(self) -> bool:
        """Whether alpha is divided by the square root of the rank."""
        return bool(self.values.get("use_rslora"))

    def rank(self, layer: str) -> float | None:
        """Return the rank that is recorded for a layer, by its name without any prefix."""
        return self._for_layer(layer, "rank_pattern", self.values.get("r"))

    def alpha(self, layer: str) -> float | None:
        """Return the alpha that is recorded for a layer, by its name without any prefix."""
        # The configs of LoKr and LoHa call it `alpha`.
        return self._for_layer(layer, "alpha_pattern", self.values.get("lora_alpha", self.values.get("alpha")))

    def _for_layer(self, layer: str, patterns_key: str, default: Any) -> float | None:
        patterns = self.values.get(patterns_key) or {}
        try:
            value = patterns.get(get_pattern_key(patterns, layer), default)
        except (re.error, AttributeError, TypeError) as error:
            raise UserError(f"{self.path} has a malformed {patterns_key} ({error}). Save the LoRA again.") from error
        if value is not None and type(value) not in (int, float):
            raise UserError(f"{self.path} gives {value!r} as a rank or an alpha, which must be a number.")
        return value


def _read_metadata(file: WeightFile, key: str) -> dict[str, Any]:
    try:
        return dict(json.loads(file.metadata[key]))
    except (ValueError, TypeError) as error:
        raise UserError(
            f"{file.path} has settings that cannot be read: {key} in its metadata is not a JSON object. "
            "Download or copy it again."
        ) from error


def _values_for(component: str, metadata: dict[str, Any]) -> dict[str, Any]:
    """Return one component's part of diffusers' metadata. Either of two experts may be saved as `transformer`."""
    by_component: dict[str, dict[str, Any]] = {}
    for key, value in metadata.items():
        prefix, _, name = key.rpartition(".")
        by_component.setdefault(prefix, {})[name] = value
    if component in by_component or component == TEXT_ENCODER:
        return by_component.get(component, {})
    return next((values for prefix, values in by_component.items() if not prefix.startswith(TEXT_ENCODER)), {})


def _config_beside(file: WeightFile) -> Path | None:
    """Return peft's config file, unless the folder holds a collection of LoRAs, and it may belong to another."""
    weights = file.files[0]
    config = weights.with_name(_PEFT_FILE)
    if not config.is_file():
        return None
    is_alone = set(weights.parent.glob("*.safetensors")) <= set(file.files)
    return config if weights.stem == "adapter_model" or is_alone else None
