"""Decides which videos to sample: from the user's prompts and first frames, or else from clips of the dataset."""

import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from vidtune.config.prompt_settings import REPLACED_KEYS
from vidtune.config.schema import Config, ValidationConfig
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.data.items import DatasetItem
from vidtune.data.trigger import PLACEHOLDER, trigger_words, with_trigger
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.runs.records import SampleVideo
from vidtune.types import Bucket, Clip
from vidtune.utils import console
from vidtune.utils.console import printable

# Decodes a first frame at a height and width, as uint8 [1, H, W, 3].
_FrameReader = Callable[[tuple[int, int]], np.ndarray]


@dataclass(frozen=True)
class SampleRequest:
    """One video to sample.

    Attributes:
        video: Its file name, prompt, seed and other settings, as the index of the samples stores them.
        clip: Its first frame, or a black one, repeated to the size of the video.
        source: The dataset's clip that gave it its caption or first frame, unless the user gave those.
    """

    video: SampleVideo
    clip: Clip
    source: DatasetItem | None = None


def plan_requests(
    config: Config, adapter: Adapter, count: int, examples: Callable[[int], list[DatasetItem]]
) -> list[SampleRequest]:
    """Return `count` videos to sample, from `validation.prompts` and `validation.images`.

    If neither is set, `examples(count)` is called for clips of the dataset, and their captions and first frames are
    used. If there are fewer of these than `count`, they are repeated with other seeds. A prompt's own settings
    take the place of the `validation` keys.
    """
    validation = config.validation
    _require_supported_inputs(config, adapter)
    if not count:
        return []

    builder = _ConditioningBuilder(config, adapter, _sampling_buckets(config, adapter))
    sources: list[DatasetItem] = []
    own_settings = _applicable_settings(validation, adapter) or [{}]
    if validation.prompts or validation.images:
        prompts: Sequence[str | None] = _triggered_prompts(config) if adapter.text_parts else [None]
        images: Sequence[str | None] = [*validation.images] or [None]
        conditionings = []
        for index in range(max(len(prompts), len(images))):  # The shorter list is repeated.
            own = own_settings[index % len(own_settings)]
            image = own.get("image", images[index % len(images)])
            conditionings.append(builder.resized(own).from_user(prompts[index % len(prompts)], image))
    else:
        sources = examples(count)
        conditionings = [builder.from_dataset(item) for item in sources]
    if not conditionings:
        raise UserError("The dataset has no clip to base a sample on. Set validation.prompts or validation.images.")

    requests = []
    for index in range(count):
        prompt, image, clip = conditionings[index % len(conditionings)]
        own = own_settings[index % len(own_settings)]
        # A prompt's own seed grows by one each time that the prompt comes round again.
        seed = own["seed"] + index // len(own_settings) if "seed" in own else validation.seed + index
        record = SampleVideo(
            f"{index:02d}.mp4",
            prompt,
            image,
            seed,
            clip.fps,
            *clip.bucket,
            inference_steps=own.get("inference_steps", validation.inference_steps),
            guidance=own.get("guidance", validation.guidance),
            negative_prompt=own.get("negative_prompt", validation.negative_prompt),
        )
        requests.append(SampleRequest(record, clip, sources[index % len(sources)] if sources else None))
    return requests


def describe_sizes(requests: Sequence[SampleRequest]) -> str:
    """Return the distinct sizes of the videos, for messages."""
    return " or ".join(dict.fromkeys(str(request.clip.bucket) for request in requests))


def largest_buckets(buckets: Iterable[Bucket]) -> list[Bucket]:
    """Return the bucket with the most pixels, and then the one with the largest frames if that is another.

    The first needs the most memory to denoise. The second may need more to decode, since a VAE takes a few frames at a
    time.
    """
    by_area = sorted(buckets, key=lambda bucket: (bucket.height * bucket.width, bucket.frames))
    return list(dict.fromkeys(sorted(by_area, key=math.prod)[-1:] + by_area[-1:]))


