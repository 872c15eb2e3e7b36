"""The backend for `strategy=fsdp` and `fsdp_offload`, built on PyTorch's FSDP2.

Weights, gradients and optimizer state are DTensors. They are sharded within a group of `strategy.shards` ranks, and
replicated across the groups, which is known as hybrid sharding (HSDP).
"""

import contextlib
import functools
import warnings
from collections.abc import Iterator

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser
from vidtune.distributed.context import require_process_group
from vidtune.distributed.memory_layout import MemoryLayout, PlannedJob, StateBytes
from vidtune.distributed.torch_backend import TorchBackend
from vidtune.errors import UserError
from vidtune.memory.offload import pinned
from vidtune.utils.modules import assign
from vidtune.utils.torch_compat import local_tensor, set_gather_dtype


class FSDPBackend(TorchBackend):
    """Shards each block, and the rest of the model as one more unit. A unit is gathered whole while it runs.

    The weights that autocast would round anyway are gathered in the compute dtype. Gradients are reduced in fp32.
    """

    shards_state = True

    @classmethod
    def shards_parameters(cls, config: Config) -> bool:
        """Return True, since FSDP always shards the weights."""
        return True

    @classmethod
    def process_group_count(cls, config: Config, world_size: int, local_world_size: int) -> int:
        """Return 3 for hybrid sharding. An axis of the mesh that spans all ranks uses the default group."""
        return 1 if _shard_group_size(config, world_size, local_world_size) in (1, world_size) else 3

    def setup(self) -> None:
        """Settle the size of a shard group, and refuse one that does not divide the world size."""
        self._shard_size = _shard_group_size(self.config, self.dist.world_size, self.dist.local_world_size)

    def load(self, meta: MetaDenoiser) -> nn.Module:
        """Shard the model while it is on the meta device, allocate this rank's shards, and then fill them."""
        model, device = meta.model, self.dist.device
        self._shard(meta)

        # `to_empty` discards the buffers' values too, and not all of them are among the stored weights.
        buffers = dict(model.named_buffers())
        model.to_empty(device="cpu" if self.config.strategy.offload else device)
        for name, buffer in buffers.items():
            assign(model, name, buffer.to(device))
        if self.config.strategy.offload:
            _pin_shards(model, device)

        targets = model.state_dict()
        for name, tensor in meta.values():
            target = targets[name]
            if isinstance(target, DTensor):
                tensor = _distribute_like(tensor, target)
            target.copy_(tensor)
        return model

    def _shard(self, meta: MetaDenoiser) -> None:
        """Apply `fully_shard` to each block, and then to the model as a whole."""
        require_process_group(self.dist.device)
        replicas = self.dist.world_size // self._shard_size
        mesh = _device_mesh(distributed.group.WORLD, self.dist.device.type, replicas, self._shard_size)
        if replicas == 1:
            mesh = mesh["shards"]
        # Denoisers return views, which matters only to code that changes an output in place. None does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        # By default inputs are cast to the parameters' dtype, which would round timesteps and rotary tables.
        mixed_precision = MixedPrecisionPolicy(reduce_dtype=torch.float32, cast_forward_inputs=False)
        # FSDP's own pinning would round each weight and gradient up to a power of two, and the host's memory is what
        # limits these jobs. `_pin_shards` pins the weights without that.
        offload = CPUOffloadPolicy(pin_memory=False) if self.config.strategy.offload else OffloadPolicy()
        in_half = meta.autocast_weights()
        for module in (*meta.blocks.values(), meta.model):
            fully_shard(module, mesh=mesh, mp_policy=mixed_precision, offload_policy=offload)

        for block_name, block in meta.blocks.items():
            if names := [name for name in in_half if name.startswith(f"{block_name}.")]:
                set_gather_dtype(block, map(meta.model.get_parameter, names), self.precision.compute)
                block.register_forward_pre_hook(_keep_gradients_in_fp32)

    @property
    def engine(self) -> str:
        """A description of the device mesh that the trainable parameters are on."""
        assert isinstance(self._model, FSDPModule)
        mesh = next(value for value in self._parameters.values() if isinstance(value, DTensor)).device_mesh
        description = f"FSDP2, {mesh.size(-1)} shards"
        if mesh.ndim > 1:
            description += f" × {mesh.size(0)} copies"
        if self.config.strategy.offload:
            description += ", on the host"
        return description

    @contextlib.contextmanager
    def accumulate(self, sync: bool) -> Iterator[nn.Module]:
        """Yield the model, with the all-reduce between shard groups turned off unless `sync` is true.

        Within a group, gradients are reduce-scattered after every micro-batch. Holding them whole until the last one
        would undo the sharding.
        """
        if self._shard_size < self.dist.world_size:
            self._model.set_requires_all_reduce(sync)
        yield self._model

    def _gradient_norm(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        norm = super()._gradient_norm(gradients)
        return norm.full_tensor() if isinstance(norm, DTensor) else norm

    def _reshard(self) -> None:
        for module in self._model.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def _local_shard(self, tensor: torch.Tensor) -> torch.Tensor:
        return local_tensor(tensor).detach()

    def full_tensor(self, name: str, shard: torch.Tensor) -> torch.Tensor:
        """All-gather the tensor within this rank's shard group."""
        parameter = self._parameters[name]
        if not isinstance(parameter, DTensor) or shard.ndim == 0:
            return shard
        sharded = DTensor.from_local(
            shard, parameter.device_mesh, parameter.placements, shape=parameter.shape, stride=parameter.stride()
        )
        return sharded.full_tensor()

    def load_full_tensor(self, name: str, shard: torch.Tensor, full: torch.Tensor) -> None:
        """Copy this rank's rows of `full` into `shard`."""
        parameter = self._parameters[name]
        if not isinstance(parameter, DTensor) or shard.ndim == 0:
            shard.copy_(full)
        else:
            shard.copy_(_distribute_like(full, parameter).to_local())

    @classmethod
    def memory_layout(cls, job: PlannedJob) -> MemoryLayout:
        """Count one shard of the training state for each rank, and the units that are gathered during a pass."""
        sizes, root, block = job.sizes, job.sizes.root, job.sizes.block
        shard_size = _shard_group_size(job.config, job.world_size, job.local_world_size)
        local_trainable = sizes.all.trainable // shard_size
        state = StateBytes(
            weights=sizes.all.total // shard_size,
            optimizer=sizes.optimizer // shard_size,
            ema=job.ema_bytes(local_trainable),
        )
        # The root stays gathered. Beside the running block are the next one's weights, its own gradients, and the
        # previous one's gradients, which are being reduce-scattered.
        gathered_block = block.total - sizes.autocast_block // 2
        gathered = root.total + root.trainable + 2 * gathered_block + 2 * block.trainable

        if job.config.strategy.offload:
            state.gradients = local_trainable
            return MemoryLayout(device=StateBytes(), host=state, pass_workspace=gathered)
        if job.accumulates:
            state.gradients = local_trainable
            return MemoryLayout(device=state, pass_workspace=gathered)
        return MemoryLayout(device=state, gradient_share=1 / shard_size, pass_workspace=gathered)


def _shard_group_size(config: Config, world_size: int, local_world_size: int) -> int:
    """Return the number of ranks that share one copy of the model.

    The default is one node's ranks. Weights are then gathered only over a node's fast links, and nothing but gradients
    crosses between nodes.
    """
    shard_size = config.strategy.shards or local_world_size
    if world_size % shard_size:
        raise UserError(f"strategy.shards={shard_size} must divide the job's {world_size} processes.")
    return shard_size


@functools.lru_cache(maxsize=1)
def _device_mesh(default_group: object, device_type: str, replicas: int, shard_size: int) -> DeviceMesh:
    """Return the mesh of this shape over `default_group`, which serves only as the cache's key.

    A job that rehearses loads its denoiser twice. A second mesh would bring new process groups, and NCCL would keep
    the GPU memory of the old ones.
    """
    return init_device_mesh(device_type, (replicas, shard_size), mesh_dim_names=("copies", "shards"))


def _keep_gradients_in_fp32(block: nn.Module, args: object) -> None:
    """Have autograd sum the gradients of a gathered block's half-precision weights in fp32, as it does for the others.

    FSDP needs one dtype for all of a unit's gradients, and a layer that runs in chunks adds to its own several times.
    """
    for parameter in block.parameters():
        if parameter.requires_grad and parameter.grad_dtype != torch.float32:
            parameter.grad_dtype = torch.float32


def _pin_shards(model: nn.Module, device: torch.device) -> None:
    """Give offloaded, still empty shards pinned memory, so that they reach the GPU while the block before them runs.

    FSDP takes up the new memory before its first forward pass, as it does after `load_state_dict(assign=True)`.
    """
    for parameter in model.parameters():
        shard = local_tensor(parameter)
        # FSDP would copy a shard that needs padding into memory of its own again.
        if shard.nbytes == shard.untyped_storage().nbytes():
            shard.data = pinned(shard.shape, shard.dtype, device)


def _distribute_like(full: torch.Tensor, like: DTensor) -> DTensor:
    """Shard a tensor as `like` is sharded. Every rank has all of `full` and keeps its own part, so nothing is sent."""
    return distribute_tensor(full, like.device_mesh, like.placements, src_data_rank=None)
