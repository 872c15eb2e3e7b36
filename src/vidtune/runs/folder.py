"""The run folder: its layout, its record and its lock. docs/runs.md describes the format."""

import fcntl
import json
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidtune.config.changes import Change, changes, storable
from vidtune.config.schema import Config
from vidtune.config.values import read_yaml, to_yaml
from vidtune.errors import UserError
from vidtune.utils import console
from vidtune.utils.files import read_json, remove_drafts, write_text

FORMAT_VERSION = 1
# The thread that writes checkpoints records them too.
_recording = threading.Lock()


@dataclass(frozen=True)
class Run:
    """A run folder."""

    dir: Path

    @property
    def config(self) -> Config:
        if not (self.dir / "result.json").is_file():
            raise UserError(f"{self.dir} is not a run folder: it has no result.json.")
        require_known_format(self)
        return read_yaml(self.dir / "config.yaml")

    @property
    def result(self) -> dict[str, Any]:
        return read_json(self.dir / "result.json")

    @property
    def metrics(self) -> list[dict[str, Any]]:
        # What follows the last newline is a line still being written.
        return [json.loads(line) for line in self.metrics_file.read_text(encoding="utf-8").split("\n")[:-1]]

    @property
    def metrics_file(self) -> Path:
        return self.dir / "metrics.jsonl"

    @property
    def checkpoint_dir(self) -> Path:
        return self.dir / "checkpoints"

    @property
    def checkpoints(self) -> list[Path]:
        """Oldest first."""
        found = (path for path in self.checkpoint_dir.glob("step-*") if path.name.removeprefix("step-").isdecimal())
        return sorted(found, key=step_of)

    @property
    def best_checkpoint(self) -> Path:
        """Of those that are kept, the one with the lowest held-out loss."""
        losses = held_out_losses(self.metrics)
        if not (rated := [path for path in self.checkpoints if step_of(path) in losses]):
            raise UserError(f"No checkpoint of {self.dir} has a val_loss, so none is the best. Use the last one.")
        return min(rated, key=lambda path: losses[step_of(path)])

    @property
    def export_dir(self) -> Path:
        return self.dir / "export"


def require_known_format(run: Run) -> None:
    if (version := run.result.get("format_version")) != FORMAT_VERSION:
        raise UserError(f"{run.dir} has format version {version}, not {FORMAT_VERSION}. Upgrade vidtune.")


def step_name(step: int) -> str:
    """Return the name of the folder that holds a step's checkpoint or samples, such as `step-00000100`."""
    return f"step-{step:08d}"


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def held_out_losses(metrics: Iterable[dict[str, Any]]) -> dict[int, float]:
    """By step, leaving out the base model's."""
    return {line["step"]: line["val_loss"] for line in metrics if line["step"] and line.get("val_loss") is not None}


def update_result(run: Run, **fields: Any) -> None:
    """Adds to result.json."""
    with _recording:
        _write_result(run, run.result | fields)


def _write_result(run: Run, result: dict[str, Any]) -> None:
    write_text(run.dir / "result.json", json.dumps(result, indent=2, ensure_ascii=False) + "\n", durable=True)


@contextmanager
def start_run(config: Config) -> Iterator[Run]:
    run = Run(Path(str(config.run.dir)))
    with lock_run(run):
        begin_run(run, config)
        yield run


@contextmanager
def lock_run(run: Run) -> Iterator[int]:
    """Locks the folder. The lock lasts while any process has the yielded descriptor, and dies with the last of them."""
    try:
        run.dir.mkdir(parents=True, exist_ok=True)
        lock = (run.dir / ".lock").open("a")
    except OSError as error:
        raise UserError(f"run.dir={run.dir} cannot be written: {error.strerror}. Choose another folder.") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"run.dir={run.dir} is in use by another job. Wait for it, or choose another.") from None
        except OSError as error:
            console.warn(f"{run.dir} cannot be locked ({error.strerror}). See that no other job uses it.")
        yield lock.fileno()


def is_finished(run: Run, config: Config) -> bool:
    """Whether the folder already holds all that this config asks for."""
    if not _is_run(run) or run.result["status"] != "completed":
        return False
    before = run.config
    newly_exported = config.run.export and not before.run.export and not run.export_dir.exists()
    return not newly_exported and all(change.incidental for change in changes(before, config))


def begin_run(run: Run, config: Config) -> None:
    """Starts the record afresh if there are no weights to lose. Otherwise only checks that the run can go on."""
    if is_finished(run, config):
        return
    for name in ("config.yaml", "result.json", "metrics.jsonl", "checkpoints", "export"):
        if (run.dir / name).exists() and not _is_run(run):
            raise UserError(f"run.dir={run.dir} holds a {name} that is not from a run. Choose another folder.")
    for name in ("config.yaml", "result.json", "metrics.jsonl", "export", "checkpoints/step-*", "rehearsal"):
        remove_drafts(run.dir / name)
    if run.checkpoints:
        _require_resumable(run, config)
        return
    if _is_run(run) and (run.export_dir.exists() or run.result.get("step")):
        raise UserError(f"run.dir={run.dir} holds a run whose checkpoints are gone. It is kept: choose another folder.")
    result = {"format_version": FORMAT_VERSION, "status": "running", "step": 0, "resumed_from": None}
    if _is_run(run) and "tracker" in run.result and all(change.incidental for change in changes(run.config, config)):
        result["tracker"] = run.result["tracker"]
    _write_result(run, result)
    write_text(run.dir / "config.yaml", to_yaml(storable(config)), durable=True)
    write_text(run.metrics_file, "")


def reopen_run(run: Run, config: Config, step: int) -> list[Change]:
    """For a job that has proved able to go on from `step`. Until then, the record is left as it was."""
    changed = changes(run.config, config)
    result = {key: value for key, value in run.result.items() if key not in ("error", "val_loss")}
    history = [*result.get("resumes", ()), {"step": step, "changed": {key: [old, new] for key, old, new in changed}}]
    _write_result(run, result | {"status": "running", "step": step, "resumed_from": step, "resumes": history})
    write_text(run.dir / "config.yaml", to_yaml(storable(config)), durable=True)
    return changed


def _is_run(run: Run) -> bool:
    return (run.dir / "result.json").is_file() and {"format_version", "status"} <= run.result.keys()


def _require_resumable(run: Run, config: Config) -> None:
    changed, step, steps = changes(run.config, config), step_of(run.checkpoints[-1]), config.train.steps
    if refused := [f"  {change} ({change.objection})" for change in changed if change.objection]:
        raise UserError(
            "\n".join([f"run.dir={run.dir} holds a run at step {step}, which cannot go on with", *refused[:5]])
            + "\nRestore these settings to resume it, or choose another folder."
        )
    if steps < step:
        raise UserError(f"train.steps={steps}, but {run.dir} is at step {step}. Raise it, or choose another folder.")
    idle = [str(change) for change in changed if not change.incidental and change.key != "train.steps"]
    if idle and (steps == step or (run.result["status"] == "completed" and steps <= run.result["step"])):
        raise UserError(
            f"run.dir={run.dir} holds a finished run with other settings ({'; '.join(idle[:5])}), which is kept.\n"
            "Choose another folder, or raise train.steps to train on with the new settings."
        )
