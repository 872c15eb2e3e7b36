"""Chooses the clips, prompts and seeds on which all of a run's checkpoints are scored."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from vidtune.config.prompt_inputs import InputFiles, with_input_flags
from vidtune.config.schema import Config, ValidationConfig
from vidtune.data.datasets import Datasets
from vidtune.data.items import DatasetItem
from vidtune.data.order import Order
from vidtune.errors import UserError
from vidtune.evaluation.conditioning import keys_to_give
from vidtune.evaluation.prompt_inputs import needed_inputs
from vidtune.evaluation.requests import SampleRequest, plan_requests
from vidtune.models.adapter import Adapter
from vidtune.runs.records import FEW_CLIPS

# They are of different kinds, so that few datasets are related to more than one of them.
UNRELATED_PROMPTS = (
    "Waves break over black rocks on a stormy coast, and spray drifts through the air.",
    "A steam locomotive crosses a stone bridge in a snowy mountain valley.",
    "An old man in a wool cap reads a newspaper at a cafe table, and turns the page.",
    "A close-up of a bee that crawls over a sunflower in the afternoon light.",
    "A hand-drawn cartoon of a robot that waters plants on a rooftop.",
    "Hands slice tomatoes on a wooden board in a bright kitchen.",
    "An aerial view of traffic that circles a roundabout in a city at night.",
    "A herd of zebras gallops across a dusty plain.",
)
# The toy knows few words. Its rooms are the one thing that it can draw and that the demo does not show.
_TOY_PROMPTS = (
    "a red ball moves left indoors",
    "a green square moves up indoors",
    "a blue triangle moves right indoors",
    "a yellow ball moves down indoors",
)
# The search for distinct training clips ends after this many draws for each clip that is wanted.
_DRAWS_PER_CLIP = 50
# A mean over fewer samples than this is said to rest on too few. It is the number that the thresholds were settled on.
_FEW_SAMPLES = 4


class Options(NamedTuple):
    """The flags of `vidtune evaluate` that choose the inputs.

    Attributes:
        samples: The number of videos of each kind.
        clips: The largest number of training clips to use.
        prompts: Prompts that are unrelated to the data, in place of the built-in ones.
        images: First frames that are unrelated to the data.
        inputs: Named inputs that are unrelated to the data, with a list of files for each name.
    """

    samples: int
    clips: int
    prompts: Sequence[str]
    images: Sequence[str]
    inputs: Mapping[str, list[InputFiles]] = {}


@dataclass
class Inputs:
    """What every model is given. Make it with `choose`.

    Attributes:
        held_out: The clips of the run's held-out loss.
        training: The first clips that the run trained on.
        requests: The videos to sample.
        kinds: The `ScoredSample.kind` of each request.
        notes: Sentences on where the work is bounded, and on figures that rest on few clips.
        unavailable: The reason why a score, or a part of it, cannot be measured, by the score's name.
    """

    held_out: list[DatasetItem]
    training: list[DatasetItem]
    requests: list[SampleRequest] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    unavailable: dict[str, str] = field(default_factory=dict)

    @classmethod
    def choose(cls, config: Config, adapter: Adapter, sources: Datasets, order: Order, options: Options) -> Self:
        """Choose the inputs. This probes clips and reads first frames, and loads no model."""
        drawn = _first_distinct(_training_clips(config, sources, order, options.clips), options.clips + 1)
        # Sorting makes the inputs the same for runs that differ only in their seed.
        training = sorted(drawn[: options.clips], key=lambda item: item.digest)
        self = cls(sources.held_out(config.validation.clips or ValidationConfig().clips), training)
        if len(drawn) > options.clips:
            which = "of the stream" if sources.streams else "that the run drew"
            self.notes.append(
                f"Only the first {options.clips} training clips {which} are searched for copies and wrong captions. "
                "--clips raises that."
            )
        self._add_samples_of_the_data(config, adapter, options.samples)
        self._add_unrelated_samples(config, adapter, options)
        if not self.requests:
            lacking = "first frames" if adapter.takes_first_frame else "inputs"
            raise UserError(f"Pre-encoded shards hold no {lacking} to sample from. Give some with {_flags(adapter)}.")
        self._note_what_is_missing(options.samples)
        return self

    @property
    def has_pixels(self) -> bool:
        """Whether the training clips can be decoded, which those in pre-encoded shards cannot."""
        return any(item.encoded is None for item in self.training)

    def identity(self) -> list[Any]:
        """Return JSON values that change whenever the inputs do, but not when the dataset is moved."""
        clips = [[(item.digest, item.bucket, item.fps, item.entry.captions) for item in items] for items in self._sets]
        return [clips, [_identity_of(request) for request in self.requests]]

    @property
    def _sets(self) -> tuple[list[DatasetItem], list[DatasetItem]]:
        return self.held_out, self.training

    def _add_samples_of_the_data(self, config: Config, adapter: Adapter, count: int) -> None:
        config = _with_validation(config, prompts=[], images=[], inputs={}, trigger=None)
        for kind, items in zip(("held-out", "training"), self._sets, strict=True):
            usable = [item for item in items if item.encoded is None or not adapter.condition_parts][:count]
            if usable:
                self._add(kind, plan_requests(config, adapter, count, lambda _, usable=usable: usable))  # type: ignore[misc]

    def _add_unrelated_samples(self, config: Config, adapter: Adapter, options: Options) -> None:
        needs_image = adapter.takes_first_frame and not adapter.optional_image
        if (needs_image or needed_inputs(adapter)) and not (options.images or options.prompts or options.inputs):
            needs = "starts from a first frame" if needs_image else "needs inputs beside a prompt"
            self.unavailable["forgot"] = f"This model {needs}. Give unrelated ones with {_flags(adapter)}."
            return
        prompts = options.prompts
        if adapter.text_parts and not prompts:
            # The built-in prompts would not describe the user's images or inputs.
            built_in = _TOY_PROMPTS if config.model.architecture == "toy" else UNRELATED_PROMPTS
            prompts = [""] if options.images or options.inputs else built_in
        count = max(options.samples, *map(len, (options.prompts, options.images, *options.inputs.values())))
        config = _with_validation(
            config, prompts=list(prompts), images=list(options.images), inputs=dict(options.inputs), trigger=False
        )
        try:
            self._add("unrelated", plan_requests(config, adapter, count, lambda _: []))
        except UserError as error:
            raise UserError(_with_flags(str(error))) from error

    def _add(self, kind: str, requests: Sequence[SampleRequest]) -> None:
        """Add videos of one kind, with names and seeds that no earlier one has."""
        offset = len(self.requests)
        for request in requests:
            record = request.video
            record = dataclasses.replace(record, file=f"{kind}-{record.file}", seed=record.seed + offset)
            self.requests.append(dataclasses.replace(request, video=record))
            self.kinds.append(kind)

    def _note_what_is_missing(self, samples: int) -> None:
        if not self.held_out:
            self.unavailable["learned"] = (
                "The run has no held-out clips. Add data.holdout_path=FOLDER with clips that it did not train on."
            )
        elif all(item.encoded is not None for item in self.held_out):
            self.unavailable["learned"] = "Pre-encoded shards hold no pixels, so only the loss is measured."
        if not self.has_pixels:
            self.unavailable["copied"] = "Pre-encoded shards hold no pixels to compare the samples with."
        elif not self.held_out:
            self.notes.append(
                "With no held-out clips, copies are judged by how near the training clips are to each other."
            )
        if 0 < len(self.held_out) < FEW_CLIPS:
            self.notes.append(
                f"The figures on held-out clips rest on only {len(self.held_out)}, so small differences may be chance."
            )
        if samples < _FEW_SAMPLES:
            self.notes.append(f"The figures on samples rest on only {samples} of each kind. --samples raises that.")


def condition_name(adapter: Adapter) -> str:
    """Return what the scores call all that a model is given besides the caption."""
    return "first frame" if adapter.takes_first_frame or not adapter.inputs else "conditioning"


def _identity_of(request: SampleRequest) -> tuple[Any, ...]:
    """Describe a video by its settings and its pixels, since the paths of its files may change."""
    fields = dataclasses.asdict(dataclasses.replace(request.video, image=None))
    del fields["inputs"]
    identity = (tuple(fields.values()), int(request.clip.pixels[0].sum()))
    return (*identity, request.inputs_digest) if request.clip.inputs else identity


def _flags(adapter: Adapter) -> str:
    return _with_flags(keys_to_give(adapter))


def _with_flags(message: str) -> str:
    return with_input_flags(message).replace("validation.prompts", "--prompt").replace("validation.images", "--image")


def _with_validation(config: Config, **changes: Any) -> Config:
    return dataclasses.replace(config, validation=dataclasses.replace(config.validation, prompt_settings=[], **changes))


def _training_clips(config: Config, sources: Datasets, order: Order, wanted: int) -> Iterator[DatasetItem]:
    """Yield training clips, with repeats: files in the order in which the run drew them, and streams from the start.

    Regularization clips are left out, since the model is never taught to draw them.
    """
    if sources.streams:
        streams = [stream for stream, is_prior in zip(sources.streams, sources.is_prior, strict=True) if not is_prior]
        each = [itertools.filterfalse(stream.holds_out, stream.examples(held_out=False)) for stream in streams]
        draws = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*each)))
    else:
        specs = itertools.chain.from_iterable(order.steps(config.train.steps))
        draws = (spec.item for spec in specs if not sources.is_prior[spec.dataset])  # type: ignore[assignment]
    return itertools.islice(draws, _DRAWS_PER_CLIP * wanted)


def _first_distinct(items: Iterator[DatasetItem], count: int) -> list[DatasetItem]:
    by_digest: dict[str, DatasetItem] = {}
    for item in items:
        by_digest.setdefault(item.digest, item)
        if len(by_digest) == count:
            break
    return list(by_digest.values())
