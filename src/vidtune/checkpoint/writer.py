"""Writes one checkpoint at a time, in a background thread if a copy of it fits in CPU memory."""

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

# Tensors in the staging buffer start at multiples of this many bytes, so that it can be viewed as any dtype.
_ALIGNMENT = 16


class CheckpointWriter:
    """Gathers the training state from all ranks, and writes it from the first. All ranks must call `write`.

    A checkpoint of up to `background_gib` is copied to a staging buffer on the CPU and written while training goes on.
    A larger one is gathered and written tensor by tensor while training waits, so that no whole copy of it is held.
    """

    def __init__(self, state: TrainingState, lora: Lora | None, base: BaseModel, background_gib: float) -> None:
        self._state = state
        self._lora = lora
        self._base = base
        self._background_gib = background_gib
        self._dist = state.backend.dist
        self._bytes: int | None = None
        self._buffer: torch.Tensor | None = None
        self._executor = ThreadPoolExecutor(1)  # Its thread starts with the first write.
        self._writing: Future[None] | None = None

    def write(
        self, folder: Path, step: int, extra: Mapping[str, Any], on_written: Callable[[], None] | None = None
    ) -> None:
        """Write a checkpoint, and return as soon as training may change the weights again.

        Args:
            folder: The checkpoint's folder, which appears only once it is complete.
            step: The step that the state belongs to.
            extra: More entries for state.json.
            on_written: Called on the first rank once the checkpoint is on disk, perhaps from the background thread.
        """
        self.wait()
        if self._bytes is None:
            self._bytes = sum(_aligned(size) for size in self._state.sizes())
        tensors = self._state.tensors()
        scalars = self._state.scalars() | dict(extra)
        if self._dist.rank != 0:
            # Each tensor is gathered as it is iterated over, and that needs every rank. A deque of length 0 drops each
            # tensor before the next is gathered.
            for group in tensors.values():
                deque(group, maxlen=0)
            return

        in_background = self._bytes <= self._background_gib * 2**30
        staged = None
        if in_background:
            tensors = self._stage(tensors, self._bytes)
            staged = torch.cuda.current_stream().record_event() if self._dist.device.type == "cuda" else None

        def write_files() -> None:
            if staged:
                staged.synchronize()
            try:
                write_checkpoint(folder, step, self._lora, self._base, scalars, tensors)
            except OSError as error:
                raise UserError(f"{folder} could not be written: {error.strerror}. Free some disk space.") from error
            if on_written:
                on_written()

        if in_background:
            self._writing = self._executor.submit(write_files)
        else:
            write_files()

    def raise_if_failed(self) -> None:
        """Raise the error of a background write that has failed, without waiting for one that is still going."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        """Wait for the background write, if there is one, and raise its error if it failed."""
        writing = self._writing
        self._writing = None
        if writing:
            writing.result()

    def close(self) -> None:
        """Let a write in progress finish, even if the job has failed meanwhile, and free the staging buffer."""
        self._executor.shutdown()
        self._buffer = None

    def _stage(self, tensors: Mapping[str, NamedTensors], size: int) -> dict[str, NamedTensors]:
        """Copy the tensors to the CPU. A GPU copies in stream order, so the next step cannot overtake it."""
        cuda = self._dist.device.type == "cuda"
        if self._buffer is None:
            # One buffer serves the whole run, since pinning is slow and rounds each allocation up to a power of two.
            self._buffer = torch.empty(size, dtype=torch.uint8, pin_memory=cuda)
        free = self._buffer

        def copy(tensor: torch.Tensor) -> torch.Tensor:
            nonlocal free
            if tensor.nbytes > len(free):  # Optimizer state has appeared since the buffer was sized.
                return tensor.to("cpu", copy=True)
            slot = free[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            free = free[_aligned(tensor.nbytes) :]
            return slot.copy_(tensor, non_blocking=cuda)

        return {stem: [(name, copy(tensor)) for name, tensor in group] for stem, group in tensors.items()}


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
