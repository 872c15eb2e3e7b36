"""A sweep (`--multirun`): the names of its folders, the hand-over to Hydra, and the ranking that ends it.

Folders are named after the overrides and not after the time. Repeating a command therefore finds the same runs, skips
those that have finished and resumes the others.
"""

import contextlib
import fcntl
import hashlib
import json
import math
import re
import shlex
import tempfile
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import CompactHydraException
from omegaconf import DictConfig, OmegaConf

from vidtune.config.compose import hydra_output_dir, through_hydra, to_config
from vidtune.config.overrides import parse_override
from vidtune.config.redaction import without_secrets
from vidtune.config.schema import Config
from vidtune.config.values import literal
from vidtune.errors import UserError
from vidtune.launch import cluster
from vidtune.reporting.ranking import print_ranking, rank_runs
from vidtune.reporting.reading import read_runs, run_folders
from vidtune.runs.records import SWEEP_JOB_FILE, SweepJob, held_out_records
from vidtune.utils import console
from vidtune.utils.signals import Interrupted

# A function that runs one job and returns its answer, or raises UserError.
StartJob = Callable[[Config], dict[str, Any]]

# A folder's name is a readable part followed by a hash. Changing either length would orphan existing sweeps.
_READABLE_LENGTH = 80
_HASH_LENGTH = 8
_NO_LOSS_MESSAGE = (
    "Error: This job has no held-out loss for the sweeper to minimize.\n"
    "Keep validation on, and give it clips with data.holdout or data.holdout_path."
)


def sweep(verb: str, start: StartJob, overrides: list[str], settings: DictConfig, answer: dict[str, Any]) -> None:
    """Run every job of a sweep. A job that fails does not stop the others. After training, print the ranked runs.

    Args:
        verb: What each job does, such as "train" or "plan".
        start: The function that runs one job.
        overrides: The command's overrides, including those that list several values.
        settings: The `hydra` node of the composed config.
        answer: What `--json` prints. It is filled in place, so that it has the jobs even when this function raises.

    Raises:
        UserError: If the sweep cannot start, or at its end if any job failed.
        Interrupted: If a signal stops the sweep.
    """
    # Any sweeper but Hydra's own chooses the next jobs by the losses of earlier ones, as Optuna's does.
    optimizing = not settings.sweeper._target_.endswith(".BasicSweeper")
    _require_sweepable(verb, overrides, optimizing)

    all_overrides = [*_sweeper_overrides(settings), *overrides]
    swept_keys = _swept_keys(all_overrides)
    task = SweepTask(start, swept_keys, launch=uuid.uuid4().hex, optimizing=optimizing)

    with contextlib.ExitStack() as stack:
        if verb == "train" or settings.sweep.dir:
            folder = Path(settings.sweep.dir or sweep_folder(all_overrides, swept_keys)).expanduser().absolute()
        else:
            # Other verbs leave nothing worth keeping. A cluster's nodes can reach the working directory, unlike /tmp.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".sweep-", dir=Path.cwd())))
        _make_folder(folder)
        try:
            quoted_folder = QuotedString(literal(str(folder)), Quote.single).with_quotes()
            through_hydra(task, ["--multirun", *overrides, f"hydra.sweep.dir={quoted_folder}"])
        except Interrupted as stop:
            # The first sentence names the signal. The rest says how to resume one job, which does not apply here.
            cause = str(stop).partition(".")[0]
            stop.args = (f"{cause}. The same command goes on from where the sweep stopped.",)
            raise
        finally:
            jobs = _read_jobs(folder, task.launch)
            answer["jobs"] = [{"overrides": job.overrides, "error": job.error, **(job.answer or {})} for job in jobs]
            if verb == "train" and jobs:
                answer["dir"] = str(folder)
                ranking = rank_runs(read_runs([folder]))
                answer["caveats"] = ranking.all_caveats
                print_ranking(ranking)
                console.say(f"For curves and samples side by side: vidtune report {shlex.quote(str(folder))}")

    failed = [job for job in jobs if job.answer is None]
    if failed:
        message = f"{len(failed)} of the sweep's {len(jobs)} jobs failed."
        if verb == "train":
            message += " The same command tries them again, and skips the rest."
        raise UserError(message)
    if verb == "plan":
        answer["fits"] = all(job["fits"] for job in answer["jobs"])


@dataclass(frozen=True)
class SweepTask:
    """The function that Hydra calls for each job. A launcher may pickle it and call it on another node."""

    start: StartJob
    swept_keys: list[str]
    # The id that marks the job.json files of this command's jobs.
    launch: str
    # Whether the sweeper chooses the next jobs by what this task returns.
    optimizing: bool

    def __call__(self, composed: DictConfig) -> float:
        """Run one job, record it in its job.json and return its held-out loss.

        A job that fails or has no loss gives infinity, because an exception or a NaN would end an Optuna study.
        """
        hydra = HydraConfig.get()
        # These stay unresolved, since an override may hold an interpolation that works only in the job's config.
        overrides: Any = OmegaConf.to_container(hydra.overrides.task)
        folder = hydra_output_dir()
        # "." is vidtune's default. A user who sets hydra.sweep.subdir names the jobs' folders instead.
        if hydra.sweep.subdir == ".":
            folder = job_folder(folder, overrides, self.swept_keys)

        job = SweepJob([without_secrets(text) for text in overrides], self.launch)
        with _wait_for_folder(folder):
            job.write(folder)
            try:
                job.answer = self._run(composed, overrides, folder)
            except UserError as error:
                job.error = without_secrets(str(error))
                cluster.print_error(job.error)
            job.write(folder)

        if job.answer is None:
            return math.inf
        if self.optimizing and not held_out_records(folder):
            raise CompactHydraException(_NO_LOSS_MESSAGE)
        loss = job.answer.get("val_loss")
        return math.inf if loss is None else loss

    def _run(self, composed: DictConfig, overrides: list[str], folder: Path) -> dict[str, Any]:
        config = to_config(composed, overrides=overrides)
        if config.run.dir is not None:
            raise UserError(f"run.dir={config.run.dir} cannot place a sweep's jobs. Use hydra.sweep.dir instead.")
        if self.optimizing and not (config.validation.enabled and config.validation.clips):
            # Unlike a UserError, this ends the whole study.
            raise CompactHydraException(_NO_LOSS_MESSAGE)
        config.run.dir = str(folder)
        return self.start(config)


