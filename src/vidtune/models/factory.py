"""From the `model` config to an adapter. No weight is read."""

import importlib
import inspect
import types
import typing
from pathlib import Path
from typing import Any

from vidtune.config.schema import ModelConfig
from vidtune.errors import UserError, require_choice
from vidtune.loading.parts import Parts, bundled
from vidtune.loading.pretrained import FolderParts, HubParts, download_configs, require_diffusers_format, wrong_family
from vidtune.loading.random_weights import DescribedParts, RandomisedFolder
from vidtune.models.adapter import Adapter

# The one pretrained model that needs no path. scripts/toy makes it.
TOY = Path(__file__).parent / "toy"


def open_adapter(config: ModelConfig) -> Adapter:
    kind = _adapter_class(config.adapter)
    _check_options(kind, config.options)
    parts = _open_parts(config)
    if parts.pipeline not in kind.pipelines:
        raise wrong_family(parts, kind.__name__)
    return kind(parts, **config.options)


def uses_preset_weights(config: ModelConfig) -> bool:
    """Whether `model.path` is still what the preset says, so that the bundled descriptions are of that model."""
    if config.path is None or config.architecture is None:
        return config.path is None
    return config.revision is None and config.path == bundled("architecture", config.architecture).get("repo")


def _open_parts(config: ModelConfig) -> Parts:
    if config.weights == "miniature":
        if not uses_preset_weights(config):
            raise UserError(f"model.path={config.path} has no effect with model.weights=miniature. Remove one.")
        return DescribedParts(f"the {config.miniature} miniature", bundled("miniature", config.miniature))
    if config.weights == "random" and uses_preset_weights(config):
        return DescribedParts(f"{config.architecture} (random weights)", bundled("architecture", config.architecture))
    path = config.path or str(TOY)
    local = Path(path).is_absolute()
    if local and config.revision is not None:
        raise UserError(f"model.revision={config.revision} has no effect on the folder {path}. Remove it.")
    folder = Path(path) if local else download_configs(path, config.revision)
    require_diffusers_format(folder, path)
    stored = FolderParts(folder) if local else HubParts(folder, path)
    return RandomisedFolder(stored) if config.weights == "random" else stored


def _adapter_class(path: str) -> type[Adapter]:
    module, _, name = path.rpartition(".")
    try:
        kind = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise UserError(
            f"model.adapter={path} cannot be imported: {error}.\n"
            "Install it, or put its module in a --config-dir folder."
        ) from error
    if not (inspect.isclass(kind) and issubclass(kind, Adapter)):
        raise UserError(f"model.adapter={path} is not a subclass of vidtune.Adapter.")
    if inspect.isabstract(kind):
        raise UserError(f"model.adapter={path} still has to define {', '.join(sorted(kind.__abstractmethods__))}.")
    return kind


def _check_options(kind: type[Adapter], options: dict[str, Any]) -> None:
    accepted = list(inspect.signature(kind).parameters)[1:]
    hints = typing.get_type_hints(kind.__init__)
    for name, value in options.items():
        require_choice("model.options", name, accepted)
        if name in hints and not _is_a(value, hints[name]):
            wanted = getattr(hints[name], "__name__", hints[name])
            raise UserError(f"model.options.{name}={value} has the wrong type. It must be {wanted}.")


def _is_a(value: Any, hint: Any) -> bool:
    origin = typing.get_origin(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_is_a(value, option) for option in typing.get_args(hint))
    kind = origin or hint
    return kind is Any or not inspect.isclass(kind) or isinstance(value, int | float if kind is float else kind)
