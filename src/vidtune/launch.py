"""Runs each job in fresh processes, so that a crash costs one job and no state leaks between jobs."""

import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from vidtune import console, runs
from vidtune.config.schema import Config
from vidtune.config.search import outside_dirs
from vidtune.config.validate import finalise
from vidtune.config.values import to_yaml
from vidtune.errors import UserError
from vidtune.files import read_json

# Torch is the only authority on which GPUs a job can use, and this process must not import it.
_COUNT_GPUS = "import torch; print(torch.cuda.device_count())"


class Interrupted(KeyboardInterrupt):
    """A signal stopped the job. Not an Exception, so that a sweep stops too."""

    def __init__(self, number: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(number).name}.")
        self.exit_code = 128 + number


def train(config: Config, config_dirs: Iterable[str | Path] = ()) -> runs.Run:
    """Trains in a child process and returns the finished run. Raises UserError if the job fails."""
    config = finalise(config)
    config.run.dir = config.run.dir or str(Path("outputs", f"{datetime.now():%Y-%m-%d/%H-%M-%S.%f}").absolute())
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
    _refuse_outside_launcher()
    with tempfile.TemporaryDirectory(prefix="vidtune-") as name:
        folder = Path(name)
        (folder / "config.yaml").write_text(to_yaml(config), encoding="utf-8")
        request = {"verb": verb, "import_dirs": [str(path) for path in outside_dirs(config_dirs)], "with": arguments}
        (folder / "request.json").write_text(json.dumps(request))
        command = [sys.executable, *_torchrun(processes), "-m", "vidtune.worker", name]
        child = subprocess.Popen(command, env=_environment(processes))
        with _forwarding_signals(child) as received:
            status = child.wait()
        if received:
            raise Interrupted(received[0])
        if status != 0:
            raise UserError(_failure(folder, status))
        return read_json(folder / "answer.json")


def _torchrun(processes: int) -> list[str]:
    if processes == 1:
        return []
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *rendezvous]


def _refuse_outside_launcher() -> None:
    for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"):
        if os.environ.get(name, "1") != "1":
            raise UserError(
                f"{name}={os.environ[name]}: vidtune was started once for each rank, and each copy would train alone.\n"
                "Start it once, without torchrun or a multi-task srun. It starts a process for each GPU itself."
            )


def _environment(processes: int) -> dict[str, str]:
    # Accelerate reads these as a second config, which would overrule the run's own.
    inherited = sorted(name for name in os.environ if name.startswith("ACCELERATE_"))
    if inherited:
        console.warn(f"{', '.join(inherited)} not passed to the job: use the strategy and precision groups.")
    # torchrun would give each rank one thread, too few to decode and to draw noise.
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // processes))} if processes > 1 else {}
    return threads | {name: value for name, value in os.environ.items() if name not in inherited}


@contextmanager
def _forwarding_signals(child: subprocess.Popen[bytes]) -> Iterator[list[int]]:
    received: list[int] = []

    def forward(number: int, frame: object) -> None:
        child.send_signal(signal.SIGKILL if received else signal.SIGTERM)
        received.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, forward) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _failure(folder: Path, status: int) -> str:
    # When one rank fails the others fail after it, for want of a partner.
    if reports := sorted(folder.glob("error-*")):
        return reports[0].read_text(encoding="utf-8")
    if status == -signal.SIGKILL:
        return "The job was killed, most often because the host ran out of memory. Try select=lora or precision=bf16."
    return f"The job ended with status {status} and left no message."
