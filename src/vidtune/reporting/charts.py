"""The layout of line charts: their axes, ticks and the position of each point. `templates/parts.html` draws the SVG."""

import math
from collections.abc import Callable
from typing import NamedTuple

from vidtune.reporting.curves import Curves
from vidtune.reporting.seeds import SeedGroup

# Okabe and Ito's colors, which stay distinct under color blindness, and three more.
COLORS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#cc79a7", "#56b4e9", "#8a6bd1", "#a39b1c", "#8c8c8c")
# The lengths of a dash and of a gap, which tell lines apart once the colors have run out.
_DASHES = ((), (6, 3), (2, 3))

# The position of each tick along its axis, with its label.
Ticks = list[tuple[float, str]]

# The size of the picture and the edges of its plot area, in SVG units. In SVG, y grows downwards.
WIDTH, HEIGHT = 480, 260
LEFT, RIGHT, TOP, BOTTOM = 54, 466, 10, 222
# The gap that keeps the highest and the lowest point off the edges of the plot area.
_Y_PADDING = 6


class Line(NamedTuple):
    """One group of runs in a chart."""

    group: SeedGroup
    # Each point has its x and y position and its tooltip.
    points: list[tuple[float, float, str]]
    # The outline of the spread over seeds. It is empty for a single run.
    band: list[tuple[float, float]]


class Chart(NamedTuple):
    """A line chart that is ready to draw. All positions are in SVG units."""

    curves: Curves
    x_ticks: Ticks
    y_ticks: Ticks
    lines: list[Line]


def stroke(number: int) -> tuple[str, tuple[int, ...]]:
    """Return the color and the dashes of the line with this number, in the report and in the figures alike."""
    return COLORS[number % len(COLORS)], _DASHES[number // len(COLORS) % len(_DASHES)]


def chart(curves: Curves) -> Chart:
    """Lay out a chart with a line for each group of runs, and a band around each line that has several seeds."""
    points = [point for line in curves.lines.values() for point in line]
    xs = [x for x, _ in points]
    lowest, highest = min(mean.low for _, mean in points), max(mean.high for _, mean in points)
    x_position, x_ticks = _axis(min(0, *xs), max(xs), LEFT, RIGHT, logarithmic=False)
    y_position, y_ticks = _axis(lowest, highest, BOTTOM - _Y_PADDING, TOP + _Y_PADDING, curves.logarithmic)

    lines = []
    for group, means in curves.lines.items():
        drawn = [(x_position(x), y_position(mean.value), f"{curves.x_label} {x:g}: {mean}") for x, mean in means]
        edges = [(x, mean.high) for x, mean in means] + [(x, mean.low) for x, mean in reversed(means)]
        band = [(x_position(x), y_position(y)) for x, y in edges] if len(group.runs) > 1 else []
        lines.append(Line(group, drawn, band))
    return Chart(curves, x_ticks, y_ticks, lines)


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
