"""The run folder: its layout, and how a job locks it, starts a run in it or resumes one.

A run is everything in one `run.dir`, and a job is one launch of the command, so a run that was resumed has had several
jobs. docs/runs.md describes the files.
"""

import fcntl
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidtune.config.changes import Change, changes
from vidtune.config.redaction import storable
from vidtune.config.schema import Config
from vidtune.config.values import read_yaml, to_yaml
from vidtune.errors import UserError
from vidtune.runs.versions import current_version, read_versioned
from vidtune.utils import console
from vidtune.utils.files import read_json, remove_temporaries, write_text

# The training loop and the thread that writes checkpoints both update result.json.
_result_lock = threading.Lock()
_MAX_CHANGES_SHOWN = 5


@dataclass(frozen=True)
class Run:
    """A run folder, which `vidtune.train` returns. Open an existing one with `Run(Path("runs/first"))`.

    A `Run` holds only the folder's path. Each property reads the disk again and none writes to it, so another process
    can use one to follow a job while it trains. The properties that return a path do not check that it exists.

        config.yaml                The resolved config of the latest job.
        result.json                The run's status and summary, and the folder's format version.
        metrics.jsonl              One line for each training step and for each held-out loss.
        checkpoints/step-N/        A checkpoint. N has eight digits.
        validation/step-N.json     The held-out loss of each clip at each noise level.
        samples/step-N/            Sample videos, with an index.json that lists them.
        export/                    The trained weights, as a LoRA file or a diffusers pipeline.

    Attributes:
        dir: The folder, which is the config's `run.dir`.
    """

    dir: Path

    @property
    def config(self) -> Config:
        """The config of the run's latest job. URLs in it have lost their credentials and query strings.

        Each access returns a new object. To train the run further, raise its `train.steps` and pass it to
        `vidtune.train`.

        Raises:
            UserError: If the folder holds no run, or if a newer vidtune wrote it.
        """
        if not self.result_file.is_file():
            raise UserError(f"{self.dir} is not a run folder: it has no result.json.")
        # result.json holds the format version of the whole folder, and reading it refuses a newer one.
        _read_result(self)
        return read_yaml(self.config_file)

    @property
    def result(self) -> dict[str, Any]:
        """The run's status and summary, from result.json. docs/runs.md lists the fields.

        `status` is "running", "completed", "interrupted" or "failed", and stays at "running" if every process was
        killed. `step` is the last step that was saved.

        Raises:
            UserError: If the file is missing or damaged, or if a newer vidtune wrote it.
        """
        return _read_result(self)

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The lines of metrics.jsonl, oldest first.

        Every line has `step`. A training step's line also has `loss`, `lr` and `grad_norm`, and a held-out loss has a
        line of its own with `val_loss`. A value that was not finite is None.
        """
        lines = self.metrics_file.read_text(encoding="utf-8").split("\n")
        # Whatever follows the last newline is a line that is still being written.
        return [json.loads(line) for line in lines[:-1]]

    @property
    def checkpoints(self) -> list[Path]:
        """The folder of each checkpoint that is kept, oldest first. Their checksums are not verified here."""
        found = [path for path in self.checkpoint_dir.glob("step-*") if path.name.removeprefix("step-").isdecimal()]
        return sorted(found, key=step_of)

    @property
    def best_checkpoint(self) -> Path:
        """The folder of the checkpoint with the lowest held-out loss, among those that are kept.

        Raises:
            UserError: If no checkpoint is from a step with a finite held-out loss.
        """
        by_step = {step_of(path): path for path in self.checkpoints}
        step = best_step(held_out_losses(self.metrics), by_step)
        if step is None:
            raise UserError(f"No checkpoint of {self.dir} has a val_loss, so none is the best. Use the last one.")
        return by_step[step]

    @property
    def config_file(self) -> Path:
        """The path of config.yaml."""
        return self.dir / "config.yaml"

    @property
    def result_file(self) -> Path:
        """The path of result.json."""
        return self.dir / "result.json"

    @property
    def metrics_file(self) -> Path:
        """The path of metrics.jsonl."""
        return self.dir / "metrics.jsonl"

    @property
    def checkpoint_dir(self) -> Path:
        """The folder that holds the checkpoints."""
        return self.dir / "checkpoints"

    @property
    def validation_dir(self) -> Path:
        """The folder that holds a file of held-out losses for each step that measured them."""
        return self.dir / "validation"

    @property
    def samples_dir(self) -> Path:
        """The folder that holds a folder of videos for each step that sampled during training."""
        return self.dir / "samples"

    @property
    def export_dir(self) -> Path:
        """The folder to which the weights are exported when training ends, unless `run.export` is false."""
        return self.dir / "export"


def step_name(step: int) -> str:
    """Return the name of the folder that holds a step's checkpoint or samples, such as `step-00000100`."""
    return f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    """Return the step of a checkpoint's folder. This is the inverse of `step_name`."""
    return int(checkpoint.name.removeprefix("step-"))


