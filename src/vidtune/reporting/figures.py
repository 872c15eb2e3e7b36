"""Draws curves and frame strips with matplotlib, at the width of a paper's column or page.

Importing this module imports matplotlib, which takes a second, so the command line does so only when it draws.
"""

import contextlib
import io
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from vidtune.reporting.charts import stroke
from vidtune.reporting.curves import Curves
from vidtune.reporting.seeds import SPREAD, SeedGroup
from vidtune.reporting.strips import Strip
from vidtune.utils.console import printable

# The widths of one column and of both in a two-column paper, such as CVPR's, in inches.
_COLUMN_WIDTH, _PAGE_WIDTH = 3.25, 6.875
_PLOT_HEIGHT = 2.1
_LINE_HEIGHT = 0.145
# About this many characters of a legend fit across one column.
_COLUMN_CHARACTERS = 54
_MAX_MARKED_POINTS = 12
_STYLE: dict[Any, Any] = {
    # STIX comes with matplotlib and matches Times. DejaVu has the symbols and scripts that it lacks.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "font.size": 9,
    "legend.fontsize": 8,
    "legend.title_fontsize": 8,
    "legend.frameon": False,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.grid": True,
    "grid.alpha": 0.3,
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.3,
    "lines.markersize": 2.5,
    "text.usetex": False,
    # Conferences reject the Type 3 fonts that matplotlib embeds by default.
    "pdf.fonttype": 42,
    "ps.fonttype": 42,
    # The same runs then give the same SVG, byte for byte.
    "svg.hashsalt": "vidtune",
}


class PaperFigure(Figure):
    """A figure that keeps its style when it is saved later, and that a notebook shows without pyplot."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Save the figure, with its fonts embedded as TrueType."""
        with matplotlib.rc_context(_STYLE):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(png := io.BytesIO(), format="png", dpi=150)
        return png.getvalue()


def plot_curves(curves: Curves, groups: Sequence[SeedGroup], axes: Axes | None = None) -> Figure:
    """Draw the curves with a legend, in a new figure or in `axes`. A line's color follows its place in `groups`."""
    labels = [textwrap.fill(printable(group.marked(group.name)), _COLUMN_CHARACTERS) for group in curves.lines]
    notes = [f"Lines and bands: {SPREAD}."] if any(len(group.runs) > 1 for group in curves.lines) else []
    notes += textwrap.wrap(curves.caveat or "", _COLUMN_CHARACTERS)
    options: dict[str, Any] = {"labels": labels, "title": "\n".join(notes) or None}
    if axes is not None:
        _as_plain_text(axes.legend(handles=_draw_curves(axes, curves, groups), **options).get_texts())
        figure = axes.get_figure(root=True)
        assert figure is not None
        return figure

    # The legend goes below the plot, where it covers no line however many and long its labels are.
    columns = 2 if max(map(len, labels)) < 0.4 * _COLUMN_CHARACTERS else 1
    lines = len(notes) + -(-sum(label.count("\n") + 1 for label in labels) // columns)
    with _new_figure(_COLUMN_WIDTH, _PLOT_HEIGHT + _LINE_HEIGHT * lines, layout="constrained") as figure:
        handles = _draw_curves(figure.subplots(), curves, groups)
        legend = figure.legend(handles=handles, loc="outside lower center", ncols=columns, labelspacing=0.3, **options)
        _as_plain_text(legend.get_texts())
    return figure


def plot_strip(strip: Strip) -> Figure:
    """Draw each video of a strip as a row of frames, with its label on the left and the caption underneath."""
    margin, gap, label_width = 0.03, 0.025, 1.05
    columns = max(len(row.frames) for row in strip.rows)
    # A strip of a few frames is narrower than the page, so that its frames are not blown up.
    frame_width = min(1.6, (_PAGE_WIDTH - label_width - margin) / columns - gap)
    width = label_width + columns * (frame_width + gap) + margin
    caption = textwrap.wrap(printable(strip.caption), round(18 * (width - label_width)), max_lines=4, placeholder=" …")
    labels = [textwrap.wrap(printable(row.label), 19) for row in strip.rows]
    frame_heights = [frame_width * row.frames[0].height / row.frames[0].width for row in strip.rows]
    heights = [max(frames, 0.125 * len(label)) for frames, label in zip(frame_heights, labels, strict=True)]
    header = _LINE_HEIGHT + margin if strip.times else margin
    height = header + sum(heights) + gap * len(heights) + _LINE_HEIGHT * len(caption) + 2 * margin

    with _new_figure(width, height) as figure:

        def write(x: float, y: float, text: str, **options: Any) -> None:
            figure.text(x / width, y / height, text, parse_math=False, fontsize=8, **options)

        lefts = [label_width + column * (frame_width + gap) for column in range(columns)]
        top = height - header
        for left, seconds in zip(lefts, strip.times or (), strict=False):
            write(left + frame_width / 2, top + gap, f"{seconds:.2f} s", ha="center", va="bottom")
        for row, label, row_height in zip(strip.rows, labels, heights, strict=True):
            write(label_width - 0.06, top - row_height / 2, "\n".join(label), ha="right", va="center")
            for left, frame in zip(lefts, row.frames, strict=False):
                box = (left / width, (top - row_height) / height, frame_width / width, row_height / height)
                axes = figure.add_axes(box)
                # PDF and SVG then hold each frame's own pixels, with no resampling.
                axes.imshow(frame, interpolation="none")
                axes.set_axis_off()
            top -= row_height + gap
        write((label_width + width) / 2, top - margin, "\n".join(caption), ha="center", va="top", style="italic")
    return figure


@contextlib.contextmanager
def _new_figure(width: float, height: float, **options: Any) -> Iterator[PaperFigure]:
    with matplotlib.rc_context(_STYLE):
        yield PaperFigure(figsize=(width, height), **options)


def _draw_curves(axes: Axes, curves: Curves, groups: Sequence[SeedGroup]) -> list[Any]:
    """Draw the lines, the bands and the axes' labels, and return the lines for a legend."""
    handles = []
    for group, points in curves.lines.items():
        number = groups.index(group)
        color, dashes = stroke(number)
        xs, means = zip(*points, strict=True)
        # The best run is drawn on top, and markers tell the lines apart in print without color.
        marker = "osD^v"[number % 5] if len(points) <= _MAX_MARKED_POINTS else None
        values = [mean.value for mean in means]
        handles += axes.plot(xs, values, color=color, linestyle=(0, dashes), marker=marker, zorder=2 + 1 / (2 + number))
        if len(group.runs) > 1:
            lows, highs = [mean.low for mean in means], [mean.high for mean in means]
            axes.fill_between(xs, lows, highs, color=color, alpha=0.2, linewidth=0)
    axes.set_xlabel(curves.x_label.capitalize())
    axes.set_ylabel(printable(curves.title), parse_math=False)
    if curves.x_label == "step":
        axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True))
    if curves.logarithmic:
        axes.set_yscale("log")
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if high / low < 300 else (1,)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    return handles


def _as_plain_text(texts: Sequence[Any]) -> None:
    """Keep matplotlib from reading what lies between two dollar signs in a user's label as a formula."""
    for text in texts:
        text.set_parse_math(False)
