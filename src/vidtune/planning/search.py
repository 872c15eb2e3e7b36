"""Searches for the fastest strategy and memory optimizations under which a job fits.

This settles `strategy=auto`, and gives the advice that `vidtune plan` prints for a job that does not fit. Speed is
only estimated, and the estimate is used only to rank the candidates.
"""

import dataclasses
import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import torch

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.config.validate_data import prior_share
from vidtune.denoiser.compile import has_compiler
from vidtune.distributed.backends import backend_class
from vidtune.errors import UserError
from vidtune.planning.plan import MemoryPlan
from vidtune.planning.planner import NO_RECOMPUTATION, Planner

# Overrides as they are written on the command line. Of two with the same key, the later one wins.
Overrides = tuple[str, ...]

_OFFLOAD_ACTIVATIONS = "memory.offload_activations=true"
_CHUNKING = "memory.chunks=8"
_BLOCK_SWAP = "memory.stream_frozen=true"
_OFFLOAD_IDLE_EXPERT = "memory.offload_idle_expert=true"
_PAGED_OPTIMIZER = "memory.optimizer=paged"
_STREAM_TEXT_ENCODER = "memory.text_encoder=stream"
_TILE_VAE = "memory.vae=tiled"

# These are ordered from the fastest to the one that needs the least GPU memory.
_TEXT_ENCODER_OPTIONS: tuple[Overrides, ...] = ((), (_STREAM_TEXT_ENCODER,), ("memory.text_encoder=host",))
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

# Round figures for the estimate of speed.
_HOST_BYTES_PER_SECOND = 2e10  # Between a GPU and the host.
_UNPINNED_BYTES_PER_SECOND = 4e9  # From a GPU into newly allocated host memory that is not pinned.
_PEER_BYTES_PER_SECOND = 1e11  # Between GPUs.
_COMPILE_SECONDS = 90  # For each distinct shape of block.
_UNKNOWN_GPU_TERAFLOPS = 300


