"""Sends a run's metrics and sample videos to Weights & Biases, TensorBoard or a logger of the user's.

The trainer talks to `RunLogger`, which drives the `Logger` that `logger.name` selects. The run folder gets every metric
and video in any case, so a logger that fails never stops a job.
"""

import traceback
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from vidtune.config.redaction import storable
from vidtune.config.schema import Config
from vidtune.errors import import_extra
from vidtune.runs.folder import Run
from vidtune.training.loggers.base import Logger, Videos
from vidtune.utils import console


class RunLogger:
    """Passes metrics and videos on to the logger that the config names, and shields the job from its failures.

    The logger is started by the first thing that is logged, so a job that is refused leaves no empty run in it.

    Args:
        config: The job's config. With `logger.name=local`, nothing is sent anywhere.
        folder: The run folder, in which the logger keeps its own files.
        active: Whether this process logs. Pass True on rank 0 only.
        own: The user's logger, if `logger.name` is a class path.
    """

    def __init__(self, config: Config, folder: Path, active: bool, own: Logger | None = None) -> None:
        self._own = own
        self._config = config
        self._folder = folder
        self._name = config.logger.name
        self._active = active and self._name != "local"
        self._run_id = uuid.uuid4().hex[:12]
        self._logger: Logger | None = None
        self._warned = False

    def require_installed(self) -> None:
        """Raise UserError if the logger's library does not import. Call this before the job does any slow work."""
        if self._active and self._own is None:
            import_extra(self._name, self._name)

    def state(self) -> dict[str, Any]:
        """Return what a later job has to `restore` in order to log to the same wandb run."""
        return {"run_id": self._run_id}

    def restore(self, state: Mapping[str, Any]) -> None:
        """Continue the run that `state` came from. Call this before logging anything. An empty state is ignored."""
        run_id = str(state.get("run_id", ""))
        # The id comes from a run folder, which may be anyone's, and becomes part of a file name.
        if run_id.isalnum():
            self._run_id = run_id

    def log(self, line: Mapping[str, Any]) -> None:
        """Send the numbers in one line of metrics.jsonl, at the line's `step`. Other values are left out."""
        numbers = {name: value for name, value in line.items() if isinstance(value, int | float) and name != "step"}
        if numbers:
            step = line["step"]
            self._send(step, lambda logger: logger.log(step, numbers))

    def videos(self, step: int, videos: Videos) -> None:
        """Send the videos that were sampled at a step."""
        self._send(step, lambda logger: logger.videos(step, videos))

    def close(self, failed: bool) -> None:
        """Close the logger if it was started. Whatever is logged after this is dropped."""
        if self._logger is not None:
            self._send(0, lambda logger: logger.close(failed))
        self._logger = None
        self._active = False

    def _send(self, step: int, call: Callable[[Logger], None]) -> None:
        """Apply `call` to the logger, starting it at `step` if necessary. Only the first failure is reported."""
        if not self._active:
            return
        try:
            if self._logger is None:
                self._logger = self._start_logger(step)
            call(self._logger)
        except Exception as error:
            # A logger that has started may recover, but trying again to start one could cost a timeout at every step.
            if self._logger is None:
                self._active = False
            if not self._warned:
                self._warned = True
                console.warn(f"{self._name} failed ({type(error).__name__}: {error}). The run folder has everything.")
                if self._own is not None:
                    console.alert(traceback.format_exc().rstrip())

    def _start_logger(self, first_step: int) -> Logger:
        if self._own is not None:
            self._own.open(storable(self._config), Run(self._folder))
            return self._own
        # Both libraries are optional, so each module is imported only when it is chosen.
        if self._name == "wandb":
            from vidtune.training.loggers.wandb import WandbLogger

            return WandbLogger.start(self._config, self._folder, self._run_id)
        from vidtune.training.loggers.tensorboard import TensorBoardLogger

        return TensorBoardLogger.start(self._config, self._folder, first_step)
