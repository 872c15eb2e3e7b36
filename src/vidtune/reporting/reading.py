"""Finds run folders and reads what they recorded. A damaged run is listed as such, and does not affect the others."""

import contextlib
import functools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from vidtune.errors import UserError
from vidtune.runs import records
from vidtune.runs.folder import Run
from vidtune.runs.records import SWEEP_JOB_FILE, SweepJob
from vidtune.runs.scores import SCORES_FILE, Scores

# These settings say where things are kept and not what was trained, so comparisons leave them out.
_IGNORED_KEY_PREFIXES = ("run.", "logger.", "data.cache_dir", "data.sheet")
# What the user's config said for each setting that vidtune may have chosen.
_LEFT_OPEN = {"memory.checkpointing": "attention", "memory.checkpoint_blocks": None, "speed.compile": None}
# The figures that are copied from result.json.
_RESULT_FIGURES = (
    "trainable_parameters",
    "denoiser_parameters",
    "processes",
    "gpu_peak_gib",
    "planned_gpu_peak_gib",
    "host_peak_gib",
    "planned_host_peak_gib",
)


@dataclass(eq=False)
class RunSummary:
    """Everything that tables and reports show about one run, as it was when the folder was read.

    A sweep's job that has no run yet, or was refused, has a summary too. Summaries compare and hash by identity.
    """

    dir: Path
    # The parts of its name: the overrides or the path that tell it from the runs that it was read with.
    name_parts: list[str] = field(default_factory=list)
    # This is None unless the run is a sweep's job.
    overrides: list[str] | None = None
    # The status in result.json. Without that file it is "waiting" or "failed", and a damaged run is "unreadable".
    status: str = "waiting"
    error: str | None = None
    # The config by dotted key, such as "optim.lr".
    settings: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    # The lines of metrics.jsonl that training steps wrote, and those that validations wrote. These lists and the next
    # two are oldest first.
    steps: list[dict[str, Any]] = field(default_factory=list)
    validations: list[dict[str, Any]] = field(default_factory=list)
    held_out: list[records.HeldOutRecord] = field(default_factory=list)
    samples: list[records.SampleIndex] = field(default_factory=list)
    # The dataset's clips that the samples imitate, if the run saved any.
    real_clips: records.SampleIndex | None = None
    # The videos that show the samples' named inputs, if they have any.
    input_videos: records.SampleIndex | None = None

    @property
    def name(self) -> str:
        """The run's label in tables and legends."""
        return " ".join(self.name_parts)

    @property
    def val_loss(self) -> float | None:
        """The latest held-out loss, or None if there is none or it was not finite."""
        return self.held_out[-1].mean if self.held_out else None

    def curve(self, key: str) -> list[tuple[int, float]]:
        """Return the (step, value) pairs of a metric, for the steps at which it is a finite number."""
        by_step = {line["step"]: line[key] for line in self.steps + self.validations if _is_number(line.get(key))}
        return sorted(by_step.items())

    @functools.cached_property
    def metric_names(self) -> list[str]:
        """The name of each metric that has a curve, in the order in which they were first logged."""
        names = {key: None for line in self.steps + self.validations for key in line if _is_number(line[key])}
        return [name for name in names if name != "step"]

    @functools.cached_property
    def figures(self) -> dict[str, float | None]:
        """The run's size, memory and speed. Every run has the same keys, with None for a figure that it lacks."""
        figures: dict[str, float | None] = {}
        for key in _RESULT_FIGURES:
            value = self.result.get(key)
            figures[key] = value if isinstance(value, int | float) else None
        seconds = [value for _, value in self.curve("seconds")]
        throughputs = [value for _, value in self.curve("tokens_per_second")]
        figures["seconds_per_step"] = median(seconds) if seconds else None
        figures["tokens_per_second"] = median(throughputs) if throughputs else None
        figures["train_seconds"] = sum(seconds) if seconds else None
        return figures


def read_runs(roots: Iterable[Path]) -> list[RunSummary]:
    """Read every run in these folders, at any depth, and give the runs names that tell them apart.

    Raises:
        UserError: If one of the folders holds no run. A damaged run does not raise, and gets the status "unreadable".
    """
    folders: list[Path] = []
    for root in roots:
        found = list(run_folders(root))
        if not found:
            problem = "holds no run: no folder in it has a result.json" if root.is_dir() else "is not a folder"
            raise UserError(f"{root} {problem}. Give a run's folder, a sweep's, or one that holds some.")
        folders += found
    summaries = [_read_summary(folder) for folder in dict.fromkeys(folders)]
    _assign_names(summaries)
    return summaries


