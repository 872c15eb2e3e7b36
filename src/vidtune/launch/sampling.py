"""The parent's side of `vidtune sample`: finds the weights and the config, and starts the ranks."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vidtune.config.overrides import parse_override
from vidtune.config.prompt_inputs import files_by_input
from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.launch import cluster
from vidtune.launch.inference import INFERENCE_KEYS, release_kernel, without_training
from vidtune.launch.launcher import run_job
from vidtune.launch.stored_run import (
    choose_checkpoint,
    config_for,
    no_run_folder,
    require_one_run,
    require_strength,
    split_paths,
)
from vidtune.launch.training import new_run_dir
from vidtune.utils.files import absolute_path

# The flags of `vidtune sample` that replace the `validation.*` key of the same name.
SETTINGS = (
    "prompts",
    "images",
    "inputs",
    "trigger",
    "negative_prompt",
    "samples",
    "seed",
    "inference_steps",
    "guidance",
    "size",
    "frames",
)
# Each cell of a grid is a whole video for each prompt, and more of them cannot be told apart on a screen.
_MAX_CELLS = 100
# The keys that have an effect on sampling. An override of any other is refused.
_KEYS = (*INFERENCE_KEYS, "strategy", *(f"validation.{name}" for name in (*SETTINGS, "prompts_file")))


def sample(
    source: str,
    overrides: Sequence[str],
    settings: Mapping[str, Any],
    *,
    best: bool,
    base: bool,
    out: Path | None,
    processes: int | None,
    config_dirs: Sequence[str | Path],
    strengths: Sequence[float] = (),
) -> dict[str, Any]:
    """Sample in child processes, and return what `--json` prints.

    Args:
        source: The folder of a run or of a checkpoint, or a LoRA file that a run has kept. To sample a base model, it
            is the first of the overrides.
        overrides: Changes to the config, and further checkpoints or kept LoRA files to compare in a grid.
        settings: Values for the names in `SETTINGS`. One that is None is left to the config.
        best: Whether to take the run's checkpoint with the lowest held-out loss.
        base: Whether to sample a run's base model too.
        out: The folder for the videos, or None for a new one.
        processes: The number of ranks. The default is one, or those that an outside launcher has started.
        config_dirs: The folders given with `--config-dir`.
        strengths: The strengths to compare in a grid.
    """
    compared, overrides = split_paths(overrides)
    if compared or (not _is_override(source) and absolute_path(source).is_file()):
        if _is_override(source):
            raise UserError(f"{compared[0]} cannot follow {source}. Give the run's folder or checkpoints first.")
        compared = [absolute_path(source), *compared]
        source = str(require_one_run(compared, best, lora_files=True).dir)
    _require_grid(len(compared), strengths, has_run=not _is_override(source))
    settings = {name: value for name, value in settings.items() if value is not None}
    if "images" in settings:
        settings["images"] = [str(absolute_path(str(image))) for image in settings["images"]]
    if "inputs" in settings:
        settings["inputs"] = files_by_input(settings["inputs"], "The input ")
    if processes is not None:
        if "strategy.processes" in _keys_of(overrides):
            raise UserError("--processes and strategy.processes set the same thing. Remove one.")
        overrides = [*overrides, f"strategy.processes={processes}"]

    try:
        if _is_override(source):
            overrides = [source, *overrides]
            checkpoint, config = None, _base_model_config(overrides, settings, best, base, config_dirs)
            out = out or Path(new_run_dir())
        else:
            run, checkpoint, config = choose_checkpoint(
                "sample", absolute_path(source), best, overrides, config_dirs, _KEYS, without_training
            )
            if run is None and out is None:
                raise no_run_folder(checkpoint)
        strategy = config.strategy
        if strategy.backend == "deepspeed":
            raise UserError("ZeRO is only for training. To shard the weights, use strategy=fsdp or fsdp_offload.")
        trained_kernel = release_kernel(config, overrides)
        return run_job(
            "sample",
            config,
            config_dirs,
            processes=1 if cluster.under_launcher() else strategy.processes or 1,
            checkpoint=checkpoint,
            out=str(out) if out else None,
            base=base,
            settings=settings,
            context_parallel=strategy.context_parallel if "strategy.context_parallel" in _keys_of(overrides) else None,
            trained_kernel=trained_kernel,
            compared=[str(path) for path in compared],
            strengths=list(strengths),
        )
    except UserError as error:
        if processes is not None:
            error.args = (str(error).replace("strategy.processes=", "--processes "),)
        raise


def _require_grid(checkpoints: int, strengths: Sequence[float], has_run: bool) -> None:
    """Refuse strengths that mean nothing, and a grid that is too large."""
    for strength in strengths:
        require_strength(strength)
    if strengths and not has_run:
        raise UserError("--strength needs a run. For a LoRA from elsewhere, set its strength in model.loras.")
    if strengths and not any(strengths):
        raise UserError("--strength 0 is the base model. Add a strength to compare it with, as in --strength 0 1.")
    if (cells := (checkpoints or 1) * (len(strengths) or 1)) > _MAX_CELLS:
        raise UserError(
            f"The grid would have {cells} cells, and the limit is {_MAX_CELLS}. Give fewer checkpoints or strengths."
        )


def _is_override(source: str) -> bool:
    """Tell an override from a folder. The jobs of a sweep have folders with names such as `select=lora`."""
    return bool(re.match(r"[+~]*[\w.]+=", source)) and not os.path.lexists(source)


def _keys_of(overrides: Sequence[str]) -> set[str]:
    return {parse_override(text).key_or_group for text in overrides}


def _base_model_config(
    overrides: Sequence[str], settings: Mapping[str, Any], best: bool, base: bool, config_dirs: Sequence[str | Path]
) -> Config:
    if "model" not in _keys_of(overrides):
        raise UserError(
            f"{overrides[0]} is not a folder, and no model is named. "
            "Give a run's folder first, or a base model with model=PRESET."
        )
    if best or not base:
        raise UserError(f"{'--best' if best else '--no-base'} needs a run, and only a base model is given. Remove it.")
    config = config_for("sample", None, overrides, config_dirs, _KEYS, without_training)
    has_inputs = settings.keys() & {"prompts", "images", "inputs"} or config.validation.given_count
    if not has_inputs and config.data.source == "demo":
        raise UserError("A base model has no prompts of its own. Give --prompt, or --image if it takes a first frame.")
    return config
