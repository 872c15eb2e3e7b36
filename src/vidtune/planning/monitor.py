"""`MemoryMonitor`, through which a training job uses the planner."""

import contextlib
import functools
import resource
import sys
from typing import NamedTuple

import torch

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.denoiser.attention import SMALL_SHAPE, KernelChoice, choose_kernel
from vidtune.denoiser.lora import Lora
from vidtune.denoiser.precision import DTYPE_NAMES
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.planning.plan import GIB, MemoryPlan, this_machine
from vidtune.planning.planner import ENCODING_CAPTIONS, ENCODING_CLIPS, NO_RECOMPUTATION, Planner, Untraceable
from vidtune.runs.folder import Run
from vidtune.runs.recovery import stored_config
from vidtune.utils import console


class SampleCost(NamedTuple):
    """The FLOPs of one sample's forward and backward pass, as seconds at the GPU's peak rate, for computing MFU.

    A sample of `n` tokens costs `n * per_token + n * n * per_pair_of_tokens`. Recomputation is not included.
    """

    per_token: float
    per_pair_of_tokens: float


class MemoryMonitor:
    """Warns before training if a job may not fit, and reports its measured peaks beside the planned ones afterwards.

    The planner's trace also gives the shape for which to choose an attention kernel, and the FLOPs for MFU. Call
    `start` before any other method.
    """

    def __init__(self, config: Config, dist: DistContext, resumed_lora: Lora | None = None) -> None:
        self._config = config
        self._dist = dist
        self._resumed_lora = resumed_lora
        self._plan: MemoryPlan | None = None
        self._reserved_before_training = 0

    def start(self) -> None:
        """Limit the GPU's memory to what `hardware.*` describes, then plan on the first rank and print the plan.

        Every rank calls this once, before it loads anything. It downloads no weights.
        """
        self._machine = this_machine(self._config, self._dist)
        self._apply_hardware_limits()
        if self._config.memory.plan and self._dist.rank == 0:
            self._plan = self._try_to_plan()

    def choose_attention(self, dtype: torch.dtype, resumed: Run | None = None, masked: bool = False) -> KernelChoice:
        """Choose the attention kernel for computing in `dtype`. Every rank must call this, and all get the same one.

        On a GPU the choice is made for the shape of the model's most expensive self-attention, if it can be traced.
        If the job resumes a run in which `speed.attention=auto` has already chosen for `dtype`, that choice is kept.
        `masked` is `Adapter.masked_attention`.
        """
        config, dist = self._config, self._dist
        shape = SMALL_SHAPE
        if dist.device.type == "cuda" and config.speed.attention != "sdpa":
            with contextlib.suppress(Untraceable):
                shape = self._planner.trace(config).attention_shape
        previous = None
        if resumed and dist.rank == 0 and (stored_config(resumed) or config).speed.attention == "auto":
            # Another dtype rounds differently anyway, and may have faster kernels.
            same_dtype = str(resumed.result.get("precision")).endswith(f"compute {DTYPE_NAMES[dtype]}")
            previous = resumed.result.get("attention") if same_dtype else None
        previous = dist.from_first_rank(previous)
        return choose_kernel(config.speed.attention, shape, dtype, dist.device, dist.all_gather, previous, masked)

    def sample_cost(self, adapter: Adapter) -> SampleCost | None:
        """Return the cost of a sample, or None if this rank has no plan or the device's peak rate is not known.

        The peak rate is known only for half precision on the GPU types that `hardware.gpu` accepts.
        """
        gpu_spec = self._machine.gpu_spec
        if self._plan is None or gpu_spec is None or self._planner.precision(self._config).compute == torch.float32:
            return None
        trace = self._planner.trace(with_overrides(self._config, [*NO_RECOMPUTATION, "train.micro_batch=1"]))
        tokens = adapter.tokens(adapter.shapes(self._planner.bucket)["mean"][1:])
        peak_flops = 1e12 * gpu_spec.teraflops
        return SampleCost(
            per_token=trace.other_flops / tokens / peak_flops,
            per_pair_of_tokens=trace.attention_flops / tokens**2 / peak_flops,
        )

    def training_begins(self) -> None:
        """Reset the GPU's peak, so that `gpu_peak_gib` leaves out the encoding that came before training."""
        if self._dist.device.type == "cuda":
            self._reserved_before_training = torch.cuda.max_memory_reserved()
            torch.cuda.reset_peak_memory_stats()

    def peaks(self) -> dict[str, float]:
        """Return this process's peak memory in GiB, under the names that result.json uses.

        `host_peak_gib` and `gpu_reserved_gib` cover the whole job. `gpu_peak_gib` counts the tensors since
        `training_begins`. If this rank has a plan, its figure for each is given too, with the prefix `planned_`.
        """
        cuda = self._dist.device.type == "cuda"
        # The resident set size is in bytes on macOS, and in KiB on Linux.
        rss_unit = 1 if sys.platform == "darwin" else 1024
        peaks: dict[str, float] = {"host_peak_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * rss_unit}
        if cuda:
            peaks["gpu_peak_gib"] = torch.cuda.max_memory_allocated()
            peaks["gpu_reserved_gib"] = max(self._reserved_before_training, torch.cuda.max_memory_reserved())

        plan = self._plan
        if plan:
            peaks["planned_host_peak_gib"] = plan.first_rank_host_peak()
        if plan and cuda:
            tensors = plan.phases("gpu", allowances=False)
            before_training = (ENCODING_CAPTIONS, ENCODING_CLIPS)
            peaks["planned_gpu_peak_gib"] = max(size for phase, size in tensors.items() if phase not in before_training)
            peaks["planned_gpu_reserved_gib"] = plan.peak("gpu") - plan.machine.outside_allocator(self._config)
        return {name: round(size / GIB, 3) for name, size in peaks.items()}

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner.open(self._config, self._machine, self._resumed_lora)

    def _apply_hardware_limits(self) -> None:
        """Warn if `hardware.*` describes another machine, and make PyTorch keep to the GPU memory that it describes."""
        hardware, machine, device = self._config.hardware, self._machine, self._dist.device
        describes_gpus = hardware.gpus or hardware.gpu or hardware.gpu_gib
        has_those_gpus = machine.gpu and hardware.gpus in (None, machine.world_size)
        if describes_gpus and not has_those_gpus:
            console.warn(f"hardware.* describes other hardware than this job has: {machine}.")
        if hardware.gpus == 0 and device.type == "cuda":
            raise UserError(
                "hardware.gpus=0 only plans for a CPU. To train on one, set CUDA_VISIBLE_DEVICES to nothing."
            )
        if machine.gpu and (hardware.gpu or hardware.gpu_gib):
            allowed = max(0, machine.gpu_bytes - machine.outside_allocator(self._config))
            total = torch.cuda.get_device_properties(device).total_memory
            torch.cuda.set_per_process_memory_fraction(allowed / total)

    def _try_to_plan(self) -> MemoryPlan | None:
        """Make and print the plan. Return None if none can be made, which does not stop the job."""
        try:
            plan = self._planner.plan(self._config)
        except Untraceable as error:
            console.warn(f"{error} It trains without a plan.")
            return None
        except UserError:
            return None  # If the error is real, the job itself is about to raise it.

        summary = f"{plan.peak('host') / GIB:.1f} GiB on the host"
        if plan.machine.gpu:
            summary = f"{plan.peak('gpu') / GIB:.1f} GiB on each GPU, {summary}"
        console.say(f"Plan: {summary}")
        if not plan.fits:
            console.warn(f"this job may not fit: {plan.shortfall()} Add strategy=auto, or see `vidtune plan`.")
        return plan
