"""Runs each job in fresh processes, so that a crash costs one job and no state leaks between jobs."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

from vidtune import cluster, runs
from vidtune.config.schema import Config
from vidtune.config.search import outside_dirs
from vidtune.config.validate import finalise
from vidtune.config.values import to_yaml
from vidtune.errors import UserError
from vidtune.files import read_json
from vidtune.processes import run_ranks

# Torch is the only authority on which GPUs a job can use, and this process must not import it.
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"
# Left over from another launcher, these would make a lone process wait for partners.
_PLACE = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")


def train(config: Config, config_dirs: Iterable[str | Path] = ()) -> runs.Run:
    """Trains in a child process and returns the finished run. Raises UserError if the job fails."""
    config = finalise(config)
    cluster.refuse_conflicts(config.strategy.processes)
    config.run.dir = config.run.dir or str(Path("outputs", f"{datetime.now():%Y-%m-%d/%H-%M-%S.%f}").absolute())
    if cluster.rank() != 0:
        # Only the first rank touches the run folder, so the ranks need not agree on its name.
        run_job("train", config, config_dirs)
        return runs.Run(Path(config.run.dir))
    with runs.start(config) as run:
        try:
            run_job("train", config, config_dirs, processes=process_count(config))
        except UserError as error:
            runs.record(run, status="failed", error=str(error))
            raise
        except KeyboardInterrupt:
            runs.record(run, status="interrupted")
            raise
    return run


def process_count(config: Config) -> int:
    """How many processes this one has to start."""
    if cluster.under_launcher():
        return 1
    if config.strategy.processes is not None:
        return config.strategy.processes
    if not Path("/dev/nvidiactl").exists():
        return 1
    counted = subprocess.run([sys.executable, "-c", _COUNT_GPUS], capture_output=True, text=True)
    # If torch does not import, the job itself will say why.
    return max(1, int(counted.stdout.split()[-1])) if counted.returncode == 0 else 1


def run_job(
    verb: str, config: Config, config_dirs: Iterable[str | Path] = (), processes: int = 1, **arguments: Any
) -> dict[str, Any]:
    """Returns what the job has to tell a program."""
    cluster.refuse_conflicts(config.strategy.processes)
    with tempfile.TemporaryDirectory(prefix="vidtune-") as name:
        folder = Path(name)
        (folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
        request = {"verb": verb, "import_dirs": [str(path) for path in outside_dirs(config_dirs)], "with": arguments}
        (folder / "request.json").write_text(json.dumps(request))
        status = run_ranks([sys.executable, "-m", "vidtune.worker", name], _environments(processes, folder))
        if status != 0:
            raise UserError(_failure(folder, status))
        return read_json(folder / "answer.json") if cluster.rank() == 0 else {}


def _environments(processes: int, folder: Path) -> list[dict[str, str]]:
    # Accelerate would read these as a second config. Those that conflict with ours have been refused.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("ACCELERATE_")}
    if processes == 1:
        return [inherited if cluster.under_launcher() else {k: v for k, v in inherited.items() if k not in _PLACE}]
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // processes))}
    shared = dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(processes))
    shared["VIDTUNE_RENDEZVOUS"] = f"file://{folder}/rendezvous"
    return [threads | inherited | shared | {"RANK": str(n), "LOCAL_RANK": str(n)} for n in range(processes)]


def _failure(folder: Path, status: int) -> str:
    if status == -signal.SIGKILL:
        return "The job was killed, most often because the host ran out of memory. Try select=lora or precision=bf16."
    # When one rank fails the others fail after it, for want of a partner.
    if reports := sorted(folder.glob("error-*")):
        return reports[0].read_text(encoding="utf-8")
    return f"The job ended with status {status} and left no message."
