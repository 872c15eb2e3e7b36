"""TensorBoard's event files, in the run folder."""

import dataclasses
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from torch.utils.tensorboard import SummaryWriter

from vidtune.config.changes import storable
from vidtune.config.schema import Config
from vidtune.data import video

# TensorBoard plays only GIFs, which are large.
_LONGEST_SIDE = 384
_FLUSH_SECONDS = 10


class TensorBoardLogger:
    def __init__(self, config: Config, folder: Path, first_step: int) -> None:
        # Purging hides what an earlier attempt logged beyond the checkpoint that this one goes on from.
        self._writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, flush_secs=_FLUSH_SECONDS)
        self._text(
            "config",
            yaml.safe_dump(dataclasses.asdict(storable(config)), sort_keys=False, allow_unicode=True),
            first_step,
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def videos(self, step: int, videos: Sequence[tuple[Path, str]]) -> None:
        for path, caption in videos:
            # `add_video` writes the same summary, but needs moviepy to make the GIF.
            summary = Summary(value=[Summary.Value(tag=f"samples/{path.stem}", image=_gif(path))])
            self._writer._get_file_writer().add_summary(summary, step)
            self._text(f"samples/{path.stem}/caption", caption, step)

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _text(self, tag: str, text: str, step: int) -> None:
        # Indented, it is shown as it is and not read as Markdown.
        self._writer.add_text(tag, textwrap.indent(text, "    "), step)


def _gif(path: Path) -> Summary.Image:
    info = video.probe(path)
    scale = min(1, _LONGEST_SIDE / max(info.height, info.width))
    height, width = (max(1, round(side * scale)) for side in (info.height, info.width))
    pixels = video.read(path, [(frame + 0.5) / info.fps for frame in range(info.frames)], (height, width))
    first, *rest = map(Image.fromarray, pixels)
    first.save(file := io.BytesIO(), "GIF", save_all=True, append_images=rest, duration=1000 / info.fps, loop=0)
    return Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=file.getvalue())
