"""The keys that keep a run from being lost. docs/runs.md describes them."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vidtune.config.checks import ABOVE_ZERO, NOT_NEGATIVE, Range, absolute, check_ranges

if TYPE_CHECKING:
    from vidtune.config.schema import Config


@dataclass
class CheckpointConfig:
    every_steps: int = 500
    every_minutes: float = 30.0
    keep_last: int = 2
    keep_best: bool = True
    background_gib: float = 4.0


@dataclass
class GuardsConfig:
    max_skipped_steps: int = 5
    divergence: float | None = 3.0
    update_every_steps: int = 25


@dataclass
class EmaConfig:
    decay: float | None = None


@dataclass
class RunConfig:
    dir: str | None = None
    export: bool = True
    rehearse: bool = True


_RANGES = {
    **dict.fromkeys(("checkpoint.keep_last", "guards.max_skipped_steps"), ABOVE_ZERO),
    **dict.fromkeys(("checkpoint.every_steps", "checkpoint.every_minutes", "checkpoint.background_gib"), NOT_NEGATIVE),
    "guards.update_every_steps": NOT_NEGATIVE,
    "guards.divergence": Range("above 1, or null for no warning", lambda value: 1 < value < math.inf),
    "ema.decay": Range("between 0 and 1, as in 0.999, or null for no EMA", lambda value: 0 < value < 1),
}


def settle_safety(config: "Config") -> None:
    check_ranges(config, _RANGES)
    if config.run.dir is not None:
        config.run.dir = str(absolute(config.run.dir))
