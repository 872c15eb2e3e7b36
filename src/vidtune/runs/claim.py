"""How a job takes a run folder: it locks it, and then starts a run in it, resumes one or is refused."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from vidtune.config.changes import Change, changes
from vidtune.config.epochs import length_is_known, length_key, resolve_length
from vidtune.config.schema import Config
from vidtune.errors import UserError
from vidtune.runs import recovery
from vidtune.runs.choices import keep_numerics
from vidtune.runs.folder import Run, step_of, write_config, write_result
from vidtune.runs.versions import current_version
from vidtune.utils import console
from vidtune.utils.files import remove_temporaries, set_aside, write_text

_MAX_CHANGES_SHOWN = 5
# What a job may write or delete in its folder. A folder that is not a run yet must hold none of these.
_OWN_PATTERNS = (
    "config.yaml",
    "result.json",
    "metrics.jsonl",
    "checkpoints",
    "export",
    "validation/step-*",
    "samples/step-*",
    "report.html",
    "deepspeed.json",
    "profile.json.gz",
)
# The job compares the weights that these lead to, so a finished run can be told where its base model has gone.
_BASE_LOCATION = ("model.path", "model.revision", "model.components", "model.loras")


@contextmanager
def start_run(config: Config) -> Iterator[Run]:
    """Claim `config.run.dir` as `claim_run` does and yield its `Run`, for a job that trains in this process."""
    run = Run(Path(str(config.run.dir)))
    keep_data_conventions(run, config)
    keep_epoch_size(run, config)
    keep_numerics(run, config)
    with claim_run(run, config):
        yield run


def keep_data_conventions(run: Run, config: Config) -> None:
    """Turn `data.conventions` off in `config`, in place, if the run has trained without them.

    Runs from before that key did so by default, and the command that began one has to resume it in the same order.
    The inputs that the run has done without stay off too, unless `data.inputs` now says where they are.
    """
    if config.data.conventions and (run.checkpoints or (recovery.stored_result(run) or {}).get("step")):
        previous = recovery.stored_config(run)
        config.data.conventions = previous is None or previous.data.conventions
        if previous:
            left_out = {name: None for name, place in previous.data.inputs.items() if place is None}
            config.data.inputs = left_out | config.data.inputs


def keep_epoch_size(run: Run, config: Config) -> None:
    """Give `config`, in place, the size of an epoch that the run has trained with, and the steps that follow from it.

    So `train.epochs` means the same number of steps in every job of a run, even if the dataset has changed.
    """
    if length_is_known(config.train):
        return
    has_trained = run.checkpoints or (recovery.stored_result(run) or {}).get("step")
    if has_trained and (previous := recovery.stored_config(run)):
        config.train.epoch_size = previous.train.epoch_size
        resolve_length(config)


def record_epoch_size(run: Run, config: Config) -> None:
    """Store the length of a new run once its job has counted an epoch, or check it against an older run's step."""
    if run.checkpoints:
        _require_resumable(run, config)
    else:
        write_config(run.dir, config)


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
    _refuse_foreign_files(run)  # This comes first, so that someone else's folder does not even get a lock file.
    with _lock_folder(run) as descriptor:
        if not is_finished(run, config):
            with _writing_to(run):
                _remove_partial_writes(run)
                if run.checkpoints:
                    recovery.warn_if_config_is_lost(run)
                    _require_resumable(run, config)
                    _rebuild_lost_result(run)
                else:
                    _start_from_scratch(run, config)
        yield descriptor


def is_finished(run: Run, config: Config) -> bool:
    """Return whether the folder already holds everything that this config asks for."""
    result = recovery.stored_result(run)
    if result is None or result["status"] != "completed":
        return False
    previous = recovery.config_in(run.dir)
    if previous is None:
        return False  # A job with no step left to take writes config.yaml again.
    export_is_missing = config.run.export and not previous.run.export and not run.export_dir.exists()
    return not export_is_missing and _same_training(previous, config)


def reopen_run(run: Run, config: Config, step: int) -> list[Change]:
    """Record that a job resumes the run from `step`, and return the settings in which it differs from the last job.

    Call this only once the job has proved that it can resume, so that a job which is refused changes nothing.
    """
    changed = changes(recovery.stored_config(run) or config, config)
    result = {key: value for key, value in run.result.items() if key not in ("error", "val_loss")}
    this_resume = {"step": step, "changed": {key: [old, new] for key, old, new in changed}}
    resumes = [*result.get("resumes", ()), this_resume]
    write_result(run, result | {"status": "running", "step": step, "resumed_from": step, "resumes": resumes})
    if recovery.config_in(run.dir) is None:
        _keep_damaged(run.config_file)
    write_config(run.dir, config)
    return changed


