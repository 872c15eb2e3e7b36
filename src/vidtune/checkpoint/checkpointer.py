"""The checkpoints of one run: saving them in its folder, loading one, and deleting those that are no longer kept."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from vidtune.checkpoint.format import Checkpoint, delete_checkpoint
from vidtune.checkpoint.state import TrainingState
from vidtune.checkpoint.writer import CheckpointWriter
from vidtune.config.schema import CheckpointConfig
from vidtune.runs.folder import Run, best_step, step_name, step_of, update_result
from vidtune.types import Tensors
from vidtune.utils import console


@dataclass
class Checkpointer:
    """Saves a run's checkpoints, and keeps the latest `checkpoint.keep_last` and the one of lowest held-out loss.

    The Trainer decides when to save, and uses this as a context manager around its loop, so that a checkpoint which is
    being written in the background is finished even if training fails. All ranks must make the same calls.
    """

    settings: CheckpointConfig
    run: Run
    state: TrainingState
    writer: CheckpointWriter
    # Each checkpoint stores this, so that a resumed job can tell whether it has been given other data.
    data_fingerprint: str
    # Returns the held-out loss of each validated step so far. On ranks other than the first it returns nothing.
    held_out_losses: Callable[[], dict[int, float]]
    # Called on the first rank with each checkpoint's folder, once it is on disk and before an older one is deleted.
    on_saved: Callable[[Path], None] | None = None

    # The step of the latest checkpoint that was saved or loaded.
    saved_step: int = field(default=0, init=False)
    _saved_at: float = field(default=0.0, init=False)

    def __enter__(self) -> Self:
        self._saved_at = time.perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        self.writer.close()

    def save(self, step: int, extra: Mapping[str, Any], own_tensors: Tensors | None = None) -> Path:
        """Save the training state as `step`, with `extra` in its state.json, and return the checkpoint's folder.

        `own_tensors` are those in the state of the user's code. The write may go on in the background.
        """

        def on_written() -> None:
            update_result(self.run, step=step)
            if self.on_saved:
                self.on_saved(folder)
            self.prune()

        folder = self.run.checkpoint_dir / step_name(step)
        self.writer.write(folder, step, {"dataset": self.data_fingerprint, **extra}, on_written, own_tensors)
        self.saved_step = step
        self._saved_at = time.perf_counter()
        return folder

    def load(self, checkpoint: Checkpoint) -> None:
        """Restore the weights, the optimizer's state, the EMA and the loss scale."""
        self.state.restore(checkpoint)
        self.saved_step = checkpoint.step

    def wait(self) -> None:
        """Wait until the latest checkpoint is on disk."""
        self.writer.wait()

    def raise_if_write_failed(self) -> None:
        """Raise the error of a background write that has failed, such as on a full disk. This does not wait."""
        self.writer.raise_if_failed()

    def time_is_up(self) -> bool:
        """Return whether `checkpoint.every_minutes` have passed since the latest save, by this rank's clock."""
        minutes = self.settings.every_minutes
        return minutes > 0 and time.perf_counter() - self._saved_at >= 60 * minutes

    def is_best(self, step: int) -> bool:
        """Return whether `checkpoint.keep_best` is on and `step` has a lower held-out loss than every checkpoint."""
        return self.state.backend.dist.from_first_rank(step == self._best_step(unsaved=[step]))

    def prune(self) -> None:
        """Delete the checkpoints that are neither among the latest nor the best."""
        if self.state.backend.dist.rank != 0:
            return
        for folder in self._all_but(self.settings.keep_last):
            delete_checkpoint(folder)

    def warn_of_surplus(self) -> None:
        """Name the checkpoints that an earlier job kept and this one will not, while there is time to stop it."""
        if self.state.backend.dist.rank != 0 or not self.saved_step:
            return
        keep_last = self.settings.keep_last
        resumes = self.run.result.get("resumes") or [{"changed": {}}]
        before, _ = resumes[-1]["changed"].get("checkpoint.keep_last", (keep_last, keep_last))
        # The next save takes one of the places.
        if (before > keep_last or self._all_but(keep_last)) and (surplus := self._all_but(keep_last - 1)):
            console.warn(
                f"checkpoint.keep_last={keep_last} deletes these at the next save: "
                f"{', '.join(folder.name for folder in surplus)}. "
                f"To keep them, raise it or move them out of {self.run.checkpoint_dir} now."
            )

    def _all_but(self, newest: int) -> list[Path]:
        """Return the checkpoints other than the best and that many of the newest."""
        best, checkpoints = self._best_step(), self.run.checkpoints
        return [folder for folder in checkpoints[: max(0, len(checkpoints) - newest)] if step_of(folder) != best]

    def _best_step(self, unsaved: Iterable[int] = ()) -> int | None:
        """Return the earliest step of lowest held-out loss, among the checkpoints and the `unsaved` steps."""
        losses = self.held_out_losses()
        if not (losses and self.settings.keep_best):
            return None
        return best_step(losses, [*map(step_of, self.run.checkpoints), *unsaved])
