"""Refuses impossible values and combinations, and fills the defaults that depend on other keys."""

import copy
import math
import os
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from typing import Any

from vidtune.config.patterns import parse_rules
from vidtune.config.schema import Config, DataConfig, ModelConfig, SelectConfig
from vidtune.errors import UserError, require_choice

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
    "strategy.backend": ("accelerate",),
    "data.source": ("demo", "folder"),
    "objective.distribution": ("uniform", "logit_normal"),
    "objective.weighting": ("none", "bell", "min_snr"),
    "optim.schedule": ("constant", "cosine", "linear"),
    "memory.checkpointing": ("all", "none"),
    "logger.name": ("local",),
}

RANGES: list[tuple[str, Callable[[Any], bool], str]] = [
    (
        "above 0",
        lambda value: 0 < value < math.inf,
        "train.steps train.batch_size train.micro_batch optim.lr optim.eps data.frames data.fps data.variants "
        "objective.shift objective.std select.rank select.alpha strategy.processes checkpoint.keep_last",
    ),
    (
        "0 or more",
        lambda value: 0 <= value < math.inf,
        "optim.warmup_steps optim.weight_decay optim.max_grad_norm train.condition_noise checkpoint.every_steps",
    ),
    ("at least 0 and below 1", lambda value: 0 <= value < 1, "train.condition_dropout select.dropout"),
    ("a finite number", math.isfinite, "objective.mean"),
    ("[height,width], both above 0", lambda value: _positive(value, lengths=(2,)), "data.size"),
    (
        "a list of [height,width] or [frames,height,width]",
        lambda rows: bool(rows) and all(_positive(row, lengths=(2, 3)) for row in rows),
        "data.buckets",
    ),
    (
        "two numbers, each at least 0 and below 1",
        lambda pair: len(pair) == 2 and all(isinstance(beta, float) and 0 <= beta < 1 for beta in pair),
        "optim.betas",
    ),
]

# The selections under which each key has an effect.
SELECT_KEYS = {
    "group": ("temporal",),
    "patterns": ("lora", "regex"),
    **dict.fromkeys(("rank", "alpha", "dropout", "dora", "rslora", "modules", "init"), ("lora",)),
}


def finalise(config: Config) -> Config:
    """A checked copy with absolute paths. Applying it twice changes nothing."""
    config = copy.deepcopy(config)
    _check_values(config)
    _settle_model(config.model)
    _settle_select(config.select)
    _settle_data(config.data)
    _check_precision(config)
    if config.optim.warmup_steps is None:
        config.optim.warmup_steps = min(100, config.train.steps // 10)
    if config.run.dir is not None:
        config.run.dir = str(_absolute(config.run.dir))
    return config


def _positive(values: Any, lengths: tuple[int, ...]) -> bool:
    return isinstance(values, list) and len(values) in lengths and all(type(v) is int and v > 0 for v in values)


def _absolute(path: str) -> Path:
    return Path(path).expanduser().absolute()


def _check_values(config: Config) -> None:
    for key, choices in CHOICES.items():
        if (value := attrgetter(key)(config)) is not None:
            require_choice(key, value, choices)
    for wanted, holds, keys in RANGES:
        for key in keys.split():
            if (value := attrgetter(key)(config)) is not None and not holds(value):
                raise UserError(f"{key}={value} must be {wanted}.")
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
        if model.weights == "pretrained" or not (model.architecture or model.miniature):
            raise UserError("model.path is not set. Give a hub id or a folder in diffusers' format.")
    elif (folder := _absolute(model.path)).is_dir():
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
        select.init = str(_absolute(select.init))
        if not Path(select.init).exists():
            raise UserError(f"select.init={select.init} does not exist. Give a LoRA's .safetensors file or its folder.")
        for key in ("patterns", "rank", "alpha", "dora", "rslora"):
            if getattr(select, key):
                raise UserError(f"select.{key} comes from the LoRA in select.init. Remove one of the two.")
    elif select.mode == "lora":
        select.rank = select.rank or DEFAULT_RANK
        select.alpha = select.alpha or float(select.rank)


def _settle_data(data: DataConfig) -> None:
    if data.source == "demo" and data.path is not None:
        raise UserError(f"data.path={data.path} has no effect with data=demo. Add data=folder.")
    if data.source == "folder":
        if data.path is None:
            raise UserError("data=folder needs data.path: a folder of videos, each beside a .txt caption of its name.")
        data.path = str(_absolute(data.path))
        if not Path(data.path).is_dir():
            raise UserError(f"data.path={data.path} is not a folder. Give the folder that holds the videos.")
    default = os.environ.get("VIDTUNE_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "vidtune")
    data.cache_dir = str(_absolute(data.cache_dir or str(default)))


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
        raise UserError(f"precision={frozen} quantises frozen weights, and select=full trains them. Use select=lora.")
