"""The contact sheet that `vidtune data` saves: some frames of each clip, cropped and timed as the model gets them.

Each of a clip's named inputs has a strip of its own under the clip's, with the same moments in the same columns.
"""

import io
from collections.abc import Mapping, Sequence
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
# The clip shows faintly through its mask, so that one can see whether they match.
_SHOWING_THROUGH = 0.3
_STRIP_HEIGHT = _LABEL_HEIGHT + _CELL_HEIGHT + _GAP
_STRIP_WIDTH = _FRAMES_PER_STRIP * (_CELL_WIDTH + _GAP) + _GAP


def read_window(item: DatasetItem) -> np.ndarray:
    """Decode a clip's first window, no larger than a cell of the sheet. Raises `UnusableVideo` if that fails."""
    return item.read(item.times(0), _decoded_size(item.bucket))


def read_inputs(item: DatasetItem) -> dict[str, Sequence[np.ndarray]]:
    """Decode each of a clip's inputs as `read_window` does the clip, and return its frames or its images."""
    pictures: dict[str, Sequence[np.ndarray]] = {}
    for name, aligned in item.inputs.items():
        value = item.read_input(name, item.times(0), _decoded_size(item.bucket))
        pictures[name] = [np.asarray(value)] if aligned.kind == "frame" else list(map(np.asarray, value))
    return pictures


def draw_strip(item: DatasetItem, window: np.ndarray, inputs: Mapping[str, Sequence[np.ndarray]]) -> Image.Image:
    """Draw evenly spaced frames of the results of `read_window` and `read_inputs`, under their names."""
    numbers = np.linspace(0, len(window) - 1, min(_FRAMES_PER_STRIP, len(window))).round().astype(int)
    rows = [(_label(item), list(window[numbers]))]
    for name, pictures in inputs.items():
        kind = item.inputs[name].kind
        shown = [pictures[number] for number in numbers] if kind in ("video", "mask") else list(pictures)
        if kind == "mask":
            shown = list(map(_over_clip, shown, window[numbers]))
        rows.append((f"\n{name}  {', '.join(map(str, item.entry.inputs[name]))[-150:]}", shown))

    strip = Image.new("RGB", (_STRIP_WIDTH, len(rows) * _STRIP_HEIGHT), _BACKGROUND)
    for row, (label, pictures) in enumerate(rows):
        top = row * _STRIP_HEIGHT
        for column, pixels in enumerate(pictures[:_FRAMES_PER_STRIP]):
            thumbnail = Image.fromarray(pixels).resize(_cell_size(*pixels.shape[:2])[::-1])
            strip.paste(thumbnail, (_GAP + column * (_CELL_WIDTH + _GAP), top + _LABEL_HEIGHT))
        # A file name that is not valid UTF-8 holds surrogates, which are shown as escapes.
        text = label.encode(errors="backslashreplace").decode()
        ImageDraw.Draw(strip).text((_GAP, top + 2), text, "white", ImageFont.load_default(12))
    return strip


def require_sheet_path(path: Path) -> None:
    """Raise `UserError` unless `path` can be written, and holds nothing but an earlier sheet."""
    output = Output(path, "data.sheet")
    output.require_replaceable("a contact sheet", is_contact_sheet)
    output.require_writable()


def write_sheet(path: Path, strips: Sequence[Image.Image]) -> None:
    """Save one or more strips from `draw_strip` as a grid, in the image format that the suffix of `path` names."""
    columns = min(_STRIPS_PER_ROW, len(strips))
    heights = [max(strip.height for strip in strips[at : at + columns]) for at in range(0, len(strips), columns)]
    sheet = Image.new("RGB", (columns * _STRIP_WIDTH, sum(heights)), _BACKGROUND)
    for number, strip in enumerate(strips):
        row, column = divmod(number, columns)
        sheet.paste(strip, (column * _STRIP_WIDTH, sum(heights[:row])))
    require_sheet_path(path)
    encoded = io.BytesIO()
    sheet.save(encoded, Image.registered_extensions()[path.suffix.lower()])
    with Output(path, "data.sheet").writing_file() as draft:
        draft.write_bytes(encoded.getvalue())


def _cell_size(height: int, width: int) -> tuple[int, int]:
    scale = min(_CELL_HEIGHT / height, _CELL_WIDTH / width)
    return max(1, round(height * scale)), max(1, round(width * scale))


def _decoded_size(bucket: Bucket) -> tuple[int, int]:
    height, width = _cell_size(bucket.height, bucket.width)
    return min(height, bucket.height), min(width, bucket.width)


def _over_clip(mask: np.ndarray, frame: np.ndarray) -> np.ndarray:
    return ((1 - _SHOWING_THROUGH) * mask[..., None] + _SHOWING_THROUGH * frame).astype(np.uint8)


def _label(item: DatasetItem) -> str:
    name = f"{'x'.join(map(str, item.bucket))}  {item.entry.name[-150:]}"
    caption = " ".join(item.entry.captions[0].split())[:200] if item.entry.captions else "(no caption)"
    return f"{name}\n{caption}"
