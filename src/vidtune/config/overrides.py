"""Parses `key=value` overrides, and checks their keys, types and group options before Hydra sees them."""

import importlib.util
import itertools
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import (
    ChoiceSweep,
    Glob,
    IntervalSweep,
    Override,
    QuotedString,
    RangeSweep,
    ValueType,
)
from hydra.errors import HydraException

from vidtune.config.mistakes import as_override, check_type, check_value, split_optional, wrong_type
from vidtune.config.schema import KEYS, SECTIONS
from vidtune.config.search import group_options
from vidtune.config.suggestions import example_of, flag_advice, unknown_key
from vidtune.config.text_values import PROSE_KEYS, keep_as_text
from vidtune.errors import UserError, require_choice
from vidtune.utils import console

_HYDRA_PLUGINS = {"hydra/sweeper=optuna": "hydra-optuna-sweeper", "hydra/launcher=submitit": "hydra-submitit-launcher"}


def hydra_overrides(overrides: Sequence[str], folders: Sequence[Path]) -> list[str]:
    """Return the overrides as Hydra should get them, with `folders` added to its search path.

    Raises UserError for an unknown key or group option, or for a value of the wrong type. Every value of a sweep is
    checked. Ranges and conflicts are not, because in a sweep they fail only the jobs that have them.
    """
    groups = group_options(folders)
    arguments = [_prepare(parse_override(text), groups) for text in overrides]
    if folders:
        paths = [f"file://{folder}" for folder in folders]
        arguments.append(f"hydra.searchpath={json.dumps(paths, ensure_ascii=False)}")
    return arguments


def parse_override(text: str) -> Override:
    """Parse one override with Hydra's grammar, and raise UserError if it is malformed."""
    if text.startswith("-"):
        raise UserError(f"{text} is not an override. {flag_advice(text)}")
    try:
        return OverridesParser.create().parse_override(text)
    except HydraException as error:
        raise _syntax_error(text) from error


def is_hydra_key(key: str) -> bool:
    """Whether an override's key configures Hydra itself, as `hydra.sweep.dir` and `hydra/launcher` do."""
    return key == "hydra" or key.startswith(("hydra.", "hydra/"))


def values_of(override: Override) -> list[Any]:
    """Return the value of an override, or each value of a sweep. A range or an interval gives only its first."""
    value = override.value()
    if isinstance(value, ChoiceSweep):
        return [_unquoted(choice) for choice in value.list]
    if isinstance(value, RangeSweep):
        return list(itertools.islice(value.range(), 1))
    if isinstance(value, IntervalSweep):
        return [value.start]
    return [value]


def warn_of_split_prompts(overrides: Sequence[str]) -> None:
    """Warn if unquoted commas have made several prompts of what may be one, as in `[a kite, rising]`."""
    for text in overrides:
        override, written = parse_override(text), text.partition("=")[2].strip()
        prompts = override.value()
        if override.key_or_group != "validation.prompts" or not isinstance(prompts, list) or len(prompts) < 2:
            continue
        if " " in written and not re.search("['\"]", written):
            console.warn(
                f"{text} gives {len(prompts)} prompts, since each comma ends one. For one prompt with commas in it, "
                f"add inner quotes: \"validation.prompts=['{written[1:-1]}']\""
            )


def advice_on_commas(override: Override) -> str:
    """Return a line on how to quote a text that Hydra took for a sweep because of its commas, or an empty string."""
    spec = KEYS.get(override.key_or_group)
    takes_text = spec is not None and split_optional(spec.type)[0] is str and not spec.choices
    if not takes_text or override.value_type != ValueType.SIMPLE_CHOICE_SWEEP:
        return ""
    key, _, written = str(override.input_line).partition("=")
    # `keep_as_text` has quoted the parts that look like numbers, so the text is put together from its values.
    text = ", ".join(map(as_override, values_of(override))) if "'" in written else written
    return f"\nFor one text with commas in it, add inner quotes: \"{key}='{text}'\""


