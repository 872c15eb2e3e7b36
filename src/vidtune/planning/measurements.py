"""`Measurements`: the traces, tensor sizes and memory layouts of one experiment, on which its plans are built.

All sizes are in bytes.
"""

import dataclasses
import math
import traceback
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import nn

from vidtune.config.optimizers import OPTIMIZERS, layout_of
from vidtune.config.schema import Config, MemoryConfig
from vidtune.config.validate_data import datasets
from vidtune.data.buckets import Buckets
from vidtune.denoiser.added_layers import adds_layers
from vidtune.denoiser.build import MetaDenoiser, find_blocks
from vidtune.denoiser.experts import Experts, empty_denoiser, expert_selection, resolve_run_selection, trained_adapters
from vidtune.denoiser.lora import Lora
from vidtune.denoiser.loss import build_loss
from vidtune.denoiser.precision import Precision, choose_precision
from vidtune.denoiser.selection import Selection
from vidtune.distributed.backends import backend_class
from vidtune.distributed.experts import ExpertsBackend
from vidtune.distributed.memory_layout import MemoryLayout, ModelSizes, PlannedJob
from vidtune.distributed.parallelize import checkpointing_policies
from vidtune.errors import UserError
from vidtune.evaluation import frozen_experts
from vidtune.models.adapter import Adapter
from vidtune.models.encoders import require_placement
from vidtune.models.factory import open_adapter
from vidtune.optim.probe import check_optimizer
from vidtune.optim.sizes import StateMeter, keeps_two_sets_of_weights
from vidtune.planning.datasets import DataMemory, measure_data
from vidtune.planning.encoders import FrozenComponents
from vidtune.planning.export_sizes import ExportSizes, measure_export
from vidtune.planning.plan import Machine
from vidtune.planning.shortening import block_repeats, branch_repeats, without_repeated_blocks
from vidtune.planning.sizes import measure_sizes
from vidtune.planning.stored_traces import StoredTraces, Traced
from vidtune.planning.tracing import StepTrace, trace_inference, trace_step
from vidtune.types import Bucket

Result = TypeVar("Result")

# With these overrides nothing is recomputed, so a trace counts each of the model's FLOPs once.
NO_RECOMPUTATION = (
    "memory.checkpointing=none",
    "memory.checkpoint_blocks=null",
    "memory.offload_activations=false",
    "memory.chunks=1",
)
# The planner does not list the dataset, so the cache's size and time are for at most this many clips.
CLIPS_IN_CACHE = 1000


class Untraceable(UserError):
    """The model does something that fake tensors cannot, such as reading a value. It may still train."""


