"""Builds the adapter that the `model` config names, around the model's components. No weights are read."""

import importlib
import inspect
import types
import typing
from typing import Any

from vidtune.config.loras import LoraEntry
from vidtune.config.schema import ModelConfig
from vidtune.errors import UserError, require_choice
from vidtune.loading.loras.merged import MergedLoraParts
from vidtune.loading.parts import Parts
from vidtune.loading.pretrained import wrong_family
from vidtune.models.adapter import Adapter
from vidtune.models.sources import Replacements, open_parts


def open_adapter(config: ModelConfig, replacements: Replacements | None = None) -> Adapter:
    """Import the adapter's class, check its options, and construct it. For a hub model, this downloads the configs.

    `replacements` are files that are already open, and that replace components as `model.components` does.
    """
    adapter_class = _checked_adapter_class(config)
    parts = open_parts(config, lambda parts: _construct(adapter_class, parts, config).denoiser, replacements)
    return adapter_around(parts, config)


def adapter_around(parts: Parts, config: ModelConfig) -> Adapter:
    """Construct the config's adapter around these components, with `model.loras` merged into them."""
    adapter_class = _checked_adapter_class(config)
    adapter = _construct(adapter_class, parts, config)
    if not config.loras:
        return adapter
    # Only an adapter knows which component trains, and so which one a LoRA is for.
    entries = [LoraEntry(**entry) for entry in config.loras]
    return adapter_class(MergedLoraParts(parts, entries, adapter.denoiser, adapter.denoisers()), **config.options)


def _construct(adapter_class: type[Adapter], parts: Parts, config: ModelConfig) -> Adapter:
    if parts.pipeline not in adapter_class.pipelines:
        raise wrong_family(parts, adapter_class.__name__)
    return adapter_class(parts, **config.options)


def _checked_adapter_class(config: ModelConfig) -> type[Adapter]:
    adapter_class = _import_adapter_class(config.adapter)
    _check_options(adapter_class, config.options)
    return adapter_class


def _import_adapter_class(path: str) -> type[Adapter]:
    module, _, name = path.rpartition(".")
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise UserError(
            f"model.adapter={path} cannot be imported: {error}.\n"
            "Install it, or put its module in a --config-dir folder."
        ) from error
    if not (inspect.isclass(found) and issubclass(found, Adapter)):
        raise UserError(f"model.adapter={path} is not a subclass of vidtune.Adapter.")
    if inspect.isabstract(found):
        raise UserError(f"model.adapter={path} still has to define {', '.join(sorted(found.__abstractmethods__))}.")
    return found


def _check_options(adapter_class: type[Adapter], options: dict[str, Any]) -> None:
    """Refuse `model.options` that the constructor does not take, or that do not match its annotations."""
    accepted = list(inspect.signature(adapter_class).parameters)[1:]  # The first parameter is `parts`.
    hints = typing.get_type_hints(adapter_class.__init__)
    for name, value in options.items():
        require_choice("model.options", name, accepted)
        if name in hints and not _matches_hint(value, hints[name]):
            wanted = getattr(hints[name], "__name__", hints[name])
            raise UserError(f"model.options.{name}={value} has the wrong type. It must be {wanted}.")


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
