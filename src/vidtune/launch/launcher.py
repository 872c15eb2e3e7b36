"""The parent's side of a job: describes it in a job folder, starts its workers and reads how they ended.

Each job runs in fresh processes, so that a crash costs one job and no state leaks between jobs. `worker` is the other
side, and lists the files of the job folder.
"""

import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vidtune.config.schema import Config
from vidtune.config.search import outside_dirs
from vidtune.config.values import to_yaml
from vidtune.errors import UserError, out_of_memory
from vidtune.launch import cluster
from vidtune.launch.environment import worker_environments
from vidtune.launch.processes import JobExit, run_ranks
from vidtune.utils.console import last_activity
from vidtune.utils.files import read_json
from vidtune.utils.signals import RESUMABLE, Interrupted


class JobKilled(UserError):
    """A rank has been ended by SIGKILL, which the parent did not send."""


def run_job(
    verb: str,
    config: Config,
    config_dirs: Iterable[str | Path] = (),
    processes: int = 1,
    inherited: Sequence[int] = (),
    **arguments: Any,
) -> dict[str, Any]:
    """Call `vidtune.jobs.VERB.run(config, **arguments)` in child processes, and wait for them to end.

    Args:
        verb: The name of a module in `vidtune.jobs`.
        config: The job's resolved config.
        config_dirs: The folders given with `--config-dir`, from which the workers may import an adapter.
        processes: How many ranks to start.
        inherited: File descriptors that stay open in the workers.
        **arguments: Further arguments of the job's `run`, which must be serializable as JSON.

    Returns:
        What the job's `run` returned on rank 0, which is what `--json` prints. Under an outside launcher, the other
        ranks get an empty dictionary.

    Raises:
        UserError: If any rank fails. It carries the message of the first one that did.
        Interrupted: If a signal stops the job.
    """
    cluster.refuse_conflicts(config.strategy.processes)
    with tempfile.TemporaryDirectory(prefix="vidtune-") as name:
        job_folder = Path(name)
        request = {
            "verb": verb,
            "import_dirs": [str(path) for path in outside_dirs(config_dirs)],
            "arguments": arguments,
            "parent": os.getpid(),
        }
        try:
            (job_folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
            (job_folder / "request.json").write_text(json.dumps(request))
        except OSError as error:
            raise UserError(
                f"{job_folder.parent} cannot be written: {error.strerror}. Set TMPDIR to another folder."
            ) from error

        # -P keeps the working directory off sys.path. It may be someone else's run folder, whose code must not run.
        command = [sys.executable, "-P", "-m", "vidtune.launch.worker", name]
        job_exit = run_ranks(command, worker_environments(processes, job_folder), inherited)

        _require_success(verb, job_folder, job_exit)
        answer_file = job_folder / "answer.json"
        return read_json(answer_file) if answer_file.exists() else {}


def _require_success(verb: str, job_folder: Path, job_exit: JobExit) -> None:
    """Raise the exception that explains how the job ended, unless it succeeded."""
    if job_exit.status == -signal.SIGKILL and not job_exit.signal:
        activity = last_activity(job_folder, job_exit.rank)
        raise JobKilled(
            out_of_memory("The job was killed, most often because the host ran out of memory", activity, True)
        )

    # When one rank ends, the others fail in their next collective call. So only the earliest message gives the cause.
    first_end = min(job_folder.glob("end-*"), default=None)
    if first_end and first_end.suffix == ".error":
        message = first_end.read_text(encoding="utf-8")
        raise UserError(message or f"The job failed, as it says above. {job_folder.parent} is full: set TMPDIR.")

    # The signal may have been sent to this process, or directly to a worker. But after a rank has died without a word,
    # the others report the signal with which they were stopped, and that job must not look as if it can be requeued.
    died = job_exit.status < 0 or (job_exit.status != RESUMABLE and not any(job_folder.glob("end-*.error")))
    signal_number = job_exit.signal
    if not signal_number and first_end and not died:
        signal_number = int(first_end.suffix.removeprefix("."))
    if signal_number:
        raise Interrupted(signal_number, RESUMABLE if verb == "train" else 128 + signal_number)

    if job_exit.status < 0:
        activity = last_activity(job_folder, job_exit.rank)
        cause = signal.strsignal(-job_exit.status)
        raise UserError(f"The job crashed ({cause}){f', while {activity}' if activity else ''}.")
    if job_exit.status:
        raise UserError(f"The job ended with status {job_exit.status} and left no message.")
