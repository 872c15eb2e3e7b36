"""Copies a run's metrics and samples to a tracker. The run folder has them all, whatever happens here."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from vidtune.config.schema import Config
from vidtune.errors import import_extra
from vidtune.utils import console

# A file, with its caption.
Videos = Sequence[tuple[Path, str]]


class Logger(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...
    def videos(self, step: int, videos: Videos) -> None: ...
    def close(self, failed: bool) -> None: ...


class RunLogger:
    """Starts its tracker with the first thing to log, so that a run which is refused leaves nothing there."""

    def __init__(self, config: Config, folder: Path, active: bool) -> None:
        self._config, self._folder, self._name = config, folder, config.logger.name
        self._active, self._warned = active and self._name != "local", False
        self._id = uuid.uuid4().hex[:12]
        self._tracker: Logger | None = None

    def require_installed(self) -> None:
        """Raise UserError if the logger's library does not import. Call this before the job does any slow work."""
        if self._active:
            import_extra(self._name, self._name)

    def state(self) -> dict[str, Any]:
        return {"run_id": self._id}

    def restore(self, state: Mapping[str, Any]) -> None:
        # It comes from a run folder, and becomes part of a file name.
        if str(stored := state.get("run_id", "")).isalnum():
            self._id = str(stored)

    def log(self, line: Mapping[str, Any]) -> None:
        if numbers := {
            name: value for name, value in line.items() if isinstance(value, int | float) and name != "step"
        }:
            self._send(line["step"], lambda tracker: tracker.log(line["step"], numbers))

    def videos(self, step: int, videos: Videos) -> None:
        self._send(step, lambda tracker: tracker.videos(step, videos))

    def close(self, failed: bool) -> None:
        if self._tracker:
            self._send(0, lambda tracker: tracker.close(failed))
        self._tracker, self._active = None, False

    def _send(self, step: int, use: Callable[[Logger], None]) -> None:
        if not self._active:
            return
        try:
            self._tracker = self._tracker or self._start(step)
            use(self._tracker)
        except Exception as error:
            # One that has started may recover. Trying to start again could cost a timeout at every step.
            self._active = self._tracker is not None
            if not self._warned:
                self._warned = True
                console.warn(f"{self._name} failed ({type(error).__name__}: {error}). The run folder has everything.")

    def _start(self, step: int) -> Logger:
        if self._name == "wandb":
            from vidtune.training.loggers.wandb import WandbLogger

            return WandbLogger(self._config, self._folder, self._id)
        from vidtune.training.loggers.tensorboard import TensorBoardLogger

        return TensorBoardLogger(self._config, self._folder, step)
