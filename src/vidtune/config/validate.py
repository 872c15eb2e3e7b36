"""Checks a whole config, and fills in the defaults that depend on other keys.

The schema gives each key its own type and range. The checks here are those that involve several keys, or files. The
`data` keys are checked in validate_data.py, and the keys that decide memory and speed in validate_resources.py.
"""

import copy
import dataclasses
import itertools
from collections.abc import Collection, Iterable
from pathlib import Path

import yaml

from vidtune.config.class_paths import is_class_path, resolve_entries
from vidtune.config.epochs import resolve_length
from vidtune.config.loras import resolve_loras
from vidtune.config.mistakes import check_ranges
from vidtune.config.optimizers import resolve_optim
from vidtune.config.patterns import parse_rules
from vidtune.config.prompt_files import prompt_lines, read_prompt_file
from vidtune.config.prompt_inputs import resolve_inputs
from vidtune.config.prompt_settings import resolve_prompt_settings
from vidtune.config.ranges import MAX_SAMPLES
from vidtune.config.schema import (
    Config,
    LoggerConfig,
    LossConfig,
    ModelConfig,
    SelectConfig,
    StrategyConfig,
    ValidationConfig,
)
from vidtune.config.search import BUILT_IN, bundled_pipelines
from vidtune.config.validate_data import prior_flags, resolve_data
from vidtune.config.validate_resources import resolve_resources
from vidtune.config.validate_shortcuts import check_shortcuts
from vidtune.config.values import read_yaml
from vidtune.errors import UserError
from vidtune.utils import console
from vidtune.utils.files import absolute_path
from vidtune.utils.text import Decoder

DEFAULT_RANK = 32

# The values of `select.mode` under which each key has an effect.
_SELECT_MODES = {
    "group": ("full", "temporal", "lora"),
    "patterns": ("lora", "regex"),
    "rank": ("lora",),
    "alpha": ("lora",),
    "dropout": ("lora",),
    "dora": ("lora",),
    "rslora": ("lora",),
    "modules": ("lora",),
    "init": ("lora",),
}


def resolve_config(config: Config, skip: Collection[str] = ()) -> Config:
    """Return a checked copy of the config, with absolute paths and with the dependent defaults filled in.

    Raises UserError for a value that is out of range, conflicts with another or would have no effect. Resolving the
    result again changes nothing. `skip` names sections that are already resolved, and whose files may be gone.
    """
    config = copy.deepcopy(config)
    check_ranges(config)
    _resolve_training(config)
    _resolve_model(config.model)
    config.model.loras = resolve_loras(config.model.loras)
    if "select" not in skip:
        _resolve_select(config.select, config.model.native.group)
    if "data" not in skip:
        resolve_data(config.data)
    _check_prior_weight(config)
    resolve_resources(config)
    check_shortcuts(config)
    resolve_optim(config)
    if config.run.dir is not None:
        config.run.dir = str(absolute_path(config.run.dir))
    if "validation" not in skip:
        _keep_prompts_of_earlier_release(config)
        resolve_validation(config.validation, config.data.encoding)
    _check_logger(config.logger)
    _resolve_classes(config)
    return config


def with_overrides(config: Config, overrides: Iterable[str]) -> Config:
    """Return a resolved copy of the config with the planner's overrides applied, without composing it again.

    An override is `section.key=value`, or `strategy=option` or `precision=option` with a built-in option.
    """
    config = dataclasses.replace(config)
    for override in overrides:
        key, _, text = override.partition("=")
        section, _, leaf = key.partition(".")
        if leaf:
            changes = {leaf: yaml.safe_load(text)}
        else:
            changes = yaml.safe_load((BUILT_IN / section / f"{text}.yaml").read_text(encoding="utf-8"))
        if key == "strategy":
            # A strategy's file lists only what differs from the defaults, so the previous strategy's values must go.
            changes = {"stage": StrategyConfig.stage, "offload": StrategyConfig.offload} | changes
        setattr(config, section, dataclasses.replace(getattr(config, section), **changes))
    return resolve_config(config)


