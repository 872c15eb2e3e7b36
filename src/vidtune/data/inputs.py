"""Lines up a clip's named inputs, such as a control video or a mask, with the clip, and reads them.

`sources.inputs` finds each input's files. `align` checks them against the clip when it is probed, and says which of
their frames goes with each frame of the clip. `read_input` decodes them as `Clip.inputs` holds them.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch

from vidtune.data import video
from vidtune.data.cache import stable_hash
from vidtune.data.spans import Excerpt
from vidtune.data.video import Crop, Media, UnusableVideo, VideoInfo
from vidtune.types import LOSS_MASK, Input

# Resizing rounds each side, often to an even number, and codecs pad 1080 rows to 1088.
_ROUNDING_PIXELS = 2
_ASPECT_ERROR = 0.01
# Frame rates that differ by less than this share are one rate, as 29.97 and 30 are.
_RATE_ERROR = 0.01

# Returns the hash of a file's content, and its size and length.
Measure = Callable[[Media], tuple[str, VideoInfo]]


class AlignedInput(NamedTuple):
    """An input that has been found to fit its clip. All its fields are JSON values.

    Attributes:
        kind: Its `Input.kind`.
        digest: A hash of its files' content and of how they are paired with the clip.
        pairing: "frame" if it has a frame for each of the clip's, "time" if it lasts as long at another frame rate,
            and "still" if it has no time.
        start: The frame number or the second of the clip's file at which the input begins. It is not 0 if the input
            was cut to the clip's span.
    """

    kind: str
    digest: str
    pairing: Literal["frame", "time", "still"] = "still"
    start: float = 0


class ClipFile(NamedTuple):
    """What the inputs of a clip must fit: its file, that file's measurements, and the frames of it that it has."""

    path: Media
    info: VideoInfo
    excerpt: Excerpt | None


def with_loss_mask(declared: Mapping[str, Input]) -> dict[str, Input]:
    """Return all the inputs that a model takes: those that its adapter declares, and the loss mask."""
    return {**declared, LOSS_MASK: Input("mask", "a mask that weights the loss, in which white trains")}


def align(name: str, declared: Input, files: Sequence[Media], clip: ClipFile, measure: Measure) -> AlignedInput:
    """Check the files of the input `name` against a clip.

    Raises:
        UnusableVideo: If they cannot be read or do not fit. The message is worded to follow the clip's name.
    """
    wanted = declared.count if declared.kind == "images" else 1
    if len(files) != wanted:
        names = ", ".join(map(str, files[:3]))
        raise UnusableVideo(f"it has {len(files)} files for its {name} ({names}), and this model takes {wanted}")
    digests = []
    pairing: Literal["frame", "time", "still"] = "still"
    start: float = 0
    for file in files:
        try:
            digest, info = measure(file)
            if declared.kind in ("frame", "images") and info.frames > 1:
                raise UnusableVideo(f"it has {info.frames} frames, and must be one image")
            if declared.kind != "images":
                require_same_shape(info, clip.info)
            if declared.kind == "video" or (declared.kind == "mask" and info.frames > 1):
                pairing, start = _pair_frames(info, clip)
        except UnusableVideo as error:
            raise unusable_input(name, [file], error) from error
        digests.append(digest)
    return AlignedInput(declared.kind, stable_hash(declared.kind, digests, pairing, start), pairing, start)


def unusable_input(name: str, files: Sequence[Media], error: UnusableVideo) -> UnusableVideo:
    """Return the error that skips a clip because of what is wrong with one of its inputs."""
    return UnusableVideo(f"its {name} {' or '.join(map(str, files))} is unusable: {error}")


def require_same_shape(own: VideoInfo, clip: VideoInfo) -> None:
    """Raise `UnusableVideo` unless an input has its clip's aspect ratio, so that one crop suits both."""
    error = abs(own.width * clip.height / (own.height * clip.width) - 1)
    if error > max(_ASPECT_ERROR, _ROUNDING_PIXELS / max(own.width, own.height)):
        raise UnusableVideo(
            f"it is {own.width}x{own.height} and the clip is {clip.width}x{clip.height}, which is another aspect "
            "ratio. Make it from the whole picture"
        )


