"""Checks the keys that decide a job's memory and speed: `precision`, `strategy`, `hardware`, `memory` and `speed`."""

from operator import attrgetter

from vidtune.config.automatic import resolve_checkpointing
from vidtune.config.schema import KEYS, QUANTIZED, Config
from vidtune.errors import UserError
from vidtune.utils.files import absolute_path

_SHARDING_BACKENDS = ("deepspeed", "fsdp")


def resolve_resources(config: Config) -> None:
    """Refuse the combinations of these keys that cannot work, and resolve `memory.checkpointing=auto` in place."""
    _check_precision(config)
    _resolve_strategy(config)
    _check_hardware(config)
    resolve_checkpointing(config)
    _check_memory(config)
    _check_compile(config)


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
    if frozen in QUANTIZED and _trains_everything(config):
        raise UserError(f"Nothing is frozen to quantize. Use select=lora with precision={frozen}, not select=full.")


def _trains_everything(config: Config) -> bool:
    return config.select.mode == "full" and config.select.group in (None, "all")


def _resolve_strategy(config: Config) -> None:
    strategy, precision = config.strategy, config.precision
    is_zero = strategy.backend == "deepspeed"
    is_sharded = strategy.backend in _SHARDING_BACKENDS
    # For each key: whether it has an effect under this strategy, and the strategies under which it does.
    effects = {
        "stage": (is_zero, "zero1, zero2 or zero3"),
        "deepspeed": (is_zero, "zero1, zero2 or zero3"),
        "offload": (is_sharded, "zero2_offload, zero3_offload or fsdp_offload"),
        "nvme_path": (strategy.offload and strategy.stage == 3, "zero3_offload"),
        "shards": (strategy.backend == "fsdp", "fsdp"),
    }
    for key, (has_effect, strategies) in effects.items():
        if getattr(strategy, key) and not has_effect:
            raise UserError(f"strategy.{key}={getattr(strategy, key)} has an effect only with strategy={strategies}.")
    if is_zero and strategy.stage not in (1, 2, 3):
        raise UserError(f"strategy.stage={strategy.stage} must be 1, 2 or 3.")
    if strategy.nvme_path is not None:
        strategy.nvme_path = str(absolute_path(strategy.nvme_path))
    if strategy.processes and strategy.processes % strategy.context_parallel:
        raise UserError(
            f"strategy.context_parallel={strategy.context_parallel} must divide "
            f"strategy.processes={strategy.processes}."
        )
    if is_sharded and (precision.frozen in QUANTIZED or precision.trainable == "bf16"):
        option = precision.frozen if precision.frozen in QUANTIZED else "bf16_pure"
        raise UserError(
            f"precision={option} needs strategy=ddp: "
            "quantized weights and bf16 optimizer state are not sharded. Use that, or precision=bf16."
        )


def _check_hardware(config: Config) -> None:
    hardware = config.hardware
    processes = config.strategy.processes
    if hardware.gpus == 0 and (hardware.gpu or hardware.gpu_gib):
        raise UserError("hardware.gpus=0 describes a CPU. Remove hardware.gpu and hardware.gpu_gib.")
    if hardware.gpus and processes and hardware.gpus != processes:
        raise UserError(f"hardware.gpus={hardware.gpus} and strategy.processes={processes} disagree. Keep one.")


def _check_memory(config: Config) -> None:
    is_sharded = config.strategy.backend in _SHARDING_BACKENDS
    needs_ddp = "needs strategy=ddp. For CPU offload of shards, use strategy=fsdp_offload or zero3_offload."

    if config.memory.checkpointing == "none":
        for key in ("memory.checkpoint_blocks", "memory.offload_activations"):
            _refuse_if_set(config, key, "has no effect with memory.checkpointing=none. Choose another policy.")

    if is_sharded:
        _refuse_if_set(config, "memory.stream_frozen", needs_ddp)
        _refuse_if_set(config, "memory.offload_idle_expert", needs_ddp)
    if _trains_everything(config):
        _refuse_if_set(config, "memory.stream_frozen", "(block swap) has nothing to swap with select=full. Remove it.")
        reason = "moves only frozen weights, and select=full leaves none. Use strategy=fsdp_offload instead."
        _refuse_if_set(config, "memory.offload_idle_expert", reason)

    if is_sharded:
        _refuse_if_set(config, "memory.optimizer", needs_ddp)
        _refuse_if_set(config, "memory.step_in_backward", needs_ddp)
    rules_out = "updates each weight as soon as it has a gradient, which rules out"
    if config.train.batch_size > 1:
        _refuse_if_set(config, "memory.step_in_backward", f"{rules_out} accumulation. Set train.batch_size=1.")
    if config.optim.max_grad_norm > 0:
        _refuse_if_set(config, "memory.step_in_backward", f"{rules_out} clipping. Set optim.max_grad_norm=0.")


def _check_compile(config: Config) -> None:
    if not config.speed.compile:
        return
    if config.strategy.stage == 3:
        raise UserError("speed.compile=true cannot see through ZeRO-3's hooks on every layer. Use strategy=fsdp.")
    if config.select.dora:
        raise UserError("speed.compile=true cannot trace peft's DoRA layer. Remove it, or set select.dora=false.")


def _refuse_if_set(config: Config, key: str, reason: str) -> None:
    """Raise UserError if the key is not at its default. `reason` completes a sentence that starts with `key=value`."""
    value = attrgetter(key)(config)
    if value and value != KEYS[key].default:
        raise UserError(f"{key}={str(value).lower()} {reason}")
