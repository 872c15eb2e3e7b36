"""Imports the classes that a config names by their paths, and checks the options that are given to them."""

import dataclasses
import importlib
import inspect
import sys
import traceback
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from vidtune.config.schema import Config, LoggerConfig, LossConfig, OptimConfig
from vidtune.errors import UserError, require_choice, suggest

T = TypeVar("T")


def class_paths(config: Config) -> Iterator[tuple[str, str]]:
    """Yield the key and the path of every class that a job with this config would import."""
    yield "model.adapter", config.model.adapter
    named = {
        "loss.name": config.loss.name,
        "objective.distribution": config.objective.distribution,
        "logger.name": config.logger.name,
    }
    # PyTorch's own optimizers and schedulers are as trusted as vidtune is.
    optim = {"optim.name": config.optim.name, "optim.schedule": config.optim.schedule}
    named |= {key: value for key, value in optim.items() if not value.startswith("torch.optim.")}
    yield from ((key, str(value)) for key, value in named.items() if is_class_path(value))
    for key, entries in (("callbacks", config.callbacks), ("validation.metrics", config.validation.metrics)):
        yield from ((key, entry["name"]) for entry in resolve_entries(key, entries))


def without_training_classes(config: Config) -> Config:
    """Return the config with no class in it but the adapter, for a job that uses a trained model and trains nothing."""
    objective = config.objective
    # A stored config is not checked again, so any name with a dot counts, and not only a well-formed path.
    if "." in (objective.distribution or ""):
        objective = dataclasses.replace(objective, distribution=None, options={})
    # Planning memory builds the optimizer, and the library of a built-in one may be missing on this machine.
    plain_optimizer = config.optim.name == OptimConfig.name and "." not in config.optim.schedule
    return dataclasses.replace(
        config,
        loss=LossConfig() if "." in config.loss.name else config.loss,
        objective=objective,
        optim=config.optim if plain_optimizer else OptimConfig(warmup_steps=0),
        callbacks=[],
        validation=dataclasses.replace(config.validation, metrics=[]),
        logger=LoggerConfig() if "." in config.logger.name else config.logger,
    )


def is_class_path(value: object) -> bool:
    """Return whether a config value has the form `module.Class`, and so is not the short name of a built-in."""
    return isinstance(value, str) and "." in value and all(part.isidentifier() for part in value.split("."))


def resolve_entries(key: str, entries: Sequence[Any]) -> list[dict[str, Any]]:
    """Check a list of classes, each a path or a table, and return each as a table of its `name` and its `options`."""
    example = f"'{key}=[my_module.First,{{name:my_module.Second,options:{{every:10}}}}]'"
    resolved = []
    for entry in entries:
        table = entry if isinstance(entry, dict) else {"name": entry}
        if unknown := table.keys() - {"name", "options"}:
            raise UserError(f"{key} has an entry with the key {min(map(str, unknown))}. Write entries as in {example}.")
        name, options = table.get("name"), table.get("options") or {}
        if not is_class_path(name):
            raise UserError(f"{key} has the entry {name}, which is not a class path. Write entries as in {example}.")
        if not isinstance(options, dict):
            raise UserError(f"{key} gives {name} options that are not a table. Write entries as in {example}.")
        resolved.append({"name": name, "options": options})
    return resolved


def construct(key: str, path: str, base: type[T], options_key: str, options: Mapping[str, Any], *given: Any) -> T:
    """Import a subclass of the public class `base`, check its options, and call it with `given` and with them."""
    cls = import_class(key, path, base, f"vidtune.{base.__name__}")
    hints = _type_hints(cls)
    # A config has no paths of its own, only text.
    options = {
        name: Path(value).expanduser() if isinstance(value, str) and hints.get(name) in (Path, Path | None) else value
        for name, value in options.items()
    }
    check_options(options_key, cls, options, len(given))
    return cls(*given, **options)


def construct_each(key: str, entries: Sequence[Any], base: type[T]) -> list[T]:
    """Construct each class of a list that `resolve_entries` accepts."""
    return [
        construct(key, entry["name"], base, f"{key}.{index}.options", entry["options"])
        for index, entry in enumerate(resolve_entries(key, entries))
    ]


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
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # The module was found, and an import of its own failed. The traceback shows which.
        raise UserError(
            f"{key}={path} cannot be imported: {error}.\nInstall it, or put its module in a --config-dir folder."
        ) from error
    if found is None:
        classes = [name for name, value in vars(sys.modules[module]).items() if inspect.isclass(value)]
        raise UserError(f"{key}={path}: {module} has no subclass of {base_name} named {name}. {suggest(name, classes)}")
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise UserError(f"{key}={path} is not a subclass of {base_name}.")
    if inspect.isabstract(found):
        missing = sorted(typing.cast(Any, found).__abstractmethods__)
        raise UserError(f"{key}={path} still has to define {', '.join(missing)}.")
    return found


def constructor_parameters(cls: type[Any], given: int = 0) -> dict[str, inspect.Parameter]:
    """Return the named arguments of a constructor after the first `given`, and those that its `**kwargs` pass on."""
    found: dict[str, inspect.Parameter] = {}
    for owner in cls.__mro__[:-1]:
        parameters = list(inspect.signature(owner).parameters.values())
        named = [one for one in parameters[given:] if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
        found = {one.name: one for one in named} | found
        if not any(one.kind is one.VAR_KEYWORD for one in parameters):
            break
    return found


def check_options(key: str, cls: type[Any], options: Mapping[str, Any], given: int = 0) -> None:
    """Refuse options that are missing, that the constructor does not take, or that do not match its annotations.

    Args:
        key: The config key that holds the options, such as `model.options`.
        cls: The class that will receive them.
        options: The options, by name.
        given: The number of leading arguments that vidtune itself passes to the constructor.
    """
    signature = inspect.signature(cls)
    parameters = list(signature.parameters.values())
    try:
        signature.bind_partial(*[None] * given)
        # In `__init__(self, weight=0.1)`, what vidtune passes first would become the weight.
        fits = all(one.default in (one.empty, None) and one.name not in options for one in parameters[:given])
    except TypeError:
        fits = False
    if not fits:
        raise UserError(f"The constructor of {cls.__name__} must first take what its base class takes, and then {key}.")
    takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
    accepted = [one for one in parameters[given:] if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    hints = _type_hints(cls)
    for name, value in options.items():
        if not takes_any:
            require_choice(key, name, [one.name for one in accepted])
        if name in hints and not _matches_hint(value, hints[name]):
            wanted = getattr(hints[name], "__name__", hints[name])
            raise UserError(f"{key}.{name}={value} has the wrong type. It must be {wanted}.")
    for one in accepted:
        if one.default is one.empty and one.name not in options:
            raise UserError(f"{cls.__name__} has no default for {one.name}. Set {key}.{one.name}.")


def describe_failure(cls: type[Any], error: Exception) -> str:
    """Return an exception as one sentence, with the innermost line of the class's own file that it passed through."""
    text = f"{type(error).__name__}: {error}"
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{text} ({file}, line {lines[-1]})" if lines else text


def _type_hints(cls: type[Any]) -> dict[str, Any]:
    try:
        return typing.get_type_hints(cls.__init__)
    except NameError:
        return {}  # An annotation names something that is imported only for type checkers.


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
    if expected is tuple:
        return isinstance(value, list | tuple)  # A config has only lists.
    return isinstance(value, expected)
