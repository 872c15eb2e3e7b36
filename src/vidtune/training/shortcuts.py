"""Which steps route tokens, and which share of them. See docs/shortcuts.md.

The choice follows from the seed and the step alone. So all ranks make the same one, and none waits for a rank that
has more tokens.
"""

import itertools
from dataclasses import dataclass
from typing import Any, NamedTuple

from vidtune.config.schema import Config
from vidtune.data.order import SampleSpec
from vidtune.denoiser.expert_schedule import ExpertSchedule
from vidtune.objectives import TimestepSampler
from vidtune.types import Bucket

# A range of noise levels that a step's first clip fell into is almost certainly met again within this many draws.
_MAX_DRAWS = 10_000


class Routing(NamedTuple):
    """What `speed.shortcuts=auto` chooses, or the user sets. The default routes nothing.

    Attributes:
        ratio: The share of the tokens that a routed step drops, as in `speed.token_routing`.
        lowest: The lowest noise level at which steps are routed, as in `speed.token_routing_levels`.
        highest: The highest such level.
    """

    ratio: float = 0.0
    lowest: float = 0.0
    highest: float = 1.0

    @property
    def overrides(self) -> list[str]:
        """The overrides that ask for this routing."""
        overrides = [f"speed.token_routing={self.ratio:g}"] if self.ratio else []
        if (self.lowest, self.highest) != (0, 1):
            overrides.append(f"speed.token_routing_levels=[{self.lowest:g},{self.highest:g}]")
        return overrides


@dataclass
class RoutingSchedule:
    """Gives each step its routing ratio, and its clips noise levels at which that ratio applies.

    The level of a step's first clip decides whether it is routed. The other clips draw theirs until it would decide
    the same. Each clip's level therefore has the distribution that it has without routing.

    Attributes:
        config: The job's config.
        routing: What the user set, or what `speed.shortcuts=auto` chose.
        timesteps: Draws the levels.
        bucket: The size for which the deciding level is drawn, since some families shift their levels by size.
    """

    config: Config
    routing: Routing
    timesteps: TimestepSampler | ExpertSchedule
    bucket: Bucket

    def ratio_at(self, step: int) -> float:
        """Return the share of the tokens that a step drops. Steps count from 1."""
        if not self.routing.ratio:
            return 0.0
        level, _ = self.timesteps.draw((self.config.train.seed, step, 0), step, self.bucket)
        return self._ratio(step, level)

    def draw(self, spec: SampleSpec) -> tuple[float, float]:
        """Return a sample's noise level and its loss weight."""
        step = spec.key[1]
        ratio = self.ratio_at(step)
        for key in itertools.chain([spec.key], ((*spec.key, attempt) for attempt in range(_MAX_DRAWS))):
            level, weight = self.timesteps.draw(key, step, spec.item.bucket)
            if self._ratio(step, level) == ratio:
                break
        return level, weight

    def state_dict(self) -> dict[str, Any]:
        """Return what `speed.shortcuts=auto` chose, and the ratio that the user asked it to try, if any."""
        return {"asked": self.config.speed.token_routing, "chosen": self.routing._asdict()}

    def _ratio(self, step: int, level: float) -> float:
        is_early = (step - 1) / self.config.train.steps < self.config.speed.token_routing_until
        return self.routing.ratio if is_early and self.routing.lowest <= level <= self.routing.highest else 0.0
