"""An exponential moving average of the trainable weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from vidtune.backends.base import Backend
from vidtune.samples import Tensors
from vidtune.training.loop import Step


class Ema:
    """Each rank averages its own pieces, in fp32 and where they live, so nothing is sent."""

    def __init__(self, backend: Backend, decay: float) -> None:
        self._backend, self._decay = backend, decay
        # The sum of the steps' weights so far. Dividing by it, as Adam does, gives the starting point no weight.
        self.mass = 0.0
        self.pieces = {
            name: piece.to(torch.float32, copy=True) for group in backend.pieces() for name, piece in group.items()
        }

    def step_done(self, step: Step) -> None:
        self.mass = self._decay * self.mass + (1 - self._decay)
        share = (1 - self._decay) / self.mass
        for group in self._backend.pieces():
            alike = {name: piece for name, piece in group.items() if _alike(piece, self.pieces[name])}
            if alike:
                torch._foreach_lerp_([self.pieces[name] for name in alike], list(alike.values()), share)
            for name in group.keys() - alike.keys():
                self.pieces[name].lerp_(group[name].to(self.pieces[name]), share)

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Within it the model has the averaged weights. The two change places, so that no third copy is needed."""
        rounded: Tensors = {}
        for group in self._backend.pieces(writing=True):
            for name, piece in group.items():
                if piece.dtype == torch.float32:
                    _exchange(piece, self.pieces[name])
                else:
                    rounded[name] = piece.to("cpu", copy=True)
                    piece.copy_(self.pieces[name])
        # No `finally`: an error ends the job, and collective calls on the way out could only hang it.
        yield
        for group in self._backend.pieces(writing=True):
            for name, piece in group.items():
                if name in rounded:
                    piece.copy_(rounded[name])
                else:
                    _exchange(piece, self.pieces[name])


def _alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device)


def _exchange(first: torch.Tensor, second: torch.Tensor) -> None:
    kept = first.clone()
    first.copy_(second)
    second.copy_(kept)
