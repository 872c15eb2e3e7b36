"""Puts a job's traces and models together, phase by phase."""

import contextlib
import dataclasses
import math
import traceback
from collections.abc import Callable
from typing import Any

from vidtune.config.schema import Config, MemoryConfig
from vidtune.data.buckets import Buckets
from vidtune.denoiser.build import MetaDenoiser, find_blocks
from vidtune.denoiser.precision import Precision, choose_precision
from vidtune.denoiser.selection import resolve_selection
from vidtune.distributed.ddp import require_single_process
from vidtune.distributed.parallelize import checkpointing_policies
from vidtune.errors import UserError
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import LazyParts, placement
from vidtune.models.factory import open_adapter
from vidtune.planning.encoders import FrozenParts
from vidtune.planning.plan import COUNTED, GIB, MODELLED, TRACED, Machine, MemoryPlan, Phase, PlanItem
from vidtune.planning.sizes import Layout, Sizes, lay_out, measure
from vidtune.planning.tracing import StepTrace, shortened, spans, trace_inference, trace_step
from vidtune.types import Bucket
from vidtune.utils.modules import CPU, readers_at_once
from vidtune.utils.tensor_files import SHARD_BYTES

_CLIPS_DECODED_AHEAD, _STEPS_PREFETCHED, _CLIPS_COSTED = 10, 3, 1000
# Under these a trace does each piece of arithmetic once.
UNCHECKED = (
    *("memory.checkpointing=none", "memory.checkpoint_blocks=null"),
    *("memory.offload_activations=false", "memory.chunks=1"),
)


class Untraceable(UserError):
    pass


def largest_bucket(config: Config, adapter: Adapter) -> Bucket:
    return max(Buckets(config.data, adapter.geometry()).all, key=math.prod)


