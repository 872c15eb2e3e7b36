"""Refuses impossible values and combinations, and fills the defaults that depend on other keys."""

import copy
import math
from operator import attrgetter
from pathlib import Path

from vidtune.config import resources
from vidtune.config.checks import ABOVE_ZERO, NOT_NEGATIVE, SHARE, Range, absolute, check_ranges
from vidtune.config.data import settle_data
from vidtune.config.patterns import parse_rules
from vidtune.config.safety import settle_safety
from vidtune.config.schema import Config, ModelConfig, SelectConfig
from vidtune.config.watching import settle_watching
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
    "strategy.backend": ("accelerate", "deepspeed", "fsdp", "auto"),
    "objective.distribution": ("uniform", "logit_normal"),
    "objective.weighting": ("none", "bell", "min_snr"),
    "optim.schedule": ("constant", "cosine", "linear"),
    **resources.CHOICES,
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


def finalise(config: Config) -> Config:
    """A checked copy with absolute paths. Applying it twice changes nothing."""
    config = copy.deepcopy(config)
    _check_values(config)
    _settle_model(config.model)
    _settle_select(config.select)
    settle_data(config.data)
    _check_precision(config)
    _settle_strategy(config)
    if config.optim.warmup_steps is None:
        config.optim.warmup_steps = min(100, config.train.steps // 10)
    resources.settle_resources(config)
    settle_safety(config)
    settle_watching(config)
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
    elif (folder := absolute(model.path)).is_dir():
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
        select.init = str(absolute(select.init))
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
        strategy.nvme_path = str(absolute(strategy.nvme_path))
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