def sweep_folder(overrides: Sequence[str], swept: Collection[str]) -> Path:
    """Return a sweep's default folder under `multirun/`, given its overrides and the keys that it sweeps.

    The name depends on the fixed overrides and on which keys are swept, but not on their values or on Hydra's settings.
    So a sweep that is widened or narrowed keeps its folder.
    """
    fixed = [text for text in overrides if _key(text) not in swept and not _key(text).startswith("hydra")]
    return Path("multirun", _folder_name(swept, [*_canonical(fixed), *sorted(swept)]))


def job_folder(sweep: Path, overrides: Sequence[str], swept: Collection[str]) -> Path:
    """Return the run folder of one job inside the sweep's folder, given the job's overrides and the swept keys."""
    swept_overrides = [text for text in overrides if _key(text) in swept]
    name = _folder_name(swept_overrides, _canonical(overrides))
    # If the same job was part of a sweep over other keys, its folder has the same hash after another readable part.
    return next(sweep.glob(f"*{name[-_HASH_LENGTH:]}"), sweep / name)


def _folder_name(labels: Iterable[str], identity: Iterable[str]) -> str:
    """Return a name that shows the labels, and ends in a hash of `identity`."""
    # The name must be valid in an override such as model.path=FOLDER/export, so it can hold no "=" and no comma.
    words = [re.sub(r"[^A-Za-z0-9._]+", "-", without_secrets(label)).strip("-.") for label in labels]
    readable = "_".join(words)[:_READABLE_LENGTH]
    # A URL with a new signature still leads to the same data, so secrets are left out of the hash too.
    hashed = json.dumps([without_secrets(text) for text in identity])
    digest = hashlib.sha256(hashed.encode()).hexdigest()[:_HASH_LENGTH]
    return f"{readable}_{digest}".lstrip("_")


def _canonical(overrides: Iterable[str]) -> list[str]:
    """Return the overrides in a form that depends neither on their order nor on how a number is spelled."""
    # Of several overrides of one key, the last one wins.
    by_key = {override.key_or_group: override for override in map(parse_override, overrides)}
    canonical = []
    for key, override in sorted(by_key.items()):
        prefix = "~" if override.is_delete() else ""
        canonical.append(f"{prefix}{key}={override.get_value_element_as_str()}")
    return canonical


def _key(override: str) -> str:
    return parse_override(override).key_or_group


def _require_sweepable(verb: str, overrides: Sequence[str], optimizing: bool) -> None:
    if cluster.under_launcher():
        raise UserError("A sweep starts its own processes. Run it without torchrun or `accelerate launch`.")
    for text in overrides:
        if _key(text) == "run.dir":
            raise UserError(f"{text} cannot place a sweep's jobs. Use hydra.sweep.dir instead.")
    if optimizing and verb != "train":
        raise UserError(f"That sweeper minimizes held-out loss, which `vidtune {verb}` does not measure. Remove it.")


def _sweeper_overrides(settings: DictConfig) -> list[str]:
    """Return the overrides that a config file lists under `hydra.sweeper.params`."""
    sweeper: Any = OmegaConf.to_container(settings.sweeper)
    params = sweeper.get("params") or {}
    return [f"{key}={value}" for key, value in params.items()]


def _swept_keys(overrides: Iterable[str]) -> list[str]:
    """Return the keys that are given several values, each once, in the order in which they first appear."""
    keys = [override.key_or_group for override in map(parse_override, overrides) if override.is_sweep_override()]
    return list(dict.fromkeys(keys))


def _make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"hydra.sweep.dir={folder} cannot be made: {error.strerror}. Choose another folder.") from error


@contextlib.contextmanager
def _wait_for_folder(folder: Path) -> Iterator[None]:
    """Hold a lock on a job's folder, waiting first for any other job of a sweep that holds it.

    An Optuna study may suggest the same job twice in one batch. The second then waits and finds the run finished,
    whereas the run's own lock would refuse it.
    """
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


def _read_jobs(folder: Path, launch: str) -> list[SweepJob]:
    """Return the records of the jobs that this command started, in the order in which they ended."""
    files = [found / SWEEP_JOB_FILE for found in run_folders(folder) if (found / SWEEP_JOB_FILE).is_file()]
    jobs = []
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        # A damaged record is from an earlier command, and the ranking names it.
        with contextlib.suppress(UserError):
            jobs.append(SweepJob.read(file.parent))
    return [job for job in jobs if job.launch == launch]
