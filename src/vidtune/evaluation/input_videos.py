"""Turns a sample's named inputs into a video that can be shown beside the sample."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from vidtune.data import video
from vidtune.errors import UserError
from vidtune.evaluation.requests import SampleRequest
from vidtune.runs import records
from vidtune.types import Bucket, Clip
from vidtune.utils import console
from vidtune.utils.console import printable
from vidtune.utils.files import atomic

# What follows a sample's number in the name of the file that shows its inputs.
INPUTS_SUFFIX = "-inputs"
_BACKGROUND = (32, 32, 32)


def input_panels(clip: Clip) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each input's name with a video of it at the clip's size, uint8 [F, H, W, 3]. Each image gets its own."""
    bucket = clip.bucket
    for name, value in clip.inputs.items():
        if isinstance(value, tuple):
            for image in value:
                yield name, _fitted(image, bucket).expand(*bucket, 3).numpy()
        else:
            # A mask is [F, H, W] and a single frame is [H, W, 3].
            pixels = value[..., None] if value.shape == bucket else value
            yield name, pixels.expand(*bucket, 3).numpy()


def inputs_video(clip: Clip) -> np.ndarray:
    """Return all of a clip's inputs side by side, as uint8 [F, H, W × their number, 3]. It must have one at least."""
    return np.concatenate([pixels for _, pixels in input_panels(clip)], axis=2)


def save_input_videos(run_dir: Path, requests: Sequence[SampleRequest]) -> list[tuple[Path, str]]:
    """Write the inputs of a run's samples, and return each file with a caption. A failure is only warned of."""
    shown = [request for request in requests if request.clip.inputs]
    if not shown:
        return []
    listed = [dataclasses.replace(one.video, file=f"{Path(one.video.file).stem}{INPUTS_SUFFIX}.mp4") for one in shown]
    try:
        folder = records.list_companions(run_dir, records.INPUT_VIDEOS, listed)
        for request, record in zip(shown, listed, strict=True):
            with atomic(folder / record.file) as temporary:
                video.write(temporary, inputs_video(request.clip), record.fps)
    except (OSError, UserError) as error:
        console.warn(printable(f"the report will lack the inputs beside the samples: {error}"))
        return []
    return [(folder / record.file, ", ".join(record.inputs)) for record in listed]


def _fitted(image: torch.Tensor, bucket: Bucket) -> torch.Tensor:
    padded = ImageOps.pad(Image.fromarray(image.numpy()), (bucket.width, bucket.height), color=_BACKGROUND)
    return torch.from_numpy(np.array(padded))
