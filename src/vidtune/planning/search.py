"""Searches for the fastest strategy and memory optimizations under which a job fits.

This settles `strategy=auto`, and gives the advice that `vidtune plan` prints for a job that does not fit. The
candidates are ranked by the estimate in `timing`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from vidtune.config.schema import Config
from vidtune.config.validate_shortcuts import may_route
from vidtune.errors import UserError
from vidtune.planning.plan import COUNTED, TRACED, MemoryPlan, PhaseBuilder
from vidtune.planning.planner import ENCODING_CAPTIONS, Planner
from vidtune.planning.spare import (
    Overrides,
    compile_if_it_pays,
    fewer_blocks,
    room_when_idle,
    training_peak,
    valid_with,
)
from vidtune.planning.timing import step_seconds

_OFFLOAD_ACTIVATIONS = "memory.offload_activations=true"
_CHUNKING = "memory.chunks=8"
_BLOCK_SWAP = "memory.stream_frozen=true"
_OFFLOAD_IDLE_EXPERT = "memory.offload_idle_expert=true"
_PAGED_OPTIMIZER = "memory.optimizer=paged"
_STREAM_TEXT_ENCODER = "memory.text_encoder=stream"
_TEXT_ENCODER_ON_HOST = "memory.text_encoder=host"
_TILE_VAE = "memory.vae=tiled"

# These are chosen only with a margin to spare, since the next policy costs little more time.
_POLICIES_FOR_SPARE_MEMORY = ("memory.checkpointing=none", "memory.checkpointing=matmuls")

# These are ordered from the fastest to the one that needs the least GPU memory.
_TEXT_ENCODER_OPTIONS: tuple[Overrides, ...] = ((), (_STREAM_TEXT_ENCODER,), (_TEXT_ENCODER_ON_HOST,))
_VAE_OPTIONS: tuple[Overrides, ...] = ((), (_TILE_VAE,), ("memory.vae=host",))

# Each is tried only if nothing fits with any of those before it.
_LOSSY_OPTIONS: tuple[Overrides, ...] = (
    (),
    ("precision=fp8",),
    ("memory.optimizer=8bit",),
    ("precision=nf4",),
    ("precision=bf16_pure",),
    ("precision=bf16_pure", "memory.optimizer=8bit"),
)

# What the user is told about each override that changes the result of training.
_LOSSY_EFFECTS = {
    "precision=fp8": "rounds the frozen weights to 8 bits",
    "precision=nf4": "rounds the frozen weights to 4 bits",
    "precision=bf16_pure": "keeps the trainable weights in bf16",
    "memory.optimizer=8bit": "rounds Adam's moments to 8 bits",
    _TILE_VAE: "changes the latents a little near the seams. memory.vae=host is exact, and far slower",
}


class SearchResult(NamedTuple):
    """Settings that fit: the overrides to add to the user's command, and the config that they give."""

    overrides: Overrides
    config: Config

    @property
    def lossy(self) -> Overrides:
        """The overrides that change the result of training."""
        return tuple(override for override in self.overrides if override in _LOSSY_EFFECTS)

    @property
    def notes(self) -> list[str]:
        """A warning for each of the lossy overrides."""
        notes = []
        for override in self.lossy:
            note = f"{override} {_LOSSY_EFFECTS[override]}."
            if override != _TILE_VAE:  # Tiling is chosen ahead of an exact alternative, for its speed.
                note += " Nothing fits without it."
            notes.append(note)
        return notes


