"""A contact sheet: some frames of each clip, cropped and timed as the model will get them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from vidtune.data import video
from vidtune.data.items import DatasetItem
from vidtune.utils.files import atomic

_FRAMES = 5
_CELL = (128, 224)
_LABEL = 36
_GAP = 6
_WIDTH = _FRAMES * (_CELL[1] + _GAP) + _GAP
_COLUMNS = 2


def strip(item: DatasetItem) -> Image.Image:
    """Of the clip's first window. Raises `UnusableVideo` if that does not decode."""
    bucket, times = item.bucket, item.times(0)
    scale = min(_CELL[0] / bucket.height, _CELL[1] / bucket.width)
    picked = [times[index] for index in np.linspace(0, len(times) - 1, min(_FRAMES, len(times))).round().astype(int)]
    image = Image.new("RGB", (_WIDTH, _LABEL + _CELL[0] + _GAP), (32, 32, 32))
    for column, pixels in enumerate(video.read(item.entry.path, picked, (bucket.height, bucket.width))):
        frame = Image.fromarray(pixels).resize(
            (max(1, round(bucket.width * scale)), max(1, round(bucket.height * scale)))
        )
        image.paste(frame, (_GAP + column * (_CELL[1] + _GAP), _LABEL))
    name = f"{'x'.join(map(str, bucket))}  {str(item.entry.path)[-150:]}"
    caption = " ".join(item.entry.captions[0].split())[:200] if item.entry.captions else "(no caption)"
    label = f"{name}\n{caption}".encode(errors="backslashreplace").decode()
    ImageDraw.Draw(image).text((_GAP, 2), label, "white", ImageFont.load_default(12))
    return image


def write_sheet(path: Path, strips: Sequence[Image.Image]) -> None:
    columns, height = min(_COLUMNS, len(strips)), strips[0].height
    sheet = Image.new("RGB", (columns * _WIDTH, -(-len(strips) // columns) * height), (32, 32, 32))
    for number, image in enumerate(strips):
        sheet.paste(image, (number % columns * _WIDTH, number // columns * height))
    with atomic(path) as draft:
        sheet.save(draft)
