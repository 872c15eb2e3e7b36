"""Imports the classes that a config names by their paths, and checks the options that are given to them."""

import importlib
import inspect
import types
import typing
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from vidtune.config.schema import Config
from vidtune.errors import UserError, require_choice

T = TypeVar("T")


def class_paths(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the key and the path of every class that a job with this config would import."""
    yield "model.adapter", config.model.adapter


def import_class(key: str, path: str, base: type[T], base_name: str) -> type[T]:
    """Import the class at `path`, which the config key `key` names.

    Raises:
        UserError: If it cannot be imported, is abstract, or is not a subclass of `base`, which users know as
            `base_name`.
    """
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{key}={path} cannot be imported: {error}.\nInstall it, or put its module in a --config-dir folder."
        ) from error
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise UserError(f"{key}={path} is not a subclass of {base_name}.")
    if inspect.isabstract(found):
        missing = sorted(typing.cast(Any, found).__abstractmethods__)
        raise UserError(f"{key}={path} still has to define {', '.join(missing)}.")
    return found


def check_options(key: str, cls: type[Any], options: Mapping[str, Any], given: int = 0) -> None:
    """Refuse options that the constructor does not take, or that do not match its annotations.

    Args:
        key: The config key that holds the options, such as `model.options`.
        cls: The class that will receive them.
        options: The options, by name.
        given: The number of leading arguments that vidtune itself passes to the constructor.
    """
    accepted = list(inspect.signature(cls).parameters)[given:]
    hints = typing.get_type_hints(cls.__init__)
    for name, value in options.items():
        require_choice(key, name, accepted)
        if name in hints and not _matches_hint(value, hints[name]):
            wanted = getattr(hints[name], "__name__", hints[name])
            raise UserError(f"{key}.{name}={value} has the wrong type. It must be {wanted}.")


def _matches_hint(value: Any, hint: Any) -> bool:
    """Check a value against the outermost type of an annotation. An annotation that is not a class accepts anything."""
    origin = typing.get_origin(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_matches_hint(value, option) for option in typing.get_args(hint))
    expected = origin or hint
    if expected is Any or not inspect.isclass(expected):
        return True
    if expected is float:
        return isinstance(value, int | float)
    return isinstance(value, expected)
