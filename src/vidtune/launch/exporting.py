"""The parent's side of `vidtune export`: finds the checkpoints and the config, and starts the job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vidtune.errors import UserError
from vidtune.launch.launcher import run_job
from vidtune.launch.stored_run import (
    choose_checkpoint,
    no_run_folder,
    require_one_run,
    require_strength,
    split_paths,
)
from vidtune.runs.folder import Run

# The keys that have an effect on an export. An override of any other is refused.
_KEYS = ("model",)
# With `--rank`, the held-out loss is measured, on which these have an effect too.
_HELD_OUT_KEYS = ("data", "precision", "validation.clips", "validation.levels", "memory.stream_frozen")


def export(
    source: Path,
    arguments: Sequence[str],
    *,
    best: bool,
    format: str | None,
    weights: str | None,
    average: int | None,
    strength: float | None,
    rank: int | None,
    dtype: str | None,
    out: Path | None,
    config_dirs: Sequence[str | Path],
) -> dict[str, Any]:
    """Export in a child process, and return what `--json` prints.

    `source` is the folder of a run or of a checkpoint. `arguments` are overrides, and further checkpoints to average
    with it. The rest are the values of the flags of those names.
    """
    if strength is not None:
        require_strength(strength)
    if strength == 0:
        raise UserError("--strength 0 is the base model. To write that, use --format base.")
    if rank is not None and rank < 1:
        raise UserError(f"--rank {rank} must be 1 or more.")
    others, overrides = split_paths(arguments)
    if others:
        require_one_run([source, *others], best)
    keys = _KEYS if rank is None else (*_KEYS, *_HELD_OUT_KEYS)
    run, checkpoint, config = choose_checkpoint("export", source, best, overrides, config_dirs, keys)
    if average is not None:
        if best or run is None or run.dir != source:
            raise UserError("--average N takes a run's N newest checkpoints. To choose them, give only their folders.")
        *others, newest = _newest(run, average)
        checkpoint = str(newest)

    if out is None:
        if run is None:
            raise no_run_folder(checkpoint)
        numbers = {"average": len(others) + 1 if others else None, "strength": strength, "rank": rank}
        options = [f"{name}-{value:g}" for name, value in numbers.items() if value is not None]
        out = run.dir / "-".join(filter(None, ["export", format, *options, dtype]))
    return run_job(
        "export",
        config,
        config_dirs,
        checkpoint=checkpoint,
        format=format,
        out=str(out),
        weights=weights,
        averaged_with=[str(path) for path in others],
        strength=strength,
        rank=rank,
        dtype=dtype,
    )


def _newest(run: Run, count: int) -> list[Path]:
    checkpoints = run.checkpoints
    if count < 2:
        raise UserError(f"--average {count} must be 2 or more.")
    if count > len(checkpoints):
        raise UserError(
            f"--average {count} is more than the checkpoints that {run.dir} has kept, which is {len(checkpoints)}. "
            "checkpoint.keep_last sets how many a run keeps."
        )
    return checkpoints[-count:]