@contextmanager
def _writing_to(run: Run) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"run.dir={run.dir} cannot be written: {error.strerror}. Choose another folder.") from error


@contextmanager
def _lock_folder(run: Run) -> Iterator[int]:
    with _writing_to(run):
        run.dir.mkdir(parents=True, exist_ok=True)
        lock_file = (run.dir / ".lock").open("a")
    with lock_file:
        try:
            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"run.dir={run.dir} is in use by another job. Wait for it, or choose another.") from None
        except OSError as error:
            # Some cluster file systems have no locks.
            console.warn(f"{run.dir} cannot be locked ({error.strerror}). See that no other job uses it.")
        yield lock_file.fileno()


def _same_training(old: Config, new: Config) -> bool:
    """Return whether two configs differ only in settings that do not affect the trained weights."""
    return all(change.incidental for change in changes(old, new))


def _refuse_foreign_files(run: Run) -> None:
    # The listing comes first. A job that starts meanwhile writes result.json before anything else.
    found = [path.relative_to(run.dir) for pattern in _OWN_PATTERNS for path in run.dir.glob(pattern)]
    if found and not recovery.holds_run(run):
        raise UserError(f"run.dir={run.dir} holds a {found[0]} that is not from a run. Choose another folder.")


def _remove_partial_writes(run: Run) -> None:
    """Delete the temporary files that a killed job left behind."""
    for path in (run.config_file, run.result_file, run.metrics_file, run.export_dir):
        remove_temporaries(path)
    remove_temporaries(run.checkpoint_dir / "step-*")
    remove_temporaries(run.dir / "rehearsal")


def _require_resumable(run: Run, config: Config) -> None:
    changed = changes(recovery.stored_config(run) or config, config)
    saved_step = step_of(run.checkpoints[-1])
    steps = config.train.steps

    refused = [f"  {change} ({change.objection})" for change in changed if change.objection]
    if refused:
        listing = "\n".join(refused[:_MAX_CHANGES_SHOWN])
        raise UserError(
            f"run.dir={run.dir} holds a run at step {saved_step}, which cannot go on with\n{listing}\n"
            "Restore these settings to resume it, or choose another folder."
        )
    if not length_is_known(config.train):
        return  # The job checks the rest, in `record_epoch_size`.
    epochs = config.train.epochs
    if steps < saved_step:
        length = f"train.epochs={epochs:g} makes {steps} steps" if epochs else f"train.steps={steps}"
        raise UserError(f"{length}, but {run.dir} is at step {saved_step}. Raise it, or choose another folder.")

    # With no step left to take, config.yaml would claim settings that never trained these weights.
    harmless = ("train.steps", "train.epochs", "train.epoch_size", *_BASE_LOCATION)
    affecting_weights = [str(change) for change in changed if not change.incidental and change.key not in harmless]
    if not affecting_weights:
        return
    result = recovery.stored_result(run)
    if steps == saved_step or (result and result["status"] == "completed" and steps <= result["step"]):
        listing = "; ".join(affecting_weights[:_MAX_CHANGES_SHOWN])
        raise UserError(
            f"run.dir={run.dir} holds a finished run with other settings ({listing}), which is kept.\n"
            f"Choose another folder, or raise {length_key(config.train)} to train on with the new settings."
        )


def _rebuild_lost_result(run: Run) -> None:
    if recovery.stored_result(run) is None:
        console.warn(f"{run.result_file} is missing or damaged, so a new one is written from the checkpoints.")
        _keep_damaged(run.result_file)
        write_result(run, _first_result() | {"status": "interrupted", "step": step_of(run.checkpoints[-1])})


def _keep_damaged(path: Path) -> None:
    """Move a file that cannot be read out of the way, since it may be someone's edit or another program's."""
    if path.exists() and path.stat().st_size:
        console.say(f"The damaged file is kept as {set_aside(path, f'damaged-{path.name}')}")


def _start_from_scratch(run: Run, config: Config) -> None:
    """Write the files of a run at step 0, over those of an earlier job that never saved anything."""
    result = _first_result()
    if previous := recovery.stored_result(run):
        if run.export_dir.exists() or previous.get("step"):
            raise UserError(
                f"run.dir={run.dir} holds a run whose checkpoints are gone. It is kept: choose another folder."
            )
        # A second attempt at the same training logs to the same wandb run.
        previous_config = recovery.stored_config(run)
        if "tracker" in previous and previous_config and _same_training(previous_config, config):
            result["tracker"] = previous["tracker"]
    write_result(run, result)
    write_config(run.dir, config)
    write_text(run.metrics_file, "")


def _first_result() -> dict[str, object]:
    return {"format_version": current_version("run"), "status": "running", "step": 0, "resumed_from": None}
