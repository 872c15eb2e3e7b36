"""Measures single frames: where their black bars are, and how blurred they are."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from vidtune.data.video import Crop

# Pixels up to this level out of 255 count as black, which allows for the noise in a bar.
BLACK_LEVEL = 12
# Compression smears the edge of a bar over about this many pixels.
_EDGE_PIXELS = 3
# Edges are measured over this many pixels, so that is also the highest blur.
_WIDEST_EDGE = 12


class Measures(NamedTuple):
    """What was measured in one frame.

    Attributes:
        lit: The rectangle outside which the frame is nearly all black, or None if all of it is.
        within_bars: The picture without its black bars, or None if the frame shows none.
        blur: The width of its sharpest edges, in pixels, or None if it has no edges.
    """

    lit: Crop | None
    within_bars: Crop | None
    blur: float | None

    def is_black_outside(self, crop: Crop) -> bool:
        """Return whether cropping the frame would lose none of its picture."""
        if self.lit is None:
            return True
        x, y, width, height = self.lit
        beyond = (crop.x - x, crop.y - y, x + width - crop.x - crop.width, y + height - crop.y - crop.height)
        return max(beyond) <= _EDGE_PIXELS


def measure(gray: np.ndarray, training_area: int) -> Measures:
    """Measure an upright frame, which is uint8 [height, width] at its displayed size.

    A frame with more pixels than `training_area` is first reduced to about that, since training would not see its blur.
    """
    height, width = gray.shape
    rows, columns = _extent(gray), _extent(gray.T)
    lit = _rectangle(rows, columns) if rows and columns else None
    rows, columns = _between_bars(gray, rows), _between_bars(gray.T, columns)
    picture = _rectangle(rows, columns)
    has_bars = (picture.width, picture.height) != (width, height)
    if has_bars:  # The edge of a bar is sharp, however blurred the picture is.
        inner = slice(_EDGE_PIXELS, -_EDGE_PIXELS)
        gray = gray[rows.start : rows.stop, columns.start : columns.stop][inner, inner]
    reduction = round(math.sqrt(gray.size / training_area))
    if reduction > 1:
        gray = np.asarray(Image.fromarray(gray).reduce(reduction))
    # The sharper direction counts, so that neither a fast pan nor a picture of stripes is taken for blur.
    widths = [edges for lines in (gray, gray.T) if (edges := _edge_width(lines))]
    return Measures(lit, picture if has_bars else None, min(widths, default=None))


def _rectangle(rows: range, columns: range) -> Crop:
    return Crop(columns.start, rows.start, len(columns), len(rows))


def _lit_shares(lines: np.ndarray) -> np.ndarray:
    """Return the share of each line that is not black, from about a hundred of its pixels."""
    return (lines[:, :: max(1, lines.shape[1] // 100)] > BLACK_LEVEL).mean(axis=1)


def _extent(lines: np.ndarray) -> range:
    """Return the lines from the first to the last that is lit. A logo in a bar does not light its lines."""
    shares = _lit_shares(lines)
    lit = np.flatnonzero(shares > 0.2 * shares.max())
    return range(int(lit[0]), int(lit[-1]) + 1) if lit.size else range(0)


def _between_bars(lines: np.ndarray, lit: range) -> range:
    """Return the lines between two bars, or all the lines if there are none.

    Bars come in pairs of one width and have straight edges, which tells them from a night sky or a dark background.
    """
    everything = range(len(lines))
    first, last = lit.start, len(lines) - lit.stop
    if len(lit) < max(16, len(lines) / 4) or min(first, last) < 2 or abs(first - last) > max(4, len(lines) / 50):
        return everything
    shares = _lit_shares(lines)
    if min(shares[lit[_EDGE_PIXELS]], shares[lit[-1 - _EDGE_PIXELS]]) < 0.6 * shares.max():
        return everything
    return range(first + _smeared_lines(lines[first:]), lit.stop - _smeared_lines(lines[: lit.stop][::-1]))


def _smeared_lines(lines: np.ndarray) -> int:
    """Return how many of the first lines belong to the bar before them, and are lit only by compression."""
    brightness = lines[: _EDGE_PIXELS + 1].mean(axis=1)
    return int(np.argmax(brightness >= brightness[-1] / 2))


def _edge_width(lines: np.ndarray) -> float | None:
    """Return the height of the strongest edges along the lines, divided by their steepest step between two pixels.

    Only the strongest edges count, so a sharp subject before a soft background is sharp.
    """
    if lines.shape[1] <= _WIDEST_EDGE:
        return None
    some = np.ascontiguousarray(lines[:: max(1, len(lines) // 64)], np.int16)

    def strongest(distance: int) -> float:
        peaks = np.sort(np.abs(some[:, distance:] - some[:, :-distance]).max(axis=1))
        return float(peaks[-max(1, len(peaks) // 4) :].mean())

    rise = strongest(_WIDEST_EDGE)
    return max(1.0, rise / strongest(1)) if rise > BLACK_LEVEL else None
