"""The functions for scripts and notebooks. Like the command line, they run each job in child processes."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vidtune.config.schema import Config
from vidtune.config.validate import resolve_config
from vidtune.launch import launcher
from vidtune.reporting import notebook
from vidtune.reporting.ranking import RankedRun, rank_runs
from vidtune.reporting.reading import RunSummary, differing, read_runs
from vidtune.runs.folder import Run
from vidtune.utils.files import absolute_path

if TYPE_CHECKING:
    import pandas


@dataclass(frozen=True)
class Plan:
    """What `vidtune plan --json` prints. Sizes are in GiB."""

    fits: bool
    gpu_peak_gib: float
    host_peak_gib: float
    disk_gib: float
    # What strategy=auto chose, or what would make the job fit.
    overrides: list[str]
    # Each has `phase`, `where`, `name`, `gib` and `source`.
    items: list[dict[str, Any]] = field(repr=False)


def plan(config: Config, config_dirs: Iterable[str | Path] = ()) -> Plan:
    """Itemises a job's memory without downloading its weights."""
    answer = launcher.run_job("plan", resolve_config(config), config_dirs)
    return Plan(**{one.name: answer[one.name] for one in fields(Plan)})


def train(config: Config, config_dirs: Iterable[str | Path] = ()) -> Run:
    """Trains, or resumes what `run.dir` holds, and returns the finished run. Raises UserError if the job fails.

    In a notebook, the cell shows progress, held-out loss and samples as they come.
    """
    if not notebook.in_notebook():
        return launcher.train(config, config_dirs)
    config = resolve_config(config)
    config.run.dir = config.run.dir or launcher.new_run_dir()
    with notebook.watching(Path(config.run.dir), config.train.steps):
        return launcher.train(config, config_dirs)


def load_runs(*runs: Run | str | Path) -> "pandas.DataFrame":
    """A row for each of the runs, and for each run in the folders, best first. docs/python.md lists the columns."""
    import pandas

    if not runs:
        raise TypeError("load_runs needs a run or a folder")
    ranked = rank_runs(read_runs(absolute_path(str(run.dir if isinstance(run, Run) else run)) for run in runs))
    places = {run: (group, entry) for group, table in enumerate(ranked.tables) for entry in table for run in entry.runs}
    keys = differing(ranked.runs)
    rows = [_row(run, *places.get(run, (None, None))) | {k: run.settings.get(k) for k in keys} for run in ranked.runs]
    table = pandas.DataFrame(rows, index=pandas.Index([run.name for run in ranked.runs], name="run"))
    numbers = ["val_loss", "base_val_loss", "gap", "gap_low", "gap_high", *ranked.runs[0].figures]
    counts = ["rank", "group", "trainable_parameters", "denoiser_parameters", "processes"]
    return table.astype(dict.fromkeys(numbers, float) | dict.fromkeys(counts, "Int64"))


def _row(run: RunSummary, group: int | None, entry: RankedRun | None) -> dict[str, Any]:
    gap = entry.against_best if entry else None
    low, high = (gap and gap.interval) or (None, None)
    return {
        "rank": entry and entry.rank,
        "status": run.status,
        "step": run.steps[-1]["step"] if run.steps else 0,
        "val_loss": run.val_loss,
        "base_val_loss": run.held_out[0].mean if run.held_out and not run.held_out[0].step else None,
        "gap": gap.mean if gap else 0.0 if entry else None,
        "gap_low": low,
        "gap_high": high,
        "gap_over": gap and gap.over,
        "group": group,
        **run.figures,
        "error": run.error,
        "dir": str(run.dir),
    }
