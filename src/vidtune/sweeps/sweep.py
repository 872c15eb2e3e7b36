"""A whole sweep: its folder, the hand-over to Hydra, and the table and exit status that end it."""

import contextlib
import shlex
import tempfile
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hydra.core.override_parser.types import Quote, QuotedString
from omegaconf import DictConfig, OmegaConf

from vidtune import cluster, console
from vidtune.config.compose import parse_override, through_hydra
from vidtune.config.values import literal
from vidtune.errors import UserError
from vidtune.processes import Interrupted
from vidtune.reports import jobs, ranking, reading, summary
from vidtune.sweeps.names import key_of, sweep_folder
from vidtune.sweeps.task import Start, Task


def sweep(verb: str, start: Start, overrides: list[str], settings: DictConfig, answer: dict[str, Any]) -> None:
    """Fills `answer` even when it raises, as it does if any job failed. `settings` is the `hydra` node."""
    if cluster.under_launcher():
        raise UserError("A sweep starts its own processes. Run it without torchrun or `accelerate launch`.")
    if placed := [text for text in overrides if key_of(text) == "run.dir"]:
        raise UserError(f"{placed[0]} cannot place a sweep's jobs. Use hydra.sweep.dir instead.")
    optimising = not settings.sweeper._target_.endswith(".BasicSweeper")
    if optimising and verb != "train":
        raise UserError(f"That sweeper minimises held-out loss, which `vidtune {verb}` does not measure. Remove it.")
    params: Any = OmegaConf.to_container(settings.sweeper).get("params") or {}  # type: ignore[union-attr]
    listed = [*(f"{key}={value}" for key, value in params.items()), *overrides]
    swept = list(dict.fromkeys(key_of(text) for text in listed if parse_override(text).is_sweep_override()))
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


def _notes(folder: Path, launch: str) -> Sequence[jobs.JobNote]:
    """Of this command's jobs, in the order in which they ended."""
    notes = []
    files = [found / jobs.FILE for found in reading.run_folders(folder) if (found / jobs.FILE).is_file()]
    for file in sorted(files, key=lambda file: file.stat().st_mtime_ns):
        with contextlib.suppress(UserError):  # A damaged note is from an earlier command, and the table names it.
            notes.append(jobs.JobNote.read(file.parent))
    return [note for note in notes if note.launch == launch]


def _show_ranking(folder: Path) -> None:
    summary.show(ranking.rank(reading.read_runs([folder])))
    console.say(f"For curves and samples side by side: vidtune report {shlex.quote(str(folder))}")
