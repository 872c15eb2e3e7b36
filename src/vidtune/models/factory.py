"""Builds the adapter that the `model` config names, around the model's components. No weights are read."""

from vidtune.config.class_paths import check_options, import_class
from vidtune.config.loras import LoraEntry
from vidtune.config.schema import ModelConfig
from vidtune.loading.loras.merged import MergedLoraParts
from vidtune.loading.parts import Parts
from vidtune.models.adapter import Adapter
from vidtune.models.control_pipelines import require_pipeline
from vidtune.models.sources import Replacements, open_parts


def open_adapter(config: ModelConfig, replacements: Replacements | None = None) -> Adapter:
    """Import the adapter's class, check its options, and construct it. For a hub model, this downloads the configs.

    `replacements` are files that are already open, and that replace components as `model.components` does.
    """
    adapter_class = _checked_adapter_class(config)
    parts = open_parts(config, lambda parts: _trained(_construct(adapter_class, parts, config)), replacements)
    return adapter_around(parts, config)


def adapter_around(parts: Parts, config: ModelConfig) -> Adapter:
    """Construct the config's adapter around these components, with `model.loras` merged into them."""
    adapter_class = _checked_adapter_class(config)
    adapter = _construct(adapter_class, parts, config)
    if not config.loras:
        return adapter
    # Only an adapter knows which component trains, and so which one a LoRA is for.
    entries = [LoraEntry(**entry) for entry in config.loras]
    return adapter_class(MergedLoraParts(parts, entries, _trained(adapter), adapter.denoisers()), **config.options)


def _trained(adapter: Adapter) -> list[str]:
    return [expert.denoiser for expert in adapter.experts().values()] or [adapter.denoiser]


def _construct(adapter_class: type[Adapter], parts: Parts, config: ModelConfig) -> Adapter:
    if parts.pipeline not in adapter_class.pipelines:
        require_pipeline(parts, adapter_class.pipelines, adapter_class.__name__)
    return adapter_class(parts, **config.options)


def _checked_adapter_class(config: ModelConfig) -> type[Adapter]:
    adapter_class = import_class("model.adapter", config.adapter, Adapter, "vidtune.Adapter")  # type: ignore[type-abstract]
    check_options("model.options", adapter_class, config.options, given=1)  # The first argument is `parts`.
    return adapter_class
