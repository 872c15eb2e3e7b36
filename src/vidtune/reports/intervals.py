"""Paired differences with Student's t intervals."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

CONFIDENCE = 0.95
# Each clip's held-out loss, for each training seed.
Losses = Mapping[int, Mapping[str, float]]


@dataclass(frozen=True)
class Difference:
    mean: float
    # None if there is only one pair.
    margin: float | None
    count: int
    # What the interval covers: "clips" or "seeds".
    unit: str

    @property
    def interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)

    @property
    def clear(self) -> bool:
        """Whether the interval leaves out zero."""
        return self.margin is not None and abs(self.mean) > self.margin

    @property
    def over(self) -> str:
        return f"{self.count} {self.unit if self.count > 1 else self.unit[:-1]}"

    def __str__(self) -> str:
        if not self.margin:
            return f"{self.mean:+.3g}"
        # Both to the margin's second figure.
        places = min(8, max(0, 1 - math.floor(math.log10(self.margin))))
        return f"{self.mean:+.{places}f} ± {self.margin:.{places}f}"


def paired(losses: Losses, reference: Losses) -> Difference:
    """`losses` minus `reference`, on the same clips: seed by seed if they share several, and otherwise clip by clip."""
    if len(seeds := sorted(losses.keys() & reference.keys())) > 1:
        return _summed_up([fmean(losses[seed].values()) - fmean(reference[seed].values()) for seed in seeds], "seeds")

    def at(side: Losses, clip: str) -> float:
        return fmean(side[seed][clip] for seed in seeds or side)

    return _summed_up([at(losses, clip) - at(reference, clip) for clip in next(iter(losses.values()))], "clips")


def _summed_up(differences: Sequence[float], unit: str) -> Difference:
    count = len(differences)
    margin = t_quantile(count - 1) * stdev(differences) / math.sqrt(count) if count > 1 else None
    return Difference(fmean(differences), margin, count, unit)


def t_quantile(freedom: int) -> float:
    """The t within which CONFIDENCE of the distribution lies, by bisection on the angle atan(t / √freedom)."""
    low, high = 0.0, math.pi / 2
    for _ in range(50):
        angle = (low + high) / 2
        low, high = (angle, high) if _share_within(angle, freedom) < CONFIDENCE else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _share_within(angle: float, freedom: int) -> float:
    """The t distribution's closed form for whole degrees of freedom, which spares the command line SciPy."""
    odd = freedom % 2
    term, total = math.cos(angle) ** odd, 0.0
    for power in range(odd, freedom - 1, 2):
        total += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * total) * 2 / math.pi if odd else math.sin(angle) * total
