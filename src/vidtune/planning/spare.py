"""Spends what a job has to spare on speed: memory on less recomputation, and a long run's time on compiling."""

import contextlib
from collections.abc import Iterable

import psutil
import torch

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.denoiser.compile import compiles_fp8, has_compiler
from vidtune.errors import UserError
from vidtune.planning.margin import TIGHT_MARGIN
from vidtune.planning.plan import CUDA_CONTEXT, Machine, MemoryPlan
from vidtune.planning.planner import Planner
from vidtune.planning.timing import compiling_pays
from vidtune.utils.allocation import available_memory

# Overrides as they are written on the command line. Of two with the same key, the later one wins.
Overrides = tuple[str, ...]

COMPILE = "speed.compile=true"

# The share of the free memory up to which a job may grow for the sake of speed. The host's is lower because other
# programs come and go there.
_GPU_SHARE = 0.9
_HOST_SHARE = 0.8
# The policy `matmuls` keeps more than this share of the activations, so with less room it is not worth a trace.
_LEAST_KEPT_BY_MATMULS = 0.2


def room_when_idle(machine: Machine) -> float:
    """Return the bytes that training may take on a device for the sake of speed, if nothing else runs there."""
    return _GPU_SHARE * machine.gpu_bytes if machine.gpu else _HOST_SHARE * machine.host_bytes


def room_now(machine: Machine) -> float:
    """Like `room_when_idle`, for this process's own device and without the memory that other processes hold now."""
    # A plan includes what the job holds already, so that is added to what is free.
    if machine.gpu:
        free, _ = torch.cuda.mem_get_info()
        return min(room_when_idle(machine), _GPU_SHARE * (free + torch.cuda.memory_reserved() + CUDA_CONTEXT))
    own = machine.local_world_size * psutil.Process().memory_info().rss
    return min(room_when_idle(machine), _HOST_SHARE * (available_memory() + own))


def training_peak(planner: Planner, config: Config) -> float:
    """Return the bytes that a training step needs on each GPU, or on the host if the machine has no GPU."""
    plan = MemoryPlan(planner.machine, planner.training(config))
    return plan.phases("gpu" if planner.machine.gpu else "host")["training"]


def valid_with(config: Config, overrides: Iterable[str]) -> Config | None:
    """Return the config with these overrides, or None if they cannot be combined with it."""
    try:
        return with_overrides(config, overrides)
    except UserError:
        return None


def less_recomputation(planner: Planner, config: Config, room: float) -> Overrides:
    """Return the fastest gradient checkpointing that takes at most `room` bytes, or else the config's own.

    This takes one trace if there is room for no checkpointing at all, and never more than four.
    """
    own = (f"memory.checkpointing={config.memory.checkpointing}",)
    # A policy may fail where the config's own does not, such as in a model that cannot be traced with it.
    with contextlib.suppress(UserError):
        plain = with_overrides(config, ["memory.checkpointing=none"])
        excess = training_peak(planner, plain) - room
        if excess <= 0:
            return ("memory.checkpointing=none",)
        activations = max(segment.activations for segment in planner.trace(plain).segments)
        if excess < (1 - _LEAST_KEPT_BY_MATMULS) * activations:
            matmuls = with_overrides(config, ["memory.checkpointing=matmuls"])
            if training_peak(planner, matmuls) <= room:
                return ("memory.checkpointing=matmuls",)
        return (*own, *fewer_blocks(planner, config, room))
    return own


def fewer_blocks(planner: Planner, config: Config, room: float) -> Overrides:
    """Return the override that turns off gradient checkpointing in as many blocks as `room` bytes allow, if any."""
    memory, blocks = config.memory, len(planner.blocks)
    # `matmuls` recomputes too little for this to repay another trace and, if the blocks are compiled, another graph.
    recomputes_much = memory.checkpointing in ("attention", "all")
    if not recomputes_much or memory.checkpoint_blocks or memory.chunks > 1 or memory.offload_activations:
        return ()
    lowest = training_peak(planner, config)
    if lowest >= room:
        return ()
    # Interpolate between the peaks with every block checkpointed and with none.
    try:
        highest = training_peak(planner, with_overrides(config, ["memory.checkpointing=none"]))
    except UserError:
        return ()
    spared = min(blocks - 1, int(blocks * (room - lowest) / max(1, highest - lowest)))
    if not spared:
        return ()
    # Blocks need not be alike, so the guess is checked.
    overrides = (f"memory.checkpoint_blocks={blocks - spared}",)
    return overrides if training_peak(planner, with_overrides(config, overrides)) <= room else ()


def compile_if_it_pays(planner: Planner, config: Config, room: float) -> Overrides:
    """Return the override that turns on torch.compile, if the user has left that open and it would repay its time.

    The compiler needs host memory, and compiled blocks may need a little more than their trace. So a job whose step
    takes more than `room` bytes, or that nearly fills the host, is not compiled.
    """
    compiled = valid_with(config, [COMPILE]) if config.speed.compile is None else None
    if not (compiled and has_compiler() and compiling_pays(planner, config)):
        return ()
    if planner.machine.gpu and planner.precision(config).quantized == "fp8" and not compiles_fp8():
        return ()
    host_has_room = planner.plan(compiled).peak("host") <= (1 - TIGHT_MARGIN) * planner.machine.host_bytes
    return (COMPILE,) if host_has_room and training_peak(planner, config) <= room else ()
