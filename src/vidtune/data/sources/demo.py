"""The toy's shapes in daylight, which its denoiser has never seen. They take the path of any videos."""

from pathlib import Path

from vidtune import randomness
from vidtune.config.data import DataConfig
from vidtune.data import video
from vidtune.data.sources.shapes import SUBJECTS, at_night, by_day, draw
from vidtune.files import atomic, write_text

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
            pixels = draw(scene, config.frames, height, width)[0].mul_(255).round_().byte()
            with atomic(path) as draft:
                video.write(draft, pixels.numpy(), fps)
    return folder
