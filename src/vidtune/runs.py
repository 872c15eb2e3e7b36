"""The run folder: its layout, its record and its lock. docs/runs.md describes the format."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vidtune.config.schema import Config
from vidtune.config.values import read_yaml, to_yaml
from vidtune.errors import UserError
from vidtune.files import read_json, write_text

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Run:
    """A run folder."""

    dir: Path

    @property
    def config(self) -> Config:
        if not (self.dir / "result.json").is_file():
            raise UserError(f"{self.dir} is not a run folder: it has no result.json.")
        if (version := self.result.get("format_version")) != FORMAT_VERSION:
            raise UserError(f"{self.dir} has format version {version}, not {FORMAT_VERSION}. Upgrade vidtune.")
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
        return sorted(self.checkpoint_dir.glob("step-*"))

    @property
    def export_dir(self) -> Path:
        return self.dir / "export"


def record(run: Run, **fields: Any) -> None:
    """Adds to result.json."""
    _write_result(run, run.result | fields)


def _write_result(run: Run, result: dict[str, Any]) -> None:
    write_text(run.dir / "result.json", json.dumps(result, indent=2, ensure_ascii=False) + "\n")


@contextmanager
def start(config: Config) -> Iterator[Run]:
    """Holds the folder for one job. A folder whose earlier job saved no weights is started afresh."""
    assert config.run.dir is not None
    run = Run(Path(config.run.dir))
    lock = FileLock(run.dir / ".lock")
    try:
        run.dir.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        raise UserError(f"run.dir={run.dir} is in use by another job. Choose another folder.") from None
    except OSError as error:
        raise UserError(f"run.dir={run.dir} cannot be written: {error.strerror}. Choose another folder.") from error
    try:
        _require_nothing_to_lose(run)
        _write_result(run, {"format_version": FORMAT_VERSION, "status": "running", "step": 0, "resumed_from": None})
        write_text(run.dir / "config.yaml", to_yaml(config))
        write_text(run.metrics_file, "")
        yield run
    finally:
        lock.release()


def _require_nothing_to_lose(run: Run) -> None:
    if run.checkpoints or run.export_dir.exists():
        raise UserError(f"run.dir={run.dir} already holds trained weights, which are kept. Choose another folder.")
    if (run.dir / "result.json").is_file() and {"format_version", "status"} <= run.result.keys():
        return
    for name in ("config.yaml", "result.json", "metrics.jsonl"):
        if (run.dir / name).exists():
            raise UserError(f"run.dir={run.dir} holds a {name} that is not from a run. Choose another folder.")
