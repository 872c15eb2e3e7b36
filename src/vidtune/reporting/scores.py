"""Shows the scores of `vidtune evaluate`, on the console and as a section of the report (templates/scores.html)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from vidtune.errors import UserError
from vidtune.reporting.reading import RunSummary
from vidtune.runs.scores import SCORE_NAMES, SCORES_FILE, ModelScores, ScoredSample, Scores
from vidtune.utils import console
from vidtune.utils.console import printable

# Each figure of `Scores.figures`, with the score that it belongs to, its label and its format.
_FIGURES = {
    "held_out_loss": ("learned", "held-out loss", "{:#.4g}"),
    "held_out_similarity": ("learned", "similarity to held-out clips", "{:.2f}"),
    "drift": ("forgot", "drift on unrelated prompts", "{:.2f}"),
    "training_similarity": ("copied", "similarity to training clips", "{:.2f}"),
    "training_correlation": ("copied", "pixel correlation with them", "{:.2f}"),
    "copied_share": ("copied", "samples that are copies", "{:.0%}"),
    "diversity": ("collapsed", "diversity", "{:.2f}"),
    "caption_rise": ("listens", "loss with another caption", "{:+.1%}"),
    "image_rise": ("listens", "loss with another {condition}", "{:+.1%}"),
}
# No verdict follows from one of these alone, so they are never marked as at fault.
_BACKGROUND_FIGURES = ("held_out_similarity", "training_similarity", "training_correlation", "diversity")
_MODELS_PER_TABLE = 3
_CAPTIONS_PRINTED = 10
_CAPTION_WIDTH = 60
_VIDEO_BUDGET_BYTES = 48 * 2**20


class Row(NamedTuple):
    """One line of the table of scores. Each cell is a model's figure as text, and whether its score is at fault."""

    score: str
    label: str
    cells: list[tuple[str, bool]]


def score_rows(scores: Scores, models: Sequence[ModelScores]) -> list[Row]:
    """Return a row for each figure that any model has, with a cell for each of `models`."""
    figures = [scores.figures(model) for model in models]
    faults = [scores.faults(model) for model in models]
    rows = []

    def add(score: str, label: str, texts: list[str], decides: bool = True) -> None:
        cells = [(text, decides and score in own) for text, own in zip(texts, faults, strict=True)]
        rows.append(Row(score, label, cells))

    for key, (score, label, form) in _FIGURES.items():
        if key == "diversity":
            add(score, "samples", [model.collapse.fault or "healthy" for model in models])
        if any(scores.figures(model)[key] is not None for model in scores.models):
            texts = ["–" if own[key] is None else form.format(own[key]) for own in figures]
            add(score, label.format(condition=scores.condition), texts, decides=key not in _BACKGROUND_FIGURES)
    return rows


def remarks(scores: Scores) -> list[str]:
    """Return sentences on what could not be measured, and on what the figures rest on."""
    lines = [f"{name.capitalize()}: {scores.unavailable[name]}" for name in SCORE_NAMES if name in scores.unavailable]
    if scores.wrong_captions() is None and any(clip.caption_rise is not None for clip in scores.base.rises):
        lines.append("Listens: The base model cannot tell these captions apart, so none can be named as wrong.")
    if scores.expected:
        lines.append(
            f"For comparison with the samples, real clips have a similarity of {scores.expected.similarity:.2f} and "
            f"a pixel correlation of {scores.expected.correlation:.2f} with their nearest training clips."
        )
    return lines + scores.notes


