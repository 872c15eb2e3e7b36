"""The functions for scripts and notebooks. Like the command line, they run each job in child processes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vidtune.config.schema import Config
from vidtune.config.validate import resolve_config
from vidtune.errors import UserError
from vidtune.launch import evaluating, launcher, sampling, training
from vidtune.reporting import notebook
from vidtune.reporting.ranking import RankedRun, rank_runs
from vidtune.reporting.reading import RunSummary, differing_keys, read_runs
from vidtune.reporting.seeds import SeedGroup
from vidtune.runs.folder import Run
from vidtune.runs.scores import DEFAULT_EMBEDDER
from vidtune.utils.files import absolute_path

if TYPE_CHECKING:
    import pandas


def train(config: Config, config_dirs: Iterable[str | Path] = ()) -> Run:
    """Train a model, and return the run when it has finished.

    If `config.run.dir` holds a checkpoint, the run resumes from it, and if that run has finished, the call returns at
    once. Without a `run.dir`, the run gets a new folder under `outputs/`. The job runs in child processes, one for each
    GPU by default, so the caller holds no GPU memory afterwards. In a notebook, the cell shows the progress, the
    held-out loss and the sample videos as they arrive.

    Args:
        config: The job's settings, from `vidtune.compose`. They are checked again, and are not modified.
        config_dirs: Folders from which the job can import a model adapter, as with `--config-dir`.

    Returns:
        The run, through which you can read its config, result, metrics, checkpoints and export.

    Raises:
        UserError: If the config is invalid or the job fails.
        KeyboardInterrupt: If Ctrl-C or a signal stops the job. Within the training loop, the step is saved first, and
            training again with the same `run.dir` continues from it.
    """
    if not notebook.in_notebook():
        return training.train(config, config_dirs)
    config = resolve_config(config)
    config.run.dir = config.run.dir or training.new_run_dir()
    with notebook.live_view(Path(config.run.dir), config.train.steps):
        return training.train(config, config_dirs)


@dataclass(frozen=True)
class Plan:
    """The estimated memory, disk use and time of a job, with the same fields as `vidtune plan --json` prints.

    Attributes:
        fits: Whether the job fits the machine that was planned for.
        gpu_peak_gib: The peak memory on each GPU, in GiB.
        host_peak_gib: The peak host memory (CPU RAM) on each node, in GiB.
        disk_gib: The disk space that the job needs, in GiB.
        overrides: The overrides that `strategy=auto` chose, or those that would make the job fit if it does not.
        items: The lines of the estimate. Each is a dict with the job's `phase`, `where` the memory is, the `name` of
            what takes it, its size in `gib`, and the `source` of that figure.
        tight: Whether the job fits with less than 5% to spare.
        hours: The estimated time of the job, which is the middle of `hours_range`.
        hours_range: The least and the most hours that the job is expected to take.
        hours_by_phase: Such a range for each of its phases, such as `caching`, `training` and `sampling`.
        chosen: The overrides that training would choose for the settings that the config leaves to vidtune.
        smaller: If the job does not fit, the overrides for the largest clips with which it does.
    """

    fits: bool
    gpu_peak_gib: float
    host_peak_gib: float
    disk_gib: float
    overrides: list[str]
    items: list[dict[str, Any]] = field(repr=False)
    tight: bool = False
    hours: float | None = None
    hours_range: list[float] = field(default_factory=list)
    hours_by_phase: dict[str, list[float]] = field(default_factory=dict, repr=False)
    chosen: list[str] = field(default_factory=list)
    smaller: list[str] = field(default_factory=list)


def plan(config: Config, config_dirs: Iterable[str | Path] = ()) -> Plan:
    """Estimate the GPU memory, host memory, disk space and time that a job needs, and print the estimate.

    It needs no GPU and downloads no weights. The plan is for this machine, unless the `hardware.*` keys describe
    another.

    Args:
        config: The job's settings, from `vidtune.compose`. They are checked again, and are not modified.
        config_dirs: Folders from which the job can import a model adapter, as with `--config-dir`.

    Returns:
        The plan. A job that does not fit is not an error, and has `fits` set to False.

    Raises:
        UserError: If the config is invalid or the model cannot be planned.
    """
    answer = launcher.run_job("plan", resolve_config(config), config_dirs)
    return Plan(**{member.name: answer[member.name] for member in fields(Plan)})


def sample(
    source: Run | str | Path | Sequence[str | Path],
    *overrides: str,
    prompts: str | Sequence[str] | None = None,
    images: str | Path | Sequence[str | Path] | None = None,
    inputs: Mapping[str, Any] | None = None,
    strength: float | Sequence[float] | None = None,
    best: bool = False,
    base: bool = True,
    out: str | Path | None = None,
    processes: int | None = None,
    config_dirs: Iterable[str | Path] = (),
) -> list[Path]:
    """Generate videos from a run or from a base model, as `vidtune sample` does.

    For example, `sample(run, "validation.seed=7", prompts=["a kite rises"], processes=2)`.

    Args:
        source: A run, the folder of a run or of one checkpoint, or `"model=PRESET"` for a base model with no run.
            A list of one run's checkpoints or kept LoRA files, such as `run.checkpoints`, is compared in a grid.
        *overrides: As on the command line. The `validation.*` keys set the size, the seed and the guidance.
        prompts: The prompt of each video. The default is the run's validation prompts.
        images: The first frame of each video, for an image-to-video model.
        inputs: The model's named inputs, such as `{"control": "pose.mp4"}`. Each has one file for all the videos, or a
            list with one for each. Where a video takes several images, they are a folder or a list in that list.
        strength: The strengths to compare in a grid. 0 is the base model, and 1 is the checkpoint as it was trained.
        best: Whether to take the run's checkpoint with the lowest held-out loss, and not its newest.
        base: Whether to make each of a run's videos with the base model too, and a third that shows both.
        out: A new or empty folder for the videos. The default is a new one in the run folder, or under `outputs/`.
        processes: The number of GPUs, which share each video where the model allows it. The default is one.
        config_dirs: Folders from which the job can import a model adapter, as with `--config-dir`.

    Returns:
        The paths of the videos. Under torchrun, only the first rank gets them.

    Raises:
        UserError: If a setting is invalid or a video cannot be made.
    """
    if isinstance(source, Run):
        source = source.dir
    if not isinstance(source, str | Path):
        if not source:
            raise UserError("The list of checkpoints to sample is empty. Give a run, or some of its checkpoints.")
        overrides = (*(str(absolute_path(str(path))) for path in source[1:]), *overrides)
        source = Path(source[0])
    if isinstance(strength, int | float):
        strength = [strength]
    if isinstance(prompts, str):
        prompts = [prompts]
    if isinstance(images, str | Path):
        images = [images]
    answer = sampling.sample(
        source if isinstance(source, str) else str(absolute_path(str(source))),
        overrides,
        {"prompts": list(prompts) if prompts else None, "images": images or None, "inputs": inputs or None},
        best=best,
        base=base,
        out=absolute_path(str(out)) if out else None,
        processes=processes,
        config_dirs=list(config_dirs),
        strengths=[] if strength is None else [float(value) for value in strength],
    )
    return [Path(video) for video in answer.get("videos", [])]


def evaluate(
    run: Run | str | Path,
    *overrides: str,
    best: bool = False,
    embedder: str | Path = DEFAULT_EMBEDDER,
    samples: int = evaluating.DEFAULT_SAMPLES,
    clips: int = evaluating.DEFAULT_CLIPS,
    prompts: str | Sequence[str] = (),
    images: str | Path | Sequence[str | Path] = (),
    inputs: Mapping[str, Any] | None = None,
    config_dirs: Iterable[str | Path] = (),
) -> dict[str, Any]:
    """Score what a run learned, forgot and copied, as `vidtune evaluate` does. docs/evaluate.md explains the scores.

    Args:
        run: A run or its folder, which stands for all of its checkpoints, or the folder of one checkpoint.
        *overrides: As on the command line. The `validation.*` keys set the size, the seed and the guidance.
        best: Whether to score only the checkpoint with the lowest held-out loss.
        embedder: The image model that gives the embeddings, as a name on the hub or a folder.
        samples: The number of videos that each model samples for held-out clips, for training clips and for
            unrelated prompts.
        clips: The largest number of training clips to search for copies and wrong captions.
        prompts: Prompts that are unrelated to the data, on which forgetting is measured. There are built-in ones.
        images: First frames that are unrelated to the data, which an image-to-video model needs for that.
        inputs: Named inputs that are unrelated to the data, which a control model needs for that. See `sample`.
        config_dirs: Folders from which the job can import a model adapter, as with `--config-dir`.

    Returns:
        What `--json` prints. `checkpoints` is a list of each model's `step`, figures and `faults`, from which
        `pandas.DataFrame` makes a table. The other keys are `wrong_captions`, `unavailable`, `notes`, and the paths
        `out` and `report`.

    Raises:
        UserError: If a setting is invalid or the job fails.
    """
    return evaluating.evaluate(
        absolute_path(str(run.dir if isinstance(run, Run) else run)),
        overrides,
        best=best,
        embedder=str(embedder),
        samples=samples,
        clips=clips,
        prompts=[prompts] if isinstance(prompts, str) else prompts,
        images=[images] if isinstance(images, str | Path) else images,
        inputs=inputs or {},
        config_dirs=list(config_dirs),
    )


def load_runs(*runs: Run | str | Path) -> "pandas.DataFrame":
    """Compare runs in a table with one row for each run, best first.

    Args:
        *runs: Runs, and folders that contain runs at any depth, such as a sweep's folder.

    Returns:
        A DataFrame that is indexed by each run's overrides in a sweep, or else by the name of its folder. Its columns
        are these, and docs/python.md describes each:

        - `status`, `step`, `error` and `dir`. A damaged folder has the status `unreadable`.
        - `val_loss` and `base_val_loss`, the held-out loss at the last validation and at step 0.
        - `group` and `rank`, the set of comparable runs that the run belongs to and its place in that set.
        - `gap`, `gap_low`, `gap_high` and `gap_over`, the paired difference from the set's best run, its 95% interval,
          and whether that interval is over clips or seeds.
        - `collapsed`, which says how the last samples have collapsed, such as "black", or is "no" or "not checked".
        - The parameter counts, peak memory and speed of the run.
        - One column for each config key in which the runs differ.

    Raises:
        TypeError: If no run or folder is given.
        UserError: If a folder holds no run.
    """
    import pandas  # It takes half a second to import, and only this function needs it.

    if not runs:
        raise TypeError("load_runs needs a run or a folder")
    folders = [absolute_path(str(run.dir if isinstance(run, Run) else run)) for run in runs]
    ranking = rank_runs(read_runs(folders))

    places: dict[RunSummary, tuple[int, RankedRun]] = {}
    for group, entries in enumerate(ranking.tables):
        for entry in entries:
            for run in entry.runs:
                places[run] = (group, entry)

    keys = differing_keys(ranking.runs)
    rows = []
    for run in ranking.runs:
        settings = {key: run.settings.get(key) for key in keys}
        rows.append(_row(run, *places.get(run, (None, None))) | settings)
    table = pandas.DataFrame(rows, index=pandas.Index([run.name for run in ranking.runs], name="run"))
    numbers = ["val_loss", "base_val_loss", "gap", "gap_low", "gap_high", *ranking.runs[0].figures]
    counts = ["rank", "group", "trainable_parameters", "denoiser_parameters", "processes"]
    return table.astype(dict.fromkeys(numbers, float) | dict.fromkeys(counts, "Int64"))


def _row(run: RunSummary, group: int | None, entry: RankedRun | None) -> dict[str, Any]:
    """Return a run's columns, except its config keys. `group` and `entry` are None if the run is not ranked."""
    row: dict[str, Any] = {
        "rank": None,
        "status": run.status,
        "step": run.steps[-1]["step"] if run.steps else 0,
        "val_loss": run.val_loss,
        "base_val_loss": None,
        "gap": None,
        "gap_low": None,
        "gap_high": None,
        "gap_over": None,
        "group": group,
        "collapsed": SeedGroup([run]).collapse_status,
        **run.figures,
        "error": run.error,
        "dir": str(run.dir),
    }
    if run.held_out and run.held_out[0].step == 0:
        row["base_val_loss"] = run.held_out[0].mean
    if entry is None:
        return row
    row["rank"] = entry.rank
    gap = entry.against_best
    if gap is None:  # This is the best run.
        row["gap"] = 0.0
        return row
    row["gap"] = gap.mean
    row["gap_over"] = gap.over
    if gap.interval:
        row["gap_low"], row["gap_high"] = gap.interval
    return row
