"""What a training job takes from the planner: a warning, a kernel, its rates, and figures to set beside its own."""

import contextlib
import functools
import resource
import sys
from typing import Any

import torch

from vidtune import console
from vidtune.backends.world import World
from vidtune.config.amend import amended
from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.planning.ledger import Plan, outside_allocator
from vidtune.planning.machine import GIB, present
from vidtune.planning.planner import UNCHECKED, Planner, Untraceable
from vidtune.speed import attention
from vidtune.speed.meters import Meter, Work


class Forecast:
    def __init__(self, config: Config, world: World) -> None:
        """Downloads no weights."""
        self._config, self._device, self._machine = config, world.device, present(config)
        self._plan: Plan | None = None
        self._reserved = 0
        self._hold_to_the_described_hardware()
        if config.memory.plan and world.rank == 0:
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

    def _try_to_plan(self) -> Plan | None:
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

    def attention(self, dtype: torch.dtype) -> attention.Choice:
        config, shape = self._config, attention.SMALL
        if self._device.type == "cuda" and config.speed.attention != "sdpa":
            with contextlib.suppress(Untraceable):
                shape = self._planner.trace(config).attention_shape
        return attention.choose(config.speed.attention, shape, dtype, self._device)

    def meter(self, adapter: Adapter) -> Meter:
        card, work = self._machine.card, None
        if self._plan and card and self._planner.precision(self._config).compute != torch.float32:
            planner = self._planner
            trace = planner.trace(amended(self._config, [*UNCHECKED, "train.micro_batch=1"]))
            tokens, peak = adapter.tokens(adapter.shapes(planner.bucket)["mean"][1:]), 1e12 * card.teraflops
            work = Work(trace.other_flops / tokens / peak, trace.attention_flops / tokens**2 / peak)
        return Meter(adapter, self._config.train.batch_size, work)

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
