"""The geometry of line charts. The page's template draws it as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

Points = Sequence[tuple[float, float]]
WIDTH, HEIGHT = 480, 260
LEFT, RIGHT, TOP, BOTTOM = 54, 466, 10, 222
_MOST_POINTS = 120
_LOG_ABOVE_RATIO = 8


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    logarithmic: bool
    # Places in the picture, each with its text.
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    # For each run's number: places in the picture, each with its text.
    lines: dict[int, list[tuple[float, float, str]]]


def chart(title: str, x_label: str, series: Mapping[int, Points], linear: bool = False) -> Chart | None:
    """None if there is nothing to draw. A wide range gets a logarithmic axis, unless `linear`."""
    series = {run: kept for run, points in series.items() if (kept := [p for p in points if math.isfinite(p[1])])}
    if not series:
        return None
    xs, ys = ([point[axis] for points in series.values() for point in points] for axis in (0, 1))
    logarithmic = not linear and min(ys) > 0 and max(ys) / min(ys) > _LOG_ABOVE_RATIO
    across, x_ticks = _axis(min(0, *xs), max(xs), LEFT, RIGHT, logarithmic=False)
    up, y_ticks = _axis(min(ys), max(ys), BOTTOM - 6, TOP + 6, logarithmic)
    lines = {
        run: [(across(x), up(y), f"{x_label} {x:g}: {y:.4g}") for x, y in points] for run, points in series.items()
    }
    return Chart(title, x_label, logarithmic, x_ticks, y_ticks, lines)


def averaged(points: Points, window: int = 1) -> Points:
    """Means over at least `window` points, and over enough of them to keep a long run's page small."""
    size = max(1, window, math.ceil(len(points) / _MOST_POINTS))
    windows = (points[start : start + size] for start in range(0, len(points), size))
    return [(some[-1][0], fmean(y for _, y in some)) for some in windows]


def _axis(
    low: float, high: float, start: float, end: float, logarithmic: bool
) -> tuple[Callable[[float], float], list[tuple[float, str]]]:
    if math.isclose(low, high):
        low, high = low - (abs(low) or 1) / 2, high + (abs(high) or 1) / 2
    scale: Callable[[float], float] = math.log10 if logarithmic else float

    def place(value: float) -> float:
        return round(start + (end - start) * (scale(value) - scale(low)) / (scale(high) - scale(low)), 1)

    ticks = _decades(low, high) if logarithmic else _round_numbers(low, high)
    return place, [(place(tick), f"{tick:g}") for tick in ticks]


def _round_numbers(low: float, high: float) -> list[float]:
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    step = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6.001)
    return [step * count for count in range(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)]


def _decades(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 2, 5) if len(powers) <= 4 else (1,)
    ticks = [factor * 10.0**power for power in powers[:: math.ceil(len(powers) / 8)] for factor in factors]
    return [tick for tick in ticks if low <= tick <= high]
