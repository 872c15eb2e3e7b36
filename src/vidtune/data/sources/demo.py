"""Generated clips of moving shapes. They are written as ordinary videos, so the demo takes the production path."""

import itertools
from pathlib import Path

import numpy as np

from vidtune.config.data import DataConfig
from vidtune.data import video
from vidtune.files import atomic, write_text

_VERSION = 1
_COLOURS = {"red": (230, 60, 50), "green": (60, 200, 90)}
_DIRECTIONS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
_BACKGROUND = (20, 24, 48)


def demo_folder(config: DataConfig) -> Path:
    height, width = config.size
    fps = config.fps or 8
    folder = Path(str(config.cache_dir), f"demo-v{_VERSION}", f"{config.frames}x{height}x{width}-{fps:g}fps")
    for colour, direction in itertools.product(_COLOURS, _DIRECTIONS):
        path = folder / f"{colour}-{direction}.mp4"
        if not path.exists():
            write_text(path.with_suffix(".txt"), f"a {colour} ball moves {direction}")
            with atomic(path) as draft:
                video.write(draft, _ball(config.frames, height, width, colour, direction), fps)
    return folder


def _ball(frames: int, height: int, width: int, colour: str, direction: str) -> np.ndarray:
    rows, columns = np.ogrid[:height, :width]
    down, right = _DIRECTIONS[direction]
    clip = np.full((frames, height, width, 3), _BACKGROUND, np.uint8)
    for frame, travelled in zip(clip, np.linspace(-0.25, 0.25, frames), strict=True):
        distance = np.hypot(rows - height * (0.5 + down * travelled), columns - width * (0.5 + right * travelled))
        frame[distance < min(height, width) / 4] = _COLOURS[colour]
    return clip
