"""The run folder: its layout, and how its config, result and metrics are read and written.

A run is everything in one `run.dir`, and a job is one launch of the command, so a run that was resumed has had several
jobs. docs/runs.md describes the files. `claim` has the rules by which a job starts or resumes a run.
"""

import json
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vidtune.config.redaction import storable
from vidtune.config.schema import Config
from vidtune.config.values import read_yaml, to_yaml
from vidtune.errors import UserError
from vidtune.runs.versions import read_versioned
from vidtune.utils.files import read_json, write_text

# The name of the run's config, and of the copy of it in each checkpoint.
CONFIG_FILE = "config.yaml"
# The training loop and the thread that writes checkpoints both update result.json.
_result_lock = threading.Lock()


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
        samples/real/              The dataset's clips whose captions or first frames the samples use.
        samples/inputs/            The samples' named inputs, such as their control videos.
        loras/                     A LoRA file from each save, with `checkpoint.keep_lora`.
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

        Raises:
            UserError: If the file is missing or has a damaged line.
        """
        try:
            lines = self.metrics_file.read_text(encoding="utf-8").split("\n")
            # Whatever follows the last newline is a line that is still being written.
            return [json.loads(line) for line in lines[:-1]]
        except (OSError, ValueError) as error:
            raise UserError(f"{self.metrics_file} is missing or damaged. Resuming the run repairs it.") from error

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
        return best_checkpoint(self, self.metrics)

    @property
    def config_file(self) -> Path:
        """The path of config.yaml."""
        return self.dir / CONFIG_FILE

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
    def lora_dir(self) -> Path:
        """The folder that holds a LoRA file from each save, if `checkpoint.keep_lora` is set."""
        return self.dir / "loras"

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


def best_checkpoint(run: Run, metrics: Iterable[dict[str, Any]]) -> Path:
    """Return the kept checkpoint with the lowest held-out loss in `metrics`, and raise UserError if none has one."""
    by_step = {step_of(path): path for path in run.checkpoints}
    step = best_step(held_out_losses(metrics), by_step)
    if step is None:
        raise UserError(f"No checkpoint of {run.dir} has a val_loss, so none is the best. Use the last one.")
    return by_step[step]


def update_result(run: Run, **fields: Any) -> None:
    """Add or replace fields of result.json. Several threads of one process may call this at once."""
    with _result_lock:
        write_result(run, run.result | fields)


def write_result(run: Run, result: Mapping[str, Any]) -> None:
    """Replace result.json."""
    write_text(run.result_file, json.dumps(result, indent=2, ensure_ascii=False) + "\n", durable=True)


def write_config(folder: Path, config: Config) -> None:
    """Write config.yaml, without the secrets in its URLs, into a run's folder or a checkpoint's."""
    write_text(folder / CONFIG_FILE, to_yaml(storable(config)), durable=True)


def _read_result(run: Run) -> dict[str, Any]:
    return read_versioned("run", read_json(run.result_file), run.result_file)
