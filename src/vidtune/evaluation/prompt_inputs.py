"""Checks and reads the files that a user gives a sample video as its named inputs, such as a control video.

A dataset's inputs must match their clip frame for frame. A prompt has no clip, so each of its files is read from its
start, at the size, length and frame rate of the sample.
"""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch

from vidtune.config.prompt_inputs import InputFiles, paths_in
from vidtune.data import video
from vidtune.data.inputs import AlignedInput, own_times, read_input, require_same_shape
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.types import LOSS_MASK, Bucket

LAST_FRAME = "last_frame"


def needed_inputs(adapter: Adapter) -> list[str]:
    """Name the inputs that a prompt must have. Training can take the last frame from its clip, but a prompt cannot."""
    return [name for name, declared in adapter.inputs.items() if declared.required or name == LAST_FRAME]


def has_mask(adapter: Adapter, inputs: Mapping[str, Any]) -> bool:
    """Return whether a mask is among the inputs, so that the model needs the whole video which the mask applies to."""
    return any(adapter.inputs[name].kind == "mask" for name in inputs)


def require_declared(adapter: Adapter, name: str, where: str) -> None:
    """Refuse an input that the model does not take. `where` says where it was given."""
    if name == LOSS_MASK:
        raise UserError(f"{where} has no effect: it weights the training loss, and samples have none. Remove it.")
    if name not in adapter.inputs:
        takes = f"only {', '.join(adapter.inputs)}" if adapter.inputs else "no named inputs"
        advice = adapter.input_hints.get(name, "Remove it, or correct its name.")
        raise UserError(f"{where} has no effect: this model takes {takes}. {advice}")


class GivenFile(NamedTuple):
    """A video, an image or a folder of frames that the user gave. `label` is what messages call it."""

    label: str
    path: Path
    info: video.VideoInfo

    @classmethod
    def probe(cls, label: str, path: str | Path) -> "GivenFile":
        """Measure a file, or raise UserError."""
        with _reading(label, path):
            return cls(label, Path(path), video.probe(Path(path)))

    def times(self, frames: int, fps: float) -> list[float]:
        """Return the times of a sample's frames in this file. A folder of frames gives one file to each."""
        interval = 1 / fps if self.info.timed else 1
        # The margin keeps a duration that was rounded up from promising one more frame, as it does in a dataset.
        available = 1 if self.info.frames == 1 else math.ceil(self.info.duration / interval - 0.05)
        if available < frames:
            at_rate = f" at {fps:g} fps" if self.info.timed and available > 1 else ""
            raise UserError(
                f"{self.label}: {self.path} is too short. It has {available} of the sample's {frames} frames{at_rate}. "
                "Give a longer video, or lower validation.frames."
            )
        return [frame * interval for frame in range(frames)]


class PromptFiles:
    """The first frame and the inputs of one sample video. The constructor measures them, and decodes little.

    Args:
        adapter: The model family, which declares all of `inputs`.
        image: The first frame, or the video to inpaint, or None.
        inputs: The files of each input, with what messages call it.

    Attributes:
        lead: The file whose shape and timing the sample follows, or None if there is none.

    Raises:
        UserError: If a file cannot be read or does not suit its input.
    """

    def __init__(self, adapter: Adapter, image: GivenFile | None, inputs: Mapping[str, tuple[str, InputFiles]]) -> None:
        self._adapter = adapter
        self._image = image
        self._files = {name: self._probe(name, label, files) for name, (label, files) in inputs.items()}
        self._is_masked = has_mask(adapter, inputs)
        videos = self._of_kind("video")
        # These must show the same scene, pixel for pixel.
        self._overlaid = [*([image] if image and self._is_masked else []), *videos, *self._of_kind("mask")]
        if self._is_masked and not (image or videos):
            raise UserError(
                f"{self._overlaid[0].label} needs a video to apply to. Give that video, or an image, as "
                "validation.images."
            )
        for file in self._overlaid[1:]:
            with _reading(file.label, file.path):
                require_same_shape(file.info, self._overlaid[0].info)
        self.lead = image or next(iter(self._overlaid + self._of_kind("frame")), None)

    def _of_kind(self, kind: str) -> list[GivenFile]:
        return [files[0] for name, files in self._files.items() if self._adapter.inputs[name].kind == kind]

    def _probe(self, name: str, label: str, files: InputFiles) -> list[GivenFile]:
        declared = self._adapter.inputs[name]
        paths = [Path(path) for path in paths_in(files)]
        if declared.kind == "images" and len(paths) == 1 and paths[0].is_dir():
            with _reading(label, paths[0]):
                paths = list(video.frame_files(paths[0]))
        wanted = declared.count if declared.kind == "images" else 1
        if len(paths) != wanted:
            advice = "a folder or a list with that many images" if wanted > 1 else "one for each video"
            raise UserError(f"{label}: this model takes {wanted}, and one video has {len(paths)}. Give {advice}.")
        probed = [GivenFile.probe(label, path) for path in paths]
        for file in probed:
            if declared.kind in ("frame", "images") and file.info.frames > 1:
                raise UserError(f"{label}: {file.path} has {file.info.frames} frames. Give one image.")
        return probed

    def read(self, bucket: Bucket, fps: float) -> tuple[torch.Tensor, dict[str, Any]]:
        """Return the sample's `Clip.pixels` and `Clip.inputs`.

        The pixels are the first frame repeated, or black if there is none. With a mask they are the whole video.
        """
        inputs = {}
        for name, files in self._files.items():
            kind = self._adapter.inputs[name].kind
            has_time = kind == "video" or (kind == "mask" and files[0].info.frames > 1)
            times = self._times(files[0], bucket.frames, fps) if has_time else [0.0] * bucket.frames
            inputs[name] = _read(kind, files, times, bucket)

        image = self._image
        if image is None:
            return torch.zeros(1, *bucket[1:], 3, dtype=torch.uint8).expand(*bucket, 3), inputs
        is_video = image.info.frames > 1
        if is_video and LAST_FRAME in self._adapter.inputs and LAST_FRAME not in inputs:
            inputs[LAST_FRAME] = _read("video", [image], image.times(bucket.frames, fps)[-1:], bucket)[0]
        times = self._times(image, bucket.frames, fps) if is_video and self._is_masked else [0.0]
        return _read("video", [image], times, bucket).expand(*bucket, 3), inputs

    def _times(self, file: GivenFile, frames: int, fps: float) -> list[float]:
        first = self._overlaid[0]
        if file is first or file.info.frames != first.info.frames:
            return file.times(frames, fps)
        # Tools that work frame by frame often write a rate of their own, so an equal count outweighs the timestamps.
        with _reading(file.label, file.path):
            return own_times(AlignedInput("video", "", "frame"), file.path, first.path, first.times(frames, fps))


def _read(kind: str, files: list[GivenFile], times: list[float], bucket: Bucket) -> Any:
    with _reading(files[0].label, " or ".join(str(file.path) for file in files)):
        return read_input(kind, [file.path for file in files], times, (bucket.height, bucket.width))


@contextmanager
def _reading(label: str, path: object) -> Iterator[None]:
    try:
        yield
    except video.UnusableVideo as error:
        raise UserError(f"{label}: {path} cannot be used, as {error}.") from error
