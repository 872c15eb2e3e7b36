"""Which steps train on fewer tokens, through token routing or at half the size. See docs/shortcuts.md.

The choice follows from the seed and the step alone. So all ranks make the same one, and none waits for a rank whose
clips are larger.
"""

import dataclasses
import itertools
import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from vidtune.config.schema import Config, SpeedConfig
from vidtune.data.order import SampleSpec
from vidtune.denoiser.expert_schedule import ExpertSchedule
from vidtune.objectives import TimestepSampler
from vidtune.types import Bucket, Geometry

# A range of noise levels that a step's first clip fell into is almost certainly met again within this many draws.
_MAX_DRAWS = 10_000


class Shortcut(NamedTuple):
    """What one step leaves out. The default is an ordinary step.

    Attributes:
        half_size: Whether its clips have half their height and width.
        routing: The share of their tokens that skips the blocks.
    """

    half_size: bool = False
    routing: float = 0.0

    @property
    def token_share(self) -> float:
        """The share of a clip's tokens that the blocks see."""
        return (0.25 if self.half_size else 1.0) * (1 - self.routing)

    def __str__(self) -> str:
        return "half size" if self.half_size else f"routing {self.routing:.0%}"


@dataclass(frozen=True)
class ShortcutSettings:
    """The keys under `speed` that `speed.shortcuts=auto` chooses, under the same names. Checkpoints store them."""

    token_routing: float = 0.0
    token_routing_levels: tuple[float, ...] = (0.0, 1.0)
    half_size_until: float = 0.0
    half_size_levels: tuple[float, ...] = (0.0, 1.0)

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """Pick the settings out of the keys under `speed`, or out of what a checkpoint has stored."""
        own = {field.name: values[field.name] for field in dataclasses.fields(cls)}
        settings: dict[str, Any] = {key: tuple(one) if isinstance(one, list) else one for key, one in own.items()}
        return cls(**settings)

    @property
    def overrides(self) -> list[str]:
        """The overrides that ask for these settings."""
        fields = (field for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return [f"speed.{one.name}={json.dumps(getattr(self, one.name), separators=(',', ':'))}" for one in fields]


@dataclass(frozen=True)
class ShortcutSchedule:
    """Gives each step its shortcut, and its clips noise levels at which that shortcut applies.

    The level of a step's first clip decides the shortcut. The other clips draw theirs until it would decide the same.
    Each clip's level therefore has the distribution that it has without shortcuts.

    Attributes:
        config: The job's config.
        settings: The shortcuts that the user gave, or that `speed.shortcuts=auto` chose.
        timesteps: Draws the levels.
        bucket: The size for which the deciding level is drawn, since some families shift their levels by size.
    """

    config: Config
    settings: ShortcutSettings
    timesteps: TimestepSampler | ExpertSchedule
    bucket: Bucket

    @property
    def is_on(self) -> bool:
        """Whether any step may take a shortcut."""
        return self.settings != ShortcutSettings()

    def at(self, step: int) -> Shortcut:
        """Return the shortcut of a step. Steps count from 1."""
        if not self.is_on:
            return Shortcut()
        level, _ = self.timesteps.draw((self.config.train.seed, step, 0), step, self.bucket)
        return self._shortcut(step, level)

    def draw(self, spec: SampleSpec, shortcut: Shortcut) -> tuple[float, float]:
        """Return the noise level and its loss weight for a full-size sample of a step that takes `shortcut`."""
        step = spec.key[1]
        for key in itertools.chain([spec.key], ((*spec.key, attempt) for attempt in range(_MAX_DRAWS))):
            level, weight = self.timesteps.draw(key, step, spec.item.bucket)
            if self._shortcut(step, level) == shortcut:
                break
        return level, weight

    def state_dict(self) -> dict[str, Any]:
        """Return what `speed.shortcuts=auto` chose, and the user's own settings from which it chose that."""
        asked = ShortcutSettings.of(vars(self.config.speed))
        return {"asked": asked.overrides, "chosen": dataclasses.asdict(self.settings)}

    def _shortcut(self, step: int, level: float) -> Shortcut:
        settings, progress = self.settings, (step - 1) / self.config.train.steps
        if progress < settings.half_size_until and _is_within(level, settings.half_size_levels):
            return Shortcut(half_size=True)
        if progress < self.config.speed.token_routing_until and _is_within(level, settings.token_routing_levels):
            return Shortcut(routing=settings.token_routing)
        return Shortcut()


def _is_within(level: float, levels: tuple[float, ...]) -> bool:
    return levels[0] <= level <= levels[1]


def may_halve(speed: SpeedConfig) -> bool:
    """Return whether any step may be at half size, so that the cache needs both sizes."""
    return speed.shortcuts == "auto" or speed.half_size_until > 0


def at_half_size(spec: SampleSpec, geometry: Geometry) -> SampleSpec:
    """Return the same window of the same clip at half its height and width, as nearly as the model allows.

    The smaller pixels are encoded afresh, because resized latents are not what the VAE would make of them.
    """
    frames, *size = spec.item.bucket
    height, width = (geometry.nearest_side(side / 2) for side in size)
    return dataclasses.replace(spec, item=dataclasses.replace(spec.item, bucket=Bucket(frames, height, width)))
