"""Finds the config and the checkpoint that the arguments of `vidtune resume`, `export` or `sample` stand for."""

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from vidtune.config.changes import changes
from vidtune.config.class_paths import class_paths, without_training_classes
from vidtune.config.compose import compose
from vidtune.config.overrides import parse_override
from vidtune.config.schema import Config
from vidtune.config.search import plugin_packages
from vidtune.config.stored import override_stored
from vidtune.config.text_values import shell_override
from vidtune.errors import UserError
from vidtune.reporting.collapse import collapse_of
from vidtune.runs import recovery
from vidtune.runs.choices import reopen_choices
from vidtune.runs.folder import Run, best_checkpoint, step_name, step_of
from vidtune.runs.records import FEW_CLIPS, HeldOutRecord
from vidtune.utils import console
from vidtune.utils.files import absolute_path

# Beyond this, a strength is surely a percentage or a slip.
_MAX_STRENGTH = 10


class ChosenCheckpoint(NamedTuple):
    """What `export` or `sample` is to work on."""

    # This is None for a checkpoint that has been copied out of its run.
    run: Run | None
    # A checkpoint's folder, or the run's, for which the job takes the newest intact checkpoint.
    path: str
    config: Config


def config_to_resume(folder: Path, overrides: Sequence[str], config_dirs: Sequence[str]) -> Config:
    """Return the config of the run in `folder`, with the overrides applied and with `run.dir` set to that folder."""
    if recovery.is_checkpoint(folder):
        raise UserError(
            f"{folder} is one checkpoint, and a run resumes from its newest. Give the run's folder, or start one from "
            "this checkpoint by copying it into checkpoints/ in a new folder."
        )
    run = Run(folder)
    _require_run(run)
    config = recovery.stored_config(run)
    if config is None:
        raise UserError(
            f"{run.config_file} is missing or damaged, and no checkpoint has a copy.\n"
            f"Repeat the training command with {shell_override('run.dir', folder)}, which writes it again."
        )
    _require_trusted(config, config_dirs)
    config.run.dir = str(folder)  # The folder may have been moved.
    reopen_choices(run, config)
    return override_stored(config, overrides, config_dirs) if overrides else config


def choose_checkpoint(
    verb: str,
    target: Path,
    best: bool,
    overrides: Sequence[str],
    config_dirs: Sequence[str | Path],
    keys: Sequence[str],
    adapt: Callable[[Config], Config] | None = None,
) -> ChosenCheckpoint:
    """Find the checkpoint that a verb's folder `target` and `--best` mean. The other arguments are `config_for`'s."""
    in_a_run = target.parent.name == "checkpoints" and target.name.startswith("step-")
    is_checkpoint = in_a_run or recovery.is_checkpoint(target)
    if is_checkpoint and best:
        raise UserError(f"{target} is one checkpoint already. Remove --best, or give the run folder.")

    if is_checkpoint and not in_a_run:
        run, stored = None, recovery.config_in(target)
    else:
        run = Run(target.parents[1] if in_a_run else target)
        _require_run(run)
        stored = recovery.stored_config(run)
        if stored:
            recovery.warn_if_config_is_lost(run)
    if stored is None and not any(parse_override(text).key_or_group == "model" for text in overrides):
        raise UserError(
            f"The config.yaml of {target} is missing or damaged, and no checkpoint has a copy.\n"
            f"Name its model as you did for training: vidtune {verb} RUN model=PRESET model.path=FOLDER"
        )
    config = config_for(verb, stored, overrides, config_dirs, keys, adapt)
    for change in changes(stored or config, config):
        if change.key.startswith("model.") and change.objection:
            raise UserError(f"{target} cannot be used with {change}: {change.objection}. Remove the override.")

    if run and not run.checkpoints:
        raise UserError(f"{run.dir} has no checkpoint: its job stopped before the first one.")
    if run and best:
        target = best_checkpoint(run, recovery.stored_metrics(run, step_of(run.checkpoints[-1])))
        _warn_if_best_is_doubtful(run, step_of(target))
    return ChosenCheckpoint(run, str(target), config)


def _warn_if_best_is_doubtful(run: Run, step: int) -> None:
    """Say so if the best checkpoint's held-out loss rests on few clips, or if its samples had collapsed."""
    with contextlib.suppress(UserError):  # The checkpoint is usable without these small files.
        clips = len(HeldOutRecord.read(run.validation_dir / f"{step_name(step)}.json").clips)
        if clips < FEW_CLIPS:
            console.warn(
                f"--best rests on only {clips} held-out clip{'s' * (clips > 1)}, so step {step} may be the best by "
                "chance. Look at the samples of the other checkpoints too."
            )
    if fault := collapse_of(run, step):
        console.warn(f"step {step} has the lowest held-out loss, but its samples are {fault}.")


