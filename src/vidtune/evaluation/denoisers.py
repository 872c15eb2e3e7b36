"""Loads the denoisers for inference, through the same wrappers and backends as training."""

import copy
import dataclasses
import math

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from vidtune.config.schema import Config
from vidtune.denoiser.added_layers import adds_layers
from vidtune.denoiser.attention import Kernel
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.experts import selections_by_denoiser, trained_adapters
from vidtune.denoiser.lora import adapter_parameters
from vidtune.denoiser.precision import Precision, quantizer
from vidtune.denoiser.selection import Selection
from vidtune.distributed.backends import backend_class, create_backend
from vidtune.distributed.context import DistContext
from vidtune.distributed.context_parallel import ContextParallel
from vidtune.distributed.parallelize import parallelize
from vidtune.evaluation import frozen_experts
from vidtune.evaluation.synced_forward import SyncedForward
from vidtune.memory.block_swap import load_blocks_on_demand
from vidtune.memory.idle_experts import IdleExperts
from vidtune.models.adapter import Adapter
from vidtune.utils import console
from vidtune.utils.host_memory import free_memory


class DenoiserLoader:
    """Loads every denoiser of a pipeline for inference. The constructor refuses what cannot work, and loads nothing.

    Sharded weights stay on the GPUs, those of a second expert too. Without sharding, a second expert runs with block
    swap, as in validation, and so does a denoiser that does not fit the GPU. If the host has no room for such a model
    either, each block is read from disk when it is called. Experts that trained together are loaded alike, and take
    turns on the GPU if it has room for only one.

    Args:
        config: The job's config, with its strategy settled.
        adapter: The model family.
        dist: The job's ranks, in their context-parallel groups.
        precision: The dtypes of the weights and of the computation.
        kernel: The attention kernel.
        videos: The number of videos that all ranks sample together.
        fits: Whether the denoiser fits the GPU.
        experts_fit: Whether all the experts that trained fit it at once.

    Attributes:
        is_collective: Whether a forward pass needs other ranks.
    """

    def __init__(
        self,
        config: Config,
        adapter: Adapter,
        dist: DistContext,
        precision: Precision,
        kernel: Kernel,
        videos: int,
        fits: bool,
        experts_fit: bool = True,
    ) -> None:
        self._config = config
        self._adapter = adapter
        self._dist = dist
        self._precision = precision
        self._kernel = kernel
        self._videos = videos
        self._fits = fits
        self._experts_fit = experts_fit
        self._trained = {own.denoiser: own for own in trained_adapters(adapter)}
        self._context = ContextParallel(adapter, dist) if dist.cp_size > 1 else None
        self._keeps_model = False
        self._in_use: SyncedForward | None = None
        # Each denoiser that was loaded last and the names of its trained tensors, if `use` can overwrite those.
        self._writable: dict[str, tuple[MetaDenoiser, list[str]]] = {}
        self._idle: IdleExperts | None = None
        self._is_sharded = backend_class(config).shards_parameters(config)
        self.is_collective = dist.world_size > 1 and (self._is_sharded or dist.cp_size > 1)
        create_backend(config, dist, precision)  # This refuses a strategy that does not suit the number of ranks.
        if precision.quantized:
            quantizer(precision.quantized)  # This refuses the job if the quantization library is missing.

    def use(self, selection: Selection) -> SyncedForward:
        """Like `load`, but keep the model, so that the next call has only to overwrite its trained tensors.

        That works for the checkpoints of one run at any strength, and for the base model after them. For other weights
        the model is loaded again, so drop the previous result before each call, and call `release` after the last.
        """
        if not (self._in_use and self._overwrite(selection)):
            self.release()
            self._keeps_model = True
            self._in_use = self.load(selection)
        return self._in_use

    def release(self) -> None:
        """Free the model that `use` has kept."""
        self._keeps_model = False
        self._in_use = self._idle = None
        self._writable = {}
        free_memory()

    def load(self, selection: Selection) -> SyncedForward:
        """Load the adapter's denoiser with the weights in `selection`, and any other expert. All ranks must call it."""
        adapter, dist = self._adapter, self._dist
        swapped, take_turns = self._placement()
        from_disk = bool(swapped) and not self._host_has_room(swapped)
        for name in self._trained:
            if name in swapped:
                unquantized = ", and is not quantized" if self._precision.quantized and from_disk else ""
                console.say(f"{name} does not fit the GPU, so it runs a block at a time{unquantized}.")
        if from_disk:
            console.warn(
                f"the host has no room for {' and '.join(swapped)}, so each denoising step reads from disk, which is "
                "slow. Give the job more memory."
            )

        frozen = {name: Selection([]) for name in frozen_experts.frozen_denoisers(adapter)}
        idle = IdleExperts(dist.device) if take_turns else None
        models = {}
        for name, own in (selections_by_denoiser(adapter, selection) | frozen).items():
            if idle:
                idle.make_room()
            models[name] = self._load(name, own, name in swapped, from_disk)
            if idle:
                idle.add(models[name])
        self._idle = idle if self._keeps_model else None
        # Only sharded weights make a rank run forward passes for the sake of other ranks' videos.
        in_step = dist if self._is_sharded else DistContext(dist.device)
        return SyncedForward(models.pop(adapter.denoiser), adapter, in_step, self._precision.compute, models)

    def _placement(self) -> tuple[list[str], bool]:
        """Return the denoisers that need block swap, and whether the trained experts take turns on the GPU."""
        memory, trained = self._config.memory, list(self._trained)
        if self._is_sharded:
            return [], False
        swapped = frozen_experts.frozen_denoisers(self._adapter)
        if memory.stream_frozen:
            return swapped, len(trained) > 1 and memory.offload_idle_expert and not self._has_no_work
        if not self._fits:
            return swapped + trained, False
        if len(trained) == 1 or (self._experts_fit and not memory.offload_idle_expert):
            return swapped, False
        if not self._host_has_room(trained[1:]):
            return swapped + ([] if self._experts_fit else trained[1:]), False
        return swapped, not self._has_no_work

    @property
    def _has_no_work(self) -> bool:
        """Whether this rank has no video and holds no shard, and so never calls a model."""
        return self._dist.dp_rank >= self._videos and not self._is_sharded

    def _overwrite(self, selection: Selection) -> bool:
        """Give the loaded denoisers the values in `selection`, and return False if they cannot hold them."""
        if self._writable.keys() != self._trained.keys() or adds_layers(self._adapter):
            return False
        selections = selections_by_denoiser(self._adapter, selection)
        return all(self._overwrite_denoiser(*self._writable[name], own) for name, own in selections.items())

    @torch.no_grad()
    def _overwrite_denoiser(self, meta: MetaDenoiser, names: list[str], selection: Selection) -> bool:
        loaded = meta.selection
        has_same_layers = (selection.parameters, selection.lora) == (loaded.parameters, loaded.lora)
        # The values that training began with are the base model, but a DoRA's are so only to rounding.
        is_base = not (selection.parameters or selection.lora or (loaded.lora and loaded.lora.dora))
        if not (has_same_layers or is_base):
            return False
        meta.selection = dataclasses.replace(loaded, initial=selection.initial)
        if self._idle:
            self._idle.bring(meta.model)
        for module in meta.model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()  # The outermost unit stays gathered after a forward pass.
        for name in names:
            parameter, value = meta.model.get_parameter(name), meta.value(name)
            if isinstance(parameter, DTensor):
                value = distribute_tensor(value, parameter.device_mesh, parameter.placements, src_data_rank=None)
            parameter.copy_(value)
        return True

    def _host_has_room(self, names: list[str]) -> bool:
        """Return whether every node has room for its ranks' copies of these models. This is a collective call."""
        config, dist = self._config, self._dist
        copies = frozen_experts.ranks_that_sample(config, self._videos, dist.local_world_size)
        packed, unpacked = self._precision.bytes_per_frozen_weight, self._precision.frozen.itemsize
        sizes = (self._adapter.parts.size(name) * (packed if name in self._trained else unpacked) for name in names)
        needed = copies * math.ceil(sum(sizes))
        return all(dist.all_gather(frozen_experts.host_has_room(config, needed, dist.local_world_size)))

    def _load(self, name: str, selection: Selection, swapped: bool, from_disk: bool) -> nn.Module:
        config, dist, precision = self._config, self._dist, self._precision
        if swapped:
            config = dataclasses.replace(config, memory=dataclasses.replace(config.memory, stream_frozen=True))
        if swapped and (from_disk or name not in self._trained):
            # Validation does not quantize an expert that does not train, and a block from disk is used only once.
            precision = dataclasses.replace(precision, quantized=None)
        if not selection.lora:
            # Nothing is updated here, so weights that trained need no more precision than the rest.
            precision = dataclasses.replace(precision, trainable=precision.frozen)
        adapter = copy.copy(self._trained.get(name, self._adapter))
        adapter.denoiser = name
        meta = MetaDenoiser.create(adapter, selection, precision)
        trained = [key for key, parameter in meta.model.named_parameters() if parameter.requires_grad]
        # Block swap and quantization take only frozen weights. Where a run trained a LoRA or some of the layers, those
        # stay out of the quantization, as they did in training.
        if not (precision.quantized and (selection.lora or meta.quantizable())):
            meta.model.requires_grad_(False)
        if config.memory.stream_frozen and not from_disk:
            # A LoRA is small enough to stay on the device, as it did in training, where `use` can overwrite it.
            for parameter in adapter_parameters(meta.model).values():
                parameter.requires_grad_(True)
        parallelize(meta, config, dist.device, self._kernel, self._context, dict.fromkeys(meta.blocks, "none"))

        packed = selection.parameters and (precision.quantized or config.memory.stream_frozen)
        if self._keeps_model and name in self._trained and not packed and not (swapped and from_disk):
            self._writable[name] = (meta, [] if self._has_no_work else trained)
        if self._has_no_work:
            return meta.model
        if swapped and from_disk:
            load_blocks_on_demand(meta.model, meta.blocks, meta.value, dist.device)
        else:
            create_backend(config, dist, precision).load(meta)
        return meta.model.eval()
