"""Every config key, its type and its default. docs/config.md describes them."""

from dataclasses import dataclass, field
from typing import Any

_SAMPLES_FROM_DATA = 2


@dataclass
class DataConfig:
    source: str = "demo"
    path: str | None = None
    root: str | None = None
    path_column: str | None = None
    caption_column: str | None = None
    caption_suffix: str | None = None
    encoding: str | None = None
    trigger: str | None = None
    source_fps: float | None = None
    mix: list[Any] | None = None
    size: list[int] = "${model.native.size}"  # type: ignore[assignment]
    frames: int = "${model.native.frames}"  # type: ignore[assignment]
    fps: float | None = "${model.native.fps}"  # type: ignore[assignment]
    # A list of rows, or another trainer's table of them by aspect ratio.
    buckets: Any = None
    variants: int = 4
    holdout: float = 0.05
    holdout_group: str | None = None
    holdout_path: str | None = None
    max_skipped: float = 0.5
    cache: bool = True
    cache_dir: str | None = None
    shuffle_buffer: int = 256
    retries: int = 5
    shards_out: str | None = None
    machine: int = 0
    machines: int = 1
    sheet: str = "outputs/contact-sheet.png"
    inspect_limit: int | None = 10_000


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


@dataclass
class CheckpointConfig:
    every_steps: int = 500
    every_minutes: float = 30.0
    keep_last: int = 2
    keep_best: bool = True
    background_gib: float = 4.0


@dataclass
class GuardsConfig:
    max_skipped_steps: int = 5
    divergence: float | None = 3.0
    update_every_steps: int = 25


@dataclass
class EmaConfig:
    decay: float | None = None


@dataclass
class RunConfig:
    dir: str | None = None
    export: bool = True
    rehearse: bool = True


@dataclass
class ValidationConfig:
    enabled: bool = True
    every_steps: int | None = 100
    clips: int = 32
    levels: int = 5
    sample_every_steps: int | None = 250
    samples: int | None = None
    prompts: list[str] = field(default_factory=list)
    prompts_file: str | None = None
    images: list[str] = field(default_factory=list)
    negative_prompt: str = ""
    inference_steps: int | None = None
    guidance: float | None = None
    seed: int = 0
    size: list[int] | None = None
    frames: int | None = None

    @property
    def asks_for_samples(self) -> bool:
        """As opposed to getting them by default."""
        shaped = self.negative_prompt or self.inference_steps or self.guidance or self.seed or self.size or self.frames
        return bool(self.samples or self.prompts or self.images or shaped)

    def sample_count(self, steps: int | None = None) -> int:
        """`steps` is the length of the run. One that ends within a single interval samples only if asked to."""
        if self.samples is not None:
            return self.samples
        if given := max(len(self.prompts), len(self.images)):
            return given
        brief = steps is not None and steps < (self.sample_every_steps or 0)
        return 0 if brief and not self.asks_for_samples else _SAMPLES_FROM_DATA


@dataclass
class LoggerConfig:
    name: str = "local"
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    run_name: str | None = None
    tags: list[str] = field(default_factory=list)
    mode: str | None = None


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