def held_out_losses(metrics: Iterable[dict[str, Any]]) -> dict[int, float]:
    """Return the finite held-out losses in the lines of metrics.jsonl, by step, without the base model's at step 0."""
    return {line["step"]: line["val_loss"] for line in metrics if line["step"] and line.get("val_loss") is not None}


def best_step(losses: Mapping[int, float], steps: Iterable[int]) -> int | None:
    """Return the earliest of `steps` with the lowest held-out loss, or None if `losses` has none of them."""
    return min(sorted(losses.keys() & set(steps)), key=lambda step: losses[step], default=None)


@contextmanager
def start_run(config: Config) -> Iterator[Run]:
    """Claim `config.run.dir` as `claim_run` does and yield its `Run`, for a job that trains in this process."""
    run = Run(Path(str(config.run.dir)))
    with claim_run(run, config):
        yield run


@contextmanager
def claim_run(run: Run, config: Config) -> Iterator[int]:
    """Lock the folder against other jobs, and make it ready for a job with this config.

    A folder that has no weights to lose gets a new result.json, config.yaml and metrics.jsonl. A run that has
    checkpoints is only checked here, and its job calls `reopen_run` once it has loaded one. A finished run is left as
    it is.

    Yields:
        The file descriptor of the lock, for child processes to inherit. The lock lasts for as long as any process has
        the descriptor open, so a job that is killed leaves no stale lock.

    Raises:
        UserError: If the folder is in use or cannot be written, if it holds files that the job would overwrite, or if
            its run cannot be resumed with this config.
    """
    with _lock_folder(run) as descriptor:
        if not is_finished(run, config):
            _refuse_foreign_files(run)
            _remove_partial_writes(run)
            if run.checkpoints:
                _require_resumable(run, config)
            else:
                _start_from_scratch(run, config)
        yield descriptor


def is_finished(run: Run, config: Config) -> bool:
    """Return whether the folder already holds everything that this config asks for."""
    if not _holds_run(run) or run.result["status"] != "completed":
        return False
    previous = run.config
    export_is_missing = config.run.export and not previous.run.export and not run.export_dir.exists()
    return not export_is_missing and _same_training(previous, config)


def reopen_run(run: Run, config: Config, step: int) -> list[Change]:
    """Record that a job resumes the run from `step`, and return the settings in which it differs from the last job.

    Call this only once the job has proved that it can resume, so that a job which is refused changes nothing.
    """
    changed = changes(run.config, config)
    result = {key: value for key, value in run.result.items() if key not in ("error", "val_loss")}
    this_resume = {"step": step, "changed": {key: [old, new] for key, old, new in changed}}
    resumes = [*result.get("resumes", ()), this_resume]
    _write_result(run, result | {"status": "running", "step": step, "resumed_from": step, "resumes": resumes})
    _write_config(run, config)
    return changed


def update_result(run: Run, **fields: Any) -> None:
    """Add or replace fields of result.json. Several threads of one process may call this at once."""
    with _result_lock:
        _write_result(run, run.result | fields)


