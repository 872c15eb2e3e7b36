"""Between the ranks' live pieces and a checkpoint's whole tensors. Every rank must make the same calls."""

from collections.abc import Container, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from vidtune.checkpoint.format import EMA, OPTIMIZER, WEIGHTS, Checkpoint, NamedTensors
from vidtune.distributed.base import Backend, LossScale
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.optim import convert_optimizer_state
from vidtune.training.callbacks import Ema


@dataclass
class TrainingState:
    """The optimizer must have taken a step, so that its state exists."""

    backend: Backend
    ema: Ema | None
    # The parameters that count, if not all.
    only: Container[str] | None = None

    def tensors(self) -> dict[str, NamedTensors]:
        """By stem. Each tensor is gathered when its turn comes, and may change with the next step."""
        gather = self.backend.full_tensor
        named: dict[str, NamedTensors] = {
            WEIGHTS: ((name, gather(name, piece)) for name, piece in self._pieces()),
            # Under ZeRO, parameters share one step count, and safetensors refuses shared memory.
            OPTIMIZER: (
                (f"{name}/{key}", gather(name, piece) if piece.ndim else piece.clone())
                for name, _ in self._pieces()
                for key, piece in self.backend.optimizer_state(name).items()
            ),
        }
        if self.ema:
            named[EMA] = ((name, gather(name, piece)) for name, piece in self.ema.pieces.items() if self._counts(name))
        return named

    def averaged(self) -> AbstractContextManager[None]:
        """Within it the model has the weights that an export would."""
        return self.ema.applied() if self.ema else nullcontext()

    def numbers(self) -> dict[str, Any]:
        scale = self.backend.loss_scale()
        return {"loss_scale": scale and scale._asdict(), "ema_mass": self.ema and self.ema.mass}

    def sizes(self) -> list[int]:
        """The bytes of each of `tensors`."""
        sizes = []
        for name, weight in self._pieces():
            count = self.backend.numel(name)
            pieces = (weight, *self.backend.optimizer_state(name).values())
            sizes += [count * piece.itemsize if piece.shape == weight.shape else piece.nbytes for piece in pieces]
            sizes += [4 * count] * bool(self.ema)
        return sizes

    def restore(self, checkpoint: Checkpoint) -> None:
        """Only the first rank reads the files, so that the others need no shared disk."""
        backend, ema = self.backend, self.ema
        weights, moments, averages = (_Sent(backend.dist, checkpoint, stem) for stem in (WEIGHTS, OPTIMIZER, EMA))
        if odd := weights.keys() ^ {name for name, _ in self._pieces()}:
            raise UserError(f"{checkpoint.folder} trained other weights than this job would, such as {min(odd)}.")
        keys: dict[str, list[str]] = {}
        for name, _, key in (text.rpartition("/") for text in moments):
            keys.setdefault(name, []).append(key)
        restored = 0
        for name, piece in self._pieces(writing=True):
            backend.load_full_tensor(name, piece, weights[name])
            if ema and averages:
                backend.load_full_tensor(name, ema.pieces[name], averages[name])
            stored, live = {key: moments[f"{name}/{key}"] for key in keys.get(name, ())}, backend.optimizer_state(name)
            # A parameter that gets no gradient has no state under some strategies, and zeros under others.
            for key, whole in convert_optimizer_state(name, stored, live).items() if stored and live else ():
                backend.load_full_tensor(name, live[key], whole)
                restored += 1
        if moments and not restored:
            raise UserError("The optimizer cannot be restored: a trial step was not finite. Try precision=bf16.")
        if ema and averages:
            ema.mass = checkpoint.state["ema_mass"]
        if scale := checkpoint.state["loss_scale"]:
            backend.set_loss_scale(LossScale(**scale))

    def _counts(self, name: str) -> bool:
        return self.only is None or name in self.only

    def _pieces(self, writing: bool = False) -> Iterator[tuple[str, torch.Tensor]]:
        return (pair for group in self.backend.local_shards(writing) for pair in group.items() if self._counts(pair[0]))


class _Sent(Mapping[str, torch.Tensor]):
    """A checkpoint's tensors, each read by the first rank and sent to all."""

    def __init__(self, dist: DistContext, checkpoint: Checkpoint, stem: str) -> None:
        self._dist = dist
        self._stored = checkpoint.tensors(stem) if dist.rank == 0 and checkpoint.has(stem) else None
        self._names = dict.fromkeys(dist.all_gather(list(self._stored or ()))[0])

    def __getitem__(self, name: str) -> torch.Tensor:
        return self._dist.broadcast(self._stored[name] if self._stored else None)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)
