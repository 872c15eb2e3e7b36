"""Checks one key and its value against the schema, and words the error.

An error names the key and the value, says what is expected, and gives an example. OmegaConf still decides which values
fit a type, but its messages are never shown, because they speak of its own classes.
"""

import dataclasses
import functools
import os
import re
import types
import typing
from operator import attrgetter
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import (
    GrammarParseError,
    InterpolationValidationError,
    MissingMandatoryValue,
    OmegaConfBaseException,
)

from vidtune.config.class_paths import is_class_path
from vidtune.config.ranges import describe_limit, within_limit
from vidtune.config.schema import KEYS, SECTIONS, KeySpec
from vidtune.config.suggestions import example_of, suggest_key, unknown_key
from vidtune.errors import UserError, require_choice, suggest

_TYPE_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    list[int]: "a list of whole numbers",
    list[float]: "a list of numbers",
    list[str]: "a list of texts",
    list[Any]: "a list",
    dict[str, Any]: "a table of names and values",
    Any: "any value",
}
_INTERPOLATION_SYNTAX = (
    "Write ${train.batch_size} for another key's value, ${oc.env:NAME} for an environment variable, or \\${ for the "
    "characters themselves."
)


def check_value(key: str, value: Any) -> None:
    """Raise UserError unless `key` is in the schema and `value` can be converted to its type.

    `key` may also name a section, or be empty for the whole config. Its value is then a dict, which is checked key by
    key. An interpolation passes if its syntax is right.
    """
    if key in KEYS:
        check_type(KEYS[key], value, as_override(value))
    elif isinstance(value, dict) and (value or not key or key in SECTIONS):
        # An unknown section is entered too, because the name of a key inside it gives a better suggestion.
        for name, item in value.items():
            inner = f"{key}.{name}" if key else str(name)
            if "." in str(name) and inner in KEYS:
                raise UserError(f"{name} must be nested in a YAML file or a table, as in `{_nested(inner, item)}`.")
            check_value(inner, item)
    elif key not in SECTIONS:
        raise unknown_key(key)
    elif not _is_deferred(value):
        first = next(spec for spec in KEYS.values() if spec.name.startswith(f"{key}."))
        raise UserError(
            f"{key}={as_override(value)} gives one value to a whole section. "
            f"Set a key in it, as in {example_of(first.name)}."
        )


def check_type(spec: KeySpec, value: Any, written: str) -> None:
    """Raise UserError unless the value can be converted to the key's type. The error quotes it as `written`."""
    try:
        OmegaConf.structured(_holder_of(spec.type)).value = value
    except GrammarParseError as error:
        raise UserError(f"{spec.name}={written} has a malformed ${{...}}.\n{_INTERPOLATION_SYNTAX}") from error
    except (OmegaConfBaseException, OverflowError) as error:
        raise wrong_type(spec, written) from error
    # OmegaConf would take any whole number but 0 for true.
    if split_optional(spec.type)[0] is bool and re.fullmatch(r"[-+]?[\d_]+", str(value)) and int(value) not in (0, 1):
        raise wrong_type(spec, written)


def check_ranges(section: object, prefix: str = "") -> None:
    """Raise UserError if a key is outside its choices or its range, or past its limit. Null always passes.

    `section` is a whole Config, or one of its sections if `prefix` names that, as `"validation."` does.
    """
    for spec in KEYS.values():
        if not spec.name.startswith(prefix):
            continue
        value = attrgetter(spec.name.removeprefix(prefix))(section)
        if value is None:
            continue
        if spec.or_class and value not in spec.choices and not is_class_path(value):
            advice = (
                f"{suggest(value, spec.choices)} To use a class of your own, give its path, as in my_module.MyClass."
            )
            raise UserError(f"{spec.name}={value} is not known. {advice}")
        if spec.choices and not spec.or_class:
            require_choice(spec.name, value, spec.choices)
        if spec.range and not spec.range.contains(value):
            raise _must_be(spec, value, spec.range.description)
        if spec.limit and not within_limit(value, spec.limit):
            raise UserError(
                f"{spec.name}={as_override(value)} is past the limit of {describe_limit(spec.limit)}. "
                f"For example: {example_of(spec.name)}"
            )
        # OmegaConf lets a list or a table into a list of strings.
        if spec.type == list[str] and any(isinstance(item, list | dict) for item in value):
            raise wrong_type(spec, value)


