"""Between plain values, YAML files and the typed config."""

import dataclasses
import difflib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vidtune.config.schema import Config
from vidtune.errors import UserError


def known_keys(node: Any = Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each dotted leaf key of the schema, with its type."""
    for field in dataclasses.fields(node):
        if dataclasses.is_dataclass(field.type):
            yield from known_keys(field.type, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name, field.type


def unknown_key(key: str) -> UserError:
    def likeness(name: str) -> float:
        # People often get the leaf right and the section wrong, or leave the section out.
        whole = difflib.SequenceMatcher(None, key, name).ratio()
        leaf = difflib.SequenceMatcher(None, key.rpartition(".")[2], name.rpartition(".")[2]).ratio()
        return max(whole, 0.85 * leaf) + 0.1 * min(whole, leaf)

    names = [name for name, _ in known_keys()] + [field.name for field in dataclasses.fields(Config)]
    return UserError(
        f"{key} is not a config key. Did you mean {max(names, key=likeness)}?\n`vidtune --cfg job` prints every key."
    )


def explain(error: OmegaConfBaseException) -> UserError:
    key = re.sub(r"\[\d+\]", "", str(error.full_key or ""))
    if isinstance(error, KeyError | AttributeError) and key:
        return unknown_key(key)
    reason = str(error).splitlines()[0]
    return UserError(f"{key}: {reason}" if key else reason)


def from_values(values: dict[str, Any]) -> Config:
    """Merges into a fresh schema, because Hydra lets `+key=value` past the one it composed with."""
    try:
        config = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(Config), literal(values)))
    except OmegaConfBaseException as error:
        raise explain(error) from error
    assert isinstance(config, Config)
    return config


def literal(value: Any) -> Any:
    """Escapes `${`, so that resolved text is not resolved again."""
    if isinstance(value, str):
        return re.sub(r"(\\*)\$\{", lambda match: match[1] * 2 + r"\${", value)
    if isinstance(value, dict):
        return {key: literal(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [literal(item) for item in value]
    return value


def to_yaml(config: Config) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def read_yaml(path: Path) -> Config:
    try:
        values = yaml.safe_load(path.read_text(encoding="utf-8"))
    except (OSError, UnicodeError, yaml.YAMLError) as error:
        raise UserError(f"{path} cannot be read: {error}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} is not a vidtune config.")
    return from_values(values)
