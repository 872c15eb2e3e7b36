"""Writes checkpoints, in the background where they fit in host memory."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from vidtune.checkpoint.format import BaseModel, NamedTensors, write_checkpoint
from vidtune.checkpoint.state import TrainingState
from vidtune.denoiser.lora import Lora
from vidtune.errors import UserError

_ALIGNMENT = 16


class Checkpointer:
    """Every rank lends its pieces, and the first one writes."""

    def __init__(self, state: TrainingState, lora: Lora | None, base: BaseModel, background_gib: float) -> None:
        self._state, self._lora, self._base, self._dist = state, lora, base, state.backend.dist
        self.size = sum(map(_aligned, state.sizes()))
        self.background = self.size <= background_gib * 2**30
        self._buffer: torch.Tensor | None = None
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, folder: Path, step: int, rest: Mapping[str, Any], then: Callable[[], None] = lambda: None) -> None:
        """Returns once training may change the weights again. `then` is called when the checkpoint is on disk."""
        self.wait()
        tensors, numbers = self._state.tensors(), self._state.numbers() | dict(rest)
        if self._dist.rank != 0:
            for named in tensors.values():
                deque(named, maxlen=0)
            return
        copied = None
        if self.background:
            tensors = self._staged(tensors)
            copied = torch.cuda.current_stream().record_event() if self._dist.device.type == "cuda" else None

        def write() -> None:
            if copied:
                copied.synchronize()
            try:
                write_checkpoint(folder, step, self._lora, self._base, numbers, tensors)
            except OSError as error:
                raise UserError(f"{folder} could not be written: {error.strerror}. Free some disk space.") from error
            then()

        if self.background:
            self._writing = self._thread.submit(write)
        else:
            write()

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        """Lets a write in progress end, even if the job has failed meanwhile."""
        self._thread.shutdown()
        self._buffer = None

    def _staged(self, tensors: Mapping[str, NamedTensors]) -> dict[str, NamedTensors]:
        """Copies on the host. A GPU makes them in stream order, so the next step cannot overtake them."""
        cuda = self._dist.device.type == "cuda"
        if self._buffer is None:
            # One buffer for the whole run: pinning is slow, and each allocation is rounded up to a power of two.
            self._buffer = torch.empty(self.size, dtype=torch.uint8, pin_memory=cuda)
        free = self._buffer

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal free
            if tensor.nbytes > len(free):  # State that appeared after the first step.
                return tensor.to("cpu", copy=True)
            place, free = free[: tensor.nbytes], free[_aligned(tensor.nbytes) :]
            return place.view(tensor.dtype).view(tensor.shape).copy_(tensor, non_blocking=cuda)

        return {stem: [(name, copy(tensor)) for name, tensor in named] for stem, named in tensors.items()}


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
