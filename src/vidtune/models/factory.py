"""Builds the adapter that the `model` config names, around the model's components. No weights are read."""

import importlib
import inspect
import types
import typing
from pathlib import Path
from typing import Any

from vidtune.config.loras import LoraEntry
from vidtune.config.schema import ModelConfig
from vidtune.errors import UserError, require_choice
from vidtune.loading.loras.merged import MergedLoraParts
from vidtune.loading.original_formats import require_diffusers_format
from vidtune.loading.parts import Parts, bundled
from vidtune.loading.pretrained import FolderParts, HubParts, download_configs, wrong_family
from vidtune.loading.random_weights import DescribedParts, RandomisedFolder
from vidtune.models.adapter import Adapter
from vidtune.models.easyanimate_v3 import release

# The tiny pretrained model that ships with the package, and is used when `model.path` is unset. scripts/toy makes it.
TOY = Path(__file__).parent / "toy"


def open_adapter(config: ModelConfig) -> Adapter:
    """Import the adapter's class, check its options, and construct it. For a hub model, this downloads the configs."""
    adapter_class = _import_adapter_class(config.adapter)
    _check_options(adapter_class, config.options)
    parts = _open_parts(config)
    if parts.pipeline not in adapter_class.pipelines:
        raise wrong_family(parts, adapter_class.__name__)
    adapter = adapter_class(parts, **config.options)
    if not config.loras:
        return adapter
    # Only an adapter knows which component trains, and so which one a LoRA is for.
    entries = [LoraEntry(**entry) for entry in config.loras]
    return adapter_class(MergedLoraParts(parts, entries, adapter.denoiser, adapter.denoisers()), **config.options)


def uses_preset_weights(config: ModelConfig) -> bool:
    """Return whether `model.path` is still the preset's, so that the bundled descriptions are of that model."""
    if config.path is None:
        return True
    if config.architecture is None or config.revision is not None:
        return False
    return config.path == bundled("architecture", config.architecture).get("repo")


def _open_parts(config: ModelConfig) -> Parts:
    """Choose the source of the components from `model.weights` and `model.path`."""
    if config.weights == "miniature":
        if not uses_preset_weights(config):
            raise UserError(f"model.path={config.path} has no effect with model.weights=miniature. Remove one.")
        return DescribedParts(f"the {config.miniature} miniature", bundled("miniature", config.miniature))
    if config.weights == "random" and uses_preset_weights(config):
        return DescribedParts(f"{config.architecture} (random weights)", bundled("architecture", config.architecture))
    pretrained = _open_pretrained(config.path or str(TOY), config.revision)
    if config.weights == "random":
        return RandomisedFolder(pretrained)
    return pretrained


def _open_pretrained(path: str, revision: str | None) -> FolderParts:
    # Composing the config has made every local path absolute, so any other is the name of a hub repository.
    if not Path(path).is_absolute():
        snapshot = download_configs(path, revision)
        require_diffusers_format(snapshot, path)
        return release.corrected(HubParts.open(snapshot, path))
    if revision is not None:
        raise UserError(f"model.revision={revision} has no effect on the folder {path}. Remove it.")
    require_diffusers_format(Path(path), path)
    return release.corrected(FolderParts.open(Path(path)))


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