def _pair_frames(own: VideoInfo, clip: ClipFile) -> tuple[Literal["frame", "time"], float]:
    """Return how an input's frames go with those of its clip's whole file or of its span, and where it begins."""
    whole, excerpt = clip.info, clip.excerpt
    stretches = [Excerpt(0.0, whole.duration, whole.duration, whole.frames), *([excerpt] if excerpt else [])]
    is_timed = own.timed and whole.timed and min(own.frames, whole.frames) > 1

    def lasts_as_long(stretch: Excerpt) -> bool:
        # Resampling changes the length by less than one frame of the lower rate.
        return is_timed and abs(own.duration - stretch.end + stretch.start) * min(own.fps, whole.fps) < 1 - _RATE_ERROR

    # The whole file at half the rate has as many frames as half of the file, so the length in seconds decides first.
    for stretch in sorted(stretches, key=lasts_as_long, reverse=True):
        # Tools that work frame by frame often write a rate of their own, so an equal count outweighs the timestamps.
        if own.frames == stretch.frames:
            return "frame", int(video.frame_numbers(clip.path, [stretch.start])[0]) if stretch.start else 0
        # At one rate, a missing frame may be the first or the last, so only another rate excuses another count.
        if lasts_as_long(stretch) and abs(own.fps / whole.fps - 1) > _RATE_ERROR:
            return "time", stretch.start
    in_span = f", with {excerpt.frames} in its range" if excerpt else ""
    raise UnusableVideo(f"it has {_length(own)} and the clip has {_length(whole)}{in_span}. Give it the same frames")


def _length(info: VideoInfo) -> str:
    if info.frames == 1:
        return "1 frame"
    return f"{info.frames} frames" + (f" at {info.fps:.4g} fps" if info.timed else "")


def own_times(aligned: AlignedInput, file: Media, clip: Media, times: Sequence[float]) -> list[float]:
    """Return the times in an input's `file` of the frames that go with those of the file `clip` at `times`."""
    if aligned.pairing == "still":
        return [0.0] * len(times)
    starts = video.frame_boundaries(file)[:-1]
    numbers = video.frame_numbers(clip, times)
    if aligned.pairing == "frame":
        numbers = numbers - int(aligned.start)
        if numbers[-1] >= len(starts):
            raise UnusableVideo(f"it has only {len(starts)} frames")
        return starts[numbers].tolist()
    # A frame of the clip stays on display after its own moment. A finer input has moved on by then, while a coarser one
    # was resampled as the clip is here.
    boundaries = video.frame_boundaries(clip)
    is_finer = np.diff(starts).mean() < np.diff(boundaries).mean()
    moments = boundaries[numbers] if is_finer else np.asarray(times)
    return np.clip(moments - aligned.start, 0, starts[-1]).tolist()


def read_input(
    kind: str,
    files: Sequence[Media],
    times: Sequence[float],
    size: tuple[int, int],
    crop: Crop | None = None,
    crop_reference: tuple[int, int] | None = None,
) -> torch.Tensor | tuple[torch.Tensor, ...]:
    """Decode an input in the form that `Input.kind` describes. Raises `UnusableVideo` if that fails.

    Args:
        kind: Its `Input.kind`.
        files: Its one file or folder of frames, or else each of its images.
        times: The times of the wanted frames in that file, as `video.read` takes them. A mask that is a still is
            repeated for each. The kinds "frame" and "images" ignore them.
        size: The clip's (height, width). The kind "images" ignores it and the crop.
        crop: The part of the picture to read, or None for all of it.
        crop_reference: The width and height of the picture in which `crop` was measured, if not the file's own.
    """
    if kind == "images":
        return tuple(torch.from_numpy(video.read_whole_image(file)) for file in files)
    (file,) = files
    if kind == "frame":
        return torch.from_numpy(video.read(file, [0.0], size, crop, crop_reference)[0])
    if kind == "video":
        return torch.from_numpy(video.read(file, times, size, crop, crop_reference))
    is_still = video.probe(file).frames == 1
    gray = video.read(file, [0.0] if is_still else times, size, crop, crop_reference, as_mask=True)[..., 0]
    return torch.from_numpy(gray).expand(len(times), *size).contiguous()
