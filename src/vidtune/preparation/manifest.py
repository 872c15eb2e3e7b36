"""Reads and writes metadata.jsonl. People edit that file, so a row is kept as it is, with any columns of their own."""

import json
import math
import os
from pathlib import Path
from typing import Any

import numpy as np

from vidtune.data import video
from vidtune.data.sources.entry import Span
from vidtune.data.spans import locate
from vidtune.errors import UserError
from vidtune.preparation.scan import scaled_to_area
from vidtune.preparation.state import is_prepared
from vidtune.utils.files import fsync
from vidtune.utils.outputs import Output
from vidtune.utils.text import Decoder, EncodingNotSet

Row = dict[str, Any]


class Manifest:
    """The file metadata.jsonl in the folder `out`."""

    def __init__(self, out: Path) -> None:
        self.path = out / "metadata.jsonl"
        self._out = out
        self._output = Output(self.path, "--out")

    def require_writable(self) -> None:
        """Raise `UserError` if the file is someone else's, or cannot be written."""
        self._output.require_replaceable("a manifest", lambda _: is_prepared(self._out))
        self._output.require_writable()

    def read(self) -> list[Row]:
        """Return the rows, or none if there is no file yet. Raises `UserError` for a line that is not understood."""
        if not self.path.exists():
            return []
        try:
            text = Decoder(None).read(self.path)
        except EncodingNotSet as error:
            raise UserError(f"{self.path} is not UTF-8 text. Save it as UTF-8.") from error
        rows = []
        for number, line in enumerate(text.split("\n"), start=1):
            try:
                if line.strip():
                    rows.append(_checked(json.loads(line)))
            except (ValueError, RecursionError) as error:
                reason = str(error)
                if isinstance(error, json.JSONDecodeError):
                    reason = f"it is not valid JSON at character {error.colno} ({error.msg})"
                raise UserError(f"{self.path}, line {number}: {reason}. Mend the line or delete it.") from error
        return rows

    def write(self, rows: list[Row]) -> None:
        """Replace the file. A kill leaves either the old one or the new one."""
        with self._output.writing_file() as draft:
            # The bytes of a badly encoded file name come out as JSON's own escapes.
            with draft.open("w", encoding="utf-8", errors="backslashreplace") as file:
                file.writelines(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            fsync(draft)

    def file_of(self, row: Row) -> Path:
        """Return the path of a row's file."""
        return self._out / row["video"]

    def frames_of(self, row: Row, count: int, area: int) -> tuple[np.ndarray, list[float]]:
        """Decode up to `count` frames that are spread over a row's range and cut to its crop, or raise `UnusableVideo`.

        Returns:
            The frames as uint8 RGB [frames, height, width, 3] with at most `area` pixels each, and the second of the
            clip at which each is shown. A folder of frames has no clock, so its list of seconds is empty.
        """
        path = self.file_of(row)
        info, boundaries = video.probe(path), video.frame_boundaries(path)
        starts = boundaries[:-1]
        if (
            info.timed
            and info.frames > 1
            and (excerpt := locate(Span(row.get("start") or 0, row.get("end")), boundaries))
        ):
            starts = starts[(starts >= excerpt.start) & (starts <= excerpt.last)]
        times = starts[np.unique(((np.arange(count) + 0.5) * len(starts) / count).astype(int))]
        crop = video.Crop(**row["crop"]) if row.get("crop") else None
        if crop and (crop.x + crop.width > info.width or crop.y + crop.height > info.height):
            raise video.UnusableVideo(f"its crop is not within its {info.width}x{info.height} picture")
        height, width = (crop.height, crop.width) if crop else (info.height, info.width)
        frames = video.read(path, times.tolist(), scaled_to_area(height, width, min(area, height * width)), crop)
        return frames, (times - starts[0]).tolist() if info.timed else []


def file_name(row: Row) -> str:
    """Return the path of a row's file in the form in which `SourceFile.name` has it."""
    return os.path.normpath(row["video"])


def clip_name(row: Row) -> str:
    """Return what to call a row's clip in a message."""
    if row.get("start") is None:
        return str(row["video"])
    return f"{row['video']} at {row['start']:.2f} s"


def seconds_of(row: Row) -> tuple[float, float]:
    """Return when a row's clip starts and ends. A missing end is infinite."""
    return row.get("start") or 0.0, math.inf if row.get("end") is None else row["end"]


def flags_of(row: Row) -> dict[str, str]:
    """Return a row's flags, or none if the user has replaced them with something else."""
    return row["flags"] if isinstance(row.get("flags"), dict) else {}


def has_caption(row: Row) -> bool:
    """Return whether a row has a caption with some text in it."""
    caption = row.get("caption")
    return bool(caption.strip() if isinstance(caption, str) else caption)


def _checked(row: object) -> Row:
    """Return a row whose file, range and crop can be used, or raise `ValueError` with the reason."""
    if not isinstance(row, dict) or not isinstance(row.get("video"), str) or "\0" in row["video"]:
        raise ValueError('it must be an object with the path of a file in "video"')
    for key in ("start", "end"):
        if row.get(key) is not None and not (type(row[key]) in (int, float) and 0 <= row[key] < math.inf):
            raise ValueError(f'"{key}" must be a number of seconds, such as 61.5')
    if crop := row.get("crop"):
        has_fields = isinstance(crop, dict) and crop.keys() == set(video.Crop._fields)
        if not has_fields or any(type(value) is not int or value < 0 for value in crop.values()):
            raise ValueError('"crop" must be an object with whole numbers for x, y, width and height')
        if not crop["width"] or not crop["height"]:
            raise ValueError('"crop" is empty')
    return row
