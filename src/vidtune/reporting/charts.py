"""The layout of line charts: their axes, ticks and the position of each point. `templates/parts.html` draws the SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

# The (x, y) values of one curve.
Points = Sequence[tuple[float, float]]
# The position of each tick along its axis, with its label.
Ticks = list[tuple[float, str]]

# The size of the picture and the edges of its plot area, in SVG units. In SVG, y grows downwards.
WIDTH, HEIGHT = 480, 260
LEFT, RIGHT, TOP, BOTTOM = 54, 466, 10, 222
# The gap that keeps the highest and the lowest point off the edges of the plot area.
_Y_PADDING = 6
_MAX_POINTS = 120
# The y axis is logarithmic if the largest value is more than this many times the smallest.
_LOG_SCALE_RATIO = 8


@dataclass(frozen=True)
class Chart:
    """A line chart that is ready to draw. All positions are in SVG units."""

    title: str
    x_label: str
    # Whether the y axis is logarithmic. The x axis never is.
    logarithmic: bool
    x_ticks: Ticks
    y_ticks: Ticks
    # The points of each run's line, by the run's index. Each has its x and y position and its tooltip.
    lines: dict[int, list[tuple[float, float, str]]]


def chart(title: str, x_label: str, series: Mapping[int, Points], linear: bool = False) -> Chart | None:
    """Lay out a chart with a line for each run, or return None if there is nothing to draw.

    `series` has each run's points by the run's index. Points whose y is not finite are dropped. Positive values that
    span a wide range get a logarithmic y axis, unless `linear` is set.
    """
    curves = {}
    for run, points in series.items():
        finite = [(x, y) for x, y in points if math.isfinite(y)]
        if finite:
            curves[run] = finite
    if not curves:
        return None

    xs = [x for points in curves.values() for x, _ in points]
    ys = [y for points in curves.values() for _, y in points]
    logarithmic = not linear and min(ys) > 0 and max(ys) / min(ys) > _LOG_SCALE_RATIO
    x_position, x_ticks = _axis(min(0, *xs), max(xs), LEFT, RIGHT, logarithmic=False)
    y_position, y_ticks = _axis(min(ys), max(ys), BOTTOM - _Y_PADDING, TOP + _Y_PADDING, logarithmic)

    lines = {}
    for run, points in curves.items():
        lines[run] = [(x_position(x), y_position(y), f"{x_label} {x:g}: {y:.4g}") for x, y in points]
    return Chart(title, x_label, logarithmic, x_ticks, y_ticks, lines)


def averaged(points: Points, window: int = 1) -> Points:
    """Replace each group of `window` consecutive points by one, which has their mean y and their last x.

    The groups of a long curve are made larger, so that the page stays small.
    """
    size = max(1, window, math.ceil(len(points) / _MAX_POINTS))
    means = []
    for start in range(0, len(points), size):
        group = points[start : start + size]
        last_x = group[-1][0]
        means.append((last_x, fmean(y for _, y in group)))
    return means


def _axis(
    low: float, high: float, start: float, end: float, logarithmic: bool
) -> tuple[Callable[[float], float], Ticks]:
    """Return a function that maps the values from `low` to `high` onto the positions `start` to `end`, and ticks."""
    if math.isclose(low, high):
        # A constant curve gets a range around its value.
        low -= (abs(low) or 1) / 2
        high += (abs(high) or 1) / 2
    scale: Callable[[float], float] = math.log10 if logarithmic else float

    def position(value: float) -> float:
        return round(start + (end - start) * (scale(value) - scale(low)) / (scale(high) - scale(low)), 1)

    values = _log_ticks(low, high) if logarithmic else _linear_ticks(low, high)
    return position, [(position(value), f"{value:g}") for value in values]


def _linear_ticks(low: float, high: float) -> list[float]:
    """Return evenly spaced values in the range, at most seven, whose spacing is 1, 2 or 5 times a power of ten."""
    unit = 10.0 ** math.floor(math.log10((high - low) / 6))
    # Here and below, the small tolerances keep a rounding error from changing the spacing or dropping an end.
    spacing = next(unit * factor for factor in (1, 2, 5, 10) if (high - low) / (unit * factor) <= 6.001)
    first = math.ceil(low / spacing - 1e-9)
    last = math.floor(high / spacing + 1e-9)
    return [spacing * multiple for multiple in range(first, last + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    """Return at most eight powers of ten in the range. A range of few decades also gets 2 and 5 times each power."""
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    factors = (1, 2, 5) if len(powers) <= 4 else (1,)
    stride = math.ceil(len(powers) / 8)
    ticks = [factor * 10.0**power for power in powers[::stride] for factor in factors]
    return [tick for tick in ticks if low <= tick <= high]