class Planner:
    """Plans one experiment under any strategy, precision and savers. It reads no weight and no clip."""

    def __init__(self, config: Config, machine: Machine) -> None:
        self.machine = machine
        # Random weights need only the configs, and the presets carry theirs.
        model = config.model
        self.adapter = open_adapter(
            dataclasses.replace(model, weights="random") if model.weights == "pretrained" else model
        )
        self._empty = self.adapter.parts.empty(self.adapter.denoiser)
        self._selection = resolve_selection(config.select, self.adapter, self._empty)
        self.blocks = find_blocks(self._empty, self.adapter)
        self.bucket = largest_bucket(config, self.adapter)
        self._frozen = FrozenParts(self.adapter, machine.gpu)
        self._shortens = True
        self._known: dict[str, Any] = {}

    def plan(self, config: Config) -> MemoryPlan:
        items = [*self.loading(config), *self.encoding(config), *self.training(config), *self.sampling(config)]
        return MemoryPlan(self.machine, [*items, *self.saving(config), *self._disk(config)])

    def precision(self, config: Config) -> Precision:
        device = "cuda" if self.machine.gpu else "cpu"
        return choose_precision(config.precision, config.model.native.dtype, device, self.machine.bf16)

    def can_place(self, override: str) -> bool:
        """Whether this model's encoders take an override such as memory.vae=tiled."""

        def accepted() -> bool:
            changes: dict[str, Any] = dict([override.removeprefix("memory.").split("=")])
            with contextlib.suppress(UserError):
                return LazyParts(self.adapter, CPU, MemoryConfig(**changes)) is not None
            return False

        return self._once(accepted, override)

    def calls(self, config: Config) -> tuple[int, int]:
        """The micro-batches that a rank runs in a step, and the samples in each."""
        if self.machine.ranks % (team := config.strategy.context_parallel):
            raise UserError(f"strategy.context_parallel={team} must divide the {self.machine.ranks} processes.")
        own = math.ceil(config.train.batch_size / (self.machine.ranks // team))
        return math.ceil(own / config.train.micro_batch), min(own, config.train.micro_batch)

    def trace(self, config: Config) -> StepTrace:
        memory, dtypes, rows = config.memory, self.precision(config), self.calls(config)[1]

        def traced() -> StepTrace:
            meta, counts = self._meta(config)
            return trace_step(
                meta, config, self.bucket, rows, self.machine.gpu, checkpointing_policies(memory, self.blocks), counts
            )

        savers = (memory.checkpointing, memory.checkpoint_blocks, memory.offload_activations, memory.chunks)
        manner = (config.speed.attention == "math", config.strategy.context_parallel, config.strategy.stage == 3)
        return self._once(traced, "trace", dtypes, rows, savers, manner)

    def _inference(self, config: Config) -> int:
        def traced() -> int:
            return trace_inference(self._meta(config)[0], config, self.bucket, self.machine.gpu)

        manner = (config.memory.chunks, config.speed.attention == "math", config.strategy.context_parallel)
        return self._once(traced, "inference", self.precision(config), manner)

    def sizes(self, config: Config) -> Sizes:
        kind = config.memory.optimizer
        return self._once(lambda: measure(*self._meta(config), kind), "sizes", self.precision(config), "8bit" in kind)

    def layout(self, config: Config) -> Layout:
        if config.memory.step_in_backward:
            require_single_process(self.machine.ranks, self.precision(config))
        # Clips of different shapes make several micro-batches of what would fit in one.
        accumulates = math.prod(self.calls(config)) > 1
        return lay_out(config, self.sizes(config), self.machine, self.precision(config), accumulates)

    def _once(self, make: Callable[[], Any], *key: object) -> Any:
        if repr(key) not in self._known:
            try:
                self._known[repr(key)] = make()
            except UserError:
                raise
            except Exception as error:  # An outside model may do what fake tensors cannot, and still train.
                if not (self._shortens and isinstance(error, IndexError | KeyError)):
                    reason = traceback.format_exception_only(error)[0].splitlines()[0]
                    raise Untraceable(f"This model cannot be traced on fake tensors ({reason}).") from error
                self._shortens = False  # This denoiser looks its blocks up by number.
                return self._once(make, *key)
        return self._known[repr(key)]

    def _meta(self, config: Config) -> tuple[MetaDenoiser, dict[str, int]]:
        degree_of = checkpointing_policies(config.memory, self.blocks)
        counts = dict.fromkeys(degree_of, 1)
        if self._shortens:
            counts = spans(self._empty, degree_of, self._selection)
        return shortened(self.adapter, self._empty, self._selection, self.precision(config), counts), counts

    def loading(self, config: Config) -> list[PlanItem]:
        phase, layout, largest = Phase("loading", self.machine), self.layout(config), self.sizes(config).largest
        phase.device("weights", layout.weights, COUNTED)
        phase.host("weights, offloaded", layout.host.get("weights", 0), COUNTED)
        phase.host("tensors being read and cast", 2 * readers_at_once() * largest, MODELLED)
        return phase.closed()

    def encoding(self, config: Config) -> list[PlanItem]:
        adapter = self.adapter
        self._once(lambda: LazyParts(adapter, CPU, config.memory), config.memory.vae, config.memory.text_encoder)
        text, clips = Phase("encoding captions", self.machine), Phase("encoding clips", self.machine)
        self._load(text, config, adapter.text_parts)
        layer = max((self._frozen.weights(name).layer for name in adapter.text_parts), default=0)
        (text.host if config.memory.text_encoder == "host" else text.device)("activations", layer, MODELLED)
        self._load(clips, config, (*adapter.video_parts, *adapter.condition_parts))
        self._run_vae(clips, config, self.bucket, decoding=False)
        # Conditioning makes a masked copy of the clip, and a noised one.
        clips.device("conditioning", 24 * math.prod(self.bucket) * bool(adapter.condition_parts), MODELLED)
        clips.host("decoded clips", 3 * math.prod(self.bucket) * _CLIPS_DECODED_AHEAD, MODELLED)
        return (text.closed() if adapter.text_parts else []) + clips.closed()

    def training(self, config: Config) -> list[PlanItem]:
        phase, layout, trace = self._resident("training", config), self.layout(config), self.trace(config)
        worst = max(trace.moments, key=lambda moment: moment.activations + layout.gradual * moment.gradients)
        passing = worst.activations + layout.gradual * worst.gradients + layout.passing
        every = layout.gradual * self.sizes(config).all.trainable
        if passing >= every + layout.update:
            phase.device("gradients", layout.gradients + layout.gradual * worst.gradients, TRACED)
            phase.device("activations", worst.activations, TRACED)
            phase.device("communication and staging", layout.passing, MODELLED)
        else:
            phase.device("gradients", layout.gradients + every, COUNTED)
            phase.device("the update", layout.update, MODELLED)
        phase.host("gradients, offloaded", layout.host.get("gradients", 0), COUNTED)
        phase.host("batches", 3 * self._sample_bytes() * math.prod(self.calls(config)) * _STEPS_PREFETCHED, MODELLED)
        if not self._encodes_while_training(config):
            return phase.closed()
        encoding = self._resident("encoding between steps", config)
        self._run_vae(encoding, config, self.bucket, decoding=False)
        return phase.closed() + encoding.closed()

    def sampling(self, config: Config) -> list[PlanItem]:
        validation = config.validation
        if not (validation.enabled and validation.sample_count(config.train.steps)):
            return []
        bucket = Bucket(validation.frames or self.bucket.frames, *(validation.size or self.bucket[1:]))
        bucket = bucket._replace(frames=self.adapter.geometry().frames_within(bucket.frames))
        denoising, decoding = self._resident("sampling", config), self._resident("decoding samples", config)
        denoising.device("activations", self._inference(config) * math.prod(bucket) / math.prod(self.bucket), TRACED)
        denoising.device("communication and staging", self.layout(config).passing, MODELLED)
        if len(self.adapter.denoisers()) > 1:
            outside, block = self._fp32_sizes()
            denoising.device(
                "the other expert, a block at a time in fp32", outside + block + self._inference(config), MODELLED
            )
        self._load(decoding, config, ("vae",))
        self._run_vae(decoding, config, bucket, decoding=True)
        return denoising.closed() + decoding.closed()

    def saving(self, config: Config) -> list[PlanItem]:
        phase, sizes = self._resident("saving", config), self.sizes(config)
        phase.device(
            "a gathered tensor", 2 * sizes.largest_trainable * (config.strategy.backend != "accelerate"), MODELLED
        )
        # Tensors that are whole on the host are written from where they are.
        copied = self.machine.gpu or config.strategy.backend == "fsdp" or config.strategy.stage
        if copied and not self._staged_bytes(config):
            phase.host("a shard being written", min(SHARD_BYTES, sizes.optimizer), MODELLED, once=True)
        return phase.closed()

    def _disk(self, config: Config) -> list[PlanItem]:
        parts, sizes, checkpoint = self.adapter.parts, self.sizes(config), config.checkpoint
        denoiser = sum(value.numel() for value in self._empty.parameters())
        others = sum(self._frozen.weights(name).whole for name in parts.names if name != self.adapter.denoiser)
        clips = min(_CLIPS_COSTED, config.train.steps * config.train.batch_size)
        lora_alone = not self._selection.parameters
        terms = {
            "checkpoints": self._checkpoint_bytes(config) * (checkpoint.keep_last + 1 + checkpoint.keep_best),
            "export": (sizes.all.trainable if lora_alone else 4 * denoiser) * config.run.export,
            "base model, twice this if stored in fp32": (2 * denoiser + others)
            * (config.model.weights == "pretrained"),
            f"cache, for {clips:,} clips": clips * self._sample_bytes() * config.data.cache,
        }
        return [PlanItem("disk", "disk", name, size, MODELLED) for name, size in terms.items() if size]

    def _resident(self, name: str, config: Config) -> Phase:
        """A phase that begins with what is held between two steps."""
        phase, layout = Phase(name, self.machine), self.layout(config)
        source = COUNTED if config.strategy.backend == "accelerate" else MODELLED
        for label, key in (("weights", "weights"), ("optimizer", "optimizer"), ("EMA", "ema")):
            phase.device(label, getattr(layout, key), source)
            phase.host(f"{label}, offloaded", layout.host.get(key, 0), source)
        phase.device("gradient buckets", layout.buffers, MODELLED)
        phase.host("a checkpoint, staged", self._staged_bytes(config), COUNTED, once=True)
        phase.host("activations, offloaded", self.trace(config).parked, TRACED)
        if self._encodes_while_training(config):
            adapter = self.adapter
            self._load(phase, config, (*adapter.text_parts, *adapter.video_parts, *adapter.condition_parts))
        return phase

    def _encodes_while_training(self, config: Config) -> bool:
        return not config.data.cache or config.data.source == "webdataset"

    def _load(self, phase: Phase, config: Config, names: tuple[str, ...]) -> None:
        for name in dict.fromkeys(names):
            weights, manner = self._frozen.weights(name), placement(self.adapter, config.memory, name)
            away = {"host": weights.whole, "stream": weights.layered}.get(manner, 0)
            phase.device(name, weights.whole - away + 2 * weights.layer * (manner == "stream"), COUNTED)
            phase.host(f"{name}, offloaded", away, COUNTED)

    def _run_vae(self, phase: Phase, config: Config, bucket: Bucket, decoding: bool) -> None:
        arguments = (bucket, config.memory.vae == "tiled", decoding)
        size = self._once(lambda: self._frozen.activations(*arguments), *arguments)
        (phase.host if config.memory.vae == "host" else phase.device)("VAE activations", size, TRACED)

    def _fp32_sizes(self) -> tuple[int, int]:
        """Of what lies outside the blocks, and of the largest block."""
        whole, *each = (4 * sum(v.numel() for v in part.parameters()) for part in (self._empty, *self.blocks.values()))
        return whole - sum(each), max(each)

    def _sample_bytes(self) -> int:
        return 4 * sum(map(math.prod, self.adapter.shapes(self.bucket).values()))

    def _staged_bytes(self, config: Config) -> int:
        """The copy that is written in the background. Its buffer is kept for the whole run."""
        size = self._checkpoint_bytes(config)
        return size if size <= config.checkpoint.background_gib * GIB else 0

    def _checkpoint_bytes(self, config: Config) -> int:
        sizes = self.sizes(config)
        return sizes.all.trainable * (2 if config.ema.decay else 1) + sizes.optimizer
