"""Applies the overrides that the planner suggests to a config that is already composed."""

import copy
import dataclasses
import math
from collections.abc import Iterable
from operator import attrgetter
from pathlib import Path

import yaml

from vidtune.config.gpus import GPUS
from vidtune.config.patterns import parse_rules
from vidtune.config.ranges import ABOVE_ZERO, NOT_NEGATIVE, SHARE, Range, check_ranges
from vidtune.config.schema import (
    Config,
    ModelConfig,
    SelectConfig,
    StrategyConfig,
    ValidationConfig,
)
from vidtune.config.search import BUILT_IN
from vidtune.config.validate_data import SIZE, resolve_data
from vidtune.errors import UserError, require_choice
from vidtune.utils.files import absolute_path

DTYPES = ("fp32", "bf16", "fp16")
QUANTISED = ("fp8", "nf4")
DEFAULT_RANK = 32

CHOICES = {
    "model.weights": ("pretrained", "random", "miniature"),
    "model.native.dtype": DTYPES,
    "select.mode": ("full", "temporal", "lora", "regex"),
    "precision.frozen": ("auto", *DTYPES, *QUANTISED),
    "precision.trainable": DTYPES,
    "precision.compute": ("auto", *DTYPES),
    "strategy.backend": ("accelerate", "deepspeed", "fsdp", "auto"),
    "objective.distribution": ("uniform", "logit_normal"),
    "objective.weighting": ("none", "bell", "min_snr"),
    "optim.schedule": ("constant", "cosine", "linear"),
    "memory.checkpointing": ("auto", "all", "attention", "matmuls", "none"),
    "memory.optimizer": ("adamw", "paged", "8bit", "paged_8bit"),
    "memory.text_encoder": ("device", "stream", "host"),
    "memory.vae": ("device", "tiled", "host"),
    "speed.attention": ("auto", "sdpa", "flash", "cudnn", "efficient", "math", "xformers", "flash_attn"),
    "hardware.gpu": tuple(GPUS),
}

RANGES = {
    **dict.fromkeys(("train.steps", "train.batch_size", "train.micro_batch", "optim.lr", "optim.eps"), ABOVE_ZERO),
    **dict.fromkeys(("objective.shift", "objective.std", "select.rank", "select.alpha"), ABOVE_ZERO),
    **dict.fromkeys(("strategy.processes", "strategy.shards"), ABOVE_ZERO),
    **dict.fromkeys(("optim.warmup_steps", "optim.weight_decay", "optim.max_grad_norm"), NOT_NEGATIVE),
    "train.condition_noise": NOT_NEGATIVE,
    **dict.fromkeys(("train.condition_dropout", "select.dropout"), SHARE),
    "strategy.context_parallel": Range("from 1 to 8", lambda value: 1 <= value <= 8),
    "objective.mean": Range("a finite number", math.isfinite),
    "optim.betas": Range(
        "two numbers, each at least 0 and below 1",
        lambda pair: len(pair) == 2 and all(isinstance(beta, float) and SHARE.holds(beta) for beta in pair),
    ),
}

# The selections under which each key has an effect.
SELECT_KEYS = {
    "group": ("temporal",),
    "patterns": ("lora", "regex"),
    **dict.fromkeys(("rank", "alpha", "dropout", "dora", "rslora", "modules", "init"), ("lora",)),
}


