"""Finds the columns of a manifest that say which part of the picture is the clip, and reads them as a `Crop`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from vidtune.data.sources.cells import is_blank, number_in, quoted
from vidtune.data.sources.tables import Table, find_column, find_columns, normalize_column
from vidtune.data.video import Crop
from vidtune.errors import UserError

_EXAMPLE = '{"x": 0, "y": 60, "width": 640, "height": 360}'
_SYNONYMS = {
    "x": "left",
    "x1": "left",
    "y": "top",
    "y1": "top",
    "x2": "right",
    "y2": "bottom",
    "w": "width",
    "h": "height",
}
# The orders in which datasets list the four numbers.
_CORNERS = ("left", "top", "right", "bottom")
_SIDES = ("left", "right", "top", "bottom")
_CORNER_AND_SIZE = ("left", "top", "width", "height")
_FFMPEG = ("width", "height", "left", "top")


@dataclass(frozen=True)
class CropColumns:
    """The columns that give each row's crop.

    Attributes:
        cells: One column that holds all four numbers, or a column for each.
        order: What the four numbers are, where they come without names.
        size: The columns of the width and the height of the picture in which the crop was measured, if there are any.
    """

    cells: Sequence[int]
    order: Sequence[str] = _CORNER_AND_SIZE
    size: Sequence[int] = ()

    @classmethod
    def find(cls, table: Table, manifest: Path) -> Self | None:
        """Return a table's columns of crops, if it has any. Raises `UserError` if the order of a list is in doubt."""
        columns = table.columns
        named = {
            _side(name.removeprefix("crop_")): index
            for index, name in enumerate(map(normalize_column, columns))
            if name.startswith("crop_")
        }
        for order in (_CORNER_AND_SIZE, _CORNERS):
            if named.keys() >= set(order):
                return cls([named[side] for side in order], order)
        for index in find_columns(columns, ("crop", "crop_box")):
            if any(len(re.findall(r"[\d.]+", str(cell))) > 1 for cell in table.sample(index)):
                return cls([index], _order_of(table, index, manifest))
        # Elsewhere `bbox` marks an object, but TaiChi's and VoxCeleb's is the crop, and is written 10-20-266-276.
        bbox = find_column(columns, "bbox")
        if bbox is not None and any(re.fullmatch(r"\d+(-\d+){3}", str(cell).strip()) for cell in table.sample(bbox)):
            size = find_columns(columns, ("width", "height"))
            return cls([bbox], _CORNERS, size if len(size) == 2 else ())
        return None

    def crop(self, row: Sequence[Any]) -> Crop | None:
        """Return a row's crop, or None if it has none. Raises `ValueError` with the reason if it cannot be read."""
        cells = [row[index] for index in self.cells]
        if all(map(is_blank, cells)):
            return None
        cell = cells[0] if len(cells) == 1 else cells
        if crop := _crop_in(cell, self.order):
            return crop
        raise ValueError(f"its crop {quoted(cell)} is not a rectangle in whole pixels, such as {_EXAMPLE}")

    def reference(self, row: Sequence[Any]) -> tuple[int, int] | None:
        """Return the width and the height in which a row's crop was measured, or None if they are the file's own."""
        try:
            width, height = (round(number_in(row[index])) for index in self.size)
        except ValueError:
            return None
        return (width, height) if min(width, height) > 0 else None


def _order_of(table: Table, column: int, manifest: Path) -> Sequence[str]:
    """Return the order of a column's four numbers: Open-Sora-Plan's in its manifests, or the only one that fits."""
    if find_columns(table.columns, ("cap", "cut")):
        return _SIDES
    readings = {
        order: tuple(_crop_in(cell, order) for cell in table.sample(column))
        for order in (_CORNER_AND_SIZE, _CORNERS, _SIDES)
    }
    most = max(sum(map(bool, crops)) for crops in readings.values())
    fitting = {crops: order for order, crops in readings.items() if sum(map(bool, crops)) == most}
    if len(fitting) > 1:
        raise UserError(
            f"{manifest} does not say in which order {table.columns[column]} lists its four numbers.\n"
            f"Write each crop as {_EXAMPLE}, or rename the column to train on the whole picture."
        )
    return next(iter(fitting.values()))


def _crop_in(cell: object, order: Sequence[str]) -> Crop | None:
    """Return the rectangle in a cell, or None if it holds no proper one."""
    if isinstance(cell, str):
        if fields := re.findall(r"""([a-z]\w*)["']?\s*[:=]\s*(-?[\d.]+)(?![\d.:])""", cell, re.IGNORECASE):
            cell = dict(fields)
        else:
            order = _FFMPEG if cell.count(":") == 3 else order
            cell = re.findall(r"(?:(?<!\d)-)?[\d.]+", cell)
    try:
        if isinstance(cell, list):
            cell = dict(zip(order, cell, strict=True))
        if not isinstance(cell, Mapping):
            return None
        sides = {_side(key): number_in(value) for key, value in cell.items()}
        left, top = sides["left"], sides["top"]
        width = sides["width"] if "width" in sides else sides["right"] - left
        height = sides["height"] if "height" in sides else sides["bottom"] - top
    except (ValueError, KeyError):
        return None
    # Fractions and sides of 1 are shares of the picture, or numbers with a point between the thousands.
    if min(left, top) < 0 or min(width, height) <= 1 or any(side % 1 for side in (left, top, width, height)):
        return None
    return Crop(*map(round, (left, top, width, height)))


def _side(name: str) -> str:
    return _SYNONYMS.get(name.lower(), name.lower())
