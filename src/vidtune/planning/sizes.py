"""Where each strategy keeps weights, gradients and optimizer state, and what it needs to move them.

The sizes come from the real model. Their division among ranks is modelled, from each library's source.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from vidtune.config.schema import Config
from vidtune.denoiser.build import MetaDenoiser
from vidtune.denoiser.precision import PACKED_BYTES, Precision
from vidtune.distributed.deepspeed import deepspeed_config
from vidtune.distributed.fsdp import shard_count
from vidtune.optim import state_bytes
from vidtune.planning.plan import Machine


class Part(NamedTuple):
    """Bytes of parameters."""

    frozen: int = 0
    trainable: int = 0

    @property
    def whole(self) -> int:
        return self.frozen + self.trainable


@dataclass(frozen=True)
class Sizes:
    all: Part
    # What is in no block, and the largest block.
    root: Part
    block: Part
    optimizer: int
    # The largest parameter and the largest trainable one, in fp32.
    largest: int
    largest_trainable: int
    # A block's quantised weights, unpacked.
    unpacked: int


def measure(meta: MetaDenoiser, counts: Mapping[str, int], optimizer: str) -> Sizes:
    quantised = meta.precision.quantised
    packed = {f"{name}.weight" for name in meta.quantisable()} if quantised else set()
    owners = {name: prefix for prefix, block in meta.blocks.items() for name, _ in block.named_parameters(prefix)}
    parts, state = {prefix: [0, 0, 0] for prefix in ("", *meta.blocks)}, 0
    parameters = dict(meta.model.named_parameters())
    for name, value in parameters.items():
        owner = owners.get(name, "")
        if name in packed:
            parts[owner][0] += int(value.numel() * PACKED_BYTES[str(quantised)])
            parts[owner][2] += value.nbytes
        else:
            parts[owner][value.requires_grad] += value.nbytes
        state += value.requires_grad * counts.get(owner, 1) * state_bytes(optimizer, value.numel(), value.dtype)
    parts[""][0] += sum(buffer.nbytes for buffer in meta.model.buffers())
    total = (sum(counts.get(owner, 1) * part[column] for owner, part in parts.items()) for column in (0, 1))
    frozen, trainable, unpacked = (max(parts[name][column] for name in meta.blocks) for column in range(3))
    largest = [4 * max(v.numel() for v in parameters.values() if v.requires_grad or not only) for only in (False, True)]
    return Sizes(Part(*total), Part(*parts[""][:2]), Part(frozen, trainable), state, largest[0], largest[1], unpacked)


@dataclass
class Layout:
    """One rank's bytes on its device."""

    weights: int
    optimizer: int
    # Gradients that are held throughout, and the share of the others that is held once they have been computed.
    gradients: int = 0
    gradual: float = 0.0
    # Held throughout, needed only in the forward and backward pass, and needed only in the update.
    buffers: int = 0
    passing: int = 0
    update: int = 0
    ema: int = 0
    host: dict[str, int] = field(default_factory=dict)

    @property
    def resting(self) -> int:
        """Between two steps."""
        return self.weights + self.optimizer + self.ema + self.buffers

    def send_to_host(self, *names: str) -> None:
        for name in names:
            self.host[name] = getattr(self, name)
            setattr(self, name, 0)


def lay_out(config: Config, sizes: Sizes, machine: Machine, precision: Precision, accumulates: bool) -> Layout:
    if config.strategy.backend == "fsdp":
        return _fsdp(config, sizes, machine, accumulates)
    if config.strategy.backend == "deepspeed":
        return _zero(config, sizes, machine, precision, accumulates)
    return _replicated(config, sizes, machine, precision, accumulates)


