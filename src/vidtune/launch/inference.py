"""Turns a run's config into one for sampling from it, for `vidtune sample` and `vidtune evaluate`."""

import dataclasses
from collections.abc import Sequence

from vidtune.config.overrides import parse_override
from vidtune.config.schema import (
    Config,
    HardwareConfig,
    MemoryConfig,
    SelectConfig,
    SpeedConfig,
    StrategyConfig,
)

_MEMORY_SETTINGS = ("stream_frozen", "offload_idle_expert", "chunks", "text_encoder", "vae")
# The values of `speed.attention` that work on every machine.
_PORTABLE_ATTENTION = ("auto", "sdpa", "math")
# The keys and sections that have an effect on any job that samples.
INFERENCE_KEYS = (
    *("model", "data", "precision", "speed.attention", "hardware.host_gib"),
    *(f"memory.{name}" for name in _MEMORY_SETTINGS),
)


def without_training(config: Config) -> Config:
    """Drop the settings that describe how and where a run trained, so that sampling is not held to their limits."""
    return dataclasses.replace(
        config,
        # Every weight of the model is frozen, as under a LoRA, and so can be quantized or swapped.
        select=SelectConfig(mode="lora"),
        strategy=StrategyConfig(backend="auto"),
        memory=MemoryConfig(**{name: getattr(config.memory, name) for name in _MEMORY_SETTINGS}),
        speed=SpeedConfig(attention=config.speed.attention),
        hardware=HardwareConfig(host_gib=config.hardware.host_gib),
    )


def release_kernel(config: Config, overrides: Sequence[str]) -> str | None:
    """Replace the attention kernel that the run named by `auto`, in place, and return its name if there was one.

    A run may be sampled on a machine that lacks its kernel, so only a kernel that an override asks for now must run.
    """
    kernel = config.speed.attention
    is_asked_for = any(parse_override(text).key_or_group == "speed.attention" for text in overrides)
    if kernel in _PORTABLE_ATTENTION or is_asked_for:
        return None
    config.speed.attention = "auto"
    return kernel