def _resolve_training(config: Config) -> None:
    train = config.train
    if train.micro_batch > train.batch_size:
        raise UserError(
            f"train.micro_batch={train.micro_batch} is more than train.batch_size={train.batch_size}, "
            "the global batch. Lower the first or raise the second."
        )
    resolve_length(config)


def _resolve_model(model: ModelConfig) -> None:
    if "." not in model.adapter:
        raise UserError(f"model.adapter='{model.adapter}' must name a class, as in my_module.MyAdapter.")
    if model.weights == "miniature" and model.miniature is None:
        raise UserError("model.weights=miniature: this model has none. Point model.path at a small pipeline folder.")
    # Null removes an entry, which a preset or a stored run may have set.
    given = {name: path for name, path in model.components.items() if path is not None}
    model.components = {name: _component_path(name, path) for name, path in given.items()}
    if model.path is None:
        if model.weights == "pretrained":
            is_bundled = model.architecture in bundled_pipelines()
        else:
            is_bundled = bool(model.architecture or model.miniature)
        if not is_bundled:
            raise UserError("model.path is not set. Give a hub id or a folder in diffusers' format.")
        return
    local = absolute_path(model.path)
    if local.exists():
        model.path = str(local)
    elif model.path.startswith((".", "/", "~")) or model.path.count("/") != 1:
        raise UserError(f"model.path={model.path} is neither a folder, a file nor a hub id (owner/name).")


def _component_path(name: str, written: object) -> str:
    if isinstance(written, list | dict) or written == "":
        raise UserError(f"model.components.{name} takes one path. For weights in several shards, give their folder.")
    path = absolute_path(str(written))
    if not path.exists():
        raise UserError(
            f"model.components.{name}={path} does not exist. Give a file or a folder on this machine, or null to take "
            f"the {name} from model.path."
        )
    return str(path)


def _resolve_select(select: SelectConfig, native_group: str | None) -> None:
    for key, modes in _SELECT_MODES.items():
        if getattr(select, key) and select.mode not in modes:
            raise UserError(
                f"select.{key}={getattr(select, key)} has no effect with select={select.mode}. "
                f"Remove it, or use select={' or select='.join(modes)}."
            )
    for key in ("patterns", "modules", "exclude"):
        parse_rules(f"select.{key}", getattr(select, key))
    if select.mode == "regex" and not select.patterns:
        raise UserError("select=regex needs patterns, as in \"select.patterns=[attn1,'blocks\\.0\\.']\".")
    if select.mode == "temporal":
        select.group = select.group or "temporal"
    elif not select.patterns and select.init is None:
        select.group = select.group or native_group
    if select.init is not None:
        select.init = str(absolute_path(select.init))
        if not Path(select.init).exists():
            raise UserError(f"select.init={select.init} does not exist. Give a LoRA's file or its folder.")
        for key in ("group", "patterns", "rank", "dora", "rslora"):
            if getattr(select, key):
                raise UserError(f"select.{key} comes from the LoRA in select.init. Remove one of the two.")
    elif select.mode == "lora":
        select.rank = select.rank or DEFAULT_RANK
        select.alpha = select.alpha or float(select.rank)


def _check_prior_weight(config: Config) -> None:
    weight = config.loss.prior_weight
    if weight != LossConfig.prior_weight and not any(prior_flags(config.data)):
        raise UserError(f"loss.prior_weight={weight:g} has no effect without an entry of data.mix with prior:true.")


def resolve_validation(validation: ValidationConfig, encoding: str | None = None) -> None:
    """Check the `validation` keys, make the paths of the images absolute and read the prompts file, all in place.

    `encoding` is the code page of a prompts file that is not Unicode.
    """
    check_ranges(validation, prefix="validation.")
    resolve_prompt_settings(validation)
    if validation.prompts_file is not None:
        # The run's config then holds the prompts themselves, and no longer needs the file.
        _add_prompts(validation, absolute_path(validation.prompts_file), Decoder(encoding))
        validation.prompts_file = None
    validation.images = [str(absolute_path(image)) for image in validation.images]
    for image in validation.images:
        if not absolute_path(image).exists():
            raise UserError(
                f"validation.images: {image} does not exist. Give an image, or a video for its first frame."
            )
    resolve_inputs(validation)
    _check_sample_counts(validation)


