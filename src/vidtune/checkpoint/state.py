"""Converts between the ranks' local shards and a checkpoint's whole tensors, which fit any strategy."""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from vidtune.checkpoint.format import EMA, OPTIMIZER, WEIGHTS, Checkpoint, NamedTensors
from vidtune.distributed.base import Backend, LossScale
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.optim import convert_optimizer_state
from vidtune.types import Tensors


class MovingAverage(Protocol):
    """What a checkpoint holds of the EMA. See `training/ema.py`."""

    shards: Tensors
    mass: float


@dataclass
class TrainingState:
    """A view of the live weights, optimizer state, EMA and loss scale. All ranks must make the same calls.

    The optimizer must have taken a step before any method is called, so that its state exists.
    """

    backend: Backend
    ema: MovingAverage | None
    only: Container[str] | None = None  # The names of the parameters to include, or None for all that train.

    def tensors(self) -> dict[str, NamedTensors]:
        """Return lazy iterators over the whole tensors, keyed by the stem of the files that they belong in.

        Each tensor is gathered from the ranks when its turn comes. It may share memory with the live state, and so may
        change with the next step.
        """
        gather = self.backend.full_tensor
        tensors: dict[str, NamedTensors] = {
            WEIGHTS: ((name, gather(name, shard)) for name, shard in self._weight_shards()),
            OPTIMIZER: self._optimizer_tensors(),
        }
        if self.ema:
            averages = self.ema.shards.items()
            tensors[EMA] = ((name, gather(name, shard)) for name, shard in averages if self._includes(name))
        return tensors

    def scalars(self) -> dict[str, Any]:
        """Return the state that is not a tensor, as entries of state.json."""
        scale = self.backend.loss_scale()
        return {"loss_scale": scale._asdict() if scale else None, "ema_mass": self.ema.mass if self.ema else None}

    def sizes(self) -> list[int]:
        """Return the size in bytes of each whole tensor, without gathering any."""
        sizes = []
        for name, weight in self._weight_shards():
            numel = self.backend.numel(name)
            for shard in (weight, *self.backend.optimizer_state(name).values()):
                # State of another shape than the weight, such as a step count, is not sharded.
                sizes.append(numel * shard.itemsize if shard.shape == weight.shape else shard.nbytes)
            if self.ema:
                sizes.append(numel * torch.float32.itemsize)
        return sizes

    def restore(self, checkpoint: Checkpoint) -> None:
        """Copy a checkpoint into the live state. Only the first rank reads files, so no shared disk is needed."""
        backend, ema = self.backend, self.ema
        weights = _BroadcastTensors.open(backend.dist, checkpoint, WEIGHTS)
        optimizer = _BroadcastTensors.open(backend.dist, checkpoint, OPTIMIZER)
        averages = _BroadcastTensors.open(backend.dist, checkpoint, EMA)
        if mismatched := weights.keys() ^ {name for name, _ in self._weight_shards()}:
            raise UserError(
                f"{checkpoint.folder} trained other weights than this job would, such as {min(mismatched)}."
            )
        optimizer_keys = defaultdict(list)
        for stored_name in optimizer:
            name, _, key = stored_name.rpartition("/")
            optimizer_keys[name].append(key)

        restored_any = False
        for name, shard in self._weight_shards(writing=True):
            backend.load_full_tensor(name, shard, weights[name])
            if ema and averages:
                backend.load_full_tensor(name, ema.shards[name], averages[name])
            stored = {key: optimizer[f"{name}/{key}"] for key in optimizer_keys[name]}
            live = backend.optimizer_state(name)
            # A parameter that gets no gradient has no state under some strategies, and zeros under others.
            if stored and live:
                for key, tensor in convert_optimizer_state(name, stored, live).items():
                    backend.load_full_tensor(name, live[key], tensor)
                    restored_any = True
        if optimizer and not restored_any:
            raise UserError("The optimizer cannot be restored: a trial step was not finite. Try precision=bf16.")

        if ema and averages:
            ema.mass = checkpoint.state["ema_mass"]
        if scale := checkpoint.state["loss_scale"]:
            backend.set_loss_scale(LossScale(**scale))

    def _optimizer_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for name, _ in self._weight_shards():
            for key, shard in self.backend.optimizer_state(name).items():
                # Scalars are cloned, because under ZeRO parameters share one step count and safetensors refuses that.
                yield f"{name}/{key}", self.backend.full_tensor(name, shard) if shard.ndim else shard.clone()

    def _weight_shards(self, writing: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        for group in self.backend.local_shards(writing):
            for name, shard in group.items():
                if self._includes(name):
                    yield name, shard

    def _includes(self, name: str) -> bool:
        return self.only is None or name in self.only


class _BroadcastTensors(Mapping[str, torch.Tensor]):
    """Stored tensors, each of which the first rank reads and broadcasts when all ranks look it up."""

    def __init__(self, dist: DistContext, names: list[str], stored: Mapping[str, torch.Tensor] | None) -> None:
        self._dist = dist
        self._names = dict.fromkeys(names)
        self._stored = stored

    @classmethod
    def open(cls, dist: DistContext, checkpoint: Checkpoint, stem: str) -> "_BroadcastTensors":
        stored = checkpoint.tensors(stem) if dist.rank == 0 and checkpoint.has(stem) else None
        return cls(dist, dist.from_first_rank(list(stored or ())), stored)

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._dist.broadcast(self._stored[name] if self._stored else None)

    def __contains__(self, name: object) -> bool:
        return name in self._names  # Mapping's own would look the tensor up, and so broadcast it.

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
