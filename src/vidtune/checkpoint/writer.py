"""Writes one checkpoint at a time: in the background if a copy fits in CPU memory, and otherwise from all ranks."""

import contextlib
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from vidtune.checkpoint.format import OWN_STATE, BaseModel, NamedTensors, complete_checkpoint
from vidtune.checkpoint.parallel_write import write_tensors
from vidtune.checkpoint.state import TrainingState
from vidtune.config.schema import Config
from vidtune.denoiser.lora import Lora
from vidtune.distributed.context import DistContext
from vidtune.errors import UserError
from vidtune.memory.offload import pinned
from vidtune.runs.folder import write_config
from vidtune.types import Tensors
from vidtune.utils.files import atomic
from vidtune.utils.host_memory import trim_heap

# Tensors in the staging buffer start at multiples of this many bytes, so that it can be viewed as any dtype.
_ALIGNMENT = 16


class CheckpointWriter:
    """Gathers the training state from all ranks and writes it. All ranks must call `write`.

    A checkpoint of up to `background_gib` is copied to a staging buffer on the first rank's CPU, and written from there
    while training goes on. Training waits for a larger one. The ranks share out its files, and gather it tensor by
    tensor, so that no whole copy of it is held.

    Args:
        state: What to save.
        lora: The LoRA's settings, if the run has one.
        base: The model that the run started from.
        background_gib: The size of the largest checkpoint that is written in the background.
        config: The job's config. Each checkpoint gets a copy, so that it can be used without the rest of its run.
    """

    def __init__(
        self,
        state: TrainingState,
        lora: Lora | None,
        base: BaseModel,
        background_gib: float,
        config: Config | None = None,
    ) -> None:
        self._state = state
        self._lora = lora
        self._base = base
        self._background_gib = background_gib
        self._config = config
        self._dist = state.backend.dist
        self._bytes: int | None = None
        self._buffer: torch.Tensor | None = None
        self._executor = ThreadPoolExecutor(1)  # Its thread starts with the first write.
        self._writing: Future[None] | None = None

    def write(
        self,
        folder: Path,
        step: int,
        extra: Mapping[str, Any],
        on_written: Callable[[], None] | None = None,
        own_tensors: Tensors | None = None,
    ) -> None:
        """Write a checkpoint, and return as soon as training may change the weights again.

        Args:
            folder: The checkpoint's folder, which appears only once it is complete.
            step: The step that the state belongs to.
            extra: More entries for state.json.
            on_written: Called on the first rank once the checkpoint is on disk, perhaps from the background thread.
            own_tensors: The tensors in the state of the user's code, which must be the same on every rank.
        """
        self.wait()
        trim_heap()  # Otherwise the copies would come on top of the free memory that the heap keeps for the next step.
        if self._bytes is None:
            self._bytes = sum(_aligned(size) for size in self._state.sizes())
        tensors = self._state.tensors()
        if own_tensors:
            tensors[OWN_STATE] = own_tensors.items()
        scalars = self._state.scalars() | dict(extra)
        if self._bytes > self._background_gib * 2**30:
            self._write_folder(folder, step, scalars, tensors, staged=False)
            if on_written and self._dist.rank == 0:
                on_written()
            return

        if self._dist.rank != 0:
            # Each tensor is gathered as it is iterated over, and that needs every rank. A deque of length 0 drops each
            # tensor before the next is gathered.
            for group in tensors.values():
                deque(group, maxlen=0)
            return
        copies = self._stage(tensors, self._bytes)
        copied = torch.cuda.current_stream().record_event() if self._dist.device.type == "cuda" else None

        def write_in_background() -> None:
            if copied:
                copied.synchronize()
            self._write_folder(folder, step, scalars, copies, staged=True)
            if on_written:
                on_written()

        self._writing = self._executor.submit(write_in_background)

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

    def _write_folder(
        self, folder: Path, step: int, scalars: Mapping[str, Any], tensors: Mapping[str, NamedTensors], staged: bool
    ) -> None:
        """Write the files into a hidden folder, which the first rank then syncs and renames to `folder`."""
        # Staged tensors are written by the first rank alone, on a thread that must make no collective call.
        dist = DistContext(self._dist.device) if staged else self._dist
        try:
            with atomic(folder, durable=True) if dist.rank == 0 else contextlib.nullcontext(folder) as draft:
                if dist.rank == 0:
                    draft.mkdir()
                digests = write_tensors(dist.from_first_rank(draft.absolute()), tensors, step, dist, copy=not staged)
                if dist.rank == 0:
                    complete_checkpoint(draft, step, self._lora, self._base, scalars, digests)
                    if self._config:
                        write_config(draft, self._config)
        except OSError as error:
            raise UserError(f"{folder} could not be written: {error.strerror}. Free some disk space.") from error

    def _stage(self, tensors: Mapping[str, NamedTensors], size: int) -> dict[str, NamedTensors]:
        """Copy the tensors to the CPU. A GPU copies in stream order, so the next step cannot overtake it."""
        cuda = self._dist.device.type == "cuda"
        if self._buffer is None:
            # One buffer serves the whole run, since pinning is slow.
            self._buffer = pinned([size], torch.uint8, self._dist.device)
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