def print_scores(scores: Scores) -> None:
    """Print the table, each checkpoint's faults, the likely wrong captions and the remarks."""
    checkpoints = scores.models[1:]
    for start in range(0, len(checkpoints), _MODELS_PER_TABLE):
        models = [scores.base, *checkpoints[start : start + _MODELS_PER_TABLE]]
        lines: list[list[str]] = []
        for row in score_rows(scores, models):
            title = "" if any(line[0] == row.score.capitalize() for line in lines) else row.score.capitalize()
            lines.append([title, row.label, *(text + " !" * at_fault for text, at_fault in row.cells)])
        console.say()
        console.table(["", "", *(model.name for model in models)], lines)

    console.say()
    for model in checkpoints:
        faults = [f"  {name.capitalize()}: {text}" for name, text in scores.faults(model).items()]
        console.say("\n".join([f"Step {model.step}:" + ("" if faults else " no fault was found."), *faults]))
    if wrong := scores.wrong_captions():
        console.say(f"Likely wrong captions, on {len(wrong)} of {len(scores.base.rises)} clips:")
        for clip in wrong[:_CAPTIONS_PRINTED]:
            caption = clip.caption[:_CAPTION_WIDTH] + "…" * (len(clip.caption) > _CAPTION_WIDTH)
            console.say(printable(f'  {clip.name}: "{caption}"'))
        if len(wrong) > _CAPTIONS_PRINTED:
            console.say(f"  {SCORES_FILE} and the report list the others.")
    elif wrong is not None:
        console.say(f"No caption seems wrong, on {len(scores.base.rises)} clips.")
    for line in remarks(scores):
        console.say(line)


def stored_scores(run_dir: Path) -> Scores | None:
    """Return a run's scores, or None if it has none that can be read."""
    try:
        return Scores.read(run_dir / SCORES_FILE)
    except UserError:
        return None


class Comparison(NamedTuple):
    """One sample of a checkpoint, with the files of its video, the base model's, the nearest clip and its inputs."""

    sample: ScoredSample
    is_copy: bool
    base: Path | None
    video: Path | None
    nearest: Path | None
    inputs: Path | None = None


@dataclass
class ScoredRun:
    """What the report shows of one run's scores. A run whose file cannot be read has only an `error`."""

    run: RunSummary
    scores: Scores | None = None
    error: str | None = None
    rows: list[Row] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    # The samples of each checkpoint by its step, newest first. One whose videos the page has no room for is absent.
    comparisons: dict[int, list[Comparison]] = field(default_factory=dict)


def scored_runs(runs: Sequence[RunSummary], budget: int = _VIDEO_BUDGET_BYTES) -> list[ScoredRun]:
    """Return those of the runs that have a scores.json, with no more than `budget` bytes of videos in all."""
    scored = []
    for run in runs:
        if (run.dir / SCORES_FILE).is_file():
            try:
                scores = Scores.read(run.dir / SCORES_FILE)
                scored.append(ScoredRun(run, scores, None, score_rows(scores, scores.models), remarks(scores)))
            except UserError as error:
                scored.append(ScoredRun(run, error=str(error)))

    # Every run's newest checkpoint gets room before any run's second newest.
    candidates = [
        (age, entry, entry.scores, model)
        for entry in scored
        if entry.scores
        for age, model in enumerate(reversed(entry.scores.models[1:]))
    ]
    for _, entry, scores, model in sorted(candidates, key=lambda candidate: candidate[0]):
        comparisons = list(_comparisons(entry.run.dir, scores, model))
        paths = [path for one in comparisons for path in (one.base, one.video, one.nearest, one.inputs) if path]
        size = sum(path.stat().st_size for path in paths)
        if size <= budget:
            budget -= size
            entry.comparisons[model.step] = comparisons
    return scored


def _comparisons(run_dir: Path, scores: Scores, model: ModelScores) -> Iterator[Comparison]:
    def file(name: str | None) -> Path | None:
        # A run folder may come from anyone. A path or a link in it must not bring the reader's files into the page.
        if not name or not (path := run_dir / name).is_file():
            return None
        return path if path.resolve().is_relative_to(run_dir.resolve()) else None

    for sample in model.samples:
        base = scores.base_sample(sample)
        nearest = file(sample.nearest.file if sample.nearest else None)
        videos = (file(base.file if base else None), file(sample.file), nearest, file(sample.inputs))
        yield Comparison(sample, scores.is_copy(sample), *videos)
