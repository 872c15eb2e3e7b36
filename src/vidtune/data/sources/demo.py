"""The demo dataset: clips of a coloured shape that moves across the picture.

The bundled toy model was trained on these shapes at night. The demo shows them by day, which its denoiser has never
seen. The clips are written to the cache as ordinary videos and captions, and are then read like any other folder.
"""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from vidtune.config.schema import DataConfig
from vidtune.data import video
from vidtune.utils import randomness
from vidtune.utils.files import atomic, write_text

COLOURS = {"red": (0.9, 0.2, 0.2), "green": (0.15, 0.75, 0.3), "blue": (0.2, 0.4, 0.95), "yellow": (0.95, 0.78, 0.1)}
SHAPES = ("ball", "square", "triangle")
DIRECTIONS = {"left": (0.0, -1.0), "right": (0.0, 1.0), "up": (-1.0, 0.0), "down": (1.0, 0.0)}
# Part of the folder's name. Raise it when the clips change, since those that exist are never drawn again.
_VERSION = 2


class Subject(NamedTuple):
    """What one clip shows, as a word from each of `COLOURS`, `SHAPES` and `DIRECTIONS`."""

    colour: str
    shape: str
    direction: str

    @property
    def caption(self) -> str:
        """The clip's caption, such as "a red ball moves left"."""
        return f"a {self.colour} {self.shape} moves {self.direction}"


SUBJECTS = [Subject(*words) for words in itertools.product(COLOURS, SHAPES, DIRECTIONS)]


def demo_folder(config: DataConfig) -> Path:
    """Return the folder of demo clips at the configured size, length and frame rate, and write any that it lacks."""
    height, width = config.size
    fps = config.fps or 8
    folder = Path(str(config.cache_dir), f"demo-v{_VERSION}", f"{config.frames}x{height}x{width}-{fps:g}fps")
    for subject in SUBJECTS:
        path = folder / f"{'-'.join(subject)}.mp4"
        if not path.exists():
            write_text(path.with_suffix(".txt"), subject.caption)
            scene = by_day(at_night([subject], randomness.generator("demo", *subject)))
            pixels = draw_clip(scene, config.frames, height, width)[0].mul_(255).round_().byte()
            with atomic(path) as temporary:
                video.write(temporary, pixels.numpy(), fps)
    return folder


class Scenes(NamedTuple):
    """The parameters from which `draw_clip` draws a batch of B clips.

    Colours are RGB from 0 to 1. Positions are (down, right), as shares of the picture's height and width.
    """

    shape: torch.Tensor  # [B], an index into SHAPES
    colour: torch.Tensor  # [B, 3]
    radius: torch.Tensor  # [B], as a share of the shorter side
    start: torch.Tensor  # [B, 2]
    end: torch.Tensor  # [B, 2]
    # The sky shades from the first colour to the second. The third is the ground, which begins at the horizon.
    backdrop: torch.Tensor  # [B, 3, 3]
    horizon: torch.Tensor  # [B]


def at_night(subjects: Sequence[Subject], generator: torch.Generator) -> Scenes:
    """Return a random scene for each subject as the toy model knows it, with a dark sky and no ground."""

    def uniform(low: float, high: float, *shape: int) -> torch.Tensor:
        return torch.empty(len(subjects), *shape).uniform_(low, high, generator=generator)

    heading = torch.tensor([DIRECTIONS[subject.direction] for subject in subjects])
    middle = 0.5 + uniform(-0.14, 0.14, 1) * heading.flip(1) + uniform(-0.03, 0.03, 1) * heading
    return Scenes(
        shape=torch.tensor([SHAPES.index(subject.shape) for subject in subjects]),
        colour=torch.tensor([COLOURS[subject.colour] for subject in subjects]),
        radius=uniform(0.19, 0.22),
        start=middle - 0.22 * heading,
        end=middle + 0.22 * heading,
        backdrop=uniform(0.0, 0.1, 3, 3) + torch.tensor([0.03, 0.04, 0.1]),
        horizon=torch.full((len(subjects),), 2.0),
    )


def by_day(scenes: Scenes) -> Scenes:
    """Return the same scenes in the look that the demo teaches, with a pale sky over brown ground."""
    backdrop = torch.tensor([(0.5, 0.78, 0.97), (0.9, 0.95, 0.97), (0.62, 0.45, 0.3)])
    return scenes._replace(backdrop=backdrop.expand_as(scenes.backdrop), horizon=torch.full_like(scenes.horizon, 0.75))


def draw_clip(scenes: Scenes, frames: int, height: int, width: int) -> torch.Tensor:
    """Draw the scenes with antialiased edges, as float [B, frames, height, width, 3] from 0 to 1."""
    device = scenes.colour.device
    side = min(height, width)
    rows = (torch.arange(height, device=device)[:, None] + 0.5) / height
    columns = (torch.arange(width, device=device) + 0.5) / width
    time = torch.linspace(0, 1, frames, device=device)[:, None]
    centre = torch.lerp(scenes.start[:, None], scenes.end[:, None], time)[..., None, None]
    # Each pixel's offset from the shape's centre, in pixels.
    down = (rows - centre[:, :, 0]) * height
    right = (columns - centre[:, :, 1]) * width
    shape, radius, horizon = (values.view(-1, 1, 1, 1) for values in (scenes.shape, scenes.radius, scenes.horizon))

    # The signed distance from each shape's edge, which is negative inside it.
    ball = torch.hypot(down, right) - radius * side
    square = torch.maximum(down.abs(), right.abs()) - 0.88 * radius * side
    lowered = down - 0.25 * radius * side
    triangle = torch.maximum(0.866 * right.abs() - 0.5 * lowered, lowered) - 0.68 * radius * side
    distance = torch.where(shape == 0, ball, torch.where(shape == 1, square, triangle))

    top, low, ground = scenes.backdrop[:, :, None, None, None].unbind(1)
    sky = torch.lerp(top, low, rows[..., None])
    behind = torch.lerp(sky, ground, _inside((horizon - rows) * height))
    return torch.lerp(behind, scenes.colour[:, None, None, None], _inside(distance))


def _inside(pixels_from_edge: torch.Tensor) -> torch.Tensor:
    """Turn signed distances [...] into coverage [..., 1], which falls from 1 to 0 across the edge."""
    return (0.5 - pixels_from_edge / 1.5).clamp(0, 1)[..., None]
