"""Parses the entries of `model.loras`."""

from dataclasses import dataclass
from typing import Any

from vidtune.config.ranges import ABOVE_ZERO, FINITE
from vidtune.errors import UserError, require_choice
from vidtune.utils.files import absolute_path

_NUMBERS = {"strength": FINITE, "alpha": ABOVE_ZERO}


@dataclass(frozen=True)
class LoraEntry:
    """One LoRA to merge into the base model.

    Attributes:
        path: Its file or folder.
        strength: The factor on its whole effect. At 1, it is as strong as it was in training.
        alpha: The alpha of the layers for which it records none.
        component: The denoiser that it is for. None stands for the one that the file names, or else those that train.
    """

    path: str
    strength: float = 1.0
    alpha: float | None = None
    component: str | None = None


def resolve_loras(entries: list[Any]) -> list[dict[str, Any]]:
    """Check the entries, and return each as a table of `LoraEntry`'s fields, with an absolute path and a strength."""
    return [_resolve_entry(entry) for entry in entries]


def _resolve_entry(entry: Any) -> dict[str, Any]:
    written = entry if isinstance(entry, dict) else {"path": entry}
    for key in written:
        require_choice("model.loras key", key, ("path", *_NUMBERS, "component"))
    given = {key: value for key, value in written.items() if value is not None}
    if not given.get("path") or isinstance(given["path"], list | dict):
        raise UserError(
            "model.loras needs a path in each entry, as in 'model.loras=[{path:style.safetensors,strength:0.8}]'."
        )
    path = absolute_path(str(given["path"]))
    if not path.exists():
        raise UserError(f"model.loras: {path} does not exist. Give a LoRA's file or its folder.")
    resolved: dict[str, Any] = {"path": str(path), "strength": 1.0}
    for key, accepted in _NUMBERS.items():
        if key in given:
            if type(given[key]) not in (int, float) or not accepted.contains(given[key]):
                raise UserError(
                    f"model.loras: {key}={given[key]} for {path} must be a number that is {accepted.description}."
                )
            resolved[key] = float(given[key])
    if "component" in given:
        resolved["component"] = str(given["component"])
    return resolved