def _triggered_prompts(config: Config) -> list[str]:
    """Return `validation.prompts` with the trigger, as the captions have it. Without prompts, that is all the text."""
    prompts, words, wanted = [*config.validation.prompts] or [""], trigger_words(config.data), config.validation.trigger
    if not words or (wanted is None and not config.data.conventions):
        return prompts  # A run from an earlier release must go on with the prompts that it began with.
    trigger = ", ".join(words)
    triggered = []
    for prompt in prompts:
        # In a mix of datasets, a prompt that names one trigger is about that dataset alone.
        names_one = any(with_trigger(prompt, word) == prompt for word in words)
        needs_it = PLACEHOLDER.search(prompt) or (wanted is not False and not names_one)
        triggered.append(with_trigger(prompt, trigger) if needs_it else prompt)
    if triggered != prompts:
        console.say(printable(f"The prompts get the trigger, {trigger}."))
    return triggered


def _applicable_settings(validation: ValidationConfig, adapter: Adapter) -> list[dict[str, Any]]:
    """Return each prompt's own settings, and warn of any setting or key that has no effect on the videos."""
    tables = validation.prompt_settings
    if not adapter.condition_parts and (images := [table["image"] for table in tables if "image" in table]):
        console.warn(f"this model takes no first frame, so the prompts' images are not used, such as {images[0]}.")
        tables = [{name: value for name, value in table.items() if name != "image"} for table in tables]
    defaults = ValidationConfig()
    for key in dict.fromkeys(REPLACED_KEYS.values()):
        names = {name for name, replaced in REPLACED_KEYS.items() if replaced == key}
        if tables and getattr(validation, key) != getattr(defaults, key) and all(names <= set(own) for own in tables):
            console.warn(f"validation.{key} has no effect, since every prompt sets its own.")
    return tables


def _require_supported_inputs(config: Config, adapter: Adapter) -> None:
    """Refuse prompts or images that the model would ignore, and prompts without the images that it needs."""
    validation = config.validation
    for key in ("prompts", "negative_prompt"):
        if getattr(validation, key) and not adapter.text_parts:
            raise UserError(f"validation.{key} has no effect: this model reads no text. Use validation.images.")
    uses_captions = adapter.text_parts and not (validation.prompts or validation.images)
    if validation.trigger is False and uses_captions and trigger_words(config.data):
        raise UserError("The dataset's captions have the trigger. To sample without it, give validation.prompts.")
    if validation.images and not adapter.condition_parts:
        raise UserError("validation.images has no effect: this model takes no first frame. Use validation.prompts.")
    if validation.prompts and adapter.condition_parts and not (validation.images or adapter.optional_image):
        has_image = ["image" in table for table in validation.prompt_settings]
        if not any(has_image):
            raise UserError("This model starts from a first frame, so validation.prompts needs validation.images.")
        if not all(has_image):
            raise UserError(
                f"This model starts from a first frame, and prompt {has_image.index(False) + 1} has no image. "
                "Give it one, or set validation.images for the prompts that have none."
            )


def _sampling_buckets(config: Config, adapter: Adapter) -> Buckets:
    """Return the sizes to sample at. By default they are training's, which keeps sampling within training's memory."""
    data, validation = config.data, config.validation
    if not (validation.size or validation.frames):
        return Buckets(data, adapter.geometry(), section="data")
    size = validation.size or data.size
    frames = validation.frames or data.frames
    resized = dataclasses.replace(data, size=size, frames=frames, buckets=None)
    buckets = Buckets(resized, adapter.geometry(), section="validation")
    for notice in buckets.notices:
        console.warn(notice)
    return buckets


