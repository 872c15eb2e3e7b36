"""Decides which videos to sample: from the user's prompts, first frames and inputs, or else from the dataset."""

import functools
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vidtune.config.prompt_inputs import InputFiles
from vidtune.config.prompt_settings import REPLACED_KEYS
from vidtune.config.schema import Config, ValidationConfig
from vidtune.data.items import DatasetItem
from vidtune.data.trigger import PLACEHOLDER, trigger_words, with_trigger
from vidtune.errors import UserError
from vidtune.evaluation.conditioning import Conditioning, ConditioningBuilder, keys_to_give, sampling_buckets
from vidtune.evaluation.prompt_inputs import LAST_FRAME, has_mask, needed_inputs, require_declared
from vidtune.models.adapter import Adapter
from vidtune.runs.records import SampleVideo
from vidtune.types import Bucket, Clip
from vidtune.utils import console
from vidtune.utils.console import printable


@dataclass(frozen=True)
class SampleRequest:
    """One video to sample.

    Attributes:
        video: Its file name, prompt, seed and other settings, as the index of the samples stores them.
        clip: Its first frame, or a black one, repeated to the size of the video, with its named inputs. If one of
            those is a mask, the pixels are the whole video that the mask applies to.
        source: The dataset's clip that gave it its caption, first frame and inputs, unless the user gave those.
    """

    video: SampleVideo
    clip: Clip
    source: DatasetItem | None = None

    @functools.cached_property
    def inputs_digest(self) -> str:
        """A hash of the pixels of all its inputs, and of the frames that they apply to."""
        digest = hashlib.sha256()
        for name, value in [("", self.clip.pixels), *sorted(self.clip.inputs.items())]:
            for tensor in value if isinstance(value, tuple) else [value]:
                digest.update(repr((name, tuple(tensor.shape))).encode())
                digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()


def plan_requests(
    config: Config, adapter: Adapter, count: int, examples: Callable[[int], list[DatasetItem]]
) -> list[SampleRequest]:
    """Return `count` videos to sample, from `validation.prompts`, `validation.images` and `validation.inputs`.

    If none is set, `examples(count)` is called for clips of the dataset, and their captions, first frames and inputs
    are used. If there are fewer of these than `count`, they are repeated with other seeds. A prompt's own settings
    take the place of the `validation` keys.
    """
    validation = config.validation
    _require_supported_inputs(config, adapter)
    if not count:
        return []

    builder = ConditioningBuilder(config, adapter, sampling_buckets(config, adapter))
    sources: list[DatasetItem] = []
    own_settings = _applicable_settings(validation, adapter) or [{}]
    if validation.given_count:
        conditionings = _given_conditionings(config, adapter, builder, own_settings)
    else:
        sources = examples(count)
        conditionings = [builder.from_dataset(item) for item in sources]
    if not conditionings:
        raise UserError(f"The dataset has no clip to base a sample on. Set {keys_to_give(adapter)}.")

    requests = []
    for index in range(count):
        prompt, image, inputs, clip = conditionings[index % len(conditionings)]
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
            inputs=inputs,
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


def _given_conditionings(
    config: Config, adapter: Adapter, builder: ConditioningBuilder, own_settings: Sequence[Mapping[str, Any]]
) -> list[Conditioning]:
    """Pair up the user's prompts, images and inputs, and read their files. A list of one serves every video."""
    validation = config.validation
    prompts: Sequence[str | None] = _triggered_prompts(config) if adapter.text_parts else [None]
    images: Sequence[str | None] = [*validation.images] or [None]
    conditionings = []
    for index in range(validation.given_count):
        own = own_settings[index % len(own_settings)]
        which = f"prompt {index % len(prompts) + 1}"
        # Each input has what messages call it, and its files.
        inputs: dict[str, tuple[str, InputFiles]] = {
            name: (f"validation.inputs.{name}", entries[index % len(entries)])
            for name, entries in validation.inputs.items()
        }
        inputs |= {name: (f"The {name} of {which}", files) for name, files in own.get("inputs", {}).items()}
        for name, (label, _) in inputs.items():
            require_declared(adapter, name, label)
        image = own.get("image", images[index % len(images)])
        if image and not (adapter.takes_first_frame or _inpaints_image(adapter, inputs)):
            raise UserError(
                f"The image of {which} has no effect: this model takes no first frame, and uses validation.images "
                "only as the video that a mask applies to, where no other input is a video. Remove it."
            )
        conditioning = builder.resized(own).from_user(prompts[index % len(prompts)], image, inputs)
        for name in needed_inputs(adapter):
            if name not in conditioning.inputs:
                instead = ", or give a video in validation.images" if name == LAST_FRAME else ""
                raise UserError(
                    f"This model needs a {name} for each sample ({adapter.inputs[name].description}), and {which} has "
                    f"none. Give it one with validation.inputs.{name}{instead}."
                )
        conditionings.append(conditioning)
    if adapter.inputs and not adapter.takes_first_frame and not any(one.inputs for one in conditionings):
        console.say(f"The samples are made from their prompts alone, with no {' or '.join(adapter.inputs)}.")
    return conditionings


