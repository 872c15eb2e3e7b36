"""Reads YAML files, and finds the mistake in a preset or a recipe that Hydra could not compose.

`check_option_file` runs only after Hydra has failed. Hydra alone decides what is accepted, so this module needs to know
only the usual forms of a defaults list.
"""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml

from vidtune.config.mistakes import as_override, check_value
from vidtune.config.schema import SECTIONS
from vidtune.config.search import BUILT_IN, group_options
from vidtune.errors import UserError, require_choice, suggest

_DEFAULTS_EXAMPLE = "`- override /model: wan1_3b`"


def read_yaml_values(path: Path) -> Any:
    """Return the plain values in a YAML file, and raise UserError if it cannot be read. No tag in it runs code."""
    try:
        return yaml.safe_load(path.read_text(encoding="utf-8"))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeError as error:
        raise UserError(f"{path} cannot be read: it is not UTF-8.") from error
    except yaml.YAMLError as error:
        raise broken_yaml(path, error) from error


def broken_yaml(path: Path, error: yaml.YAMLError) -> UserError:
    """Return the error for a file that is not valid YAML. It quotes the line at which the mistake starts."""
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return UserError(f"{path} cannot be read: it holds characters that YAML does not allow.")
    problem = error.problem or ""
    mark = error.problem_mark
    if "duplicate key" in problem:
        advice = "That key appears twice. Merge the two."
    elif "'\\t'" in problem:
        advice = "Indent with spaces, and not with tabs."
    elif "tag" in problem.split():
        advice = "Remove the `!` tag, and give a plain value."
    else:
        advice = "Write `key: value`, indent the keys of a section equally, and close every bracket and quote."
        # A bracket or a quote that is never closed is noticed only on a later line.
        if error.context_mark and "block" not in (error.context or ""):
            mark = error.context_mark
    lines = path.read_text(encoding="utf-8").splitlines()
    number = min(mark.line + 1, len(lines))
    return UserError(f"{path} cannot be read: line {number} is not valid YAML.\n    {lines[number - 1]}\n{advice}")


def check_option_file(group: str, option: str, folders: Sequence[Path]) -> None:
    """Raise UserError for the first mistake in the file of `group=option`, or in a file that it includes."""
    _check_file(f"{group}/{option}", group, folders, seen=set())


def _check_file(name: str, package: str, folders: Sequence[Path], seen: set[Path]) -> None:
    """Check the file `name`, such as `model/svd`, whose keys go under `package` unless its header names another."""
    path = _find(name, folders)
    if path is None or path in seen:
        return
    seen.add(path)
    values = read_yaml_values(path)
    if values is None:
        return
    with _blaming(path):
        if not isinstance(values, dict):
            raise UserError("the file must hold keys and values, as in `train: {steps: 2000}`.")
        package = _declared_package(path, package)
        included = list(_included_files(values.pop("defaults", []), name.rpartition("/")[0], package, folders))
        _check_settings(values, package)
    for other_name, other_package in included:
        _check_file(other_name, other_package, folders, seen)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        raise UserError(f"In {path}: {error}") from error


def _find(name: str, folders: Sequence[Path]) -> Path | None:
    for folder in (BUILT_IN, *folders):
        path = folder / f"{name.removesuffix('.yaml')}.yaml"
        if path.is_file():
            return path
    return None


def _declared_package(path: Path, default: str) -> str:
    """Return the section that a `# @package` line at the top of the file names. The empty string is the top level."""
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            break
        header = re.match(r"\s*#\s*@(.*)", line)
        if header is None:
            continue
        words = header[1].split()
        if len(words) != 2:
            raise UserError(f"`{line.strip()}` is not a valid header. Write `# @package _global_`.")
        if words[0] == "package":
            return words[1].replace("_group_", default).removeprefix("_global_").strip(".")
    return default


def _check_settings(values: dict[Any, Any], package: str) -> None:
    if not values or package.partition(".")[0] == "hydra":
        return
    if package == "experiment" or (package and package in values):
        raise UserError("its keys need `# @package _global_` on the first line, which puts them at the top level.")
    if not package:
        values.pop("hydra", None)
        for group in group_options():
            if isinstance(values.get(group), str) and "${" not in values[group]:
                raise UserError(
                    f"`{group}: {values[group]}` does not choose an option. "
                    f"Write `- override /{group}: {values[group]}` under `defaults:`."
                )
    if not package or package in SECTIONS or package.partition(".")[0] not in SECTIONS:
        check_value(package, values)


def _included_files(defaults: Any, folder: str, package: str, folders: Sequence[Path]) -> Iterator[tuple[str, str]]:
    """Check the defaults list of a file in `folder`, and yield the name and the package of each file that it names."""
    if not isinstance(defaults, list):
        raise UserError(f"`defaults: {as_override(defaults)}` must be a list of lines such as {_DEFAULTS_EXAMPLE}.")
    groups = group_options(folders)
    for entry in defaults:
        if entry == "_self_" or "@" in str(entry) or "${" in str(entry):
            continue
        if isinstance(entry, str):
            name = entry.removeprefix("/") if entry.startswith("/") else f"{folder}/{entry}"
            if _find(name, folders) is None:
                raise UserError(f"`- {entry}` names {name}.yaml, which does not exist. Correct it, or remove it.")
            subfolder = entry.rpartition("/")[0].replace("/", ".")
            yield name, f"{package}.{subfolder}".strip(".")
        elif isinstance(entry, dict) and len(entry) == 1:
            [(choice, option)] = entry.items()
            group = _chosen_group(str(choice), option, groups)
            if group is not None:
                yield f"{group}/{option}", group
        else:
            raise UserError(f"`- {as_override(entry)}` is not an entry of `defaults`. Write {_DEFAULTS_EXAMPLE}.")


def _chosen_group(choice: str, option: Any, groups: dict[str, dict[str, Path]]) -> str | None:
    """Check an entry such as `override /model: svd`, and return its group if that is one of vidtune's."""
    *keywords, path = choice.split() or [""]
    group = path.removeprefix("/")
    if group not in groups:
        if "override" in keywords and "/" not in group:
            raise UserError(f"{group} is not a group. {suggest(group, groups)}")
        return None
    if "override" not in keywords or not path.startswith("/"):
        raise UserError(f"`- {choice}: {option}` cannot choose that option. Write `- override /{group}: {option}`.")
    if not isinstance(option, str):
        return None
    require_choice(group, option.removesuffix(".yaml"), groups[group])
    return group
