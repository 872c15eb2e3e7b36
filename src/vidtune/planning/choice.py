"""Settles what the user has left to vidtune: `strategy=auto`, `memory.checkpointing=auto` and `speed.compile=null`.

A choice is a list of overrides. A training job and `vidtune plan` make it in the same way.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable

from vidtune.config.automatic import checkpointing_is_auto
from vidtune.config.schema import Config, MemoryConfig
from vidtune.config.validate import with_overrides
from vidtune.denoiser.compile import has_compiler
from vidtune.errors import UserError
from vidtune.planning.plan import Machine
from vidtune.planning.planner import Planner
from vidtune.planning.search import SearchResult, StrategySearch
from vidtune.planning.spare import (
    COMPILE,
    Overrides,
    compile_if_it_pays,
    less_recomputation,
    training_peak,
    valid_with,
)

# The policy that needs less memory than each of the others.
_LEANER_POLICY = {"none": "matmuls", "matmuls": "attention", "attention": "all"}
_POLICY_KEYS = ("memory.checkpointing=", "memory.checkpoint_blocks=")


def has_open_settings(config: Config) -> bool:
    """Return whether the config leaves anything to choose."""
    return config.strategy.backend == "auto" or checkpointing_is_auto(config) or config.speed.compile is None


def choose_settings(
    config: Config, planner: Callable[[], Planner], room: float, previous: Config | None = None
) -> SearchResult | None:
    """Choose the fastest values for the settings that `config` leaves open.

    Args:
        config: The user's config.
        planner: Returns the job's planner. It is called only if the choice needs a trace.
        room: The bytes on each device up to which memory may be spent on speed.
        previous: The config of the last job, if the run is resumed. Compiling changes the rounding, and so can the
            checkpointing of compiled blocks, so that job's values are kept wherever they can be.

    Returns:
        The choice, or None if `strategy=auto` finds nothing that fits.
    """
    if config.strategy.backend == "auto":
        return _choose_strategy(config, planner(), room, previous)

    overrides: Overrides = ()
    if checkpointing_is_auto(config):
        overrides = _choose_checkpointing(config, planner, room, previous)
    if previous:
        overrides += _keep_compiling(with_overrides(config, overrides), previous)
    elif config.speed.compile is None and config.memory.plan:
        with contextlib.suppress(UserError):  # The job reports that it has no plan.
            overrides += compile_if_it_pays(planner(), with_overrides(config, overrides), room)
    return SearchResult(overrides, with_overrides(config, overrides))


def with_less_memory(config: Config, chosen: Overrides, machine: Machine) -> Overrides | None:
    """Return the choice to fall back to if `chosen` runs out of memory, or None if there is none.

    It changes one setting, which the user's `config` has left open. All are exact but the last, which is to give up
    compiling.
    """
    settled = with_overrides(config, chosen)
    memory, defaults = settled.memory, MemoryConfig()
    candidates = []
    if memory.checkpoint_blocks and not config.memory.checkpoint_blocks:
        candidates.append(_without(chosen, "memory.checkpoint_blocks="))
    if checkpointing_is_auto(config) and memory.checkpointing in _LEANER_POLICY:
        leaner = f"memory.checkpointing={_LEANER_POLICY[memory.checkpointing]}"
        candidates.append((*_without(chosen, *_POLICY_KEYS), leaner))
    if config.strategy.backend == "auto":
        if machine.gpu and not memory.offload_activations:
            candidates.append((*chosen, "memory.offload_activations=true"))
        if memory.chunks == defaults.chunks:
            candidates.append((*chosen, "memory.chunks=8"))
        if machine.world_size > 1 and "strategy=ddp" in chosen:
            candidates.append(("strategy=fsdp", *_without(chosen, "strategy=")))
        if machine.gpu and not memory.stream_frozen:
            candidates.append((*chosen, "memory.stream_frozen=true"))
        if machine.gpu and memory.optimizer == defaults.optimizer:
            candidates.append((*chosen, "memory.optimizer=paged"))
    if COMPILE in chosen:
        candidates.append(_without(chosen, COMPILE))  # A compiled block may hold more temporary tensors at once.
    return next((candidate for candidate in candidates if valid_with(config, candidate)), None)


def without_compiling(chosen: Overrides) -> Overrides | None:
    """Return the choice to fall back to if compiling fails, or None if it is not `chosen` that turns it on."""
    return _without(chosen, COMPILE) if COMPILE in chosen else None


def _choose_checkpointing(
    config: Config, planner: Callable[[], Planner], room: float, previous: Config | None
) -> Overrides:
    memory = config.memory
    default = (f"memory.checkpointing={memory.checkpointing}",)
    if memory.checkpoint_blocks:
        return default
    if previous and (kept := valid_with(config, overrides := _checkpointing_of(previous))):
        if not memory.plan or kept.memory == memory or kept.memory.checkpointing == "all":
            return overrides
        with contextlib.suppress(UserError):
            # The margin is given up for the sake of the same rounding.
            if planner().plan(kept).fits if previous.speed.compile else training_peak(planner(), kept) <= room:
                return overrides
    # Whoever offloads or chunks the activations is short of memory.
    if not memory.plan or memory.offload_activations or memory.chunks > 1:
        return default
    with contextlib.suppress(UserError):  # The job reports that it has no plan.
        return less_recomputation(planner(), config, room)
    return default


def _choose_strategy(config: Config, planner: Planner, room: float, previous: Config | None) -> SearchResult | None:
    if previous is None:
        return StrategySearch(planner, config, keep=True, room=room).fastest()

    overrides = _strategy_of(previous, config)
    if overrides and (kept := valid_with(config, overrides)):
        with contextlib.suppress(UserError):
            if planner.plan(kept).fits:
                overrides += _keep_compiling(kept, previous)
                return SearchResult(overrides, with_overrides(config, overrides))

    undecided = config.speed.compile is None
    fixed = with_overrides(config, ["speed.compile=false"] if undecided else [])
    if found := StrategySearch(planner, fixed, keep=True, room=room).fastest():
        overrides = (*found.overrides, *_keep_compiling(with_overrides(config, found.overrides), previous))
        return SearchResult(overrides, with_overrides(config, overrides))
    return None


def _keep_compiling(config: Config, previous: Config) -> Overrides:
    wanted = config.speed.compile is None and previous.speed.compile
    return (COMPILE,) if wanted and has_compiler() and valid_with(config, [COMPILE]) else ()


def _checkpointing_of(config: Config) -> Overrides:
    policy, blocks = config.memory.checkpointing, config.memory.checkpoint_blocks
    return (f"memory.checkpointing={policy}", *([f"memory.checkpoint_blocks={blocks}"] if blocks else []))


def _strategy_of(previous: Config, config: Config) -> Overrides:
    """Return the overrides that repeat a job's strategy and memory settings, except those that `config` sets itself.

    There are none if the search could not have chosen that strategy.
    """
    strategy, defaults = previous.strategy, MemoryConfig()
    names = {("accelerate", False): "ddp", ("fsdp", False): "fsdp", ("fsdp", True): "fsdp_offload"}
    if (strategy.backend, strategy.offload) not in names:
        return ()
    overrides = [f"strategy={names[strategy.backend, strategy.offload]}"]
    if config.strategy.context_parallel == 1 < strategy.context_parallel:
        overrides.append(f"strategy.context_parallel={strategy.context_parallel}")
    for name in (field.name for field in dataclasses.fields(defaults) if field.name != "plan"):
        value = getattr(previous.memory, name)
        if getattr(config.memory, name) == getattr(defaults, name) != value:
            overrides.append(f"memory.{name}={str(value).lower()}")
    return tuple(overrides)


def _without(overrides: Iterable[str], *prefixes: str) -> Overrides:
    return tuple(override for override in overrides if not override.startswith(prefixes))
