"""Every config key, its type and its default. docs/config.md describes them."""

from dataclasses import dataclass, field
from typing import Any

from vidtune.config.data import DataConfig
from vidtune.config.resources import HardwareConfig, MemoryConfig, SpeedConfig
from vidtune.config.safety import CheckpointConfig, EmaConfig, GuardsConfig, RunConfig
from vidtune.config.watching import LoggerConfig, ValidationConfig


@dataclass
class NativeConfig:
    """How the released model was trained. The data, objective and precision defaults follow from it."""

    size: list[int] = field(default_factory=lambda: [480, 720])
    frames: int = 49
    fps: float = 8.0
    dtype: str = "bf16"
    shift: float = 1.0


@dataclass
class ModelConfig:
    adapter: str = ""
    path: str | None = None
    revision: str | None = None
    weights: str = "pretrained"
    architecture: str | None = None
    miniature: str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    native: NativeConfig = field(default_factory=NativeConfig)


@dataclass
class SelectConfig:
    mode: str = "full"
    group: str | None = None
    patterns: list[Any] = field(default_factory=list)
    exclude: list[str] = field(default_factory=list)
    rank: int | None = None
    alpha: float | None = None
    dropout: float = 0.0
    dora: bool = False
    rslora: bool = False
    modules: list[Any] = field(default_factory=list)
    init: str | None = None


@dataclass
class PrecisionConfig:
    frozen: str = "auto"
    trainable: str = "fp32"
    compute: str = "auto"


@dataclass
class StrategyConfig:
    backend: str = "accelerate"
    processes: int | None = None
    context_parallel: int = 1
    stage: int | None = None
    offload: bool = False
    nvme_path: str | None = None
    deepspeed: dict[str, Any] = field(default_factory=dict)
    shards: int | None = None


@dataclass
class ObjectiveConfig:
    distribution: str | None = None
    mean: float | None = None
    std: float | None = None
    shift: float = "${model.native.shift}"  # type: ignore[assignment]
    weighting: str = "none"


@dataclass
class TrainConfig:
    steps: int = 1000
    batch_size: int = 8
    micro_batch: int = 1
    seed: int = 0
    condition_dropout: float | None = None
    condition_noise: float | None = None


@dataclass
class OptimConfig:
    lr: float = 1e-5
    schedule: str = "constant"
    warmup_steps: int | None = None
    weight_decay: float = 0.01
    betas: list[float] = field(default_factory=lambda: [0.9, 0.999])
    eps: float = 1e-8
    max_grad_norm: float = 1.0


@dataclass
class Config:
    model: ModelConfig = field(default_factory=ModelConfig)
    select: SelectConfig = field(default_factory=SelectConfig)
    precision: PrecisionConfig = field(default_factory=PrecisionConfig)
    strategy: StrategyConfig = field(default_factory=StrategyConfig)
    data: DataConfig = field(default_factory=DataConfig)
    objective: ObjectiveConfig = field(default_factory=ObjectiveConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    speed: SpeedConfig = field(default_factory=SpeedConfig)
    hardware: HardwareConfig = field(default_factory=HardwareConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    guards: GuardsConfig = field(default_factory=GuardsConfig)
    ema: EmaConfig = field(default_factory=EmaConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    logger: LoggerConfig = field(default_factory=LoggerConfig)
    run: RunConfig = field(default_factory=RunConfig)