class StrategySearch:
    """Finds settings that fit the planner's machine. It never changes the data, the batch size or what trains.

    A precision that the user chose, other than `auto` and `bf16`, is always kept.

    Args:
        planner: A planner for the same experiment.
        config: The user's config.
        keep: True for `strategy=auto`, which keeps every memory optimization that the config sets, and may turn on
            torch.compile. False for advice, which starts again from the defaults of those keys.
        room: The bytes on each device up to which memory may be spent on less recomputation. The default is for a
            machine on which nothing else runs.
    """

    def __init__(self, planner: Planner, config: Config, keep: bool, room: float | None = None) -> None:
        self._planner = planner
        self._machine = planner.machine
        self._given = config
        self._may_compile = keep
        self._room = room_when_idle(self._machine) if room is None else room
        # The keys that no candidate may set, and the overrides that are applied before every candidate's own.
        self._fixed_keys = _keys_to_keep(config, keep)
        self._resets = () if keep else _overrides_to_defaults(config)

    def fastest(self) -> SearchResult | None:
        """Return the fastest settings that fit, or None if there are none.

        Context parallelism is tried only if nothing fits without it, and lossy settings only if that fails too.
        """
        for lossy, context in itertools.product(_LOSSY_OPTIONS, self._context_options()):
            for overrides in self._candidates(lossy, context):
                result = self._place_encoders(overrides)
                if result:
                    return self._minimal(self._use_spare_memory(result))
        return None

    def leanest(self) -> Iterator[list[SearchResult]]:
        """Yield the settings that need the least memory on the device: the exact ones, and then each lossy option's.

        They need not fit, but their weights, gradients and optimizer state do. The first of each list is the leanest,
        and the second needs less host memory.
        """
        activations = self._activation_options[-1]
        for lossy in _LOSSY_OPTIONS:
            needs = {}
            for context, state in itertools.product(self._context_options(), self._state_options()):
                overrides = (*state, *lossy, *context)
                config = self._config_with((*overrides, *activations))
                if config and self._state_fits(overrides) and (traced := self._leanest_traceable(context)):
                    needs[overrides] = self._least_needed(config, traced)
            if not needs:
                continue
            state = min(needs, key=needs.__getitem__)
            leanest = self._with_lean_encoders((*state, *activations))
            results = []
            for left_out in ((), (_OFFLOAD_ACTIVATIONS,)):
                overrides = tuple(override for override in leanest if override not in left_out)
                if config := self._config_with(overrides):
                    results.append(self._minimal(SearchResult(overrides, config)))
            if results:
                yield results

    # Settings for the training step

    def _candidates(self, lossy: Overrides, context: Overrides) -> Iterator[Overrides]:
        """Yield the settings with these two options whose training step fits, the fastest first."""
        states = [(*option, *lossy, *context) for option in self._state_options()]
        states = [state for state in states if self._state_fits(state)]
        # Traces are slow. One with the leanest activations shows which others are worth making, and also serves for the
        # estimate of speed.
        traced = self._leanest_traceable(context) if states else None
        if traced is None:
            return
        states = [state for state in states if self._leanest_fits_device(state, traced)]

        seconds = {}
        for state, activations in itertools.product(states, self._activation_options):
            config = self._config_with((*state, *activations))
            if config and self._least_needed(config, traced) <= self._device_bytes:
                seconds[*state, *activations] = step_seconds(self._planner, config, traced)
        for overrides in sorted(seconds, key=seconds.__getitem__):
            if self._step_fits(overrides):
                yield overrides

    def _leanest_fits_device(self, state: Overrides, traced: Config) -> bool:
        """Say whether a step with `state` and the leanest activations fits on the device.

        The host's limit plays no part, since the leanest setting for a GPU needs the most host memory.
        """
        config = self._config_with((*state, *self._activation_options[-1], *self._lean_encoders()))
        # The bound comes first, because another precision needs a trace of its own.
        if config is None or self._least_needed(config, traced) > self._device_bytes:
            return False
        try:
            return training_peak(self._planner, config) <= self._device_bytes
        except UserError:
            return False

    def _leanest_traceable(self, context: Overrides) -> Config | None:
        """Return the config with the leanest activations and no lossy option, or None if it cannot be traced."""
        config = self._config_with(("strategy=ddp", *context, *self._activation_options[-1]))
        try:
            return config if config and self._planner.trace(config) else None
        except UserError:
            return None

    def _least_needed(self, config: Config, traced: Config) -> float:
        """Return a lower bound on the device memory of a step with `config`, from the leanest config's trace."""
        layout, sizes, trace = self._planner.layout(config), self._planner.sizes(traced), self._planner.trace(traced)
        # A lossy precision saves no activations, except for the casts of the trainable weights that are in use.
        casts = sizes.block.trainable + sizes.root.trainable
        activations = max(segment.activations for segment in trace.segments) - casts
        if not config.memory.offload_activations:
            activations = max(activations, trace.offloaded_bytes)
        phase = PhaseBuilder("training", self._machine, config)
        phase.on_device("state", layout.between_steps + layout.device.gradients + layout.pass_workspace, COUNTED)
        phase.on_device("activations", activations, TRACED)
        return MemoryPlan(self._machine, phase.finish()).peak("gpu" if self._machine.gpu else "host")

    def _context_options(self) -> list[Overrides]:
        if may_route(self._given.speed):
            return [()]  # Token routing is refused with context parallelism.
        sizes = [cp_size for cp_size in (2, 4, 8) if self._machine.world_size % cp_size == 0]
        return [(), *((f"strategy.context_parallel={cp_size}",) for cp_size in sizes)]

    def _state_options(self) -> list[Overrides]:
        """Return the ways to place the weights, gradients and optimizer state."""
        options: list[Overrides] = [("strategy=ddp",)]
        if self._machine.world_size > 1:
            options.append(("strategy=fsdp",))
        if self._machine.gpu:
            options += [
                ("strategy=ddp", _BLOCK_SWAP),
                ("strategy=ddp", _PAGED_OPTIMIZER),
                ("strategy=ddp", _BLOCK_SWAP, _PAGED_OPTIMIZER),
                ("strategy=fsdp_offload",),
            ]
        if self._machine.gpu and self._planner.experts > 1:
            options += [(*option, _OFFLOAD_IDLE_EXPERT) for option in options if "strategy=ddp" in option]
        return options

    @functools.cached_property
    def _activation_options(self) -> list[Overrides]:
        """The ways to reduce activation memory. The last needs the least."""
        extras: list[Overrides] = [(), (_CHUNKING,)]
        if self._machine.gpu:
            extras += [(_OFFLOAD_ACTIVATIONS,), (_OFFLOAD_ACTIVATIONS, _CHUNKING)]
        options = extras
        if "memory.checkpointing" not in self._fixed_keys:
            # Chunking and offload are combined only with the two policies that save the most.
            options = [(policy,) for policy in _POLICIES_FOR_SPARE_MEMORY]
            for extra in extras:
                options += [("memory.checkpointing=attention", *extra), ("memory.checkpointing=all", *extra)]
        return [option for option in options if self._config_with(("strategy=ddp", *option))] or [()]

    def _state_fits(self, overrides: Overrides) -> bool:
        """Say whether the weights, gradients and optimizer state alone fit. This needs no trace."""
        config = self._config_with(overrides)
        if config is None:
            return False
        try:
            layout = self._planner.layout(config)
        except UserError:
            return False
        on_host = layout.host.weights + layout.host.gradients + layout.host.optimizer + layout.idle_experts
        fits_host = on_host * self._machine.local_world_size < self._machine.host_bytes
        return fits_host and layout.between_steps + layout.device.gradients < self._device_bytes

    def _step_fits(self, overrides: Overrides) -> bool:
        """Say whether the training phase fits."""
        # Encoders that stay beside the model are assumed to be streamed and tiled. `_place_encoders` settles that.
        config = self._config_with((*overrides, *self._lean_encoders()))
        if config is None:
            return False
        try:
            items = self._planner.training(config)
        except UserError:
            return False
        if set(overrides) & set(_POLICIES_FOR_SPARE_MEMORY) and training_peak(self._planner, config) > self._room:
            return False
        return MemoryPlan(self._machine, [item for item in items if item.phase == "training"]).fits

    def _lean_encoders(self) -> Overrides:
        return tuple(override for override in (_STREAM_TEXT_ENCODER, _TILE_VAE) if self._may_place(override))

    # Completing a candidate

    def _with_lean_encoders(self, overrides: Overrides) -> Overrides:
        """Add VAE tiling, and the leanest placement of the text encoder for which the host and the GPU have room."""
        usual = (*overrides, *self._lean_encoders())
        tiled = tuple(override for override in usual if override != _STREAM_TEXT_ENCODER)
        for candidate in (usual, tiled, (*tiled, _TEXT_ENCODER_ON_HOST)):
            if config := self._config_with(candidate):
                items = [item for item in self._planner.encoding(config) if item.phase == ENCODING_CAPTIONS]
                if MemoryPlan(self._machine, items).fits:
                    return candidate
        return usual

    def _place_encoders(self, overrides: Overrides) -> SearchResult | None:
        """Add the fastest placement of the text encoder and the VAE under which every phase fits, if there is one."""
        for vae, text_encoder in itertools.product(_VAE_OPTIONS, _TEXT_ENCODER_OPTIONS):
            placements = (*text_encoder, *vae)
            if not all(self._may_place(override) for override in placements):
                continue
            config = self._config_with((*overrides, *placements))
            if config and self._planner.plan(config).fits:
                return SearchResult((*overrides, *placements), config)
        return None

    def _use_spare_memory(self, result: SearchResult) -> SearchResult:
        """Speed up settings that fit: checkpoint fewer blocks, and compile the blocks if that pays."""
        overrides = result.overrides
        if "memory.checkpointing" not in self._fixed_keys:
            overrides += fewer_blocks(self._planner, result.config, self._room)
            result = SearchResult(overrides, self._config_with(overrides) or result.config)
        if self._may_compile:
            overrides += compile_if_it_pays(self._planner, result.config, self._room)
        return SearchResult(overrides, self._config_with(overrides) or result.config)

    def _minimal(self, result: SearchResult) -> SearchResult:
        """Keep one override for each key, and drop those that change nothing. Groups such as `strategy` come first."""
        latest = {_key_of(override): override for override in (*self._resets, *result.overrides)}
        changes = [override for key, override in latest.items() if _differs(key, result.config, self._given)]
        changes.sort(key=lambda override: "." in _key_of(override))
        return SearchResult(tuple(changes), result.config)

    def _config_with(self, overrides: Overrides) -> Config | None:
        """Return the config with these overrides, or None if they are invalid together or set a key that is fixed."""
        if any(_key_of(override) in self._fixed_keys for override in overrides):
            return None
        return valid_with(self._given, (*self._resets, *overrides))

    def _may_place(self, override: str) -> bool:
        return self._planner.can_place(override) and _key_of(override) not in self._fixed_keys

    @property
    def _device_bytes(self) -> float:
        return self._machine.gpu_bytes if self._machine.gpu else self._machine.host_bytes


