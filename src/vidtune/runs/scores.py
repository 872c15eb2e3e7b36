"""scores.json: what `vidtune evaluate` measured, and the thresholds by which a score counts as a fault.

The field names of these dataclasses are the keys of the stored file, so renaming a field changes the format.
docs/evaluate.md describes the file, and how the thresholds were settled.
"""

import dataclasses
import json
import types
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Any, Self

from vidtune.errors import UserError
from vidtune.runs.collapse import Collapse
from vidtune.runs.versions import current_version, read_versioned
from vidtune.utils.files import read_json, write_text

SCORES_FILE = "scores.json"
# The folder of a run that holds the videos which the scores refer to.
VIDEOS_FOLDER = "scored"
# The thresholds on similarities were settled with this model.
DEFAULT_EMBEDDER = "facebook/dinov2-small"
SCORE_NAMES = ("learned", "forgot", "copied", "collapsed", "listens")
# The files of earlier releases lack these fields.
_OPTIONAL_FIELDS = ("inputs", "condition")

# A checkpoint has forgotten if its samples of unrelated prompts are this far from the base model's, in cosine distance.
_MAX_DRIFT = 0.32
# A sample is a copy if it has closed this share of the gap between what is to be expected and an identical video, by
# either measure of `Nearness`.
_COPY_MARGINS = {"similarity": 0.5, "correlation": 0.9}
# A checkpoint copies if this share of its samples of training captions are copies.
_COPIED_SHARE = 0.5
# A checkpoint has stopped listening if a swap raises its loss by under this share of what it does for the base model.
_MIN_RISE_KEPT = 0.1
# A caption is likely wrong if swapping it raises the loss by under this share of the median over all clips.
_MIN_RISE_OF_MEDIAN = 0.1
# Wrong captions are named only if swapping raises the loss of this share of the clips. Chance alone gives one half.
_MIN_SHARE_RISING = 0.7


@dataclass
class Nearness:
    """How near two videos are, as means over matching frames. Each measure is 1 for identical videos.

    Attributes:
        similarity: The cosine of their embeddings.
        correlation: The correlation of their thumbnails' pixels.
    """

    similarity: float
    correlation: float


@dataclass
class Match:
    """The training clip that is nearest to a sample.

    Attributes:
        name: The clip's path, with its range if it has one.
        file: A copy of the matching window, as a path in the run folder.
        nearness: How near it is.
    """

    name: str
    file: str
    nearness: Nearness


@dataclass
class ScoredSample:
    """One sample video.

    Attributes:
        file: Its path in the run folder.
        kind: Where its prompt or first frame is from: a "held-out" clip, a "training" clip, or it is "unrelated".
        prompt: Its prompt, if the model reads text.
        image: The source of its first frame, if it has one.
        seed: Its seed.
        nearest: The nearest training clip. Unrelated samples have none.
        held_out_similarity: Its similarity to the nearest held-out clip, for a sample of the kind "held-out".
        drift: One minus its similarity to the base model's sample from the same seed, for an unrelated sample.
        inputs: A video of its named inputs side by side, as a path in the run folder, if it has any.
    """

    file: str
    kind: str
    prompt: str | None
    image: str | None
    seed: int
    nearest: Match | None = None
    held_out_similarity: float | None = None
    drift: float | None = None
    inputs: str | None = None


@dataclass
class ClipRise:
    """How much the loss of one clip rises when it is given other clips' captions or first frames.

    Attributes:
        name: The clip's path, with its range if it has one.
        caption: Its own caption.
        compared: Whether it is one of the clips on which the checkpoints are measured too, and not only the base model.
        caption_rise: The rise as a share of its own loss, or None if it was not measured or not finite.
        image_rise: The same for the first frame and the named inputs.
    """

    name: str
    caption: str
    compared: bool
    caption_rise: float | None
    image_rise: float | None


@dataclass
class ModelScores:
    """What was measured of one checkpoint, or of the base model, which has step 0.

    Attributes:
        step: The checkpoint's step.
        weights: "base", "raw" or "ema".
        checksum: A hash of the checkpoint's weights, by which a later job knows that it has been scored.
        losses: Each held-out clip's loss by the clip's id, or None where it was not finite.
        rises: The effect of swapped captions and first frames on each clip.
        samples: The sample videos. One whose pixels were not finite is left out.
        collapse: The result of the checks for collapse.
    """

    step: int
    weights: str
    checksum: str
    losses: dict[str, float | None] = field(default_factory=dict)
    rises: list[ClipRise] = field(default_factory=list)
    samples: list[ScoredSample] = field(default_factory=list)
    collapse: Collapse = field(default_factory=lambda: Collapse({}, None))

    @property
    def name(self) -> str:
        """What to call the model in a table."""
        if not self.step:
            return "base model"
        return f"step {self.step}" + (" (EMA)" if self.weights == "ema" else "")


