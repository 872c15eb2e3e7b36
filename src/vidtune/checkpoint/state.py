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
from vidtune.optim.adamw import convert_optimizer_state
from vidtune.optim.state import join_state, split_state
from vidtune.types import Tensors

# An optimizer's tensors are stored as `{parameter}/{key}`. Those that belong to no parameter have this in its place.
_SHARED = "(shared)"
# The key of the weights at which a schedule-free optimizer takes its gradients. The weights file has its average.
_TRAINING_WEIGHTS = "(training weights)"


class MovingAverage(Protocol):
    """What a checkpoint holds of the EMA. See `training/ema.py`."""

    shards: Tensors
    mass: Any  # A number, or one for each expert.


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
        tensors: dict[str, NamedTensors] = {WEIGHTS: self._weight_tensors(), OPTIMIZER: self._optimizer_tensors()}
        if self.ema:
            averages = self.ema.shards.items()
            tensors[EMA] = ((name, gather(name, shard)) for name, shard in averages if self._includes(name))
        return tensors

    def scalars(self) -> dict[str, Any]:
        """Return the state that is not a tensor, as entries of state.json."""
        scale = self.backend.loss_scale()
        scalars: dict[str, Any] = {
            "loss_scale": scale._asdict() if scale else None,
            "ema_mass": self.ema.mass if self.ema else None,
        }
        states = {name: self.backend.optimizer_entry(name) for name in self.backend.parameter_names}
        states = {name: state for name, state in states.items() if self._includes(name)}
        states[_SHARED] = self.backend.shared_optimizer_state()
        # AdamW keeps nothing but tensors, and its checkpoints have no such entry.
        if values := {name: rest for name, state in states.items() if (rest := split_state(state)[1])}:
            scalars["optimizer"] = values
        return scalars

    def sizes(self) -> list[int]:
        """Return the size in bytes of each whole tensor, without gathering any."""
        sizes = []
        for name, weight in self._weight_shards():
            numel = self.backend.numel(name)
            for shard in (weight, *self.backend.optimizer_state(name).values()):
                # State of another shape than the weight, such as a step count, is not sharded.
                sizes.append(numel * shard.itemsize if shard.shape == weight.shape else shard.nbytes)
            if self.backend.has_evaluation_weights:
                sizes.append(numel * weight.itemsize)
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
        values = checkpoint.state.get("optimizer", {})

        # An optimizer keeps some tensors on the host, such as step counts. Its trial step has shown which.
        devices = {name: _devices(backend.optimizer_entry(name)) for name in backend.parameter_names}
        shared_devices = _devices(backend.shared_optimizer_state())
        backend.reset_optimizer()

        is_adamw = backend.config.optim.name == "adamw"
        restored_any = False
        for name, shard in self._weight_shards(writing=True):
            stored = {key: optimizer[f"{name}/{key}"] for key in optimizer_keys[name]}
            weight = stored.pop(_TRAINING_WEIGHTS) if _TRAINING_WEIGHTS in stored else weights[name]
            backend.load_full_tensor(name, shard, weight)
            if ema:
                # An average that begins now must not hold the untrained weights until its expert next has a turn.
                backend.load_full_tensor(name, ema.shards[name], (averages or weights)[name])
            if not is_adamw and (stored or name in values):
                self._rebuild_entry(name, stored, values.get(name, {}), devices[name])
            live = backend.optimizer_state(name)
            # A parameter that gets no gradient has no state under some strategies, and zeros under others.
            if stored and live:
                for key, tensor in (convert_optimizer_state(name, stored, live) if is_adamw else stored).items():
                    backend.load_full_tensor(name, live[key], tensor)
                    restored_any = True
        if is_adamw and optimizer and not restored_any:
            raise UserError("The optimizer cannot be restored: a trial step was not finite. Try precision=bf16.")
        shared = {
            key: optimizer[f"{_SHARED}/{key}"].to(shared_devices.get(key, backend.dist.device), copy=True)
            for key in optimizer_keys[_SHARED]
        }
        backend.load_shared_optimizer_state(join_state(shared, values.get(_SHARED, {})))

        if ema and averages:
            ema.mass = checkpoint.state["ema_mass"]
        if scale := checkpoint.state["loss_scale"]:
            backend.set_loss_scale(LossScale(**scale))

    def _rebuild_entry(
        self, name: str, stored: Tensors, values: Mapping[str, Any], devices: Mapping[str, torch.device]
    ) -> None:
        """Give a parameter the state that is not a tensor, and room for each of its `stored` tensors."""
        present, _ = split_state(self.backend.optimizer_entry(name))
        tensors = {}
        for key, tensor in stored.items():
            if not tensor.ndim:
                tensors[key] = torch.zeros_like(tensor, device=devices.get(key, self.backend.dist.device))
            elif key in present and self.backend.shards_state:
                tensors[key] = present[key]  # Under ZeRO, it already holds the state of earlier parameters.
            else:
                tensors[key] = self.backend.new_state_tensor(name, tensor)
        self.backend.set_optimizer_entry(name, join_state(tensors, values))

    def _weight_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        with self.backend.evaluation_weights():
            for name, shard in self._weight_shards():
                yield name, self.backend.full_tensor(name, shard)

    def _optimizer_tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        for key, tensor in split_state(self.backend.shared_optimizer_state())[0].items():
            yield f"{_SHARED}/{key}", tensor.detach()
        for name, weight in self._weight_shards():
            if self.backend.has_evaluation_weights:
                yield f"{name}/{_TRAINING_WEIGHTS}", self.backend.full_tensor(name, weight)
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


def _devices(state: Mapping[str, Any]) -> dict[str, torch.device]:
    return {key: tensor.device for key, tensor in split_state(state)[0].items()}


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