def _keys_to_keep(config: Config, keep: bool) -> set[str]:
    """Return the keys that the search must leave as the user set them."""
    keys = set(_optimizations_set(config)) if keep else set()
    if config.precision.frozen not in ("auto", "bf16") or config.precision.trainable != "fp32":
        keys.add("precision")
    return keys


def _overrides_to_defaults(config: Config) -> Overrides:
    """Return the overrides that undo the config's optimizations, and its options for one particular strategy."""
    overrides = []
    for key in (*_optimizations_set(config), "strategy.shards", "strategy.nvme_path", "strategy.deepspeed"):
        if attrgetter(key)(config):
            default = attrgetter(key)(Config())
            text = "null" if default is None else str(default).lower()
            overrides.append(f"{key}={text}")
    return tuple(overrides)


def _optimizations_set(config: Config) -> list[str]:
    """Return the keys of the memory optimizations, and `speed.compile`, that are not at their defaults."""
    defaults = Config()
    keys = [f"memory.{field.name}" for field in dataclasses.fields(defaults.memory) if field.name != "plan"]
    return [key for key in (*keys, "speed.compile") if _differs(key, config, defaults)]


def _differs(key: str, first: Config, second: Config) -> bool:
    return attrgetter(key)(first) != attrgetter(key)(second)


def _key_of(override: str) -> str:
    return override.partition("=")[0]
