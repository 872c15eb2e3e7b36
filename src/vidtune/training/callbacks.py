"""The hooks that the Trainer calls during training, and the built-in callbacks for throughput and profiling."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity

from vidtune.checkpoint.own_state import Stateful
from vidtune.config.schema import Config
from vidtune.denoiser.batch import MicroBatch
from vidtune.distributed.base import Backend, Metrics
from vidtune.evaluation.validator import ValidationResult
from vidtune.models.adapter import Adapter
from vidtune.planning.monitor import MemoryMonitor, SampleCost
from vidtune.runs.folder import Run
from vidtune.utils import console


@dataclass
class StepOutput:
    """What one training step produced on this rank. The GPU may still be computing its tensors.

    Attributes:
        step: The step's number, counted from 1.
        batches: This rank's micro-batches. Each has its `tensors` on the CPU, and its clips' noise `levels`.
        losses: Each micro-batch's share of the step's loss, as a scalar.
        metrics: The step's line of metrics.jsonl, as floats or scalar tensors.
        per_second: Amounts of work, such as tokens. Each is divided by the step's duration and added to `metrics`.
        expert: With `model.options.expert=both`, the name of the expert that the step trained.
    """

    step: int
    batches: list[MicroBatch]
    losses: list[torch.Tensor]
    metrics: Metrics
    per_second: dict[str, float] = field(default_factory=dict)
    expert: str | None = None


@dataclass
class StepMetrics:
    """A `StepOutput` whose numbers have arrived on the CPU, which is usually during the next step."""

    step: int
    batches: list[MicroBatch]
    losses: list[float]
    metrics: dict[str, float]
    expert: str | None = None

    @property
    def skipped(self) -> bool:
        """Whether the backend left the weights as they were, because the gradients were not finite."""
        return not math.isfinite(self.metrics["grad_norm"])


@dataclass(frozen=True)
class TrainingContext:
    """What a callback can reach of the job, as its `context`. vidtune makes it.

    Attributes:
        config: The job's config. Do not change it.
        run: The run. Write files into `run.dir` from rank 0 only, since other ranks may not see that folder.
        adapter: The model family's adapter.
        model: The live denoiser. Under FSDP and ZeRO-3 its parameters are shards, so prefer `weights`. With
            `model.options.expert=both`, it is a `ModuleDict` of `transformer` and `transformer_2`.
        device: This rank's device.
        rank: This process's rank, counted from 0.
        world_size: The number of ranks.
    """

    config: Config
    run: Run
    adapter: Adapter
    model: nn.Module
    device: torch.device
    rank: int
    world_size: int
    _backend: Backend = field(repr=False)

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Iterate over copies of the trainable weights. Every rank must do so at the same step, and to the end.

        Returns:
            Each weight's name in checkpoints, with the whole tensor, however the run is sharded.
        """
        for group in self._backend.local_shards():
            for name, shard in group.items():
                yield name, self._backend.full_tensor(name, shard).clone()


class Callback(Stateful):
    """Code that runs at fixed points of training, on every rank. Override the hooks that you need.

    `callbacks` names it by its class path, and the constructor's parameters are the entry's `options`. No hook runs
    in the trial steps or the rehearsal. Define `state_dict` and `load_state_dict` to keep state across a resume.

    Attributes:
        context: The model, the run and the rank. It is set after the constructor, and before any other method runs.
    """

    context: TrainingContext

    def on_train_start(self, step: int) -> None:
        """Called once in each job, before its first validation or step.

        Args:
            step: The step that the run resumes after, or 0 for a new run.
        """

    def on_step_end(self, output: StepOutput) -> None:
        """Called after each optimizer step, before the EMA is updated and the step is logged.

        Args:
            output: The step. Add to `output.metrics` to log more. Reading a tensor's value makes the CPU wait for the
                GPU, so do that only now and then.
        """

    def on_validation_end(self, result: ValidationResult) -> None:
        """Called after each validation, while the model still has the weights that were validated, such as the EMA.

        Args:
            result: The validation. Add numbers to `result.metrics` to log more.
        """

    def on_save(self, step: int, folder: Path) -> None:
        """Called once a checkpoint is whole on disk. To allow that, training waits for each write to end.

        Args:
            step: The checkpoint's step.
            folder: Its folder. It holds the state that the callback had before this call.
        """

    def on_train_end(self, step: int) -> None:
        """Called once the last step is saved and validated, before the export. A job that stops early never calls it.

        Args:
            step: The last step.
        """


class ThroughputMeter(Callback):
    """Logs `tokens_per_second`, and the model FLOPs utilization (MFU) as `utilisation` if the GPU's peak is known.

    It counts only this rank's tokens, to avoid a collective call, and takes the other ranks' clips to be as long. That
    is nearly true, because the data loader deals out a step's clips in order of size.
    """

    def __init__(self, adapter: Adapter, batch_size: int, monitor: MemoryMonitor) -> None:
        self._adapter = adapter
        self._batch_size = batch_size
        self._monitor = monitor
        self._cost: SampleCost | None = None

    def on_train_start(self, step: int) -> None:
        """Ask the planner how many FLOPs a token takes."""
        self._cost = self._monitor.sample_cost(self._adapter)

    def on_step_end(self, output: StepOutput) -> None:
        """Add the step's tokens and FLOPs to the amounts that are logged per second."""
        lengths = []  # The number of tokens that the blocks see of each of this rank's samples.
        for batch in output.batches:
            tokens = self._adapter.tokens(batch.tensors["noisy"].shape[2:])
            lengths += [tokens if batch.kept_tokens is None else len(batch.kept_tokens)] * len(batch.specs)
        output.per_second["tokens_per_second"] = self._batch_size * sum(lengths) / max(1, len(lengths))
        if cost := self._cost:
            # The seconds that the step's FLOPs would take at the GPU's peak, so that per second this is the MFU.
            output.per_second["utilisation"] = sum(
                n * cost.per_token + n * n * cost.per_pair_of_tokens for n in lengths
            )


class StepProfiler(Callback):
    """Records one step with the torch profiler, and writes its Chrome trace to `path`."""

    def __init__(self, profiled_step: int, path: Path, device: torch.device) -> None:
        self._profiled_step = profiled_step
        self._path = path
        self._device = device
        self._profiler: torch.profiler.profile | None = None

    def on_train_start(self, step: int) -> None:
        """Start recording if the first step is the profiled one."""
        if self._profiled_step <= step:
            console.warn(f"speed.profile_step={self._profiled_step} was taken before this job, so no trace is written.")
        elif self._profiled_step == step + 1:
            self._start()

    def on_step_end(self, output: StepOutput) -> None:
        """Start recording before the profiled step, and write the trace after it."""
        if self._profiled_step == output.step + 1:
            self._start()
        elif self._profiler:
            self._synchronize()
            self._profiler.stop()
            self._profiler.export_chrome_trace(str(self._path))
            self._profiler = None
            console.say(f"Profile of step {output.step}: {self._path}")

    def _start(self) -> None:
        activities = [ProfilerActivity.CPU]
        if self._device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        self._synchronize()
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
        self._profiler.start()

    def _synchronize(self) -> None:
        """Wait for the GPU, so that the trace holds all of this step's kernels and none of its neighbours'."""
        if self._device.type == "cuda":
            torch.cuda.synchronize()
