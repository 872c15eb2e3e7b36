"""Converts between the typed config, plain values and the YAML files that runs store."""

import dataclasses
import re
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vidtune.config.automatic import resolve_checkpointing
from vidtune.config.mistakes import check_value, split_optional
from vidtune.config.schema import KEYS, Config
from vidtune.config.yaml_files import read_yaml_values
from vidtune.errors import UserError


def from_values(values: dict[str, Any]) -> Config:
    """Build a Config from nested plain values, and raise UserError for an unknown key or a value of the wrong type.

    Keys that are left out get their defaults. The values are merged into a fresh schema even if Hydra composed them,
    because Hydra lets `+key=value` add any key.
    """
    escaped = literal(values)
    try:
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), escaped))
    except OmegaConfBaseException as error:
        check_value("", escaped)
        raise UserError(f"{error.full_key or 'The config'} has no valid value. Give it one.") from error
    assert isinstance(config, Config)
    for key, spec in KEYS.items():
        # OmegaConf takes any whole number but 0 for true.
        if split_optional(spec.type)[0] is bool and type(value := _value_at(values, key)) is int:
            check_value(key, value)
    return config


def _value_at(values: Any, key: str) -> Any:
    for name in key.split("."):
        values = values.get(name) if isinstance(values, dict) else None
    return values


def to_yaml(config: Config) -> str:
    """Return the config as plain YAML, which `read_yaml` reads back unchanged."""
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> Config:
    """Read a config that `to_yaml` wrote. Nothing in the file is executed or interpolated."""
    values = read_yaml_values(path)
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a vidtune config.")
    # A run from before this key existed read its dataset without the conventions, and must keep its data order.
    if isinstance(values.get("data"), dict):
        values["data"].setdefault("conventions", False)
        # Nor did a run from before named inputs read any masks that lie beside its clips.
        if values["data"]["conventions"]:
            values["data"].setdefault("inputs", {"mask": None, "loss_mask": None})
    try:
        config = from_values(values)
    except UserError as error:
        raise UserError(f"In {path}: {error}") from error
    resolve_checkpointing(config)
    return config


def literal(value: Any) -> Any:
    """Escape each `${` in the strings of a value, so that OmegaConf does not take them for interpolations."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return value
