"""The grid of `vidtune sample`: one video that shows a prompt and a seed at several checkpoints and strengths."""

import itertools
import textwrap
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# In pixels. A cell is at least wide enough for its label, and many players refuse a video with a longer side.
_MIN_CELL_WIDTH = 160
_MAX_SIDE = 3840
_GAP = 4
_BACKGROUND = (32, 32, 32)
# A single list of cells is wrapped after this many.
_CELLS_PER_ROW = 4


class Variant(NamedTuple):
    """The weights behind one cell: a checkpoint at a strength. The base model has a strength of 0, and a step of 0."""

    step: int
    strength: float

    @property
    def label(self) -> str:
        """What the grid calls it."""
        return f"step {self.step}, strength {self.strength:g}" if self.strength else "base, strength 0"

    @property
    def suffix(self) -> str:
        """What follows the video's number in the name of its file."""
        return f"-step-{self.step}-strength-{self.strength:g}" if self.strength else "-base"


BASE = Variant(0, 0.0)


class InputCell(NamedTuple):
    """A cell that shows one of the sample's named inputs. `number` tells several images of one input apart."""

    label: str
    number: int


def arrange(steps: Sequence[int], strengths: Collection[float]) -> list[list[Variant]]:
    """Return the rows of a grid, one for each step with a column for each strength. A strength of 0 is the base."""
    rows = [[Variant(step, strength) if strength else BASE for strength in sorted(strengths)] for step in steps]
    if len(steps) > 1 and sum(map(bool, strengths)) > 1:
        return rows
    # Only one thing varies, so the base model is shown once, and the cells follow each other like words.
    cells = list(dict.fromkeys(itertools.chain(*rows)))
    return [cells[start : start + _CELLS_PER_ROW] for start in range(0, len(cells), _CELLS_PER_ROW)]


class Grid:
    """The frames of one grid, which takes its videos one at a time, so that they need not all be in memory.

    Args:
        rows: The cells, from `arrange`, after any row of inputs.
        title: The line above them, such as the seed and the prompt.
        shape: The [F, H, W, 3] of each video.

    Attributes:
        pixels: The grid, as uint8 [F, H, W, 3].
    """

    def __init__(self, rows: Sequence[Sequence[Variant | InputCell]], title: str, shape: Sequence[int]) -> None:
        frames, height, width, _ = shape
        columns = max(map(len, rows))
        scale = max(1, -(-_MIN_CELL_WIDTH // width))
        # A fifth of the height is left for the labels.
        fitting = min((_MAX_SIDE - (columns + 1) * _GAP) / (columns * width), 0.8 * _MAX_SIDE / (len(rows) * height))
        self._size = tuple(max(2, 2 * int(side * min(scale, fitting) / 2)) for side in (width, height))
        self._resampling = Image.Resampling.NEAREST if scale <= fitting else Image.Resampling.LANCZOS
        width, height = self._size

        font_size = max(12, min(width, 2 * height) // 26)
        line = 2 * round(0.8 * font_size)
        row_height = line + height + _GAP
        canvas = Image.new("RGB", (columns * (width + _GAP) + _GAP, line + len(rows) * row_height), _BACKGROUND)
        draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(font_size)
        # A prompt from a file that is not valid UTF-8 holds surrogates, which are shown as escapes.
        title = title.encode(errors="backslashreplace").decode()
        title = textwrap.shorten(title, 2 * canvas.width // font_size, placeholder="...")
        draw.text((_GAP, line // 2), title, "white", font, anchor="lm")
        self._corners: list[tuple[Variant | InputCell, int, int]] = []
        for row, cells in enumerate(rows):
            for column, variant in enumerate(cells):
                left, top = _GAP + column * (width + _GAP), 2 * line + row * row_height
                draw.text((left, top - line // 2), variant.label, "silver", font, anchor="lm")
                self._corners.append((variant, top, left))
        self.pixels = np.repeat(np.asarray(canvas)[None], frames, axis=0)

    def add(self, variant: Variant | InputCell, video: np.ndarray) -> None:
        """Draw a video, uint8 [F, H, W, 3], into each of this variant's cells."""
        width, height = self._size
        resized = np.stack(
            [np.asarray(Image.fromarray(frame).resize((width, height), self._resampling)) for frame in video]
        )
        for cell, top, left in self._corners:
            if cell == variant:
                self.pixels[:, top : top + height, left : left + width] = resized
