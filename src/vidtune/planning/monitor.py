"""`MemoryMonitor`, through which a training job uses the planner."""

import contextlib
import functools
import resource
import sys
from collections.abc import Sequence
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
from vidtune.planning.choice import choose_settings, has_open_settings
from vidtune.planning.margin import describe_tight_fit
from vidtune.planning.measurements import NO_RECOMPUTATION, Untraceable
from vidtune.planning.plan import GIB, Machine, MemoryPlan, this_machine
from vidtune.planning.planner import ENCODING_CAPTIONS, ENCODING_CLIPS, Planner
from vidtune.planning.search import SearchResult
from vidtune.planning.spare import Overrides, room_now
from vidtune.planning.timing import TimeEstimate, estimate_job, self_attention_share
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
    """Chooses a job's open settings, warns if it may not fit, and reports its measured peaks beside the planned ones.

    The planner's traces also give the shape for which to choose an attention kernel, the FLOPs for MFU and the estimate
    of the job's time. Call `settle` and then `start` before any other method.

    Attributes:
        estimate: How long the job is expected to take, if this rank has a plan.
    """

    def __init__(self, config: Config, dist: DistContext, resumed_lora: Lora | None = None) -> None:
        self._config = config
        self._dist = dist
        self._resumed_lora = resumed_lora
        self._plan: MemoryPlan | None = None
        self._reserved_before_training = 0
        self.estimate: TimeEstimate | None = None

    @functools.cached_property
    def machine(self) -> Machine:
        """The machine and the ranks that the job has."""
        return this_machine(self._config, self._dist)

    def settle(self, resumed: Run | None = None, given: Sequence[str] | None = None) -> Overrides:
        """Choose the settings that the config leaves to vidtune, and write them into it. Every rank must call this.

        Args:
            resumed: The run, if the job resumes it.
            given: The overrides to use in place of a new choice.

        Returns:
            The choice, which the first rank has made and printed.
        """
        config, dist = self._config, self._dist
        if not has_open_settings(config):
            return ()
        room = min(dist.all_gather(room_now(self.machine)))
        choice = self._choose(room, resumed, given) if dist.rank == 0 else None
        # Whole sections are sent, because only the first rank has been given what a resumed run keeps.
        choice = dist.from_first_rank(choice)
        if choice is None:
            raise UserError(
                "strategy=auto found nothing that fits. `vidtune plan` with the same overrides gives the largest clips "
                "that do. Name a strategy to try it anyway."
            )
        for section in ("precision", "strategy", "memory", "speed"):
            setattr(config, section, getattr(choice.config, section))
        return choice.overrides

    def start(self, start_step: int = 0) -> None:
        """Limit the GPU's memory to what `hardware.*` describes, then plan on the first rank and print the plan.

        Every rank calls this once, before it loads anything. It downloads no weights.
        """
        self._apply_hardware_limits()
        if self._config.memory.plan and self._dist.rank == 0:
            self._plan = self._try_to_plan()
        if self._plan and start_step < self._config.train.steps:
            self.estimate = estimate_job(self._planner, self._config, start_step)
            console.say(f"Estimated time: {self.estimate}")
            if self.estimate.assumption:
                console.say(self.estimate.assumption)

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
        gpu_spec = self.machine.gpu_spec
        if self._plan is None or gpu_spec is None or self._planner.precision(self._config).compute == torch.float32:
            return None
        trace = self._planner.trace(with_overrides(self._config, [*NO_RECOMPUTATION, "train.micro_batch=1"]))
        tokens = adapter.tokens(adapter.shapes(self._planner.bucket)["mean"][1:])
        peak_flops = 1e12 * gpu_spec.teraflops
        return SampleCost(
            per_token=trace.other_flops / tokens / peak_flops,
            per_pair_of_tokens=trace.attention_flops / tokens**2 / peak_flops,
        )

    def attention_share(self) -> float:
        """Return self-attention's share of a step's FLOPs, or 0 if it cannot be traced. Every rank must call this.

        It is counted and not timed, so that every job of a run gets the same figure.
        """
        share = 0.0
        if self._dist.rank == 0:
            with contextlib.suppress(Untraceable):
                share = self_attention_share(self._planner, self._config)
        return self._dist.from_first_rank(share)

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
        planner = Planner.open(self._config, self.machine, self._resumed_lora)
        planner.keep_traces(self._config)
        return planner

    def _choose(self, room: float, resumed: Run | None, given: Sequence[str] | None) -> SearchResult | None:
        config = self._config
        previous = stored_config(resumed) if resumed else None
        if given is None:
            choice = choose_settings(config, lambda: self._planner, room, previous)
        else:
            choice = SearchResult(tuple(given), with_overrides(config, given))
        if choice is None:
            return None

        if config.strategy.backend == "auto":
            console.say(f"strategy=auto chose: {' '.join(choice.overrides)}")
        elif choice.overrides:
            console.say(f"vidtune chose: {' '.join(choice.overrides)}")
        for note in choice.notes:
            console.say(f"Note: {note}")
        if previous and previous.speed.compile and config.speed.compile is None:
            settled = choice.config
            policies = [(one.memory.checkpointing, one.memory.checkpoint_blocks) for one in (previous, settled)]
            if not settled.speed.compile or policies[0] != policies[1]:
                console.warn("this job cannot compile the blocks as the last one did, so its steps round differently.")
        return choice

    def _apply_hardware_limits(self) -> None:
        """Warn if `hardware.*` describes another machine, and make PyTorch keep to the GPU memory that it describes."""
        hardware, machine, device = self._config.hardware, self.machine, self._dist.device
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
        elif tight := describe_tight_fit(plan):
            console.warn(f"this job is a tight fit: {tight}")
        return plan
