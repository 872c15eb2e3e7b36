"""The keys that trade memory against time and leave the experiment alone. docs/memory.md and docs/speed.md."""

from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

from vidtune.config.checks import ABOVE_ZERO, NOT_NEGATIVE, check_ranges
from vidtune.errors import UserError

if TYPE_CHECKING:
    from vidtune.config.schema import Config


class Card(NamedTuple):
    # A little under the name on the box where error correction or the driver takes a share.
    gib: float
    # Dense half-precision arithmetic with fp32 accumulation, from the maker's data sheet.
    teraflops: float
    bf16: bool = True


# A name that contains another comes first, since devices are matched by looking for these in their own name.
CARDS = {
    "b200": Card(178, 2250),
    "h200": Card(139.8, 989),
    "h100pcie": Card(79.1, 756),
    "h100": Card(79.1, 989),
    "a100": Card(79.1, 312),
    "l40s": Card(44.4, 362),
    "a6000": Card(47.4, 155),
    "a10g": Card(22.0, 70),
    "rtx5090": Card(31.3, 209),
    "rtx4090": Card(23.5, 165),
    "rtx3090": Card(23.5, 71),
    "v100": Card(31.7, 125, bf16=False),
    "t4": Card(14.5, 65, bf16=False),
}


@dataclass
class MemoryConfig:
    checkpointing: str = "auto"
    checkpoint_blocks: int | None = None
    offload_activations: bool = False
    stream_frozen: bool = False
    chunks: int = 1
    optimizer: str = "adamw"
    step_in_backward: bool = False
    text_encoder: str = "device"
    vae: str = "device"
    plan: bool = True


@dataclass
class SpeedConfig:
    attention: str = "auto"
    compile: bool | None = None
    profile_step: int | None = None


@dataclass
class HardwareConfig:
    gpus: int | None = None
    gpu: str | None = None
    gpu_gib: float | None = None
    host_gib: float | None = None


CHOICES = {
    "memory.checkpointing": ("auto", "all", "attention", "matmuls", "none"),
    "memory.optimizer": ("adamw", "paged", "8bit", "paged_8bit"),
    "memory.text_encoder": ("device", "stream", "host"),
    "memory.vae": ("device", "tiled", "host"),
    "speed.attention": ("auto", "sdpa", "flash", "cudnn", "efficient", "math", "xformers", "flash_attn"),
    "hardware.gpu": tuple(CARDS),
}
_RANGES = {
    **dict.fromkeys(("memory.checkpoint_blocks", "memory.chunks", "speed.profile_step"), ABOVE_ZERO),
    **dict.fromkeys(("hardware.gpu_gib", "hardware.host_gib"), ABOVE_ZERO),
    "hardware.gpus": NOT_NEGATIVE,
}


def settle_resources(config: "Config") -> None:
    check_ranges(config, _RANGES)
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
