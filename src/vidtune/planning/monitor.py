"""What a training job takes from the planner: a warning, a kernel, its rates, and figures to set beside its own."""

import contextlib
import functools
import resource
import sys
from typing import Any, NamedTuple

import torch

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.denoiser.attention import SMALL_SHAPE, KernelChoice, choose_kernel
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.planning.plan import GIB, MemoryPlan, outside_allocator, this_machine
from vidtune.planning.planner import UNCHECKED, Planner, Untraceable
from vidtune.utils import console


class SampleCost(NamedTuple):
    """A sample's arithmetic without recomputation, in seconds at the GPU's peak rate."""

    per_token: float
    per_pair_of_tokens: float


class MemoryMonitor:
    def __init__(self, config: Config, dist: DistContext) -> None:
        self._config = config
        self._dist = dist
        self._device = dist.device
        self._plan: MemoryPlan | None = None
        self._reserved = 0

    def start(self) -> None:
        """Limit the GPU's memory to what `hardware.*` describes, then plan on the first rank and print the plan.

        Every rank calls this once, before it loads anything. It downloads no weights.
        """
        self._machine = this_machine(self._config)
        self._hold_to_the_described_hardware()
        if self._config.memory.plan and self._dist.rank == 0:
            self._plan = self._try_to_plan()

    @functools.cached_property
    def _planner(self) -> Planner:
        return Planner(self._config, self._machine)

    def _hold_to_the_described_hardware(self) -> None:
        hardware, machine = self._config.hardware, self._machine
        if (hardware.gpus or hardware.gpu or hardware.gpu_gib) and not (
            machine.gpu and hardware.gpus in (None, machine.ranks)
        ):
            console.warn(f"hardware.* describes other hardware than this job has: {machine}.")
        if hardware.gpus == 0 and self._device.type == "cuda":
            raise UserError(
                "hardware.gpus=0 only plans for a CPU. To train on one, set CUDA_VISIBLE_DEVICES to nothing."
            )
        if machine.gpu and (hardware.gpu or hardware.gpu_gib):
            total = torch.cuda.get_device_properties(self._device).total_memory
            torch.cuda.set_per_process_memory_fraction(max(0, machine.gpu_bytes - outside_allocator(machine)) / total)

    def _try_to_plan(self) -> MemoryPlan | None:
        try:
            plan = self._planner.plan(self._config)
        except Untraceable as error:
            console.warn(f"{error} It trains without a plan.")
            return None
        except UserError:
            return None  # The job itself is about to say the same, or knows better.
        gpu = f"{plan.peak('gpu') / GIB:.1f} GiB on each GPU, " * plan.machine.gpu
        console.say(f"Plan: {gpu}{plan.peak('host') / GIB:.1f} GiB on the host")
        if not plan.fits:
            console.warn(f"this job may not fit: {plan.shortfall()} Add strategy=auto, or see `vidtune plan`.")
        return plan

    def attention(self, dtype: torch.dtype) -> KernelChoice:
        config, shape = self._config, SMALL_SHAPE
        if self._device.type == "cuda" and config.speed.attention != "sdpa":
            with contextlib.suppress(Untraceable):
                shape = self._planner.trace(config).attention_shape
        return choose_kernel(config.speed.attention, shape, dtype, self._device)

    def sample_cost(self, adapter: Adapter) -> SampleCost | None:
        card, work = self._machine.card, None
        if self._plan and card and self._planner.precision(self._config).compute != torch.float32:
            planner = self._planner
            trace = planner.trace(with_overrides(self._config, [*UNCHECKED, "train.micro_batch=1"]))
            tokens, peak = adapter.tokens(adapter.shapes(planner.bucket)["mean"][1:]), 1e12 * card.teraflops
            work = SampleCost(trace.other_flops / tokens / peak, trace.attention_flops / tokens**2 / peak)
        return work

    def training_begins(self) -> None:
        if self._device.type == "cuda":
            self._reserved = torch.cuda.max_memory_reserved()
            torch.cuda.reset_peak_memory_stats()

    def peaks(self) -> dict[str, Any]:
        """Of the first rank, each beside the plan's figure for the same thing."""
        host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peaks: dict[str, float] = {"host_peak_gib": host}
        if cuda := self._device.type == "cuda":
            peaks["gpu_peak_gib"] = torch.cuda.max_memory_allocated()
            peaks["gpu_reserved_gib"] = max(self._reserved, torch.cuda.max_memory_reserved())
        if plan := self._plan:
            peaks["planned_host_peak_gib"] = plan.first_rank_host_peak()
        if plan and cuda:
            tensors = plan.phases("gpu", allowances=False)
            peaks["planned_gpu_peak_gib"] = max(tensors[phase] for phase in tensors if phase not in _BEFORE_TRAINING)
            peaks["planned_gpu_reserved_gib"] = plan.peak("gpu") - outside_allocator(plan.machine)
        return {name: round(size / GIB, 3) for name, size in peaks.items()}


_BEFORE_TRAINING = ("encoding captions", "encoding clips")
