"""Finds out why Hydra could not compose a config, and says so in terms of what the user typed.

The keys and the types of the overrides have been checked by then. What remains is a mistake in a YAML file, a misused
`+` or `~`, a sweep without `--multirun`, or one of Hydra's own settings. Hydra's messages are not parsed. Instead the
overrides are applied one at a time, until one of them fails.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra.core.override_parser.types import Override, ValueType
from hydra.errors import MissingConfigException
from omegaconf import DictConfig, OmegaConf

from vidtune.config.mistakes import as_override
from vidtune.config.overrides import advice_on_commas, is_hydra_key, parse_override
from vidtune.config.schema import KEYS
from vidtune.config.search import group_options
from vidtune.config.suggestions import example_of
from vidtune.config.yaml_files import broken_yaml, check_option_file
from vidtune.errors import UserError, suggest

_HYDRA_GROUPS = ("hydra/launcher", "hydra/sweeper", "hydra/job_logging", "hydra/hydra_logging")


def diagnose(
    error: Exception, arguments: Sequence[str], compose: Callable[[Sequence[str]], DictConfig], is_sweep: bool = False
) -> UserError:
    """Return the error to show in place of Hydra's.

    Args:
        error: What Hydra raised.
        arguments: The overrides that Hydra was given.
        compose: Composes a config with its `hydra` node from some overrides, and raises Hydra's errors.
        is_sweep: Whether the command is a sweep, so that an override may have several values.
    """
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        return broken_yaml(Path(error.problem_mark.name), error)
    overrides = [parse_override(text) for text in arguments]
    for override in overrides:
        if override.is_sweep_override() and not is_sweep:
            return _needs_multirun(override)

    folders = search_folders(arguments)
    groups = group_options(folders)
    applied: list[str] = []
    before = compose(applied)
    for override in sorted(overrides, key=lambda override: _stage(override, groups)):
        for text in _single_values(override):
            try:
                after = compose([*applied, text])
            except Exception as cause:
                return _explain(parse_override(text), cause, before, folders)
            if not override.is_sweep_override():
                applied.append(text)
                before = after
    return UserError(
        "These overrides work one at a time, but a combination of them does not: "
        f"{' '.join(text for text in arguments if not is_hydra_key(parse_override(text).key_or_group))}\n"
        "Add --cfg job to one job's overrides to find it."
    )


def search_folders(arguments: Sequence[str]) -> list[Path]:
    """Return the folders that `hydra_overrides` added to Hydra's search path."""
    for override in map(parse_override, arguments):
        paths = override.value()
        if override.key_or_group == "hydra.searchpath" and isinstance(paths, list):
            return [Path(str(path).removeprefix("file://")) for path in paths]
    return []


def _stage(override: Override, groups: dict[str, dict[str, Path]]) -> tuple[int, int]:
    """Order overrides as Hydra applies them: the search path, then groups before their subgroups, then single keys."""
    key = override.key_or_group
    if key == "hydra.searchpath":
        return 0, 0
    if key in groups or "/" in key:
        return 1, key.count("/")
    return 2, 0


def _single_values(override: Override) -> list[str]:
    """Return an override for each listed value of a sweep. Ranges, intervals and globs have been checked already."""
    if not override.is_sweep_override():
        return [str(override.input_line)]
    if override.value_type in (ValueType.SIMPLE_CHOICE_SWEEP, ValueType.CHOICE_SWEEP):
        return [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
    return []


def _needs_multirun(override: Override) -> UserError:
    return UserError(
        f"{override.input_line} gives several values. To sweep over them, add --multirun on the command line."
        f"{advice_on_commas(override)}"
    )


def _explain(override: Override, cause: Exception, before: DictConfig, folders: Sequence[Path]) -> UserError:
    """Return the error for the override that Hydra cannot apply to the config `before`."""
    key = override.key_or_group
    text = str(override.input_line)
    if override.package is not None:
        return UserError(f"{text} names a package with @, which vidtune's config does not use. Write {key}=VALUE.")
    if override.is_delete():
        return UserError(
            f"{text} cannot be removed: ~ removes only a group's option, or an entry of a table such as model.options, "
            "that is there now. To change a key, write key=value."
        )
    if key in group_options():
        return _explain_option(key, str(override.value()), folders)
    if key == "hydra" or key.startswith("hydra/"):
        return _explain_hydra_group(override, cause)

    settings = dict(_flatten(OmegaConf.to_container(before)))
    if override.is_add() and settings.get(key) is not None:
        return UserError(f"{text} adds a key that exists already. Leave out the +, and write {text.lstrip('+')}.")
    if is_hydra_key(key):
        if key not in settings:
            return UserError(f"{key} is not a setting of Hydra's. {_suggest_hydra_key(key, settings)}")
        return UserError(
            f"{text} is not a value that this setting of Hydra's takes. It is {as_override(settings[key])} by default. "
            "`vidtune --cfg hydra` prints all of Hydra's settings."
        )
    owner = next((name for name in KEYS if f"{key}.".startswith(f"{name}.")), None)
    if owner is None:
        return UserError(f"{text} cannot be applied to the section {key}. Set its keys one at a time.")
    # The ++ is the one that `hydra_overrides` adds to the entries of tables.
    return UserError(
        f"{text.removeprefix('++')} does not fit the value that {owner} has, which is {as_override(settings[owner])}. "
        f"Set the whole key once, as in {example_of(owner)}."
    )


def _explain_option(group: str, option: str, folders: Sequence[Path]) -> UserError:
    try:
        check_option_file(group, option, folders)
    except UserError as error:
        return error
    return UserError(
        f"{group}={option} cannot be applied. Check the `hydra` keys and the `defaults` list in "
        f"{group_options(folders)[group][option]}, and in the files that it includes.\n"
        "That list names each file once, and ends with the lines such as `- override /model: wan1_3b`."
    )


def _explain_hydra_group(override: Override, cause: Exception) -> UserError:
    key = override.key_or_group
    text = str(override.input_line)
    if isinstance(cause, MissingConfigException) and cause.options:
        return UserError(f"{text} is not known. {suggest(str(override.value()), cause.options)}")
    if key in _HYDRA_GROUPS:
        return UserError(f"{text} cannot be applied. Name one option, without a +, as in hydra/launcher=parallel.")
    return UserError(f"{text} does not choose an option of one of Hydra's groups. {suggest(key, _HYDRA_GROUPS)}")


def _suggest_hydra_key(key: str, settings: dict[str, Any]) -> str:
    """Suggest among the keys of the innermost section of Hydra's settings that `key` reaches."""
    section = key.rpartition(".")[0]
    while not isinstance(settings.get(section), dict):
        section = section.rpartition(".")[0]
    siblings = [name for name in settings[section] if not name.startswith("_")]
    name = key.removeprefix(f"{section}.").partition(".")[0]
    if name in siblings:
        return f"{section}.{name} has no keys in it. Set it as a whole."
    return f"{section} has no {name}. {suggest(name, siblings)}"


def _flatten(values: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted name and the value of every section and key in nested dicts."""
    for name, value in values.items():
        yield f"{prefix}{name}", value
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
