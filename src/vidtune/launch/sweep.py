"""A whole sweep: its folder, the hand-over to Hydra, and the table and exit status that end it."""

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

from vidtune.config.changes import without_secrets
from vidtune.config.compose import parse_override, through_hydra, to_config
from vidtune.config.schema import Config
from vidtune.config.values import literal
from vidtune.errors import UserError
from vidtune.launch import cluster
from vidtune.reporting.ranking import print_ranking, rank_runs
from vidtune.reporting.reading import read_runs, run_folders
from vidtune.runs.records import SWEEP_JOB_FILE, SweepJob, held_out_records
from vidtune.utils import console
from vidtune.utils.signals import Interrupted

_READABLE = 80


def sweep_folder(overrides: Sequence[str], swept: Collection[str]) -> Path:
    """The swept values do not count, so a sweep that is widened or narrowed keeps its folder."""
    fixed = [text for text in overrides if job_key(text) not in swept and not job_key(text).startswith("hydra")]
    return Path("multirun", _name(swept, [*_canonical(fixed), *sorted(swept)]))


def job_folder(sweep: Path, overrides: Sequence[str], swept: Collection[str]) -> Path:
    name = _name([text for text in overrides if job_key(text) in swept], _canonical(overrides))
    # The same job may have been part of a sweep over other keys.
    return next(sweep.glob(f"*{name[-8:]}"), sweep / name)


def job_key(text: str) -> str:
    return parse_override(text).key_or_group


def _canonical(overrides: Iterable[str]) -> list[str]:
    """Neither their order nor the spelling of a number matters."""
    parsed = {override.key_or_group: override for override in map(parse_override, overrides)}
    return [f"{'~' * one.is_delete()}{key}={one.get_value_element_as_str()}" for key, one in sorted(parsed.items())]


def _name(words: Iterable[str], identity: list[str]) -> str:
    # A URL that has been signed anew is still the same data.
    words, identity = map(without_secrets, words), list(map(without_secrets, identity))
    # No = or comma: a name has to pass as a value in an override, such as model.path=FOLDER/export.
    readable = "_".join(re.sub(r"[^A-Za-z0-9._]+", "-", word).strip("-.") for word in words)[:_READABLE]
    return f"{readable}_{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]}".lstrip("_")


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
        note = SweepJob(list(map(without_secrets, overrides)), self.launch)
        with _taking_turns(folder):
            note.write(folder)
            try:
                note.answer = self._run(composed, folder)
            except UserError as error:
                note.error = without_secrets(str(error))
                cluster.report(note.error)
            note.write(folder)
        if self.optimising and note.answer is not None and not held_out_records(folder):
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


def sweep(verb: str, start: Start, overrides: list[str], settings: DictConfig, answer: dict[str, Any]) -> None:
    """Fills `answer` even when it raises, as it does if any job failed. `settings` is the `hydra` node."""
    if cluster.under_launcher():
        raise UserError("A sweep starts its own processes. Run it without torchrun or `accelerate launch`.")
    if placed := [text for text in overrides if job_key(text) == "run.dir"]:
        raise UserError(f"{placed[0]} cannot place a sweep's jobs. Use hydra.sweep.dir instead.")
    optimising = not settings.sweeper._target_.endswith(".BasicSweeper")
    if optimising and verb != "train":
        raise UserError(f"That sweeper minimises held-out loss, which `vidtune {verb}` does not measure. Remove it.")
    params: Any = OmegaConf.to_container(settings.sweeper).get("params") or {}  # type: ignore[union-attr]
    listed = [*(f"{key}={value}" for key, value in params.items()), *overrides]
    swept = list(dict.fromkeys(job_key(text) for text in listed if parse_override(text).is_sweep_override()))
    task = Task(start, swept, uuid.uuid4().hex, optimising)
    with contextlib.ExitStack() as stack:
        folder = Path(settings.sweep.dir or sweep_folder(listed, swept)).expanduser().absolute()
        if verb != "train" and not settings.sweep.dir:
            # Such jobs leave nothing worth keeping. It is made here, where a cluster's nodes can reach it.
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix=".sweep-", dir=Path.cwd())))
        _make(folder)
        try:
            place = QuotedString(literal(str(folder)), Quote.single).with_quotes()
            through_hydra(task, ["--multirun", *overrides, f"hydra.sweep.dir={place}"])
        except Interrupted as stop:
            stop.args = (f"{str(stop).partition('.')[0]}. The same command goes on from where the sweep stopped.",)
            raise
        finally:
            notes = _notes(folder, task.launch)
            answer["jobs"] = [{"overrides": n.overrides, "error": n.error, **(n.answer or {})} for n in notes]
            if verb == "train" and notes:
                answer["dir"] = str(folder)
                _show_ranking(folder)
    if failed := [note for note in notes if note.answer is None]:
        again = " The same command tries them again, and skips the rest." * (verb == "train")
        raise UserError(f"{len(failed)} of the sweep's {len(notes)} jobs failed.{again}")
    if verb == "plan":
        answer["fits"] = all(job["fits"] for job in answer["jobs"])


def _make(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(f"hydra.sweep.dir={folder} cannot be made: {error.strerror}. Choose another folder.") from error


def _notes(folder: Path, launch: str) -> Sequence[SweepJob]:
    """Of this command's jobs, in the order in which they ended."""
    notes = []
    files = [found / SWEEP_JOB_FILE for found in run_folders(folder) if (found / SWEEP_JOB_FILE).is_file()]
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        with contextlib.suppress(UserError):  # A damaged note is from an earlier command, and the table names it.
            notes.append(SweepJob.read(file.parent))
    return [note for note in notes if note.launch == launch]


def _show_ranking(folder: Path) -> None:
    print_ranking(rank_runs(read_runs([folder])))
    console.say(f"For curves and samples side by side: vidtune report {shlex.quote(str(folder))}")