class SearchResult(NamedTuple):
    """Settings that fit: the overrides to add to the user's command, and the config that they give."""

    overrides: Overrides
    config: Config

    @property
    def notes(self) -> list[str]:
        """A warning for each of the overrides that changes the result of training."""
        notes = []
        for override in self.overrides:
            if override in _LOSSY_EFFECTS:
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
    """

    def __init__(self, planner: Planner, config: Config, keep: bool) -> None:
        self._planner = planner
        self._machine = planner.machine
        self._given = config
        self._may_compile = keep
        # The keys that no candidate may set, and the overrides that are applied before every candidate's own.
        self._fixed_keys = _keys_to_keep(config, keep)
        self._resets = () if keep else _overrides_to_defaults(config)

    def fastest(self) -> SearchResult | None:
        """Return the fastest settings that fit, or None if there are none.

        Context parallelism is tried only if nothing fits without it, and lossy settings only if that fails too.
        """
        context_options: list[Overrides] = [()]
        for cp_size in (2, 4, 8):
            if self._machine.world_size % cp_size == 0:
                context_options.append((f"strategy.context_parallel={cp_size}",))

        for lossy, context in itertools.product(_LOSSY_OPTIONS, context_options):
            for overrides in self._candidates((*lossy, *context)):
                result = self._place_encoders(overrides)
                if result:
                    return self._minimal(self._use_spare_memory(result))
        return None

    # Settings for the training step

    def _candidates(self, base: Overrides) -> Iterator[Overrides]:
        """Yield the extensions of `base` whose training step fits, the fastest first."""
        activation_options = [
            option for option in self._activation_options() if self._config_with(("strategy=ddp", *option))
        ]
        state_options = [(*option, *base) for option in self._state_options() if self._state_fits((*option, *base))]
        if not activation_options:
            return

        traced_with: Overrides = NO_RECOMPUTATION
        if base:
            # `base` needs new traces, which are slow. One trace of the option that needs the least memory shows
            # whether the others are worth making, and also serves for the estimate of speed.
            traced_with = activation_options[-1]
            state_options = [option for option in state_options if self._step_fits((*option, *traced_with))]

        step_seconds = {}
        for state, activations in itertools.product(state_options, activation_options):
            overrides = (*state, *activations)
            config = self._config_with(overrides)
            if config:
                step_seconds[overrides] = self._estimate_step_seconds(config, traced_with)
        for overrides in sorted(step_seconds, key=lambda candidate: step_seconds[candidate]):
            if self._step_fits(overrides):
                yield overrides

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

    def _activation_options(self) -> list[Overrides]:
        """Return the ways to reduce activation memory. The last needs the least."""
        extras: list[Overrides] = [(), (_CHUNKING,)]
        if self._machine.gpu:
            extras += [(_OFFLOAD_ACTIVATIONS,), (_OFFLOAD_ACTIVATIONS, _CHUNKING)]
        if "memory.checkpointing" in self._fixed_keys:
            return extras

        # Chunking and offload are combined only with the two policies that save the most.
        options: list[Overrides] = [("memory.checkpointing=none",), ("memory.checkpointing=matmuls",)]
        for extra in extras:
            options.append(("memory.checkpointing=attention", *extra))
            options.append(("memory.checkpointing=all", *extra))
        return options

    def _state_fits(self, overrides: Overrides) -> bool:
        """Say whether the weights, gradients and optimizer state alone fit on the device. This needs no trace."""
        config = self._config_with(overrides)
        if config is None:
            return False
        try:
            layout = self._planner.layout(config)
        except UserError:
            return False
        return layout.between_steps + layout.device.gradients < self._device_bytes

    def _step_fits(self, overrides: Overrides) -> bool:
        """Say whether the training phase fits."""
        # Encoders that stay beside the model are assumed to be streamed and tiled. `_place_encoders` settles that.
        lean_encoders = [override for override in (_STREAM_TEXT_ENCODER, _TILE_VAE) if self._may_place(override)]
        config = self._config_with((*overrides, *lean_encoders))
        if config is None:
            return False
        try:
            items = self._planner.training(config)
        except UserError:
            return False
        return MemoryPlan(self._machine, [item for item in items if item.phase == "training"]).fits

    # Completing a candidate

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
        """Speed up settings that fit: compile the blocks if that pays, and otherwise checkpoint fewer of them."""
        if self._may_compile and self._compiling_pays(result.config):
            overrides = (*result.overrides, "speed.compile=true")
            compiled = self._config_with(overrides)
            if compiled:
                return SearchResult(overrides, compiled)
        return self._checkpoint_fewer_blocks(result)

    def _checkpoint_fewer_blocks(self, result: SearchResult) -> SearchResult:
        """Turn off gradient checkpointing for as many blocks as the spare memory allows."""
        config = result.config
        if config.memory.checkpointing == "none" or config.memory.chunks > 1 or config.speed.compile:
            return result
        without_checkpointing = self._config_with((*result.overrides, "memory.checkpointing=none"))
        if without_checkpointing is None:
            return result

        # Interpolate between the peaks with every block checkpointed and with none.
        blocks = len(self._planner.blocks)
        lowest = self._training_peak(config)
        highest = self._training_peak(without_checkpointing)
        guess = int(blocks * min(1, (self._device_bytes - lowest) / max(1, highest - lowest)))
        # Blocks need not be alike, so the guess is checked, and lowered if it does not fit.
        for spared in (guess, guess * 3 // 4, guess // 2):
            if spared == 0:
                continue
            overrides = (*result.overrides, f"memory.checkpoint_blocks={blocks - spared}")
            partial = self._config_with(overrides)
            if partial and self._planner.plan(partial).fits:
                return SearchResult(overrides, partial)
        return result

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
        try:
            return with_overrides(self._given, (*self._resets, *overrides))
        except UserError:
            return None

    def _may_place(self, override: str) -> bool:
        return self._planner.can_place(override) and _key_of(override) not in self._fixed_keys

    @property
    def _device_bytes(self) -> float:
        return self._machine.gpu_bytes if self._machine.gpu else self._machine.host_bytes

    def _training_peak(self, config: Config) -> float:
        plan = MemoryPlan(self._machine, self._planner.training(config))
        return plan.peak("gpu" if self._machine.gpu else "host")

    # Estimating speed

    def _estimate_step_seconds(self, config: Config, traced_with: Overrides) -> float:
        """Estimate the time of one step. The FLOPs come from a trace with `traced_with`, which candidates share."""
        planner, memory = self._planner, config.memory
        trace = planner.trace(with_overrides(config, traced_with))
        layout = planner.layout(config)
        flops_per_second, _ = self._device_speed()

        flops = trace.attention_flops + trace.other_flops
        # The share of the forward pass that each policy runs again. The forward pass is a third of all the FLOPs.
        recomputed = {"none": 0, "matmuls": 0.1, "attention": 0.1 + trace.other_flops / flops, "all": 1.1}
        slowdown = 1 + recomputed[memory.checkpointing] / 3
        if memory.chunks > 1:
            slowdown += 0.12
        # A regularization clip takes one more forward pass, for which the other ranks wait.
        replicas = max(1, self._machine.world_size // config.strategy.context_parallel)
        base_passes = 1 - (1 - prior_share(config.data)) ** min(replicas, config.train.batch_size)
        compute = flops / flops_per_second * (slowdown + base_passes / 3)

        between_gpus = 0.0
        if backend_class(config).shards_parameters(config):
            # The weights are gathered for each of the two passes, and then the gradients are scattered.
            between_gpus = (3 + base_passes) * planner.sizes(config).all.total / _PEER_BYTES_PER_SECOND
        from_host = (2 + base_passes) * layout.host.weights / planner.experts / _HOST_BYTES_PER_SECOND
        if memory.offload_activations:
            from_host += 0.3 * compute

        # Those transfers overlap the computation, but still cost a little. The next three do not overlap it.
        overlapped = max(compute, between_gpus, from_host) + 0.1 * (between_gpus + from_host)
        gradient_copies = layout.host.gradients / _UNPINNED_BYTES_PER_SECOND  # Only `fsdp_offload` has these.
        optimizer_copies = 2 * layout.host.optimizer / planner.experts / _HOST_BYTES_PER_SECOND
        # At worst every turn goes to the other expert, which costs a copy in each direction.
        exchange = 2 * layout.idle_experts / _HOST_BYTES_PER_SECOND / config.train.switch_expert_every

        micro_batches, _ = planner.micro_batches(config)
        context_slowdown = config.strategy.context_parallel**0.1
        return micro_batches * (overlapped + gradient_copies) * context_slowdown + optimizer_copies + exchange

    def _compiling_pays(self, config: Config) -> bool:
        """Say whether torch.compile can be expected to save twice the time that compiling takes."""
        planner = self._planner
        _, bytes_per_second = self._device_speed()
        micro_batches, _ = planner.micro_batches(config)
        # Fusion removes about three quarters of the memory traffic outside the matmuls and attention.
        saved_per_step = 0.75 * planner.trace(config).traffic / bytes_per_second * micro_batches
        block_shapes = set()
        for block in planner.blocks.values():
            block_shapes.add(tuple(parameter.shape for parameter in block.parameters()))
        return has_compiler() and saved_per_step * config.train.steps > 2 * _COMPILE_SECONDS * len(block_shapes)

    def _device_speed(self) -> tuple[float, float]:
        """Return rough figures for one rank's FLOPs per second and its memory bandwidth in bytes per second."""
        machine = self._machine
        if not machine.gpu:
            return 5e10 * torch.get_num_threads() / machine.local_world_size, 1e10
        peak_flops = 1e12 * (machine.gpu_spec.teraflops if machine.gpu_spec else _UNKNOWN_GPU_TERAFLOPS)
        # This assumes an MFU of 50%, and one byte of bandwidth for every 300 FLOPs.
        return peak_flops / 2, peak_flops / 300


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
