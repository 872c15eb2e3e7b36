"""Finds runs and reads what they recorded. A damaged one is listed as such, and spoils nothing else."""

import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import Any

import yaml

from vidtune.errors import UserError
from vidtune.runs import records
from vidtune.runs.folder import Run, require_known_format
from vidtune.runs.records import SWEEP_JOB_FILE, SweepJob

# Where things are kept says nothing about what was trained.
_PLACES = ("run.", "logger.", "data.cache_dir", "data.sheet")


@dataclass(eq=False)
class RunSummary:
    dir: Path
    # What tells it from the runs that it was read with.
    words: list[str] = field(default_factory=list)
    overrides: list[str] | None = None
    status: str = "waiting"
    error: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    result: dict[str, Any] = field(default_factory=dict)
    # The training lines of metrics.jsonl.
    steps: list[dict[str, Any]] = field(default_factory=list)
    held_out: list[records.HeldOut] = field(default_factory=list)
    samples: list[records.Samples] = field(default_factory=list)

    @property
    def name(self) -> str:
        return " ".join(self.words)

    @property
    def val_loss(self) -> float | None:
        """The latest."""
        return self.held_out[-1].mean if self.held_out else None

    def curve(self, key: str) -> list[tuple[int, float]]:
        return [(line["step"], line[key]) for line in self.steps if isinstance(line.get(key), int | float)]

    @functools.cached_property
    def figures(self) -> dict[str, float | None]:
        """Size, memory and speed. None where the run has no such figure."""
        recorded = ["trainable_parameters", "denoiser_parameters", "processes"]
        recorded += [f"{kind}{where}_peak_gib" for where in ("gpu", "host") for kind in ("", "planned_")]
        seconds, tokens = ([value for _, value in self.curve(key)] for key in ("seconds", "tokens_per_second"))
        return {key: value if isinstance(value := self.result.get(key), int | float) else None for key in recorded} | {
            "seconds_per_step": median(seconds) if seconds else None,
            "tokens_per_second": median(tokens) if tokens else None,
            "train_seconds": sum(seconds) if seconds else None,
        }


def run_folders(root: Path) -> Iterator[Path]:
    for name, children, files in os.walk(root):
        if found := SWEEP_JOB_FILE in files or {"result.json", "config.yaml"} <= set(files):
            yield Path(name)
        children[:] = [] if found else sorted(child for child in children if not child.startswith("."))


def read_runs(roots: Iterable[Path]) -> list[RunSummary]:
    folders: list[Path] = []
    for root in roots:
        if not (found := list(run_folders(root))):
            problem = "holds no run: no folder in it has a result.json" if root.is_dir() else "is not a folder"
            raise UserError(f"{root} {problem}. Give a run's folder, a sweep's, or one that holds some.")
        folders += found
    found_runs = [_read(folder) for folder in dict.fromkeys(folders)]
    _name(found_runs)
    return found_runs


def differing(found: Sequence[RunSummary]) -> list[str]:
    """The keys whose values are not the same in all runs that have a config."""
    configs = [run.settings for run in found if run.settings]
    keys = dict.fromkeys(key for settings in configs for key in settings)
    return [key for key in keys if any(settings.get(key) != configs[0].get(key) for settings in configs)]


def _read(folder: Path) -> RunSummary:
    record = RunSummary(folder)
    try:
        if (folder / SWEEP_JOB_FILE).is_file():
            note = SweepJob.read(folder)
            record.overrides, record.error = note.overrides, note.error
            record.status = "failed" if note.error else "waiting"
        if (folder / "result.json").is_file():
            _read_run(Run(folder), record)
    except UserError as error:
        return RunSummary(folder, overrides=record.overrides, status="unreadable", error=str(error))
    except (OSError, ValueError, KeyError, TypeError, AttributeError, yaml.YAMLError) as error:
        reason = f"A file in {folder} is damaged ({type(error).__name__}: {error})."
        return RunSummary(folder, overrides=record.overrides, status="unreadable", error=reason)
    return record


def _read_run(run: Run, record: RunSummary) -> None:
    record.result = result = run.result
    require_known_format(run)
    record.status = str(result["status"])
    record.error = None if record.status == "completed" else record.error or result.get("error")
    # As plain values, so that runs whose configs have other keys can still be compared.
    config = yaml.safe_load((run.dir / "config.yaml").read_text(encoding="utf-8"))
    record.settings = {key: value for key, value in _flattened(config) if not key.startswith(_PLACES)}
    record.steps = [line for line in run.metrics if "loss" in line]
    record.held_out, record.samples = records.held_out_records(run.dir), records.sample_records(run.dir)


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _name(found: Sequence[RunSummary]) -> None:
    """A sweep's job goes by the overrides that set it apart, and any other run by its folder."""
    swept = [set(run.overrides) for run in found if run.overrides is not None]
    shared = set.intersection(*swept) if swept else set()
    top = Path(os.path.commonpath([run.dir.parent for run in found]))
    own = [[text for text in run.overrides or () if text not in shared] for run in found]
    for run, words in zip(found, own, strict=True):
        run.words = words if words and own.count(words) == 1 else [str(run.dir.relative_to(top)), *words]
