"""Builds what one sample video is generated from: its size, its first frame and its named inputs."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from vidtune.config.prompt_inputs import InputFiles
from vidtune.config.schema import Config
from vidtune.data import video
from vidtune.data.buckets import Buckets
from vidtune.data.items import DatasetItem
from vidtune.errors import UserError
from vidtune.evaluation.prompt_inputs import LAST_FRAME, GivenFile, PromptFiles, has_mask, needed_inputs
from vidtune.models.adapter import Adapter
from vidtune.types import Bucket, Clip
from vidtune.utils import console
from vidtune.utils.console import printable


def sampling_buckets(config: Config, adapter: Adapter) -> Buckets:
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


def keys_to_give(adapter: Adapter) -> str:
    """Name the config keys with which the user can describe this model's samples without the dataset."""
    if adapter.takes_first_frame:
        return " and ".join(["validation.images", *(f"validation.inputs.{name}" for name in needed_inputs(adapter))])
    names = needed_inputs(adapter) or list(adapter.inputs)[:1]
    return " and ".join(["validation.prompts", *(f"validation.inputs.{name}" for name in names)])


class Conditioning(NamedTuple):
    """What a video is generated from.

    Attributes:
        prompt: The text, or None if the model reads none.
        image: The path of the first frame or of the video to inpaint, or None if there is none.
        inputs: The paths that each of `clip.inputs` was read from.
        clip: The pixels, as `SampleRequest.clip` describes them.
    """

    prompt: str | None
    image: str | None
    inputs: dict[str, InputFiles]
    clip: Clip


class ConditioningBuilder:
    """Reads first frames and named inputs, and chooses a size for each video."""

    def __init__(self, config: Config, adapter: Adapter, buckets: Buckets) -> None:
        self._config = config
        self._warned: set[str] = set()
        self._adapter = adapter
        self._buckets = buckets
        self._size = config.validation.size or config.data.size
        self._size_is_fixed = bool(config.validation.size)
        self._fps = config.data.fps or config.model.native.fps
        # Many prompts may share one control video, which takes 100 MB at 480p.
        self._clips: dict[str, Clip] = {}

    def resized(self, own: Mapping[str, Any]) -> "ConditioningBuilder":
        """Return the builder for a prompt that may have its own height, width or number of frames."""
        if not own.keys() & {"height", "width", "frames"}:
            return self
        config, validation = self._config, self._config.validation
        frames = own.get("frames") or validation.frames or config.data.frames
        size = [own.get("height", self._size[0]), own.get("width", self._size[1])]
        buckets = _buckets_for_prompt(config, self._adapter, frames, size, self._warned)
        if own.keys() & {"height", "width"}:
            config = dataclasses.replace(config, validation=dataclasses.replace(validation, size=size))
        builder = ConditioningBuilder(config, self._adapter, buckets)
        builder._clips = self._clips
        return builder

    def from_user(
        self, prompt: str | None, image: str | None, inputs: Mapping[str, tuple[str, InputFiles]]
    ) -> Conditioning:
        """Build the conditioning from what the user gave. Each of `inputs` is what messages call it, and its files."""
        prompt = (prompt or "") if self._adapter.text_parts else None
        label = "validation.images" if image in self._config.validation.images else "A prompt's image"
        files = PromptFiles(self._adapter, GivenFile.probe(label, image) if image else None, inputs)
        bucket = self._bucket((files.lead.info.height, files.lead.info.width) if files.lead else self._size)
        paths = {name: given for name, (_, given) in inputs.items()}
        key = repr((image, paths, bucket))
        if key not in self._clips:
            pixels, read = files.read(bucket, self._fps)
            self._clips[key] = Clip(pixels, self._fps, inputs=read)
        clip = self._clips[key]
        # An input that has no file of its own is the last frame, which was taken from the video `image`.
        return Conditioning(prompt, image, {name: paths.get(name, str(image)) for name in clip.inputs}, clip)

    def from_dataset(self, item: DatasetItem) -> Conditioning:
        """Build the conditioning from a clip's first caption, and the first frame and inputs of its first window."""
        adapter, entry = self._adapter, item.entry
        prompt = (entry.captions[0] if entry.captions else "") if adapter.text_parts else None
        if not adapter.condition_parts:
            return self.from_user(prompt, None, {})
        if item.encoded is not None:
            lacking = "first frames" if adapter.takes_first_frame else "inputs"
            raise UserError(f"Pre-encoded shards hold no {lacking} to sample from. Set {keys_to_give(adapter)}.")

        names = [name for name in adapter.inputs if name in entry.inputs]
        kinds = {adapter.inputs[name].kind for name in names}
        own_last_frame = LAST_FRAME in adapter.inputs and LAST_FRAME not in names
        bucket, fps = self._bucket(item.bucket[1:]), self._fps
        if own_last_frame or kinds & {"video", "mask"}:
            bucket, fps = self._shortened(bucket, item), item.fps
        is_masked = has_mask(adapter, dict.fromkeys(names))
        shows_clip = adapter.takes_first_frame or (is_masked and "video" not in kinds)

        times, size = item.times(0, bucket.frames), (bucket.height, bucket.width)
        try:
            pixels = torch.zeros(1, *size, 3, dtype=torch.uint8)
            if shows_clip:
                pixels = torch.from_numpy(item.read(times if is_masked else times[:1], size))
            inputs = {name: item.read_input(name, times, size) for name in names}
            if own_last_frame:
                inputs[LAST_FRAME] = torch.from_numpy(item.read(times[-1:], size)[0])
        except video.UnusableVideo as error:
            raise UserError(
                f"{printable(entry.name)} cannot be sampled from, as {error}. Set {keys_to_give(adapter)}."
            ) from error

        paths: dict[str, InputFiles] = {}
        for name in inputs:
            files = [str(file) for file in entry.inputs.get(name, [entry.name])]
            paths[name] = files if len(files) > 1 else files[0]
        metadata = {key: value for key, value in entry.metadata.items() if key in adapter.metadata_keys}
        clip = Clip(pixels.expand(*bucket, 3), fps, metadata, inputs=inputs)
        return Conditioning(prompt, entry.name if shows_clip else None, paths, clip)

    def _bucket(self, source_size: Sequence[int]) -> Bucket:
        """Return the longest bucket that suits a source of this height and width."""
        height, width = self._size if self._size_is_fixed else source_size
        bucket = self._buckets.choose(sys.maxsize, height, width)
        assert isinstance(bucket, Bucket)
        return bucket

    def _shortened(self, bucket: Bucket, item: DatasetItem) -> Bucket:
        """Cut a sample to the length of the clip that lends it its inputs, if that is shorter."""
        if item.frames >= bucket.frames:
            return bucket
        frames = self._adapter.geometry().frames_within(item.frames)
        if self._config.validation.frames:
            console.warn(
                printable(f"the sample of {item.entry.name} has {frames} frames, since that clip has no more.")
            )
        return bucket._replace(frames=frames)
