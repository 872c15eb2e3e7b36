"""From overrides to a checked config, with Hydra's errors put in the user's terms."""

import importlib.util
import json
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import ChoiceSweep, Glob, Override
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from vidtune.config.schema import Config
from vidtune.config.search import BUILT_IN, group_options, outside_dirs
from vidtune.config.validate import resolve_config
from vidtune.config.values import explain, from_values, known_keys, unknown_key
from vidtune.errors import UserError, require_choice

ConfigStore.instance().store(name="schema", node=Config)
_PLUGINS = {"hydra/sweeper=optuna": "hydra-optuna-sweeper", "hydra/launcher=submitit": "hydra-submitit-launcher"}


def compose(*overrides: str, config_dirs: Iterable[str | Path] = ()) -> Config:
    """The checked config for command-line style overrides: `compose("model=svd", "optim.lr=1e-4")`."""
    return to_config(_composed(hydra_overrides(overrides, outside_dirs(config_dirs))))


def hydra_settings(arguments: Sequence[str]) -> DictConfig:
    """The `hydra` node that all jobs of a command share, whatever it sweeps over."""
    return _composed([text for text in arguments if not parse_override(text).is_sweep_override()], True).hydra


def _composed(arguments: list[str], with_hydra: bool = False) -> DictConfig:
    try:
        with hydra.initialize_config_dir(str(BUILT_IN), version_base="1.3"):
            return hydra.compose("config", arguments, return_hydra_config=with_hydra)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise _in_plain_words(error) from error


def through_hydra(task: Callable[[DictConfig], object], arguments: Sequence[str]) -> None:
    """Hands over to Hydra's own command line, and so to its launchers, sweepers and callbacks."""

    # Hydra reads the name and module of a plain function.
    def job(composed: DictConfig) -> object:
        return task(composed)

    sys.argv[1:] = arguments
    hydra.main(config_path=str(BUILT_IN), config_name="config", version_base="1.3")(job)()


def to_config(composed: DictConfig) -> Config:
    try:
        values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise explain(error) from error
    return resolve_config(from_values(values))


def hydra_overrides(overrides: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """The overrides as Hydra should get them, once every key and group option in them is known to exist."""
    groups = group_options(folders)
    arguments = [_checked(parse_override(text), groups) for text in overrides]
    if folders:
        paths = [f"file://{folder}" for folder in folders]
        arguments.append(f"hydra.searchpath={json.dumps(paths, ensure_ascii=False)}")
    return arguments


def parse_override(text: str) -> Override:
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException as error:
        key, equals, value = text.partition("=")
        if not equals:
            raise UserError(f"{text} is not an override. Write key=value.") from error
        quoted = f"['{value.strip('[]')}']" if value.startswith("[") else f"'{value}'"
        raise UserError(
            f'{text} cannot be parsed. Text with special characters needs inner quotes: "{key}={quoted}"'
        ) from error


def _checked(override: Override, groups: dict[str, dict[str, Path]]) -> str:
    key, text = override.key_or_group, str(override.input_line)
    if key.startswith(("hydra.", "hydra/")) or key == "hydra":
        _require_plugin(text)
        return text
    if key in groups:
        value = override.value()
        for option in value.list if isinstance(value, ChoiceSweep) else [value]:
            if not override.is_delete() and not isinstance(option, Glob | None):
                require_choice(key, option, groups[key])
        return text.lstrip("+")
    if key.split(".")[:2] in (["model", "options"], ["strategy", "deepspeed"]):
        # These keys are the adapter's or DeepSpeed's to check, and need no + whether or not a YAML lists them.
        return text if override.is_delete() else "++" + text.lstrip("+")
    if not any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for name, _ in known_keys()):
        raise unknown_key(key)
    return text


def _require_plugin(text: str) -> None:
    for start, package in _PLUGINS.items():
        if text.startswith(start) and not importlib.util.find_spec(f"hydra_plugins.{package.replace('-', '_')}"):
            raise UserError(f"{text} needs a Hydra plugin. Install it with `pip install {package}`.")


def _in_plain_words(error: BaseException) -> UserError:
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, OmegaConfBaseException):
            return UserError(f"{explain(cause)}\n({str(error).splitlines()[0]})")
        cause = cause.__cause__ or cause.__context__
    return UserError("\n".join(str(error).strip().splitlines()[:4]))