def _inpaints_image(adapter: Adapter, inputs: Mapping[str, Any]) -> bool:
    """Return whether these inputs have a mask, and no video of their own for it to apply to."""
    return has_mask(adapter, inputs) and all(adapter.inputs[name].kind != "video" for name in inputs)


def _may_take_image(adapter: Adapter) -> bool:
    return adapter.takes_first_frame or has_mask(adapter, adapter.inputs)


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
    # One file of prompts often serves several models, so what only other models take is left out with a warning.
    if not _may_take_image(adapter) and (images := [table["image"] for table in tables if "image" in table]):
        console.warn(f"this model takes no first frame, so the prompts' images are not used, such as {images[0]}.")
        tables = [{name: value for name, value in table.items() if name != "image"} for table in tables]
    if not adapter.inputs and (names := sorted({name for table in tables for name in table.get("inputs", ())})):
        console.warn(
            f"this model takes no named inputs, so the samples are made without the prompts' {', '.join(names)}."
        )
        tables = [{name: value for name, value in table.items() if name != "inputs"} for table in tables]
    for name in validation.inputs:
        if tables and all(name in own.get("inputs", ()) for own in tables):
            console.warn(f"validation.inputs.{name} has no effect, since every prompt sets its own.")
    if adapter.guidance_distilled and any(table.get("negative_prompt") for table in tables):
        console.warn("this model is guidance-distilled, so the prompts' negative prompts are not used.")
        tables = [{name: value for name, value in table.items() if name != "negative_prompt"} for table in tables]
    defaults = ValidationConfig()
    for key in dict.fromkeys(key for key in REPLACED_KEYS.values() if key != "inputs"):
        needed = {name for name, replaced in REPLACED_KEYS.items() if replaced == key}
        if tables and getattr(validation, key) != getattr(defaults, key) and all(needed <= set(own) for own in tables):
            console.warn(f"validation.{key} has no effect, since every prompt sets its own.")
    return tables


def _require_supported_inputs(config: Config, adapter: Adapter) -> None:
    """Refuse prompts, images or inputs that the model would ignore, and prompts without the images that it needs."""
    validation = config.validation
    for key in ("prompts", "negative_prompt"):
        if getattr(validation, key) and not adapter.text_parts:
            raise UserError(f"validation.{key} has no effect: this model reads no text. Use validation.images.")
    if validation.negative_prompt and adapter.guidance_distilled:
        raise UserError("validation.negative_prompt has no effect: this model is guidance-distilled. Remove it.")
    uses_captions = adapter.text_parts and not validation.given_count
    if validation.trigger is False and uses_captions and trigger_words(config.data):
        raise UserError("The dataset's captions have the trigger. To sample without it, give validation.prompts.")
    for name in validation.inputs:
        require_declared(adapter, name, f"validation.inputs.{name}")
    if validation.images and not _may_take_image(adapter):
        raise UserError("validation.images has no effect: this model takes no first frame. Use validation.prompts.")
    if validation.given_count and adapter.takes_first_frame and not (validation.images or adapter.optional_image):
        has_image = ["image" in table for table in validation.prompt_settings]
        if not any(has_image):
            key = "validation.prompts" if validation.prompts else f"validation.inputs.{next(iter(validation.inputs))}"
            raise UserError(f"This model starts from a first frame, so {key} needs validation.images.")
        if not all(has_image):
            raise UserError(
                f"This model starts from a first frame, and prompt {has_image.index(False) + 1} has no image. "
                "Give it one, or set validation.images for the prompts that have none."
            )