def wrong_type(spec: KeySpec, value: Any) -> UserError:
    """Return the error for a value that does not have its key's type."""
    return _must_be(spec, value, _expected(spec))


def unresolved(error: OmegaConfBaseException) -> UserError:
    """Return the error for a `${...}` interpolation or a `???` that OmegaConf could not resolve."""
    if error.parent_node is None:
        return UserError(f"A ${{...}} in the config cannot be resolved.\n{_INTERPOLATION_SYNTAX}")
    key = re.sub(r"\[\d+\]", "", str(error.full_key))
    text = _unresolved_text(error)
    if isinstance(error, MissingMandatoryValue):
        example = f", as in {example_of(key)}" if key in KEYS else ""
        return UserError(f"{key}=??? has no value. Give it one{example}.")
    if isinstance(error, InterpolationValidationError) and key in KEYS:
        return wrong_type(KEYS[key], text)
    for variable in re.findall(r"\$\{oc\.env:(\w+)\}", text):
        if variable not in os.environ:
            return UserError(
                f"{key}={text} reads the environment variable {variable}, which is not set. "
                f"Set it, or give a default, as in ${{oc.env:{variable},VALUE}}."
            )
    for target in re.findall(r"\$\{(\w[\w.]*)\}", text):
        if target == key:
            return UserError(f"{key}={text} refers to itself.\n{_INTERPOLATION_SYNTAX}")
        if target not in KEYS and target not in SECTIONS and not target.startswith("hydra."):
            suggestion = suggest_key(target)
            guess = f" Did you mean ${{{suggestion.key}}}?" if suggestion and suggestion.key in KEYS else ""
            return UserError(
                f"{key}={text} refers to {target}, which is not a config key.{guess}\n{_INTERPOLATION_SYNTAX}"
            )
    return UserError(
        f"{key}={text} cannot be resolved: what it refers to does not exist, has no value or refers back to it.\n"
        f"{_INTERPOLATION_SYNTAX}"
    )


def as_override(value: Any) -> str:
    """Format a value as it would be typed after the `=` of an override."""
    if value is None:
        return "null"
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, list):
        return "[" + ",".join(as_override(item) for item in value) + "]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{name}:{as_override(item)}" for name, item in value.items()) + "}"
    return str(value) or "''"


def split_optional(kind: Any) -> tuple[Any, bool]:
    """Return a key's type without its `| None`, and whether it had one."""
    if isinstance(kind, types.UnionType):
        return typing.get_args(kind)[0], True
    return kind, False


@functools.cache
def _holder_of(kind: Any) -> type:
    """Return a dataclass with one field of this type, on which OmegaConf can try a value."""
    return dataclasses.make_dataclass("Holder", [("value", kind)])


def _unresolved_text(error: OmegaConfBaseException) -> str:
    """Return the value that could not be resolved, as it was written."""
    value: Any = OmegaConf.to_container(error.parent_node)
    if isinstance(value, list) or error.key in value:
        return str(value[error.key])
    # After OmegaConf.select, the node is the root and the key is dotted.
    for name in error.key.split("."):
        value = value[name]
    return str(value)


def _is_deferred(value: Any) -> bool:
    """Whether the value is an interpolation or `???`, so that its type is not known yet."""
    return isinstance(value, str) and (value == "???" or "${" in value)


def _expected(spec: KeySpec) -> str:
    kind, optional = split_optional(spec.type)
    if spec.choices:
        text = f"one of {', '.join(spec.choices)}"
        if spec.or_class:
            text += ", or a class path"
    elif spec.range and kind in (int, float):
        text = f"{_TYPE_NAMES[kind]} that is {spec.range.description}"
    elif spec.range:
        text = f"{_TYPE_NAMES[kind]} ({spec.range.description})"
    else:
        text = _TYPE_NAMES[kind]
    return f"{text}, or null" if optional else text


def _must_be(spec: KeySpec, value: Any, expected: str) -> UserError:
    return UserError(f"{spec.name}={as_override(value)} must be {expected}. For example: {example_of(spec.name)}")


def _nested(key: str, value: Any) -> str:
    """Return the YAML for a dotted key, such as `optim: {lr: 0.001}`."""
    section, _, rest = key.partition(".")
    if not rest:
        return f"{section}: {as_override(value)}"
    return f"{section}: {{{_nested(rest, value)}}}"
