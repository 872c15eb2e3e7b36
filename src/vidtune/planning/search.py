"""Finds the fastest settings that fit. Speed is only estimated, and only to rank them."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

import torch

from vidtune.config.schema import Config
from vidtune.config.validate import with_overrides
from vidtune.denoiser.compile import has_compiler
from vidtune.errors import UserError
from vidtune.planning.plan import MemoryPlan, PlanItem
from vidtune.planning.planner import UNCHECKED, Planner

Overrides = tuple[str, ...]

_OFFLOAD, _CHUNKS = "memory.offload_activations=true", "memory.chunks=8"
_STREAM, _PAGED = "memory.stream_frozen=true", "memory.optimizer=paged"
_TEXT = ((), ("memory.text_encoder=stream",), ("memory.text_encoder=host",))
_VAE = ((), ("memory.vae=tiled",), ("memory.vae=host",))
# Each is tried only if all before it fail.
_LOSSY: tuple[Overrides, ...] = (
    (),
    ("precision=fp8",),
    ("memory.optimizer=8bit",),
    ("precision=nf4",),
    ("precision=bf16_pure",),
    ("precision=bf16_pure", "memory.optimizer=8bit"),
)
_NOTES = {
    "precision=fp8": "rounds the frozen weights to 8 bits",
    "precision=nf4": "rounds the frozen weights to 4 bits",
    "precision=bf16_pure": "keeps the trainable weights in bf16",
    "memory.optimizer=8bit": "rounds Adam's moments to 8 bits",
    "memory.vae=tiled": "changes the latents a little near the seams. memory.vae=host is exact, and far slower",
}
# Round figures: bytes a second to the host and between GPUs, and the seconds to compile one shape of block.
_PCIE, _PEERS, _COMPILE_SECONDS = 2e10, 1e11, 90


class Found(NamedTuple):
    overrides: Overrides
    config: Config

    @property
    def notes(self) -> list[str]:
        notes = {text: f"{text} {_NOTES[text]}." for text in self.overrides if text in _NOTES}
        return [note + " Nothing fits without it." * ("vae" not in text) for text, note in notes.items()]


class Search:
    """With `keep`, the savers that the config sets are left as they are."""

    def __init__(self, planner: Planner, config: Config, keep: bool) -> None:
        self._planner, self._machine, self._given = planner, planner.machine, config
        stock = Config()
        keys = [f"memory.{field.name}" for field in dataclasses.fields(stock.memory)] + ["speed.compile"]
        changed = [key for key in keys if attrgetter(key)(config) != attrgetter(key)(stock) and key != "memory.plan"]
        self._fixed = {*changed} if keep else set()
        if config.precision.frozen not in ("auto", "bf16") or config.precision.trainable != "fp32":
            self._fixed.add("precision")
        theirs = [f"strategy.{key}" for key in ("shards", "nvme_path", "deepspeed")]
        unwanted = [] if keep else [key for key in (*changed, *theirs) if attrgetter(key)(config)]
        self._reset = tuple(f"{key}={_text(attrgetter(key)(stock))}" for key in unwanted)
        self._compiles = keep

    def fastest(self) -> Found | None:
        teams = [(f"strategy.context_parallel={team}",) for team in (2, 4, 8) if self._machine.ranks % team == 0]
        for lossy, team in itertools.product(_LOSSY, [(), *teams]):
            for overrides in self._candidates((*lossy, *team)):
                if found := self._complete(overrides):
                    return self._tidy(self._spend_the_rest(found))
        return None

    def _candidates(self, base: Overrides) -> Iterator[Overrides]:
        """Those whose training step fits, the fastest first."""
        ways = [way for way in self._activation_ways() if self._config(("strategy=ddp", *way))]
        states = [(*state, *base) for state in self._state_ways() if self._might_fit((*state, *base))]
        if not ways:
            return iter(())
        if base:
            # These need traces of their own, so one of the leanest way says first whether they are worth making.
            states = [state for state in states if self._trains((*state, *ways[-1]))]
        options = [(*state, *way) for state in states for way in ways if self._config((*state, *way))]
        return filter(
            self._trains, sorted(options, key=lambda option: self._seconds(option, ways[-1] if base else UNCHECKED))
        )

    def _state_ways(self) -> list[Overrides]:
        ways: list[Overrides] = [("strategy=ddp",), *[("strategy=fsdp",)] * (self._machine.ranks > 1)]
        away = [("strategy=ddp", *savers) for savers in ((_STREAM,), (_PAGED,), (_STREAM, _PAGED))]
        return ways + [*away, ("strategy=fsdp_offload",)] * self._machine.gpu

    def _activation_ways(self) -> list[Overrides]:
        """The leanest last."""
        degrees: list[Overrides] = [
            (f"memory.checkpointing={degree}",) for degree in ("none", "matmuls", "attention", "all")
        ]
        if "memory.checkpointing" in self._fixed:
            degrees = [()]
        extras = [(), (_CHUNKS,), *[(_OFFLOAD,), (_OFFLOAD, _CHUNKS)] * self._machine.gpu]
        return [*degrees[:-2], *((*degree, *extra) for extra in extras for degree in degrees[-2:])]

    def _config(self, overrides: Overrides) -> Config | None:
        """None if the combination is refused, or changes what must be kept."""
        if self._fixed.isdisjoint(text.partition("=")[0] for text in overrides):
            with contextlib.suppress(UserError):
                return with_overrides(self._given, (*self._reset, *overrides))
        return None

    def _might_fit(self, overrides: Overrides) -> bool:
        with contextlib.suppress(UserError):
            if config := self._config(overrides):
                layout, machine = self._planner.layout(config), self._machine
                return layout.resting + layout.gradients < (machine.gpu_bytes or machine.host_bytes)
        return False

    def _trains(self, overrides: Overrides) -> bool:
        # Where the encoders run beside the model, they are given the benefit of the doubt for now.
        lean = (*overrides, *(way for ways in (_TEXT, _VAE) for way in ways[1] if self._usable(way)))
        with contextlib.suppress(UserError):
            if config := self._config(lean):
                return self._fit([item for item in self._planner.training(config) if item.phase == "training"])
        return False

    def _usable(self, override: str) -> bool:
        return self._planner.can_place(override) and override.partition("=")[0] not in self._fixed

    def _fit(self, items: list[PlanItem]) -> bool:
        return MemoryPlan(self._machine, items).fits

    def _complete(self, overrides: Overrides) -> Found | None:
        """With the quickest places for the encoders under which every phase fits."""
        for vae, text in itertools.product(_VAE, _TEXT):
            config = self._config((*overrides, *text, *vae)) if all(map(self._usable, (*text, *vae))) else None
            if config and self._planner.plan(config).fits:
                return Found((*overrides, *text, *vae), config)
        return None

    def _spend_the_rest(self, found: Found) -> Found:
        config, planner = found.config, self._planner
        compiled = (*found.overrides, "speed.compile=true")
        if self._compiles and self._repays_compiling(config) and (faster := self._config(compiled)):
            return Found(compiled, faster)
        unchecked = self._config((*found.overrides, "memory.checkpointing=none"))
        if not unchecked or config.memory.checkpointing == "none" or config.memory.chunks > 1 or config.speed.compile:
            return found
        where, limit = ("gpu", self._machine.gpu_bytes) if self._machine.gpu else ("host", self._machine.host_bytes)
        least, most = (MemoryPlan(self._machine, planner.training(one)).peak(where) for one in (config, unchecked))
        spared = int(len(planner.blocks) * min(1, (limit - least) / max(1, most - least)))
        # Blocks need not be alike, so the guess is checked.
        for count in dict.fromkeys((spared, spared * 3 // 4, spared // 2)):
            overrides = (*found.overrides, f"memory.checkpoint_blocks={len(planner.blocks) - count}")
            if count and (partial := self._config(overrides)) and planner.plan(partial).fits:
                return Found(overrides, partial)
        return found

    def _tidy(self, found: Found) -> Found:
        """Each key once, and none that changes nothing."""
        latest = {text.partition("=")[0]: text for text in (*self._reset, *found.overrides)}
        changes = [t for key, t in latest.items() if attrgetter(key)(found.config) != attrgetter(key)(self._given)]
        return Found(tuple(sorted(changes, key=lambda text: "." in text.partition("=")[0])), found.config)

    def _rates(self) -> tuple[float, float]:
        """Operations and bytes a second."""
        if not self._machine.gpu:
            return 5e10 * torch.get_num_threads() / self._machine.local_ranks, 1e10
        peak = 1e12 * (self._machine.card.teraflops if self._machine.card else 300)
        return peak / 2, peak / 300

    def _seconds(self, overrides: Overrides, traced: Overrides) -> float:
        """For a step. All candidates are judged from one trace, with the overrides `traced`."""
        config, planner = self._config(overrides), self._planner
        assert config
        trace = planner.trace(with_overrides(config, traced))
        memory, layout = config.memory, planner.layout(config)
        flops = trace.attention_flops + trace.other_flops
        recomputed = {"none": 0, "matmuls": 0.1, "attention": 0.1 + trace.other_flops / flops, "all": 1.1}
        compute = flops / self._rates()[0] * (1 + recomputed[memory.checkpointing] / 3 + 0.12 * (memory.chunks > 1))
        shared = 3 * planner.sizes(config).all.whole / _PEERS * (config.strategy.backend == "fsdp")
        fetched = 2 * layout.host.get("weights", 0) / _PCIE + 0.3 * compute * memory.offload_activations
        # What is overlapped still costs a little. The optimizer's traffic and the gradients' are not overlapped.
        call = max(compute, shared, fetched) + 0.1 * (shared + fetched) + 2 * layout.host.get("gradients", 0) / _PCIE
        return (
            planner.calls(config)[0] * call * config.strategy.context_parallel**0.1
            + 2 * layout.host.get("optimizer", 0) / _PCIE
        )

    def _repays_compiling(self, config: Config) -> bool:
        """Fusion removes some three quarters of the traffic outside the large products."""
        saved = 0.75 * self._planner.trace(config).traffic / self._rates()[1] * self._planner.calls(config)[0]
        shapes = {tuple(value.shape for value in block.parameters()) for block in self._planner.blocks.values()}
        return has_compiler() and saved * config.train.steps > 2 * _COMPILE_SECONDS * len(shapes)


def _text(value: object) -> str:
    return "null" if value is None else str(value).lower()