def resolve_config(config: Config) -> Config:
    """A checked copy with absolute paths. Applying it twice changes nothing."""
    config = copy.deepcopy(config)
    _check_values(config)
    _settle_model(config.model)
    _settle_select(config.select)
    resolve_data(config.data)
    _check_precision(config)
    _settle_strategy(config)
    if config.optim.warmup_steps is None:
        config.optim.warmup_steps = min(100, config.train.steps // 10)
    validate_resources(config)
    validate_checkpointing(config)
    resolve_validation_and_logger(config)
    return config


def _check_values(config: Config) -> None:
    for key, choices in CHOICES.items():
        if (value := attrgetter(key)(config)) is not None:
            require_choice(key, value, choices)
    check_ranges(config, RANGES)
    train = config.train
    if train.micro_batch > train.batch_size:
        raise UserError(
            f"train.micro_batch={train.micro_batch} is more than train.batch_size={train.batch_size}, "
            "the global batch. Lower the first or raise the second."
        )


def _settle_model(model: ModelConfig) -> None:
    if "." not in model.adapter:
        raise UserError(f"model.adapter='{model.adapter}' must name a class, as in my_module.MyAdapter.")
    if model.weights == "miniature" and model.miniature is None:
        raise UserError("model.weights=miniature: this model has none. Point model.path at a small pipeline folder.")
    if model.path is None:
        # The toy's weights are in the package.
        if (model.weights == "pretrained" and model.architecture != "toy") or not (
            model.architecture or model.miniature
        ):
            raise UserError("model.path is not set. Give a hub id or a folder in diffusers' format.")
    elif (folder := absolute_path(model.path)).is_dir():
        model.path = str(folder)
    elif folder.exists():
        raise UserError(
            f"model.path={model.path} is a single file. Give a folder in diffusers' format (with model_index.json)."
        )
    elif model.path.startswith((".", "/", "~")) or model.path.count("/") != 1:
        raise UserError(f"model.path={model.path} is neither a folder nor a hub id (owner/name).")


def _settle_select(select: SelectConfig) -> None:
    for key, modes in SELECT_KEYS.items():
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
    if select.init is not None:
        select.init = str(absolute_path(select.init))
        if not Path(select.init).exists():
            raise UserError(f"select.init={select.init} does not exist. Give a LoRA's .safetensors file or its folder.")
        for key in ("patterns", "rank", "alpha", "dora", "rslora"):
            if getattr(select, key):
                raise UserError(f"select.{key} comes from the LoRA in select.init. Remove one of the two.")
    elif select.mode == "lora":
        select.rank = select.rank or DEFAULT_RANK
        select.alpha = select.alpha or float(select.rank)


def _check_precision(config: Config) -> None:
    frozen, trainable, compute = config.precision.frozen, config.precision.trainable, config.precision.compute
    if trainable == "fp16":
        raise UserError(
            "precision.trainable=fp16 cannot work: loss scaling needs fp32 gradients. "
            "Use precision=fp16, which keeps trainable weights in fp32, or precision=bf16_pure."
        )
    if trainable == "bf16" and (compute not in ("auto", "bf16") or frozen == "fp16"):
        raise UserError("precision.trainable=bf16 needs bf16 compute and no fp16 weights. Use precision=bf16_pure.")
    if frozen in ("bf16", "fp16") and compute not in ("auto", frozen):
        raise UserError(
            f"precision.frozen={frozen} cannot be computed in precision.compute={compute}. "
            "Make them equal, or set precision.frozen=fp32."
        )
    if frozen in QUANTISED and config.select.mode == "full":
        raise UserError(f"Nothing is frozen to quantise. Use select=lora with precision={frozen}, not select=full.")


def _settle_strategy(config: Config) -> None:
    strategy, precision = config.strategy, config.precision
    zero = strategy.backend == "deepspeed"
    applies = {
        "stage": (zero, "zero1, zero2 or zero3"),
        "deepspeed": (zero, "zero1, zero2 or zero3"),
        "offload": (zero or strategy.backend == "fsdp", "zero2_offload, zero3_offload or fsdp_offload"),
        "nvme_path": (strategy.offload and strategy.stage == 3, "zero3_offload"),
        "shards": (strategy.backend == "fsdp", "fsdp"),
    }
    for key, (holds, strategies) in applies.items():
        if getattr(strategy, key) and not holds:
            raise UserError(f"strategy.{key}={getattr(strategy, key)} has an effect only with strategy={strategies}.")
    if zero and strategy.stage not in (1, 2, 3):
        raise UserError(f"strategy.stage={strategy.stage} must be 1, 2 or 3.")
    if strategy.nvme_path is not None:
        strategy.nvme_path = str(absolute_path(strategy.nvme_path))
    if strategy.processes and strategy.processes % strategy.context_parallel:
        raise UserError(
            f"strategy.context_parallel={strategy.context_parallel} must divide "
            f"strategy.processes={strategy.processes}."
        )
    if strategy.backend in ("deepspeed", "fsdp") and (precision.frozen in QUANTISED or precision.trainable == "bf16"):
        raise UserError(
            f"precision={precision.frozen if precision.frozen in QUANTISED else 'bf16_pure'} needs strategy=ddp: "
            "quantised weights and bf16 optimizer state are not sharded. Use that, or precision=bf16."
        )


_RESOURCE_RANGES = {
    **dict.fromkeys(("memory.checkpoint_blocks", "memory.chunks", "speed.profile_step"), ABOVE_ZERO),
    **dict.fromkeys(("hardware.gpu_gib", "hardware.host_gib"), ABOVE_ZERO),
    "hardware.gpus": NOT_NEGATIVE,
}


def validate_resources(config: "Config") -> None:
    check_ranges(config, _RESOURCE_RANGES)
    _check_hardware(config)
    if config.memory.checkpointing == "auto" and config.strategy.backend != "auto":
        config.memory.checkpointing = "attention"
    if (config.speed.profile_step or 0) > config.train.steps:
        raise UserError(f"speed.profile_step={config.speed.profile_step} is past train.steps. Lower it.")
    for key, refused, reason in _conflicts(config):
        if refused and (value := attrgetter(key)(config)) and value != attrgetter(key)(type(config)()):
            raise UserError(f"{key}={str(value).lower()} {reason}")


def _check_hardware(config: "Config") -> None:
    hardware, processes = config.hardware, config.strategy.processes
    if hardware.gpus == 0 and (hardware.gpu or hardware.gpu_gib):
        raise UserError("hardware.gpus=0 describes a CPU. Remove hardware.gpu and hardware.gpu_gib.")
    if hardware.gpus and processes and hardware.gpus != processes:
        raise UserError(f"hardware.gpus={hardware.gpus} and strategy.processes={processes} disagree. Keep one.")


def _conflicts(config: "Config") -> list[tuple[str, bool, str]]:
    """Each key, whether it must stay at its default, and why."""
    memory, strategy, precision = config.memory, config.strategy, config.precision
    unchecked, sharded = memory.checkpointing == "none", strategy.backend in ("deepspeed", "fsdp")
    quantised = precision.frozen in ("fp8", "nf4")
    needs_checkpointing = "has no effect with memory.checkpointing=none. Choose another degree."
    needs_ddp = "needs strategy=ddp. To keep shards on the host, use strategy=fsdp_offload or zero3_offload."
    fused = "updates each weight as soon as it has a gradient, which rules out"
    return [
        ("memory.checkpoint_blocks", unchecked, needs_checkpointing),
        ("memory.offload_activations", unchecked, needs_checkpointing),
        ("memory.stream_frozen", sharded, needs_ddp),
        ("memory.stream_frozen", config.select.mode == "full", "has nothing to stream with select=full. Remove it."),
        ("memory.stream_frozen", quantised, "takes the same weights off the GPU without loss. Use precision=bf16."),
        ("memory.optimizer", sharded, needs_ddp),
        ("memory.step_in_backward", sharded, needs_ddp),
        ("memory.step_in_backward", config.train.batch_size > 1, f"{fused} accumulation. Set train.batch_size=1."),
        ("memory.step_in_backward", config.optim.max_grad_norm > 0, f"{fused} clipping. Set optim.max_grad_norm=0."),
        ("speed.compile", strategy.stage == 3, "cannot see through ZeRO-3's hooks on every layer. Use strategy=fsdp."),
        ("speed.compile", memory.chunks > 1, "would reorder the pieces of memory.chunks. Remove one of the two."),
        ("speed.compile", strategy.context_parallel > 1, "does not work with strategy.context_parallel. Remove one."),
        ("speed.compile", quantised, "does not take quantised weights. Remove it, or use precision=bf16."),
    ]


_CHECKPOINT_RANGES = {
    **dict.fromkeys(("checkpoint.keep_last", "guards.max_skipped_steps"), ABOVE_ZERO),
    **dict.fromkeys(("checkpoint.every_steps", "checkpoint.every_minutes", "checkpoint.background_gib"), NOT_NEGATIVE),
    "guards.update_every_steps": NOT_NEGATIVE,
    "guards.divergence": Range("above 1, or null for no warning", lambda value: 1 < value < math.inf),
    "ema.decay": Range("between 0 and 1, as in 0.999, or null for no EMA", lambda value: 0 < value < 1),
}


def validate_checkpointing(config: "Config") -> None:
    check_ranges(config, _CHECKPOINT_RANGES)
    if config.run.dir is not None:
        config.run.dir = str(absolute_path(config.run.dir))


_VALIDATION_RANGES = {
    **dict.fromkeys(("every_steps", "sample_every_steps", "inference_steps", "frames"), ABOVE_ZERO),
    **dict.fromkeys(("clips", "samples"), NOT_NEGATIVE),
    "levels": Range("from 1 to 100", lambda value: 1 <= value <= 100),
    "guidance": Range("1 (no guidance) or more", lambda value: 1 <= value < 1000),
    "seed": Range("from 0 to 2**62", lambda value: 0 <= value <= 2**62),
    "size": SIZE,
}


def resolve_validation_and_logger(config: "Config") -> None:
    resolve_validation(config.validation)
    logger = config.logger
    require_choice("logger.name", logger.name, ("local", "wandb", "tensorboard"))
    for key in ("project", "entity", "group", "run_name", "tags", "mode"):
        if getattr(logger, key) and logger.name != "wandb":
            raise UserError(f"logger.{key}={getattr(logger, key)} has an effect only with logger=wandb.")
    if logger.mode is not None:
        require_choice("logger.mode", logger.mode, ("online", "offline"))


def resolve_validation(validation: ValidationConfig) -> None:
    check_ranges(validation, _VALIDATION_RANGES, prefix="validation.")
    if validation.prompts_file is not None:
        # The run's config then holds the prompts themselves, and no longer needs the file.
        validation.prompts, validation.prompts_file = [*validation.prompts, *_lines(validation.prompts_file)], None
    validation.images = [str(absolute_path(image)) for image in validation.images]
    for image in validation.images:
        if not absolute_path(image).exists():
            raise UserError(
                f"validation.images: {image} does not exist. Give an image, or a video for its first frame."
            )
    prompts, images = len(validation.prompts), len(validation.images)
    if prompts != images and min(prompts, images) > 1:
        raise UserError(
            f"validation.prompts has {prompts} entries and validation.images has {images}. "
            "Give as many of each, or one to go with all of the other."
        )
    if validation.samples and validation.samples < max(prompts, images):
        raise UserError(
            f"validation.samples={validation.samples} would leave out some of the {max(prompts, images)} prompts or "
            "images. Raise it, or remove it."
        )


def _lines(name: str) -> list[str]:
    try:
        lines = [
            line.strip() for line in absolute_path(name).read_text(encoding="utf-8-sig").splitlines() if line.strip()
        ]
    except (OSError, UnicodeError) as error:
        reason = error.strerror if isinstance(error, OSError) else "it is not UTF-8"
        raise UserError(f"validation.prompts_file={name} cannot be read: {reason}.") from error
    if not lines:
        raise UserError(f"validation.prompts_file={name} is empty. Write one prompt on each line.")
    return lines


def with_overrides(config: Config, overrides: Iterable[str]) -> Config:
    """Takes `group=option` for the built-in strategies and precisions, and `section.key=value`."""
    config = dataclasses.replace(config)
    for override in overrides:
        key, _, text = override.partition("=")
        section, _, leaf = key.partition(".")
        if leaf:
            changes = {leaf: yaml.safe_load(text)}
        else:
            changes = yaml.safe_load((BUILT_IN / section / f"{text}.yaml").read_text(encoding="utf-8"))
        if key == "strategy":
            changes = {name: getattr(StrategyConfig, name) for name in ("stage", "offload")} | changes
        setattr(config, section, dataclasses.replace(getattr(config, section), **changes))
    return resolve_config(config)