def _buckets_for_prompt(config: Config, adapter: Adapter, frames: int, size: list[int], warned: set[str]) -> Buckets:
    """Return the buckets of a prompt's own size. A warning is printed unless it is in `warned`, and then added."""

    def about_prompt(message: object) -> str:
        return f"A prompt's own size: {str(message).partition(': ')[2]}"  # Buckets begins it with config keys.

    try:
        buckets = Buckets(dataclasses.replace(config.data, size=size, frames=frames, buckets=None), adapter.geometry())
    except UserError as error:
        raise UserError(about_prompt(error)) from error
    for notice in set(buckets.notices) - warned:
        console.warn(about_prompt(notice))
        warned.add(notice)
    return buckets


class _Conditioning(NamedTuple):
    """What a video is generated from. `prompt` and `image`, a path, are None if the model does not take them."""

    prompt: str | None
    image: str | None
    clip: Clip


class _ConditioningBuilder:
    """Reads first frames, and chooses a size for each video."""

    def __init__(self, config: Config, adapter: Adapter, buckets: Buckets) -> None:
        self._config = config
        self._warned: set[str] = set()
        self._adapter = adapter
        self._buckets = buckets
        self._size = config.validation.size or config.data.size
        self._size_is_fixed = bool(config.validation.size)
        self._fps = config.data.fps or config.model.native.fps

    def resized(self, own: Mapping[str, Any]) -> "_ConditioningBuilder":
        """Return the builder for a prompt that may have its own height, width or number of frames."""
        if not own.keys() & {"height", "width", "frames"}:
            return self
        config, validation = self._config, self._config.validation
        frames = own.get("frames") or validation.frames or config.data.frames
        size = [own.get("height", self._size[0]), own.get("width", self._size[1])]
        buckets = _buckets_for_prompt(config, self._adapter, frames, size, self._warned)
        if own.keys() & {"height", "width"}:
            config = dataclasses.replace(config, validation=dataclasses.replace(validation, size=size))
        return _ConditioningBuilder(config, self._adapter, buckets)

    def from_user(self, prompt: str | None, image: str | None) -> _Conditioning:
        """Build the conditioning for a prompt and an image file that the user gave."""
        prompt = (prompt or "") if self._adapter.text_parts else None
        if image is None:
            return _Conditioning(prompt, None, self._clip(None, self._size, {}))
        try:
            info = video.probe(Path(image))
            read = functools.partial(video.read, Path(image), [0])
            return _Conditioning(prompt, image, self._clip(read, (info.height, info.width), {}))
        except video.UnusableVideo as error:
            key = "validation.images" if image in self._config.validation.images else "A prompt's image"
            raise UserError(f"{key}: {image} cannot be used, as {error}.") from error

    def from_dataset(self, item: DatasetItem) -> _Conditioning:
        """Build the conditioning from a clip's first caption and first frame."""
        adapter = self._adapter
        entry = item.entry
        prompt = None
        if adapter.text_parts:
            prompt = entry.captions[0] if entry.captions else ""
        if not adapter.condition_parts:
            return _Conditioning(prompt, None, self._clip(None, self._size, {}))
        if item.encoded is not None:
            raise UserError("Pre-encoded shards hold no first frames to sample from. Set validation.images.")
        metadata = {key: value for key, value in entry.metadata.items() if key in adapter.metadata_keys}
        try:
            read = functools.partial(item.read, item.times(0, 1))
            return _Conditioning(prompt, entry.name, self._clip(read, item.bucket[1:], metadata))
        except video.UnusableVideo as error:
            raise UserError(
                f"{printable(entry.name)} cannot be sampled from, as {error}. Set validation.images."
            ) from error

    def _clip(self, read: _FrameReader | None, source_size: Sequence[int], metadata: Mapping[str, Any]) -> Clip:
        """Repeat the frame that `read` gives, or a black one, to fill the longest bucket that suits `source_size`."""
        height, width = self._size if self._size_is_fixed else source_size
        bucket = self._buckets.choose(sys.maxsize, height, width)
        assert isinstance(bucket, Bucket)
        size = (bucket.height, bucket.width)
        frame = torch.from_numpy(read(size)) if read else torch.zeros(1, *size, 3, dtype=torch.uint8)
        return Clip(frame.expand(*bucket, 3), self._fps, metadata)
