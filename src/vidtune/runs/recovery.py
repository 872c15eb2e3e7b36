"""Reads a run whose config.yaml, result.json or metrics.jsonl is missing or damaged, from what else it holds.

A run is its checkpoints, and no accident to the small files beside them may make them unusable. Nothing here writes.
"""

import contextlib
import json
from pathlib import Path
from typing import Any

from vidtune.config.schema import Config
from vidtune.config.values import read_yaml
from vidtune.config.yaml_files import read_yaml_values
from vidtune.errors import UserError
from vidtune.runs.folder import CONFIG_FILE, Run
from vidtune.runs.records import HeldOutRecord
from vidtune.runs.versions import read_versioned
from vidtune.utils import console
from vidtune.utils.files import read_json


def is_checkpoint(folder: Path) -> bool:
    """Return whether vidtune wrote this folder as a checkpoint. Other trainers name theirs alike."""
    return (folder / "state.json").is_file() and (folder / "SHA256SUMS").is_file()


def holds_run(run: Run) -> bool:
    """Return whether vidtune has trained in this folder, which its result.json or any one checkpoint shows."""
    return stored_result(run) is not None or any(map(is_checkpoint, run.checkpoints))


def stored_result(run: Run) -> dict[str, Any] | None:
    """Return result.json, or None if it is missing, damaged or another program's. A newer version is refused."""
    try:
        stored = read_json(run.result_file)
    except UserError:
        return None
    if not {"format_version", "status"} <= stored.keys():
        return None
    return read_versioned("run", stored, run.result_file)


def stored_config(run: Run) -> Config | None:
    """Return the config of the run's latest job, or None if no usable copy of it is left.

    If config.yaml is missing or damaged, this is the copy in the newest checkpoint that has one.
    """
    for folder in (run.dir, *reversed(run.checkpoints)):
        if config := config_in(folder):
            return config
    return None


def config_in(folder: Path) -> Config | None:
    """Return the config in a run's or a checkpoint's folder, or None if it is missing, garbled or cut short.

    Raises:
        UserError: If the file is whole but has a wrong key or value, as after an edit by hand.
    """
    try:
        values = read_yaml_values(folder / CONFIG_FILE)
    except UserError:
        return None
    # The first lines of a config are valid YAML too, and the rest would silently take defaults. `run` comes last.
    if not (isinstance(values, dict) and isinstance(values.get("run"), dict)):
        return None
    try:
        return read_yaml(folder / CONFIG_FILE)
    except UserError as error:
        raise UserError(f"{error}\nCorrect that file, or move it away.") from error


def warn_if_config_is_lost(run: Run) -> None:
    """Say where the run's settings come from, if that is not config.yaml."""
    if config_in(run.dir) is None:
        if stored_config(run):
            consequence = "the copy in the newest checkpoint stands in for it"
        else:
            consequence = "nothing shows whether these settings are the ones that the run was trained with"
        console.warn(f"{run.config_file} is missing or damaged, so {consequence}.")


def stored_metrics(run: Run, last_step: int, validation_due: bool = False) -> list[dict[str, Any]]:
    """Return the lines of metrics.jsonl up to `last_step`, and warn if some are lost.

    Held-out losses decide which checkpoint is kept as the best, so lost ones are restored from `validation/`. With
    `validation_due`, that of `last_step` is not, so that the job validates the step again and makes its samples too.
    """
    lines = []
    with contextlib.suppress(FileNotFoundError):
        for text in run.metrics_file.read_bytes().splitlines():
            with contextlib.suppress(ValueError, KeyError, TypeError):
                line = json.loads(text)
                if line["step"] <= last_step:
                    lines.append(line)

    lost_steps = last_step - len({line["step"] for line in lines if "loss" in line})
    if lost_steps > 0:
        console.warn(
            f"{run.metrics_file} is missing or damaged: {lost_steps} of its {last_step} steps are lost. "
            "That affects only the curves."
        )
    validated = {line["step"] for line in lines if "val_loss" in line}
    last_restored = last_step - 1 if validation_due else last_step
    for path in run.validation_dir.glob("step-*.json"):
        number = path.stem.removeprefix("step-")
        if number.isdecimal() and int(number) <= last_restored and int(number) not in validated:
            with contextlib.suppress(UserError):
                lines.append(HeldOutRecord.read(path).metrics_line())
    # A step's held-out loss follows its training loss.
    return sorted(lines, key=lambda line: (line["step"], "loss" not in line))