def _prepare(override: Override, groups: dict[str, dict[str, Path]]) -> str:
    """Check one override, and return its text with the prefix that Hydra needs."""
    key = override.key_or_group
    text = str(override.input_line)
    if is_hydra_key(key):
        _check_hydra_override(override)
        return text
    if key in groups:
        if not override.is_delete():
            for option in values_of(override):
                if not isinstance(option, Glob):
                    require_choice(key, as_override(option), groups[key])
        return text.lstrip("+")
    if not key:
        raise _syntax_error(text)
    # An override may reach inside a list or a table, as `data.size.0` and `model.options.expert` do.
    owner = next((spec for spec in KEYS.values() if f"{key}.".startswith(f"{spec.name}.")), None)
    if owner is None and key not in SECTIONS:
        raise unknown_key(key)
    if override.is_delete():
        return text
    prefixed_key, _, written = text.partition("=")
    if owner and not isinstance(override.value(), Glob | RangeSweep | IntervalSweep):
        text = f"{prefixed_key}={keep_as_text(key, owner, written)}"
    for value in values_of(parse_override(text)):
        if isinstance(value, Glob):
            raise UserError(f"{text} cannot be swept: glob() matches a group's options, as in 'model=glob(wan*)'.")
        if owner is None:
            check_value(key, value)
        elif owner.name == key:
            check_type(owner, value, written)
    if owner is not None and owner.type == dict[str, Any]:
        # The adapter or DeepSpeed checks the entries of these tables. They need no +, whether or not a YAML lists them.
        return "++" + text.lstrip("+")
    return text


def _check_hydra_override(override: Override) -> None:
    text = str(override.input_line)
    if override.is_sweep_override():
        raise UserError(f"{text} gives several values, but Hydra's own settings cannot be swept. Give one.")
    for start, package in _HYDRA_PLUGINS.items():
        if text.startswith(start) and not importlib.util.find_spec(f"hydra_plugins.{package.replace('-', '_')}"):
            raise UserError(f"{text} needs a Hydra plugin. Install it with `pip install {package}`.")


def _syntax_error(text: str) -> UserError:
    """Return the error for an override that Hydra's grammar does not accept."""
    prefixed_key, equals, value = text.partition("=")
    key = prefixed_key.lstrip("+~")
    if not equals or not re.fullmatch(r"[\w./@-]+", key):
        example = example_of(key) if key in KEYS else "train.steps=2000"
        return UserError(f"{text} is not an override. Write key=value with no spaces around the =, as in {example}.")
    is_inside_a_key = any(key.startswith(f"{name}.") for name in KEYS)
    if not (key in KEYS or key in SECTIONS or key in group_options() or is_inside_a_key or is_hydra_key(key)):
        return unknown_key(key)
    if re.match(r"(range|choice|interval|glob|tag|sort|shuffle|int|float)\(", value):
        return UserError(f"{text} is not a valid sweep. Write 1,2,3 or range(1,4) or interval(1e-5,1e-3).")
    if key in PROSE_KEYS and "${" in value and "'" not in value:
        return _needs_inner_quotes(prefixed_key, value)
    if value.count("${") > value.count("}"):
        return UserError(f"{text} cannot be parsed: its ${{ is never closed. Write ${{train.batch_size}}, for example.")
    if key in KEYS and split_optional(KEYS[key].type)[0] in (bool, int, float, list[int], list[float]):
        return wrong_type(KEYS[key], value)
    if value.count("[") != value.count("]") or value.count("{") != value.count("}") or value.count("'") % 2:
        example = example_of(key) if key in KEYS else f'"{key}=[a,b]"'
        return UserError(
            f"{text} cannot be parsed: a bracket or a quote is not closed. If it has spaces, quote the whole override, "
            f"as in {example}. Text with special characters needs inner quotes too."
        )
    return _needs_inner_quotes(prefixed_key, value)


def _needs_inner_quotes(key: str, value: str) -> UserError:
    if value.startswith(("{", "[{")):
        # In a table, each value has its own quotes. It ends at the next key, or with the table.
        quoted = re.sub(r"(\w+:\s*)(.*?)(?=,\s*\w+:|\})", _quote_table_value, value)
    else:
        quoted = f"['{value.strip('[]')}']" if value.startswith("[") else f"'{value}'"
    return UserError(
        f'{key}={value} cannot be parsed. Text with special characters needs inner quotes: "{key}={quoted}"'
    )


def _quote_table_value(match: re.Match[str]) -> str:
    name, value = match.groups()
    is_plain = re.fullmatch(r"['\[].*|[\w./+-]*", value, re.ASCII)
    return match[0] if is_plain else f"{name}'{value}'"


def _unquoted(value: Any) -> Any:
    """Replace the quoted strings that Hydra's parser leaves in a sweep's values with plain ones."""
    if isinstance(value, QuotedString):
        return value.text
    if isinstance(value, list):
        return [_unquoted(item) for item in value]
    if isinstance(value, dict):
        return {_unquoted(name): _unquoted(item) for name, item in value.items()}
    return value
