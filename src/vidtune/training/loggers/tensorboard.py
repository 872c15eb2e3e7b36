"""The logger for TensorBoard, which writes event files to `tensorboard/` in the run folder."""

import dataclasses
import io
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

import yaml
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary  # type: ignore[import-untyped]
from torch.utils.tensorboard import SummaryWriter

from vidtune.config.redaction import storable
from vidtune.config.schema import Config
from vidtune.data import video
from vidtune.training.loggers.base import Logger
from vidtune.utils import torch_compat

# TensorBoard plays only GIFs, which are large, so videos are scaled down to at most this many pixels a side.
_MAX_GIF_SIDE = 384
_FLUSH_SECONDS = 10


class TensorBoardLogger(Logger):
    """A `Logger` that writes through a `SummaryWriter`. Create one with `start`."""

    def __init__(self, writer: SummaryWriter) -> None:
        self._writer = writer

    @classmethod
    def start(cls, config: Config, folder: Path, first_step: int) -> Self:
        """Open a new event file in the run folder, and log the config as text at `first_step`."""
        # Purging hides what an earlier job logged after the checkpoint from which this one resumes.
        writer = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step, flush_secs=_FLUSH_SECONDS)
        logger = cls(writer)
        config_text = yaml.safe_dump(dataclasses.asdict(storable(config)), sort_keys=False, allow_unicode=True)
        logger._add_text("config", config_text, first_step)
        return logger

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Write each value as a scalar."""
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def videos(self, step: int, videos: Sequence[tuple[Path, str]]) -> None:
        """Write each video as an animated GIF, and its caption as text."""
        for path, caption in videos:
            tag = f"samples/{path.stem}"
            # `add_video` writes the same summary, but needs moviepy to make the GIF.
            summary = Summary(value=[Summary.Value(tag=tag, image=_to_gif(path))])
            torch_compat.add_tensorboard_summary(self._writer, summary, step)
            self._add_text(f"{tag}/caption", caption, step)

    def close(self, failed: bool) -> None:
        """Flush and close the event file. TensorBoard does not record whether a run failed."""
        self._writer.close()

    def _add_text(self, tag: str, text: str, step: int) -> None:
        # TensorBoard reads text as Markdown, in which an indented block is shown as it is.
        self._writer.add_text(tag, textwrap.indent(text, "    "), step)


def _to_gif(path: Path) -> Summary.Image:
    info = video.probe(path)
    scale = min(1, _MAX_GIF_SIDE / max(info.height, info.width))
    height = max(1, round(info.height * scale))
    width = max(1, round(info.width * scale))
    times = [(frame + 0.5) / info.fps for frame in range(info.frames)]
    first, *rest = [Image.fromarray(frame) for frame in video.read(path, times, (height, width))]
    gif = io.BytesIO()
    first.save(gif, "GIF", save_all=True, append_images=rest, duration=1000 / info.fps, loop=0)
    return Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=gif.getvalue())