@contextmanager
def _lock_folder(run: Run) -> Iterator[int]:
    try:
        run.dir.mkdir(parents=True, exist_ok=True)
        lock_file = (run.dir / ".lock").open("a")
    except OSError as error:
        raise UserError(f"run.dir={run.dir} cannot be written: {error.strerror}. Choose another folder.") from error
    with lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"run.dir={run.dir} is in use by another job. Wait for it, or choose another.") from None
        except OSError as error:
            # Some cluster file systems have no locks.
            console.warn(f"{run.dir} cannot be locked ({error.strerror}). See that no other job uses it.")
        yield lock_file.fileno()


def _holds_run(run: Run) -> bool:
    """Return whether the folder has a result.json that some version of vidtune wrote, and not another program."""
    return run.result_file.is_file() and {"format_version", "status"} <= read_json(run.result_file).keys()


def _same_training(old: Config, new: Config) -> bool:
    """Return whether two configs differ only in settings that do not affect the trained weights."""
    return all(change.incidental for change in changes(old, new))


def _refuse_foreign_files(run: Run) -> None:
    if _holds_run(run):
        return
    for path in (run.config_file, run.result_file, run.metrics_file, run.checkpoint_dir, run.export_dir):
        if path.exists():
            raise UserError(f"run.dir={run.dir} holds a {path.name} that is not from a run. Choose another folder.")


def _remove_partial_writes(run: Run) -> None:
    """Delete the temporary files that a killed job left behind."""
    for path in (run.config_file, run.result_file, run.metrics_file, run.export_dir):
        remove_temporaries(path)
    remove_temporaries(run.checkpoint_dir / "step-*")
    remove_temporaries(run.dir / "rehearsal")


def _require_resumable(run: Run, config: Config) -> None:
    changed = changes(run.config, config)
    saved_step = step_of(run.checkpoints[-1])
    steps = config.train.steps

    refused = [f"  {change} ({change.objection})" for change in changed if change.objection]
    if refused:
        listing = "\n".join(refused[:_MAX_CHANGES_SHOWN])
        raise UserError(
            f"run.dir={run.dir} holds a run at step {saved_step}, which cannot go on with\n{listing}\n"
            "Restore these settings to resume it, or choose another folder."
        )
    if steps < saved_step:
        raise UserError(
            f"train.steps={steps}, but {run.dir} is at step {saved_step}. Raise it, or choose another folder."
        )

    # With no step left to take, config.yaml would claim settings that never trained these weights.
    affecting_weights = [str(change) for change in changed if not change.incidental and change.key != "train.steps"]
    if not affecting_weights:
        return
    if steps == saved_step or (run.result["status"] == "completed" and steps <= run.result["step"]):
        listing = "; ".join(affecting_weights[:_MAX_CHANGES_SHOWN])
        raise UserError(
            f"run.dir={run.dir} holds a finished run with other settings ({listing}), which is kept.\n"
            "Choose another folder, or raise train.steps to train on with the new settings."
        )


def _start_from_scratch(run: Run, config: Config) -> None:
    """Write the files of a run at step 0, over those of an earlier job that never saved anything."""
    result = {"format_version": current_version("run"), "status": "running", "step": 0, "resumed_from": None}
    if _holds_run(run):
        previous = run.result
        if run.export_dir.exists() or previous.get("step"):
            raise UserError(
                f"run.dir={run.dir} holds a run whose checkpoints are gone. It is kept: choose another folder."
            )
        # A second attempt at the same training logs to the same wandb run.
        if "tracker" in previous and _same_training(run.config, config):
            result["tracker"] = previous["tracker"]
    _write_result(run, result)
    _write_config(run, config)
    write_text(run.metrics_file, "")


def _read_result(run: Run) -> dict[str, Any]:
    return read_versioned("run", read_json(run.result_file), run.result_file)


def _write_result(run: Run, result: dict[str, Any]) -> None:
    write_text(run.result_file, json.dumps(result, indent=2, ensure_ascii=False) + "\n", durable=True)


def _write_config(run: Run, config: Config) -> None:
    write_text(run.config_file, to_yaml(storable(config)), durable=True)
