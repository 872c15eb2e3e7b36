"""The toy's shapes in daylight, which its denoiser has never seen. They take the path of any videos."""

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


class Subject(NamedTuple):
    colour: str
    shape: str
    direction: str

    @property
    def caption(self) -> str:
        return f"a {self.colour} {self.shape} moves {self.direction}"


SUBJECTS = [Subject(*words) for words in itertools.product(COLOURS, SHAPES, DIRECTIONS)]


class Scenes(NamedTuple):
    """A row for each clip. Colours are RGB from 0 to 1, and places are (down, right) as shares of the picture."""

    shape: torch.Tensor  # [B], an index into SHAPES
    colour: torch.Tensor  # [B, 3]
    radius: torch.Tensor  # [B]
    start: torch.Tensor  # [B, 2]
    end: torch.Tensor  # [B, 2]
    # The sky shades from the first colour to the second, and the ground begins at the horizon.
    backdrop: torch.Tensor  # [B, 3, 3]
    horizon: torch.Tensor  # [B]


def at_night(subjects: Sequence[Subject], generator: torch.Generator) -> Scenes:
    """What the toy draws for a plain caption: a dark sky and no ground."""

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
    """The look that the demo teaches: a pale sky over brown ground."""
    backdrop = torch.tensor([(0.5, 0.78, 0.97), (0.9, 0.95, 0.97), (0.62, 0.45, 0.3)])
    return scenes._replace(backdrop=backdrop.expand_as(scenes.backdrop), horizon=torch.full_like(scenes.horizon, 0.75))


def draw_clip(scenes: Scenes, frames: int, height: int, width: int) -> torch.Tensor:
    """[B, frames, height, width, 3] from 0 to 1, with smooth edges."""
    device, side = scenes.colour.device, min(height, width)
    rows = (torch.arange(height, device=device)[:, None] + 0.5) / height
    columns = (torch.arange(width, device=device) + 0.5) / width
    time = torch.linspace(0, 1, frames, device=device)[:, None]
    centre = torch.lerp(scenes.start[:, None], scenes.end[:, None], time)[..., None, None]
    down, right = (rows - centre[:, :, 0]) * height, (columns - centre[:, :, 1]) * width
    shape, radius, horizon = (values.view(-1, 1, 1, 1) for values in (scenes.shape, scenes.radius, scenes.horizon))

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
    return (0.5 - pixels_from_edge / 1.5).clamp(0, 1)[..., None]


_VERSION = 2


def demo_folder(config: DataConfig) -> Path:
    height, width = config.size
    fps = config.fps or 8
    folder = Path(str(config.cache_dir), f"demo-v{_VERSION}", f"{config.frames}x{height}x{width}-{fps:g}fps")
    for subject in SUBJECTS:
        path = folder / f"{'-'.join(subject)}.mp4"
        if not path.exists():
            write_text(path.with_suffix(".txt"), subject.caption)
            scene = by_day(at_night([subject], randomness.generator("demo", *subject)))
            pixels = draw_clip(scene, config.frames, height, width)[0].mul_(255).round_().byte()
            with atomic(path) as draft:
                video.write(draft, pixels.numpy(), fps)
    return folder
