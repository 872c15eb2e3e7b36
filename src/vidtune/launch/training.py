"""The parent's side of training: claims the run folder, has `launcher` run the job, and records how it ended."""

import contextlib
import shlex
import tempfile
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path

from vidtune.config.epochs import length_key
from vidtune.config.redaction import storable
from vidtune.config.schema import Config
from vidtune.config.text_values import shell_override
from vidtune.config.validate import resolve_config
from vidtune.errors import UserError
from vidtune.export.contents import find_damage
from vidtune.launch import cluster
from vidtune.launch.environment import process_count
from vidtune.launch.launcher import JobKilled, run_job
from vidtune.runs.attempts import AFTER_FAILURE, IF_KILLED, Attempt
from vidtune.runs.choices import changes_by_user, keep_numerics
from vidtune.runs.claim import claim_run, is_finished, keep_data_conventions, keep_epoch_size
from vidtune.runs.folder import Run, step_of, update_result
from vidtune.runs.recovery import stored_config, stored_result
from vidtune.utils import console
from vidtune.utils.signals import Interrupted


def train(config: Config, config_dirs: Iterable[str | Path] = ()) -> Run:
    """Train in child processes and return the finished run. If `run.dir` holds part of the run, it is resumed.

    Args:
        config: The job's config. Without `run.dir`, the run gets a new folder under `outputs/`.
        config_dirs: The folders given with `--config-dir`, from which the workers may import an adapter.

    Raises:
        UserError: If the job is refused or fails.
        Interrupted: If a signal stops the job. This is a KeyboardInterrupt.
    """
    config_dirs = list(config_dirs)  # They may be read several times.
    config = resolve_config(config)
    cluster.refuse_conflicts(config.strategy.processes)
    config.run.dir = config.run.dir or new_run_dir()
    run = Run(Path(config.run.dir))
    keep_data_conventions(run, config)
    keep_epoch_size(run, config)
    keep_numerics(run, config)

    # Only rank 0 touches the run folder, so the ranks need not agree on its name.
    if cluster.rank() == 0 and is_finished(run, config):
        _say_already_finished(run, config, config_dirs)
        if config.data.source != "demo":  # The demo's clips follow from the config.
            with contextlib.suppress(UserError):  # The run is finished, whatever becomes of this check.
                run_job("compare_data", config)
        if cluster.under_launcher():
            # The other ranks have started their workers, which wait for rank 0 to tell them that the run is finished.
            run_job("train", config, config_dirs)
        return run

    _run_attempts(run, config, config_dirs)
    return run


def new_run_dir() -> str:
    """Return an absolute path for a new run under `outputs/`, named by date and time. The folder is not created."""
    return str(Path("outputs", f"{datetime.now():%Y-%m-%d/%H-%M-%S.%f}").absolute())


def _say_already_finished(run: Run, config: Config, config_dirs: Iterable[str | Path]) -> None:
    key = length_key(config.train)
    console.say(f"{run.dir} finished at step {run.result['step']} and is left as it is. Raise {key} to go on.")
    ignored = changes_by_user(run, run.config, config)
    if ignored:
        console.say(f"So these had no effect: {'; '.join(map(str, ignored))}")
    if config.run.export and (damage := find_damage(run.export_dir)):
        command = _command("export", run, config_dirs)
        remedy = f"To write it again: {command}" if run.checkpoints else "No checkpoint is left to write it again from."
        console.warn(f"{run.export_dir} cannot be used: {damage}. {remedy}")


def _run_attempts(run: Run, config: Config, config_dirs: Iterable[str | Path]) -> None:
    """Run this process's workers, and start them again for as long as they ask to fall back to other settings."""
    is_first = cluster.rank() == 0
    processes = process_count(config)
    attempt = None
    while True:
        with contextlib.ExitStack() as stack:
            # The ranks inherit the lock, so the folder stays closed to other jobs while any of them could write to it.
            locks = [stack.enter_context(claim_run(run, config))] if is_first else []
            if is_first:
                stack.enter_context(_recording_end(run, config, config_dirs))
            requests = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="vidtune-")))
            arguments = {"requests": str(requests), "attempt": attempt, "own_parent": cluster.under_launcher()}
            try:
                run_job("train", config, config_dirs, processes, locks, **arguments)
                return
            except UserError as error:
                attempt = Attempt.read(requests / AFTER_FAILURE)
                if attempt is None and isinstance(error, JobKilled):
                    attempt = Attempt.read(requests / IF_KILLED)
                if attempt is None:
                    raise
        console.warn(f"{attempt.reason}. vidtune had chosen the settings, so the job starts again with others.")


@contextlib.contextmanager
def _recording_end(run: Run, config: Config, config_dirs: Iterable[str | Path]) -> Iterator[None]:
    """If the job does not finish, record that in result.json and add how to resume to the error's message."""
    try:
        yield
    except UserError as error:
        recorded = _record_end(run, status="failed", error=str(error))
        keep_epoch_size(run, config)  # The job may have counted it.
        if recorded and 0 < _last_saved_step(run) < config.train.steps:
            error.args = (f"{error}\n{_how_to_resume(run, config, config_dirs)}",)
        raise
    except Interrupted as stop:
        _record_end(run, status="interrupted")
        keep_epoch_size(run, config)
        stop.args = (f"{stop} {_how_to_resume(run, config, config_dirs)}",)
        raise
    except BaseException:
        # A signal handler of the calling program, such as submitit's, has exited once the job had stopped.
        _record_end(run, status="interrupted")
        raise


def _record_end(run: Run, **fields: str) -> bool:
    """Add the fields to result.json if it says that the run is running, and return whether it did say so.

    It does not if the job ended before it had reopened the run to resume it. The earlier job's result is then kept.
    """
    result = stored_result(run)
    if result is None or result["status"] != "running":
        return False
    # On a full disk, the job's own error matters more than this one.
    with contextlib.suppress(OSError):
        update_result(run, **fields)
    return True


def _last_saved_step(run: Run) -> int:
    return max(map(step_of, run.checkpoints), default=0)


def _how_to_resume(run: Run, config: Config, config_dirs: Iterable[str | Path]) -> str:
    step = _last_saved_step(run)
    saved = f"Step {step} is saved" if step else "No step is saved yet"
    stored = stored_config(run)
    if cluster.under_launcher() or stored is None or storable(config) != config or changes_by_user(run, stored, config):
        # The folder knows neither the launcher nor the secrets in URLs, and a job may stop before storing its settings.
        return f"{saved}. To go on, run the same command with {shell_override('run.dir', run.dir)}"
    return f"{saved}. To go on, run: {_command('resume', run, config_dirs)}"


def _command(verb: str, run: Run, config_dirs: Iterable[str | Path]) -> str:
    flags = [word for folder in config_dirs for word in ("--config-dir", str(folder))]
    return shlex.join(["vidtune", verb, str(run.dir), *flags])
