"""Applies the overrides that the planner suggests to a config that is already composed."""

import dataclasses
from collections.abc import Iterable

import yaml

from vidtune.config.schema import Config, StrategyConfig
from vidtune.config.search import BUILT_IN
from vidtune.config.validate import finalise


def amended(config: Config, overrides: Iterable[str]) -> Config:
    """Takes `group=option` for the built-in strategies and precisions, and `section.key=value`."""
    config = dataclasses.replace(config)
    for override in overrides:
        key, _, text = override.partition("=")
        section, _, leaf = key.partition(".")
        if leaf:
            changes = {leaf: yaml.safe_load(text)}
        else:
            changes = yaml.safe_load((BUILT_IN / section / f"{text}.yaml").read_text(encoding="utf-8"))
        if key == "strategy":
            changes = {name: getattr(StrategyConfig, name) for name in ("stage", "offload")} | changes
        setattr(config, section, dataclasses.replace(getattr(config, section), **changes))
    return finalise(config)
