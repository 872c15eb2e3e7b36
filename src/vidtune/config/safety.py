"""The keys that keep a run from being lost. docs/runs.md describes them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from vidtune.config.checks import ABOVE_ZERO, NOT_NEGATIVE, absolute, check_ranges

if TYPE_CHECKING:
    from vidtune.config.schema import Config


@dataclass
class CheckpointConfig:
    every_steps: int = 500
    keep_last: int = 2


@dataclass
class GuardsConfig:
    pass


@dataclass
class EmaConfig:
    pass


@dataclass
class RunConfig:
    dir: str | None = None
    export: bool = True


def settle_safety(config: "Config") -> None:
    check_ranges(config, {"checkpoint.keep_last": ABOVE_ZERO, "checkpoint.every_steps": NOT_NEGATIVE})
    if config.run.dir is not None:
        config.run.dir = str(absolute(config.run.dir))
