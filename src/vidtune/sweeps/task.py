"""One job of a sweep, as Hydra's launchers call it: here, in a forked process, or on a cluster's node."""

import contextlib
import fcntl
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf

from vidtune import cluster, console
from vidtune.config.compose import to_config
from vidtune.config.schema import Config
from vidtune.config.secrets import without_secrets
from vidtune.errors import UserError
from vidtune.reports.jobs import JobNote
from vidtune.sweeps.names import job_folder
from vidtune.validation.records import held_out

Start = Callable[[Config], dict[str, Any]]
_NO_LOSS = (
    "Error: This job has no held-out loss for the sweeper to minimise.\n"
    "Keep validation on, and give it clips with data.holdout or data.holdout_path."
)


@dataclass(frozen=True)
class Task:
    start: Start
    swept: list[str]
    launch: str
    # Whether the sweeper chooses the next jobs by what these return.
    optimising: bool

    def __call__(self, composed: DictConfig) -> float:
        """The held-out loss. A failed job gives infinity, because an exception or a NaN would end a study."""
        hydra = HydraConfig.get()
        # Unresolved: an override may hold an interpolation that means something only in the job's config.
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)
        folder = Path(hydra.runtime.output_dir)
        if hydra.sweep.subdir == ".":
            folder = job_folder(folder, overrides, self.swept)
        note = JobNote(list(map(without_secrets, overrides)), self.launch)
        with _taking_turns(folder):
            note.write(folder)
            try:
                note.answer = self._run(composed, folder)
            except UserError as error:
                note.error = without_secrets(str(error))
                cluster.report(note.error)
            note.write(folder)
        if self.optimising and note.answer is not None and not held_out(folder):
            raise CompactHydraException(_NO_LOSS)
        loss = (note.answer or {}).get("val_loss")
        return math.inf if loss is None else loss

    def _run(self, composed: DictConfig, folder: Path) -> dict[str, Any]:
        config = to_config(composed)
        if config.run.dir is not None:
            raise UserError(f"run.dir={config.run.dir} cannot place a sweep's jobs. Use hydra.sweep.dir instead.")
        if self.optimising and not (config.validation.enabled and config.validation.clips):
            raise CompactHydraException(_NO_LOSS)
        config.run.dir = str(folder)
        return self.start(config)


@contextlib.contextmanager
def _taking_turns(folder: Path) -> Iterator[None]:
    """A study may suggest one job twice in a batch. The second then waits, and finds it finished."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".turn").open("w") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            console.say(f"Waiting for the job that is running in {folder}")
            fcntl.flock(file, fcntl.LOCK_EX)
        except OSError:
            pass  # Some cluster file systems have no locks.
        yield
