"""Which videos to sample: from the user's prompts and first frames, or else after clips of the dataset."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from vidtune.config.schema import Config
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.data.items import DatasetItem
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.runs.records import Video
from vidtune.types import Bucket, Clip
from vidtune.utils import console


@dataclass(frozen=True)
class Request:
    video: Video
    # Its first frame, or a black one, repeated to the size of the video.
    clip: Clip


def plan_requests(
    config: Config, adapter: Adapter, count: int, examples: Callable[[int], list[DatasetItem]]
) -> list[Request]:
    """When there are more videos than subjects, the subjects come round again, with other seeds."""
    validation = config.validation
    _require_what_the_model_takes(config, adapter)
    if not count:
        return []
    subjects = _Subjects(config, adapter)
    prompts: Sequence[str | None] = [*validation.prompts] or [None]
    images: Sequence[str | None] = [*validation.images] or [None]
    if validation.prompts or validation.images:
        places = range(max(len(prompts), len(images)))
        found = [subjects.given(prompts[place % len(prompts)], images[place % len(images)]) for place in places]
    else:
        found = list(map(subjects.like, examples(count)))
    if not found:
        raise UserError("The dataset has no clip to base a sample on. Set validation.prompts or validation.images.")
    requests = []
    for number in range(count):
        prompt, image, clip = found[number % len(found)]
        requests.append(Request(Video(f"{number:02d}.mp4", prompt, image, validation.seed + number, clip.fps), clip))
    return requests


def _require_what_the_model_takes(config: Config, adapter: Adapter) -> None:
    validation = config.validation
    for key in ("prompts", "negative_prompt"):
        if getattr(validation, key) and not adapter.text_parts:
            raise UserError(f"validation.{key} has no effect: this model reads no text. Use validation.images.")
    if validation.images and not adapter.condition_parts:
        raise UserError("validation.images has no effect: this model takes no first frame. Use validation.prompts.")
    if validation.prompts and adapter.condition_parts and not validation.images:
        raise UserError("This model starts from a first frame, so validation.prompts needs validation.images.")


class _Subjects:
    """A subject is a prompt, the name of a first frame, and a clip."""

    def __init__(self, config: Config, adapter: Adapter) -> None:
        data, validation = config.data, config.validation
        if validation.size or validation.frames:
            size, frames = validation.size or data.size, validation.frames or data.frames
            data = dataclasses.replace(data, size=size, frames=frames, buckets=None)
        # By default these are training's own buckets, which is what keeps sampling within training's memory.
        section = "data" if data is config.data else "validation"
        self._buckets = Buckets(data, adapter.geometry(), section=section)
        for notice in self._buckets.notices if section == "validation" else ():
            console.warn(notice)
        self._adapter, self._size, self._fps = adapter, data.size, data.fps or config.model.native.fps
        self._sized = bool(validation.size)

    def given(self, prompt: str | None, image: str | None) -> tuple[str | None, str | None, Clip]:
        prompt = prompt or "" if self._adapter.text_parts else None
        if image is None:
            return prompt, None, self._clip(None, self._size, {})
        try:
            info = video.probe(Path(image))
            return prompt, image, self._clip(Path(image), (info.height, info.width), {})
        except video.UnusableVideo as error:
            raise UserError(f"validation.images: {image} cannot be used, as {error}.") from error

    def like(self, item: DatasetItem) -> tuple[str | None, str | None, Clip]:
        entry, adapter = item.entry, self._adapter
        prompt = (*entry.captions, "")[0] if adapter.text_parts else None
        if not adapter.condition_parts:
            return prompt, None, self._clip(None, self._size, {})
        if item.encoded is not None:
            raise UserError("Pre-encoded shards hold no first frames to sample from. Set validation.images.")
        metadata = {key: value for key, value in entry.metadata.items() if key in adapter.metadata_keys}
        try:
            return prompt, str(entry.path), self._clip(entry.path, item.bucket[1:], metadata)
        except video.UnusableVideo as error:
            raise UserError(f"{entry.path} cannot be sampled from, as {error}. Set validation.images.") from error

    def _clip(self, media: video.Media | None, shape: Sequence[int], metadata: Mapping[str, Any]) -> Clip:
        bucket = self._buckets.choose(sys.maxsize, *(self._size if self._sized else shape))
        assert isinstance(bucket, Bucket)
        size = (bucket.height, bucket.width)
        frame = torch.from_numpy(video.read(media, [0], size)) if media else torch.zeros(1, *size, 3, dtype=torch.uint8)
        return Clip(frame.expand(*bucket, 3), self._fps, metadata)
