"""The toy's shapes in daylight, which it has never seen. They are ordinary videos, and take the production path."""

from pathlib import Path

import torch

from vidtune import randomness
from vidtune.config.data import DataConfig
from vidtune.data import video
from vidtune.data.sources.shapes import SUBJECTS, Subject, at_night, draw
from vidtune.files import atomic, write_text

_VERSION = 2
_SKY_AND_SAND = ((0.5, 0.78, 0.97), (0.9, 0.95, 0.97), (0.62, 0.45, 0.3))
_HORIZON = 0.75


def demo_folder(config: DataConfig) -> Path:
    height, width = config.size
    fps = config.fps or 8
    folder = Path(str(config.cache_dir), f"demo-v{_VERSION}", f"{config.frames}x{height}x{width}-{fps:g}fps")
    for subject in SUBJECTS:
        path = folder / f"{'-'.join(subject)}.mp4"
        if not path.exists():
            write_text(path.with_suffix(".txt"), subject.caption)
            with atomic(path) as draft:
                video.write(draft, _by_day(subject, config.frames, height, width).numpy(), fps)
    return folder


def _by_day(subject: Subject, frames: int, height: int, width: int) -> torch.Tensor:
    scene = at_night([subject], randomness.generator("demo", *subject))
    scene = scene._replace(backdrop=torch.tensor([_SKY_AND_SAND]), horizon=torch.tensor([_HORIZON]))
    return draw(scene, frames, height, width)[0].mul_(255).round_().byte()
