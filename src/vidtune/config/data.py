"""The `data` keys and their checks."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidtune.config.checks import ABOVE_ZERO, Range, absolute, check_ranges
from vidtune.errors import UserError, require_choice


@dataclass
class DataConfig:
    source: str = "demo"
    path: str | None = None
    size: list[int] = "${model.native.size}"  # type: ignore[assignment]
    frames: int = "${model.native.frames}"  # type: ignore[assignment]
    fps: float | None = "${model.native.fps}"  # type: ignore[assignment]
    buckets: list[list[int]] | None = None
    variants: int = 4
    cache: bool = True
    cache_dir: str | None = None


def _positive(values: Any, lengths: tuple[int, ...]) -> bool:
    return isinstance(values, list) and len(values) in lengths and all(type(v) is int and v > 0 for v in values)


_RANGES = {
    **dict.fromkeys(("frames", "fps", "variants"), ABOVE_ZERO),
    "size": Range("[height,width], both above 0", lambda value: _positive(value, lengths=(2,))),
    "buckets": Range(
        "a list of [height,width] or [frames,height,width]",
        lambda rows: bool(rows) and all(_positive(row, lengths=(2, 3)) for row in rows),
    ),
}


def settle_data(data: DataConfig) -> None:
    require_choice("data.source", data.source, ("demo", "folder"))
    check_ranges(data, _RANGES, prefix="data.")
    if data.source == "demo" and data.path is not None:
        raise UserError(f"data.path={data.path} has no effect with data=demo. Add data=folder.")
    if data.source == "folder":
        if data.path is None:
            raise UserError("data=folder needs data.path: a folder of videos, each beside a .txt caption of its name.")
        data.path = str(absolute(data.path))
        if not Path(data.path).is_dir():
            raise UserError(f"data.path={data.path} is not a folder. Give the folder that holds the videos.")
    default = os.environ.get("VIDTUNE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vidtune")
    data.cache_dir = str(absolute(data.cache_dir or str(default)))