def _check_sample_counts(validation: ValidationConfig) -> None:
    """Refuse lists of prompts, images and inputs that cannot be paired up, or that are too long."""
    counts = {"validation.prompts": len(validation.prompts), "validation.images": len(validation.images)}
    counts |= {f"validation.inputs.{name}": len(files) for name, files in validation.inputs.items()}
    longest = max(counts, key=counts.__getitem__)
    if counts[longest] > MAX_SAMPLES:
        raise UserError(
            f"{longest} has {counts[longest]} entries, and each is a video to sample. The limit is {MAX_SAMPLES:,}."
        )
    several = [(key, count) for key, count in counts.items() if count > 1]
    for (first, first_count), (second, second_count) in itertools.pairwise(several):
        if first_count != second_count:
            raise UserError(
                f"{first} has {first_count} entries and {second} has {second_count}. "
                "Give as many of each, or one to go with all of the other."
            )
    if validation.samples and validation.samples < counts[longest]:
        raise UserError(
            f"validation.samples={validation.samples} would leave out some of the {counts[longest]} prompts or "
            f"{'inputs' if validation.inputs else 'images'}. Raise it, or remove it."
        )


def _keep_prompts_of_earlier_release(config: Config) -> None:
    """Take the prompts from the run in `run.dir`, in place, if it began with each line of the prompts file as one.

    Earlier releases read every prompts file in that way, and the command that began a run has to resume it unchanged.
    """
    validation = config.validation
    if validation.prompts_file is None or config.run.dir is None:
        return
    try:
        stored = read_yaml(Path(config.run.dir, "config.yaml"))
        lines = [] if stored.data.conventions else prompt_lines(absolute_path(validation.prompts_file))
    except (UserError, OSError):
        return  # There is no such run, or else the usual reading reports what is wrong.
    if lines and stored.validation.prompts == [*validation.prompts, *lines]:
        validation.prompts, validation.prompts_file = stored.validation.prompts, None


def _add_prompts(validation: ValidationConfig, path: Path, decoder: Decoder) -> None:
    try:
        found = read_prompt_file(path, decoder)
    except UserError as error:
        raise UserError(f"validation.prompts_file: {error}") from error
    if found.unused:
        console.warn(f"{path}: the samples are made without {', '.join(found.unused)}, which vidtune cannot apply.")
    settings = [*(validation.prompt_settings or ({} for _ in validation.prompts)), *found.settings]
    validation.prompt_settings = settings if any(settings) else []
    validation.prompts = [*validation.prompts, *found.prompts]


def _resolve_classes(config: Config) -> None:
    """Check the keys that name the user's classes, as far as that can be done without importing them."""
    config.callbacks = resolve_entries("callbacks", config.callbacks)
    config.validation.metrics = resolve_entries("validation.metrics", config.validation.metrics)
    if config.loss.options and config.loss.name == "default":
        raise UserError("loss.options has no effect with loss.name=default. Remove it, or choose another loss.")
    if config.objective.options and not is_class_path(config.objective.distribution):
        raise UserError("objective.options has an effect only if objective.distribution is a class path. Remove it.")
    if config.logger.options and not is_class_path(config.logger.name):
        raise UserError("logger.options has an effect only if logger.name is a class path. Remove it.")


def _check_logger(logger: LoggerConfig) -> None:
    for key in ("project", "entity", "group", "run_name", "tags", "mode"):
        if getattr(logger, key) and logger.name != "wandb":
            raise UserError(f"logger.{key}={getattr(logger, key)} has an effect only with logger=wandb.")
