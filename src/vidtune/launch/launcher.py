"""Runs each job in fresh processes, so that a crash costs one job and no state leaks between jobs."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from vidtune.config.changes import changes
from vidtune.config.schema import Config
from vidtune.config.search import outside_dirs
from vidtune.config.validate import resolve_config, with_overrides
from vidtune.config.values import to_yaml
from vidtune.errors import UserError, out_of_memory
from vidtune.launch import cluster
from vidtune.launch.processes import Ending, run_ranks
from vidtune.runs.folder import Run, begin_run, is_finished, lock_run, step_of, update_result
from vidtune.utils import console
from vidtune.utils.console import last_activity
from vidtune.utils.files import read_json
from vidtune.utils.signals import RESUMABLE, Interrupted

# Torch is the only authority on which GPUs a job can use, and this process must not import it.
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"
# Left over from another launcher, these would make a lone process wait for partners.
_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
# Buckets of many sizes would otherwise leave the GPU's memory in pieces that no plan can foresee.
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}


def train(config: Config, config_dirs: Iterable[str | Path] = ()) -> Run:
    """Trains in a child process and returns the finished run. A `run.dir` that holds part of the run is resumed.

    Raises UserError if the job fails, and a KeyboardInterrupt if a signal stops it.
    """
    config = resolve_config(config)
    cluster.refuse_conflicts(config.strategy.processes)
    if config.strategy.backend == "auto" and cluster.under_launcher():
        raise UserError("strategy=auto needs to start the ranks itself. Use the overrides that `vidtune plan` prints.")
    config.run.dir = config.run.dir or new_run_dir()
    run = Run(Path(config.run.dir))
    if cluster.rank() != 0:
        # Only the first rank touches the run folder, so the ranks need not agree on its name.
        run_job("train", config, config_dirs)
    elif is_finished(run, config):
        _say_finished(run, config)
        if cluster.under_launcher():
            run_job("train", config, config_dirs)  # The other ranks are waiting to be told.
    else:
        config = _with_a_strategy(run, config, config_dirs)
        with lock_run(run) as lock:
            begin_run(run, config)
            _supervise(run, config, config_dirs, lock)
    return run


def _with_a_strategy(run: Run, config: Config, config_dirs: Iterable[str | Path]) -> Config:
    if config.strategy.backend != "auto":
        return config
    if run.checkpoints:
        # Whatever rounding was chosen at the start is part of the run, on any hardware.
        before, stock = run.config, Config()
        config.precision = before.precision if config.precision == stock.precision else config.precision
        for key, word in (("optimizer", "8bit"), ("vae", "tiled")):
            if word in getattr(before.memory, key) and getattr(config.memory, key) == getattr(stock.memory, key):
                setattr(config.memory, key, getattr(before.memory, key))
    plan = run_job("plan", config, config_dirs, for_training=True)
    if not plan["fits"]:
        raise UserError("strategy=auto found nothing that fits. Name a strategy to try it anyway.")
    return with_overrides(config, plan["overrides"])


def new_run_dir() -> str:
    return str(Path("outputs", f"{datetime.now():%Y-%m-%d/%H-%M-%S.%f}").absolute())


def _say_finished(run: Run, config: Config) -> None:
    console.say(f"{run.dir} finished at step {run.result['step']} and is left as it is. Raise train.steps to go on.")
    if unused := changes(run.config, config):
        console.say(f"So these had no effect: {'; '.join(map(str, unused))}")


def _supervise(run: Run, config: Config, config_dirs: Iterable[str | Path], lock: int) -> None:
    try:
        # Ranks inherit the lock, so the folder stays closed to other jobs while any of them could write to it.
        run_job("train", config, config_dirs, processes=process_count(config), inherited=[lock])
    except UserError as error:
        if _record_end(run, status="failed", error=str(error)) and 0 < _saved_step(run) < config.train.steps:
            error.args = (f"{error}\n{_way_on(run)}",)
        raise
    except Interrupted as stop:
        _record_end(run, status="interrupted")
        stop.args = (f"{stop} {_way_on(run)}",)
        raise


def _record_end(run: Run, **fields: str) -> bool:
    """False, with the record left as it was, if the job was a resume that never got as far as reopening it."""
    if run.result["status"] != "running":
        return False
    with contextlib.suppress(OSError):  # On a full disk, the job's own error matters more.
        update_result(run, **fields)
    return True


def _saved_step(run: Run) -> int:
    return max(map(step_of, run.checkpoints), default=0)


def _way_on(run: Run) -> str:
    saved = f"Step {step} is saved" if (step := _saved_step(run)) else "No step is saved yet"
    return f"{saved}. To go on, run the same command with run.dir={shlex.quote(str(run.dir))}"


def process_count(config: Config) -> int:
    """How many processes this one has to start."""
    if cluster.under_launcher():
        return 1
    return config.strategy.processes or max(1, gpu_count())


def gpu_count() -> int:
    if not Path("/dev/nvidiactl").exists():
        return 0
    counted = subprocess.run([sys.executable, "-P", "-c", _COUNT_GPUS], capture_output=True, text=True)
    # If torch does not import, the job itself will say why.
    return int(counted.stdout.split()[-1]) if counted.returncode == 0 else 0


def run_job(
    verb: str,
    config: Config,
    config_dirs: Iterable[str | Path] = (),
    processes: int = 1,
    inherited: Sequence[int] = (),
    **arguments: Any,
) -> dict[str, Any]:
    """Returns what the job has to tell a program."""
    cluster.refuse_conflicts(config.strategy.processes)
    with tempfile.TemporaryDirectory(prefix="vidtune-") as name:
        folder = Path(name)
        (folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
        request = {"verb": verb, "import_dirs": [str(path) for path in outside_dirs(config_dirs)], "with": arguments}
        (folder / "request.json").write_text(json.dumps(request | {"parent": os.getpid()}))
        # -P: the working directory may be someone else's run folder, from which nothing must be imported.
        ending = run_ranks(
            [sys.executable, "-P", "-m", "vidtune.launch.worker", name], _environments(processes, folder), inherited
        )
        _require_success(verb, folder, ending)
        return read_json(folder / "answer.json") if cluster.rank() == 0 else {}


def _environments(processes: int, folder: Path) -> list[dict[str, str]]:
    # Accelerate would read these as a second config. Those that conflict with ours have been refused.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & inherited.keys():
        inherited |= ALLOCATOR
    if processes == 1:
        return [inherited if cluster.under_launcher() else {k: v for k, v in inherited.items() if k not in _PLACE}]
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // processes))}
    shared = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
    shared["VIDTUNE_RENDEZVOUS"] = f"file://{folder}/rendezvous"
    return [threads | inherited | shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(processes)]


def _require_success(verb: str, folder: Path, ending: Ending) -> None:
    if ending.status == -signal.SIGKILL and not ending.signal:
        activity = last_activity(folder, ending.rank)
        raise UserError(
            out_of_memory("The job was killed, most often because the host ran out of memory", activity, True)
        )
    # When one rank ends the others fail after it, for want of a partner.
    first = min(folder.glob("end-*"), default=None)
    if first and first.suffix == ".error":
        raise UserError(first.read_text(encoding="utf-8"))
    if number := ending.signal or (first and int(first.read_text())):
        raise Interrupted(number, RESUMABLE if verb == "train" else 128 + number)
    if ending.status:
        raise UserError(f"The job ended with status {ending.status} and left no message.")