@dataclass
class Scores:
    """The scores of a run's checkpoints, all of which were measured on the same clips, prompts and seeds.

    Attributes:
        key: A hash of everything besides the weights that the scores depend on.
        embedder: The model that gave the embeddings.
        expected: How near real clips are to their nearest training clips, as the median over the held-out clips.
            Without those it is the median over the training clips, each against those of other videos.
        notes: Sentences on where the work was bounded, and on figures that rest on few clips.
        unavailable: The reason why a score, or a part of it, is missing, by the score's name.
        models: The base model, and then the checkpoints in the order of their steps.
        condition: What to call the first frame and the named inputs, which `ClipRise.image_rise` swaps together.
    """

    key: str
    embedder: str
    expected: Nearness | None
    notes: list[str]
    unavailable: dict[str, str]
    models: list[ModelScores] = field(default_factory=list)
    condition: str = "first frame"

    @property
    def base(self) -> ModelScores:
        """The scores of the base model."""
        return self.models[0]

    def figures(self, model: ModelScores) -> dict[str, float | None]:
        """Return a model's headline figures. Every model has the same keys, with None for a figure that it lacks."""
        losses = list(model.losses.values())
        trained = [sample for sample in model.samples if sample.kind == "training" and sample.nearest]
        nearest = [sample.nearest.nearness for sample in trained if sample.nearest]
        compared = [clip for clip in model.rises if clip.compared]
        return {
            "held_out_loss": None if None in losses else _mean(losses),
            "held_out_similarity": _mean(sample.held_out_similarity for sample in model.samples),
            "drift": _mean(sample.drift for sample in model.samples),
            "training_similarity": _mean(nearness.similarity for nearness in nearest),
            "training_correlation": _mean(nearness.correlation for nearness in nearest),
            "copied_share": _mean(self.is_copy(sample) for sample in trained) if model.step else None,
            "diversity": model.collapse.diversity,
            "caption_rise": _median(clip.caption_rise for clip in compared),
            "image_rise": _median(clip.image_rise for clip in compared),
        }

    def is_copy(self, sample: ScoredSample) -> bool:
        """Return whether a sample is much nearer to a training clip than real clips and the base model's sample are.

        The base model's sample counts because a training clip's first frame brings any model near to that clip.
        """
        before = self.base_sample(sample)
        references = [self.expected, before.nearest.nearness if before and before.nearest else None]
        if sample.nearest is None or not any(references):
            return False
        for measure, margin in _COPY_MARGINS.items():
            expected = max(getattr(reference, measure) for reference in references if reference)
            if getattr(sample.nearest.nearness, measure) > expected + margin * (1 - expected):
                return True
        return False

    def base_sample(self, sample: ScoredSample) -> ScoredSample | None:
        """Return the base model's sample from the same prompt and seed."""
        return next((other for other in self.base.samples if Path(other.file).name == Path(sample.file).name), None)

    def faults(self, model: ModelScores) -> dict[str, str]:
        """Return a sentence on each score of a checkpoint that is past its threshold, by the score's name."""
        if not model.step:
            return {}
        own, base = self.figures(model), self.figures(self.base)
        faults = {}
        if model.losses and own["held_out_loss"] is None:
            faults["learned"] = "Its held-out loss is not finite."
        elif own["held_out_loss"] and base["held_out_loss"] and own["held_out_loss"] >= base["held_out_loss"]:
            faults["learned"] = "Its held-out loss is no lower than the base model's."
        if (drift := own["drift"] or 0) > _MAX_DRIFT:
            faults["forgot"] = f"On unrelated prompts it has drifted {drift:.2f} from the base model."
        if (share := own["copied_share"] or 0) >= _COPIED_SHARE:
            faults["copied"] = f"{share:.0%} of its samples of training captions or first frames are copies."
        if model.collapse.fault:
            faults["collapsed"] = f"Its samples are {model.collapse.fault}."
        ignored = []
        for key, word in (("caption_rise", "caption"), ("image_rise", self.condition)):
            rise = own[key]
            if rise is not None and rise <= _MIN_RISE_KEPT * max(base[key] or 0, 0):
                ignored.append(word)
        if ignored:
            faults["listens"] = f"Its loss hardly rises when the {' or the '.join(ignored)} is swapped for another's."
        return faults

    def wrong_captions(self) -> list[ClipRise] | None:
        """Return the clips whose captions are likely wrong, worst first, or None if the base model cannot tell.

        The base model is the judge, because a checkpoint soon learns a wrong caption by heart.
        """
        rises = [(clip.caption_rise, clip) for clip in self.base.rises if clip.caption_rise is not None]
        if not rises or fmean(rise > 0 for rise, _ in rises) < _MIN_SHARE_RISING:
            return None
        least = _MIN_RISE_OF_MEDIAN * median(rise for rise, _ in rises)
        return [clip for rise, clip in sorted(rises, key=lambda pair: pair[0]) if rise < least]

    def summary(self) -> dict[str, Any]:
        """Return the figures and the verdicts, without the measurements of single clips and samples."""
        wrong = self.wrong_captions()
        return {
            "checkpoints": [{"step": m.step, **self.figures(m), "faults": self.faults(m)} for m in self.models],
            "wrong_captions": None if wrong is None else [clip.name for clip in wrong],
            "unavailable": self.unavailable,
            "notes": self.notes,
        }

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a scores.json. Raises UserError if it is damaged, another program's or from a newer vidtune."""
        stored = read_json(path)
        if "format_version" in stored:
            stored = read_versioned("scores", stored, path)
        try:
            scores: Self = _build(cls, stored)
            if scores.base.step or not scores.key.isalnum():
                raise ValueError(scores.key)
        except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
            raise UserError(f"{path} does not hold the scores of `vidtune evaluate`. Move it away.") from error
        return scores

    def write(self, path: Path) -> None:
        """Write the file. Its verdicts are for other programs: reading it works them out again."""
        stored = {"format_version": current_version("scores"), **self.summary(), **dataclasses.asdict(self)}
        write_text(path, json.dumps(stored, indent=1, ensure_ascii=False) + "\n")


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _median(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return median(known) if known else None


def _build(kind: Any, value: Any) -> Any:
    """Convert parsed JSON to the type `kind`. A value of another type raises here, and not later in a report."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _build(arguments[0], value)
    if origin is list:
        return [_build(arguments[0], member) for member in value]
    if origin is dict:
        return {key: _build(arguments[1], member) for key, member in value.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        members = [one for one in dataclasses.fields(kind) if one.name in value or one.name not in _OPTIONAL_FIELDS]
        return kind(**{member.name: _build(member.type, value[member.name]) for member in members})
    return kind(value)