class Measurements:
    """Measures one experiment for one machine. It reads no weight and decodes no clip.

    The config given to `open` fixes the model, the weights that train, the loss and the buckets. Each method takes a
    config of its own, which may differ from that one in strategy, precision and memory optimizations.
    Results are cached, so measuring many such variants costs little.

    Any method that traces or measures the model may raise `Untraceable`.

    Attributes:
        machine: The hardware to plan for.
        adapter: The model's adapter. It has random weights in place of pretrained ones.
        experts: The number of denoisers that train in turns. They are alike, so only one is traced and measured.
        denoiser: That denoiser, on the meta device.
        blocks: Its blocks by name.
        selection: Its parameters that train, or its layers that get a LoRA.
        frozen: The sizes of the encoders and the VAE.
        bucket: The clip size that is planned for, which is the largest that the config allows.
    """

    def __init__(
        self, machine: Machine, adapter: Adapter, empty: nn.Module, selection: Selection, bucket: Bucket
    ) -> None:
        self.machine = machine
        self.adapter = adapter
        self.experts = len(trained_adapters(adapter))
        self.denoiser = empty
        self.selection = selection
        self.blocks = find_blocks(empty, adapter)
        self.bucket = bucket
        self.frozen = FrozenComponents(adapter, machine.gpu)
        # Whether repeated blocks are removed before tracing.
        self._shortens = True
        self._cache: dict[str, Any] = {}
        self._stored = StoredTraces()

    @classmethod
    def open(cls, config: Config, machine: Machine, resumed_lora: Lora | None = None) -> Self:
        """Read the model's config files, and build its denoiser on the meta device."""
        model = config.model
        if model.weights == "pretrained":
            # Random weights need only the model's config files, and the presets carry theirs.
            model = dataclasses.replace(model, weights="random")
        adapter = open_adapter(model)
        empty = empty_denoiser(adapter)
        selection = resolve_run_selection(config.select, adapter, empty, resumed_lora)
        if isinstance(empty, Experts):
            # The LoRAs in `select.init` may differ in size, and the larger one then stands for both.
            selection = max((expert_selection(selection, component) for component in empty), key=_total_rank)
            empty = empty[adapter.denoiser]
        measurements = cls(machine, adapter, empty, selection, largest_configured_bucket(config, adapter))
        # Added layers and a loss pick out blocks by number, after which the blocks are no longer alike.
        loss = build_loss(config.loss, adapter)
        measurements._shortens = not (adds_layers(adapter) or (loss is not None and loss.blocks))
        return measurements

    def keep_traces(self, config: Config) -> None:
        """From now on, read traces from `data.cache_dir` and write them there. `config` is the one given to `open`."""
        self._stored = StoredTraces.open(config, self.adapter, self.selection, self.machine.gpu)

    def precision(self, config: Config) -> Precision:
        """Return the dtypes that the job would use on the planned machine."""
        device = "cuda" if self.machine.gpu else "cpu"
        return choose_precision(config.precision, config.model.native.dtype, device, self.machine.bf16)

    def micro_batches(self, config: Config) -> tuple[int, int]:
        """Return the number of micro-batches that a rank runs in a step, and the number of samples in each."""
        local_batch = math.ceil(config.train.batch_size / self.data_parallel_size(config))
        return math.ceil(local_batch / config.train.micro_batch), min(local_batch, config.train.micro_batch)

    def data_parallel_size(self, config: Config) -> int:
        """Return the number of ranks, or of context-parallel groups, that train on different clips."""
        world_size, cp_size = self.machine.world_size, config.strategy.context_parallel
        if world_size % cp_size:
            raise UserError(f"strategy.context_parallel={cp_size} must divide the {world_size} processes.")
        return world_size // cp_size

    def data(self, config: Config) -> DataMemory:
        """Return the host memory that listing and streaming the dataset take."""
        batch_size, ranks = config.train.batch_size, self.data_parallel_size(config)
        key = ("data", config.data, batch_size, ranks)
        return self._cached(key, lambda: measure_data(config.data, batch_size, ranks))

    def export_sizes(self, abridged: bool) -> ExportSizes:
        """Return the memory of the export, or of the rehearsal's shortened one."""
        return self._cached(
            ("export", abridged),
            lambda: measure_export(self.adapter, self.denoiser, self.blocks, self.selection, abridged),
        )

    def layout(self, config: Config) -> MemoryLayout:
        """Return the backend's estimate of one rank's weights, gradients, optimizer state and buffers."""
        self._cached(("optimizer", layout_of(config)), lambda: check_optimizer(config, _optimizer_device(config)))
        # Clips of different shapes cannot share a micro-batch, so any two samples on a rank may mean accumulation.
        accumulates = math.prod(self.micro_batches(config)) > 1
        job = PlannedJob(
            config=config,
            precision=self.precision(config),
            sizes=self.sizes(config),
            world_size=self.machine.world_size,
            local_world_size=self.machine.local_world_size,
            gpu=self.machine.gpu,
            accumulates=accumulates,
            experts=self.experts,
        )
        layout = (ExpertsBackend if self.experts > 1 else backend_class(config)).memory_layout(job)
        if config.optim.name != "adamw" and not (config.strategy.offload or config.memory.step_in_backward):
            # Unlike the fused AdamW, these make temporary tensors: a few for one weight, or one for every weight.
            layout.update_workspace += max(5 * job.sizes.largest_trainable, self.copy_of_weights(config))
        return layout

    def copy_of_weights(self, config: Config) -> int:
        """Return the size of a rank's trainable weights if the job may copy them for its optimizer, and otherwise 0.

        It does so to evaluate a schedule-free optimizer, and around the trial step of one that is not built in.
        """
        if config.optim.name in OPTIMIZERS and not keeps_two_sets_of_weights(config):
            return 0
        shards = config.strategy.shards or self.machine.local_world_size
        trainable = self.experts * self.sizes(config).all.trainable
        return trainable // (shards if backend_class(config).shards_state else 1)

    def sizes(self, config: Config) -> ModelSizes:
        """Return the sizes of one denoiser's weights and optimizer state, before any sharding."""

        def measure() -> ModelSizes:
            meta, repeats = self._new_denoiser(config)
            return measure_sizes(meta, repeats, StateMeter(config, _optimizer_device(config)))

        return self._cached(("sizes", self.precision(config), "8bit" in config.memory.optimizer), measure)

    def trace(self, config: Config) -> StepTrace:
        """Return the activation memory and the FLOPs of one micro-batch's forward and backward pass."""
        memory = config.memory
        precision = self.precision(config)
        _, samples = self.micro_batches(config)

        def run() -> StepTrace:
            meta, repeats = self._new_denoiser(config)
            policies = checkpointing_policies(memory, self.blocks)
            return trace_step(meta, config, self.bucket, samples, self.machine.gpu, policies, repeats)

        key = (
            "trace",
            precision,
            samples,
            memory.checkpointing,
            memory.checkpoint_blocks,
            memory.offload_activations,
            memory.chunks,
            config.speed.attention == "math",
            config.strategy.context_parallel,
            backend_class(config).gathers_each_layer(config),
        )
        return self._traced(key, run)

    def inference_peak(self, config: Config) -> int:
        """Return the peak of the activations in a forward pass on one sample, without gradients."""

        def run() -> int:
            meta, _ = self._new_denoiser(config)
            return trace_inference(meta, config, self.bucket, self.machine.gpu)

        key = (
            "inference",
            self.precision(config),
            config.memory.chunks,
            config.speed.attention == "math",
            config.strategy.context_parallel,
        )
        return self._traced(key, run)

    def vae_activations(self, bucket: Bucket, tiled: bool, decoding: bool) -> int:
        """Return the peak of the VAE's activations while it encodes or decodes one clip."""
        key = ("vae", bucket, tiled, decoding)
        return self._traced(key, lambda: self.frozen.vae_activations(bucket, tiled, decoding))

    def frozen_experts_bytes(self, config: Config) -> int:
        """Return the size of the experts that do not train, as validation keeps them on the host."""
        compute = self.precision(config).compute
        return self._cached(("experts", compute), lambda: frozen_experts.host_bytes(self.adapter, compute))

    def sample_bytes(self) -> int:
        """Return the size of one encoded sample in fp32."""
        return 4 * sum(math.prod(shape) for shape in self.adapter.shapes(self.bucket).values())

    def can_place(self, override: str) -> bool:
        """Say whether this model's encoders support an override such as `memory.vae=tiled`."""

        def is_accepted() -> bool:
            key, _, value = override.removeprefix("memory.").partition("=")
            changes: dict[str, Any] = {key: value}
            try:
                require_placement(self.adapter, MemoryConfig(**changes))
            except UserError:
                return False
            return True

        return self._cached(("can place", override), is_accepted)

    def require_placement(self, memory: MemoryConfig) -> None:
        """Raise the UserError that training would, if the encoders cannot be placed as `memory` asks."""
        self._cached(("placement", memory.vae, memory.text_encoder), lambda: require_placement(self.adapter, memory))

    def _new_denoiser(self, config: Config) -> tuple[MetaDenoiser, dict[str, int]]:
        """Return a fresh copy of the denoiser to trace, and the number of blocks that each of its blocks stands for."""
        policies = checkpointing_policies(config.memory, self.blocks)
        if self._shortens and self.adapter.branch:
            repeats = branch_repeats(self.adapter, self.denoiser, policies, self.selection)
        elif self._shortens:
            repeats = block_repeats(self.denoiser, policies, self.selection)
        else:
            repeats = dict.fromkeys(policies, 1)
        precision = self.precision(config)
        meta = without_repeated_blocks(self.adapter, self.denoiser, self.selection, precision, repeats, config.loss)
        return meta, repeats

    def _traced(self, key: tuple[object, ...], trace: Callable[[], Traced]) -> Traced:
        """Like `_cached`, for a result that is slow enough to keep on disk too."""
        return self._cached(key, lambda: self._stored.get_or_trace(key, trace))

    def _cached(self, key: tuple[object, ...], compute: Callable[[], Result]) -> Result:
        """Return `compute()`, computed only once for each key. An unexpected error in it becomes `Untraceable`."""
        name = repr(key)
        if name not in self._cache:
            try:
                self._cache[name] = compute()
            except UserError:
                raise
            except Exception as error:  # An outside model may do what fake tensors cannot, and still train.
                if self._shortens and isinstance(error, IndexError | KeyError):
                    # The denoiser may look its blocks up by number, so try again with all of them.
                    self._shortens = False
                    return self._cached(key, compute)
                reason = traceback.format_exception_only(error)[0].splitlines()[0]
                raise Untraceable(f"This model cannot be traced on fake tensors ({reason}).") from error
        return self._cache[name]


def largest_configured_bucket(config: Config, adapter: Adapter) -> Bucket:
    """Return the bucket with the most tokens of all that `data.*` allows, whether or not any clip falls into it."""
    tables = [Buckets(data, adapter.geometry()) for data, _ in datasets(config.data)]
    return max((bucket for table in tables for bucket in table.all), key=tables[0].cost)


def _optimizer_device(config: Config) -> torch.device:
    """Return where to try the optimizer. One that is not built in may have kernels only for a GPU."""
    if config.optim.name not in OPTIMIZERS and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _total_rank(selection: Selection) -> int:
    return sum(map(selection.lora.rank_of, selection.lora.targets)) if selection.lora else 0
