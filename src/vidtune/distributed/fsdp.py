"""FSDP2: parameters, gradients and optimizer state sharded within a group of ranks, and replicated across groups."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import Precision
from vidtune.distributed.context import DistContext, require_process_group
from vidtune.distributed.torch_backend import TorchBackend
from vidtune.errors import UserError
from vidtune.utils.modules import assign


def shard_count(config: Config, ranks: int, local_ranks: int) -> int:
    """By default gathers stay inside a node, where links are fast, and only gradients cross between nodes."""
    shards = config.strategy.shards or local_ranks
    if ranks % shards:
        raise UserError(f"strategy.shards={shards} must divide the job's {ranks} processes.")
    return shards


class FSDPBackend(TorchBackend):
    _model: Any

    def __init__(self, config: Config, dist: DistContext, precision: Precision) -> None:
        super().__init__(config, dist, precision)
        self._shards = shard_count(config, dist.world_size, dist.local_world_size)

    @classmethod
    def shards_parameters(cls, config: Config) -> bool:
        return True

    def load(self, meta: MetaDenoiser) -> nn.Module:
        model, device = meta.model, self.dist.device
        require_process_group(device)
        mesh = init_device_mesh(
            device.type, (self.dist.world_size // self._shards, self._shards), mesh_dim_names=("copies", "shards")
        )
        # Denoisers return views, which matters only to code that changes an output in place. None does.
        warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
        # By default inputs are cast to the parameters' dtype, which would round timesteps and rotary tables.
        policy = MixedPrecisionPolicy(cast_forward_inputs=False)
        # Pinning would round each tensor up to a power of two, and the host's memory is what limits these jobs.
        offload = CPUOffloadPolicy(pin_memory=False) if self.config.strategy.offload else OffloadPolicy()
        shards = mesh if mesh.size(0) > 1 else mesh["shards"]
        for module in (*meta.blocks.values(), model):
            fully_shard(module, mesh=shards, mp_policy=policy, offload_policy=offload)
        buffers = dict(model.named_buffers())
        model.to_empty(device="cpu" if self.config.strategy.offload else device)
        for name, buffer in buffers.items():
            assign(model, name, buffer.to(device))
        targets = model.state_dict()
        for name, tensor in meta.values():
            if isinstance(target := targets[name], DTensor):
                # Every rank reads every tensor and keeps its piece, so nothing is sent.
                tensor = distribute_tensor(tensor, target.device_mesh, target.placements, src_data_rank=None)
            target.copy_(tensor)
        return model

    @property
    def engine(self) -> str:
        assert isinstance(self._model, FSDPModule)
        mesh = next(value for value in self._parameters.values() if isinstance(value, DTensor)).device_mesh
        copies = f" × {mesh.size(0)} copies" if mesh.ndim > 1 else ""
        return f"FSDP2, {mesh.size(-1)} shards{copies}" + ", on the host" * self.config.strategy.offload

    @contextlib.contextmanager
    def accumulate(self, sync: bool) -> Iterator[nn.Module]:
        # Within a group, gradients are scattered after every micro-batch: holding them whole would undo the sharding.
        if self._shards < self.dist.world_size:
            self._model.set_requires_all_reduce(sync)
        yield self._model
