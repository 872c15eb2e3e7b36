"""The contact sheet that `vidtune data` saves: some frames of each clip, cropped and timed as the model gets them."""

import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vidtune.data.items import DatasetItem
from vidtune.data.sources.own_output import is_contact_sheet
from vidtune.types import Bucket
from vidtune.utils.outputs import Output

_FRAMES_PER_STRIP = 5
_STRIPS_PER_ROW = 2
_BACKGROUND = (32, 32, 32)
# In pixels. Each frame is scaled to fit a cell.
_CELL_HEIGHT = 128
_CELL_WIDTH = 224
_LABEL_HEIGHT = 36
_GAP = 6
_STRIP_HEIGHT = _LABEL_HEIGHT + _CELL_HEIGHT + _GAP
_STRIP_WIDTH = _FRAMES_PER_STRIP * (_CELL_WIDTH + _GAP) + _GAP


def read_window(item: DatasetItem) -> np.ndarray:
    """Decode a clip's first window, no larger than a cell of the sheet. Raises `UnusableVideo` if that fails."""
    height, width = _cell_size(item.bucket)
    return item.read(item.times(0), (min(height, item.bucket.height), min(width, item.bucket.width)))


def draw_strip(item: DatasetItem, window: np.ndarray) -> Image.Image:
    """Draw evenly spaced frames of the result of `read_window`, under the clip's bucket, name and caption."""
    frames = window[np.linspace(0, len(window) - 1, min(_FRAMES_PER_STRIP, len(window))).round().astype(int)]
    height, width = _cell_size(item.bucket)
    strip = Image.new("RGB", (_STRIP_WIDTH, _STRIP_HEIGHT), _BACKGROUND)
    for column, pixels in enumerate(frames):
        thumbnail = Image.fromarray(pixels).resize((width, height))
        strip.paste(thumbnail, (_GAP + column * (_CELL_WIDTH + _GAP), _LABEL_HEIGHT))
    ImageDraw.Draw(strip).text((_GAP, 2), _label(item), "white", ImageFont.load_default(12))
    return strip


def require_sheet_path(path: Path) -> None:
    """Raise `UserError` unless `path` can be written, and holds nothing but an earlier sheet."""
    output = Output(path, "data.sheet")
    output.require_replaceable("a contact sheet", is_contact_sheet)
    output.require_writable()


def write_sheet(path: Path, strips: Sequence[Image.Image]) -> None:
    """Save one or more strips from `draw_strip` as a grid, in the image format that the suffix of `path` names."""
    columns = min(_STRIPS_PER_ROW, len(strips))
    rows = math.ceil(len(strips) / columns)
    sheet = Image.new("RGB", (columns * _STRIP_WIDTH, rows * _STRIP_HEIGHT), _BACKGROUND)
    for number, strip in enumerate(strips):
        row, column = divmod(number, columns)
        sheet.paste(strip, (column * _STRIP_WIDTH, row * _STRIP_HEIGHT))
    require_sheet_path(path)
    encoded = io.BytesIO()
    sheet.save(encoded, Image.registered_extensions()[path.suffix.lower()])
    with Output(path, "data.sheet").writing_file() as draft:
        draft.write_bytes(encoded.getvalue())


def _cell_size(bucket: Bucket) -> tuple[int, int]:
    scale = min(_CELL_HEIGHT / bucket.height, _CELL_WIDTH / bucket.width)
    return max(1, round(bucket.height * scale)), max(1, round(bucket.width * scale))


def _label(item: DatasetItem) -> str:
    name = f"{'x'.join(map(str, item.bucket))}  {item.entry.name[-150:]}"
    caption = " ".join(item.entry.captions[0].split())[:200] if item.entry.captions else "(no caption)"
    # A file name that is not valid UTF-8 holds surrogates, which are shown as escapes.
    return f"{name}\n{caption}".encode(errors="backslashreplace").decode()