def run_folders(root: Path) -> Iterator[Path]:
    """Yield each folder that holds a run or a sweep's job, in the order of their names, `root` included.

    The search does not go into hidden folders, or into a run.
    """
    for name, children, files in os.walk(root):
        run = Run(Path(name))
        if SWEEP_JOB_FILE in files or (run.result_file.name in files and run.config_file.name in files):
            yield run.dir
            children.clear()
        else:
            children[:] = sorted(child for child in children if not child.startswith("."))


def differing_keys(runs: Sequence[RunSummary]) -> list[str]:
    """Return the config keys whose values are not the same in all the runs that have a config."""
    configs = [run.settings for run in runs if run.settings]
    keys = dict.fromkeys(key for settings in configs for key in settings)
    return [key for key in keys if any(settings.get(key) != configs[0].get(key) for settings in configs)]


def _read_summary(folder: Path) -> RunSummary:
    run = Run(folder)
    summary = RunSummary(folder)
    try:
        if (folder / SWEEP_JOB_FILE).is_file():
            job = SweepJob.read(folder)
            summary.overrides = job.overrides
            summary.error = job.error
            summary.status = "failed" if job.error else "waiting"
        if run.result_file.is_file():
            _fill_from_run(summary, run)
    except UserError as error:
        return RunSummary(folder, overrides=summary.overrides, status="unreadable", error=str(error))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        reason = f"A file in {folder} is damaged ({type(error).__name__}: {error})."
        return RunSummary(folder, overrides=summary.overrides, status="unreadable", error=reason)
    return summary


def _fill_from_run(summary: RunSummary, run: Run) -> None:
    summary.result = run.result
    summary.status = str(summary.result["status"])
    if summary.status == "completed":
        summary.error = None
    elif not summary.error:
        summary.error = summary.result.get("error")
    # The config is read without the schema, so that runs whose configs have other keys can still be compared.
    config = yaml.safe_load(run.config_file.read_text(encoding="utf-8"))
    summary.settings = {key: value for key, value in _flatten(config) if not key.startswith(_IGNORED_KEY_PREFIXES)}
    # A choice depends on the memory that was free, which must not set apart two seeds of one experiment.
    chosen = {override.partition("=")[0] for override in summary.result.get("chosen", ())}
    summary.settings |= {key: value for key, value in _LEFT_OPEN.items() if key in chosen}
    for line in run.metrics:
        (summary.steps if "loss" in line else summary.validations).append(line | {"step": int(line["step"])})
    summary.held_out = records.held_out_records(run.dir)
    summary.samples = records.sample_records(run.dir)
    summary.real_clips = records.real_clips(run.dir)
    summary.input_videos = records.input_videos(run.dir)
    # The report's section on scores says so if their file is damaged.
    with contextlib.suppress(UserError):
        _add_scores(summary, Scores.read(run.dir / SCORES_FILE))


def _add_scores(summary: RunSummary, scores: Scores) -> None:
    """Make each figure of `vidtune evaluate` a metric, `scores/NAME`, so that it can be averaged and plotted."""
    for model in scores.models:
        figures = {f"scores/{name}": value for name, value in scores.figures(model).items() if name != "held_out_loss"}
        summary.validations.append({"step": model.step, **figures})


def _is_number(value: object) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a nested mapping with its dotted key."""
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _assign_names(runs: Sequence[RunSummary]) -> None:
    """Name a sweep's job by the overrides that set it apart. Any run that this does not identify gets its path too."""
    override_sets = [set(run.overrides) for run in runs if run.overrides is not None]
    shared = set.intersection(*override_sets) if override_sets else set()
    own_overrides = []
    for run in runs:
        # The + or ++ that Hydra needs in order to add an option says nothing about the run.
        own_overrides.append([text.lstrip("+") for text in run.overrides or () if text not in shared])

    common_parent = Path(os.path.commonpath([run.dir.parent for run in runs]))
    for run, own in zip(runs, own_overrides, strict=True):
        if own and own_overrides.count(own) == 1:
            run.name_parts = own
        else:
            run.name_parts = [str(run.dir.relative_to(common_parent)), *own]