def _ema(config: Config, trainable: int, precision: Precision | None = None) -> int:
    return trainable * (4 // precision.trainable.itemsize if precision else 1) if config.ema.decay else 0


def _replicated(config: Config, sizes: Sizes, machine: Machine, precision: Precision, accumulates: bool) -> Layout:
    memory, trainable = config.memory, sizes.all.trainable
    layout = Layout(sizes.all.whole, sizes.optimizer, ema=_ema(config, trainable, precision), passing=sizes.unpacked)
    if memory.optimizer != "adamw" or precision.trainable.itemsize == 2 or memory.step_in_backward:
        # One tensor at a time, in fp32: weight, gradient, both moments, and the random bits for rounding.
        layout.update = 5 * sizes.largest_trainable
    if memory.step_in_backward:
        layout.passing += layout.update
    elif machine.ranks > 1:
        layout.buffers = trainable  # DDP's buckets, of which the gradients are views.
        layout.update = max(layout.update, trainable)  # After the first step it moves them to new ones.
    elif accumulates:
        layout.gradients = trainable
    else:
        layout.gradual = 1
    if "paged" in memory.optimizer:
        layout.send_to_host("optimizer")
    if memory.stream_frozen:
        layout.host["weights"] = sizes.all.frozen - sizes.root.frozen
        layout.weights += 2 * sizes.block.frozen - layout.host["weights"]
    return layout


def _fsdp(config: Config, sizes: Sizes, machine: Machine, accumulates: bool) -> Layout:
    shards, block = shard_count(config, machine.ranks, machine.local_ranks), sizes.block
    own = sizes.all.trainable // shards
    layout = Layout(sizes.all.whole // shards, sizes.optimizer // shards, ema=_ema(config, own))
    layout.gradients, layout.gradual = (own, 0) if accumulates else (0, 1 / shards)
    # The root stays gathered. Beside the running block are the next one's weights, its own gradients, and the
    # previous one's on their way out.
    layout.passing = sizes.root.whole + sizes.root.trainable + 2 * block.whole + 2 * block.trainable
    if config.strategy.offload:
        layout.gradients, layout.gradual = own, 0
        layout.send_to_host("weights", "gradients", "optimizer", "ema")
    return layout


def _zero(config: Config, sizes: Sizes, machine: Machine, precision: Precision, accumulates: bool) -> Layout:
    strategy, whole, own = config.strategy, sizes.all, sizes.all.trainable // machine.ranks
    zero = deepspeed_config(config, precision, machine.gpu)["zero_optimization"]
    bucket = 4 * int(zero["reduce_bucket_size"]) * (2 if zero["overlap_comm"] and strategy.stage != 3 else 1)
    # Even in fp32 the optimizer updates a copy of its share of the weights, from a flat copy of their gradients.
    layout = Layout(whole.whole, own + sizes.optimizer // machine.ranks, own, update=own, ema=_ema(config, own))
    # Gradients wait beside their bucket until it is full. On a host, the part that is never written takes no memory.
    waiting = min(bucket, whole.trainable)
    layout.passing = waiting + (bucket if machine.gpu else waiting)
    if strategy.stage == 1:
        layout.passing -= waiting  # This stage keeps them all anyway.
        layout.gradients, layout.gradual = (whole.trainable, 0) if accumulates else (0, 1)
    elif strategy.stage == 2:
        layout.gradients += own * accumulates
    else:
        layout.weights //= machine.ranks
        layout.update = min(own, 4 * int(zero.get("sub_group_size", 1e9)))
        # A layer that the backward pass will need again within this many elements is not released.
        reused = min(zero.get("stage3_max_reuse_distance", 1e9) / 2, zero.get("stage3_max_live_parameters", 1e9))
        itemsize = 4 if whole.trainable > whole.frozen else precision.frozen.itemsize
        ahead = int(zero.get("stage3_prefetch_bucket_size", 5e7) * itemsize)
        layout.passing += min(whole.whole, int(reused * itemsize) + ahead + sizes.block.whole)
        # What is fetched ahead arrives in a flat buffer, and is copied out of it. Beside full gradients that is less.
        layout.passing += max(0, min(whole.whole, ahead) - whole.trainable)
    if strategy.offload:
        layout.gradients = own * (1 + accumulates if strategy.stage == 2 else 2)
        layout.send_to_host("gradients", "optimizer", "ema", *["weights"] * (strategy.stage == 3))
        layout.update = 0
    return layout
