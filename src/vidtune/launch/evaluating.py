"""The parent's side of `vidtune evaluate`: finds the checkpoints, starts the job and shows the scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vidtune.config.prompt_inputs import files_by_input
from vidtune.errors import UserError
from vidtune.launch import cluster
from vidtune.launch.inference import INFERENCE_KEYS, release_kernel, without_training
from vidtune.launch.launcher import run_job
from vidtune.launch.stored_run import choose_checkpoint
from vidtune.reporting.page import write_report
from vidtune.reporting.scores import print_scores
from vidtune.runs.scores import SCORES_FILE, Scores
from vidtune.utils import console
from vidtune.utils.files import absolute_path

DEFAULT_SAMPLES = 4
DEFAULT_CLIPS = 128
_MAX_SAMPLES = 1000
_MAX_CLIPS = 10_000
_VALIDATION_SETTINGS = ("clips", "levels", "negative_prompt", "seed", "inference_steps", "guidance", "size", "frames")
# The keys that have an effect on the scores. An override of any other is refused.
_KEYS = (*INFERENCE_KEYS, *(f"validation.{name}" for name in _VALIDATION_SETTINGS))


def evaluate(
    target: Path,
    overrides: Sequence[str],
    *,
    best: bool,
    embedder: str,
    samples: int,
    clips: int,
    prompts: Sequence[str],
    images: Sequence[str | Path],
    inputs: Mapping[str, Any],
    config_dirs: Sequence[str | Path],
) -> dict[str, Any]:
    """Score checkpoints in a child process, print the scores, write the report, and return what `--json` prints.

    Args:
        target: A run folder, which stands for all of its checkpoints, or the folder of one checkpoint in it.
        overrides: Changes to the config.
        best: Whether to score only the checkpoint with the lowest held-out loss.
        embedder: The folder or the hub name of the image model that gives the embeddings.
        samples: The number of videos of each kind that each model samples.
        clips: The largest number of training clips to use.
        prompts: Prompts that are unrelated to the data, in place of the built-in ones.
        images: First frames that are unrelated to the data.
        inputs: Named inputs that are unrelated to the data, in the form of `validation.inputs`.
        config_dirs: The folders given with `--config-dir`.
    """
    for flag, value, limit in (("--samples", samples, _MAX_SAMPLES), ("--clips", clips, _MAX_CLIPS)):
        if not 1 <= value <= limit:
            raise UserError(f"{flag} {value} must be from 1 to {limit:,}.")
    if cluster.under_launcher():
        raise UserError("`vidtune evaluate` runs in one process, on one GPU. Start it without torchrun or Accelerate.")
    run, chosen, config = choose_checkpoint("evaluate", target, best, overrides, config_dirs, _KEYS, without_training)
    if run is None:
        raise UserError(
            f"{chosen} is not in a run folder, where its scores would go. Give a run, or a checkpoint in one."
        )
    if not Path(chosen).exists():
        raise UserError(f"{chosen} does not exist. Give a run folder, or a step-N folder in its checkpoints.")
    path = run.dir / SCORES_FILE
    if path.exists():
        Scores.read(path)  # This refuses to replace a file that holds something else.
    if Path(embedder).expanduser().is_dir():
        embedder = str(absolute_path(embedder))

    trained_kernel = release_kernel(config, overrides)
    run_job(
        "evaluate",
        config,
        config_dirs,
        run_dir=str(run.dir),
        checkpoints=[str(folder) for folder in run.checkpoints] if Path(chosen) == run.dir else [chosen],
        embedder=embedder,
        samples=samples,
        clips=clips,
        prompts=list(prompts),
        images=[str(absolute_path(str(image))) for image in images],
        inputs=files_by_input(inputs, "The input "),
        trained_kernel=trained_kernel,
    )

    scores = Scores.read(path)
    print_scores(scores)
    console.say(f"\nWrote {path}")
    report: Path | None = run.dir / "report.html"
    try:
        write_report([run.dir], run.dir / "report.html")
        console.say(f"Wrote {report}")
    except UserError as error:
        console.warn(f"the report was not written. {error}")
        report = None
    return {"out": str(path), "report": report and str(report), **scores.summary()}