def split_paths(arguments: Sequence[str]) -> tuple[list[Path], list[str]]:
    """Separate the further checkpoints among a verb's arguments from its overrides, and return both."""
    # The jobs of a sweep have folders with names such as `select=lora`.
    paths = [text for text in arguments if os.path.lexists(text) or "/" in text.partition("=")[0]]
    return [absolute_path(text) for text in paths], [text for text in arguments if text not in paths]


def require_one_run(paths: Sequence[Path], best: bool, lora_files: bool = False) -> Run:
    """Return the run that these checkpoints are of. With `lora_files`, they may also be the LoRA files that it kept."""
    if best:
        raise UserError(f"--best chooses a checkpoint, and {paths[0]} is given already. Remove one.")
    run = Run(Path(os.path.normpath(paths[0])).parent.parent)
    for path in paths:
        if not path.exists():
            raise UserError(f"{path} does not exist. Give step-N folders from a run's checkpoints/.")
        home = run.lora_dir if lora_files and path.is_file() else run.checkpoint_dir
        if path.parent.resolve() != home.resolve():
            kinds = "checkpoints/ or its loras/" if lora_files else "checkpoints/"
            raise UserError(
                f"{path} cannot be used here. Give a run's folder alone, or only what is in one run's {kinds}."
            )
    return run


def require_strength(strength: float) -> None:
    """Refuse a value of `--strength` that cannot be meant."""
    if not abs(strength) <= _MAX_STRENGTH:  # Written this way so that NaN fails.
        raise UserError(
            f"--strength {strength:g} must be from -{_MAX_STRENGTH} to {_MAX_STRENGTH}. 0 is the base model, and 1 is "
            "the checkpoint as it was trained."
        )


def config_for(
    verb: str,
    stored: Config | None,
    overrides: Sequence[str],
    config_dirs: Sequence[str | Path],
    keys: Sequence[str],
    adapt: Callable[[Config], Config] | None = None,
) -> Config:
    """Return the config with which a verb works on a model.

    Args:
        verb: The verb, for messages.
        stored: The config of the run. Without one, the overrides of `model` and `data` are composed in its place.
        overrides: The user's overrides.
        config_dirs: The folders given with `--config-dir`.
        keys: The keys and sections that have an effect on the verb. An override of any other is refused.
        adapt: Changes the config before the overrides are applied to it.
    """
    names = {text: parse_override(text).key_or_group for text in overrides}
    for text, name in names.items():
        if not any(f"{name}.".startswith(f"{key}.") for key in keys):
            sections = ", ".join(key if "." in key else f"{key}.*" for key in keys)
            raise UserError(f"{text} has no effect on `vidtune {verb}`, which takes {sections}. Remove it.")

    if stored is None:
        composed = [text for text in overrides if names[text].partition(".")[0] in ("model", "data")]
        stored = compose(*composed, config_dirs=config_dirs)
        overrides = [text for text in overrides if text not in composed]
    else:
        stored = without_training_classes(stored)
        _require_trusted(stored, config_dirs)
    config = adapt(stored) if adapt else stored
    return override_stored(config, overrides, config_dirs) if overrides else config


def no_run_folder(checkpoint: str) -> UserError:
    """Return the error for a checkpoint that has been copied out of its run, and is given without `--out`."""
    return UserError(f"{checkpoint} is not in a run folder, where the result would go. Give a new folder with --out.")


def _require_run(run: Run) -> None:
    if not recovery.holds_run(run):
        raise UserError(f"{run.dir} is not a run folder: it has no result.json and no checkpoint.")


def _require_trusted(config: Config, config_dirs: Sequence[str | Path]) -> None:
    """Refuse a class that is neither built in nor part of a plugin, unless the user has given a `--config-dir`.

    Importing a module runs its code, and a run folder may come from anyone.
    """
    packages = ("vidtune.models", *plugin_packages())
    for key, path in class_paths(config):
        if not config_dirs and not path.startswith(tuple(f"{package}." for package in packages)):
            raise UserError(
                f"This run names {path} in {key}, which is neither built in nor an installed plugin.\n"
                "If you trust that code, add --config-dir with the folder that holds its module."
            )
