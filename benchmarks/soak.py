"""Kills and stops training jobs at seeded random moments, and checks that each run still ends as an unbroken one.

    python benchmarks/soak.py SCRATCH --kills 100

Each run is killed several times on its way and started again with the same command. It must end with the unbroken
run's last checkpoint (weights, optimizer, EMA, data position) and export, byte for byte, and with the same metrics.
A stop that can be caught, such as a closed terminal or a closed pipe, must also have saved every step that was taken.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

from vidtune.data import video
from vidtune.runs.folder import Run, step_of

STEPS, CLIPS = 24, 16
SETTINGS = (
    *("model=wan1_3b", "model.weights=miniature", "data.size=[32,32]", "data.frames=5", "data.fps=8", "optim.lr=1e-3"),
    *(f"train.steps={STEPS}", "train.batch_size=3", "optim.schedule=cosine", "ema.decay=0.9", "memory.plan=false"),
    *("checkpoint.every_steps=3", "data.holdout=0.25", "validation.every_steps=8", "validation.levels=1"),
)
# Runs take these in turn. Most have one process, since every kill costs a start of each.
LAYOUTS = [
    "strategy.processes=1 select=lora data=folder",
    "strategy.processes=2 strategy=zero3 select=lora data=folder",
    "strategy.processes=1 select=full data=webdataset checkpoint.background_gib=0",
    "strategy.processes=1 select=lora data=folder",
    "strategy.processes=2 strategy=fsdp select=full data=folder",
    "strategy.processes=1 select=full data=folder",
    "strategy.processes=1 select=lora data=folder",
    "strategy.processes=2 strategy=ddp select=lora data=webdataset",
    "strategy.processes=1 select=full data=folder",
    "strategy.processes=1 select=full data=webdataset checkpoint.background_gib=0",
]
KILLS_PER_RUN = 10
# The ways to stop a job, each with how often it is chosen.
STOPS = {"SIGKILL to all": 3, "SIGKILL to one rank": 3, "SIGHUP": 2, "closed pipe": 1, "Ctrl-C and closed pipe": 1}
UNTIMED = ("step", "loss", "lr", "grad_norm", "val_loss")


def write_data(folder: Path) -> None:
    (clips := folder / "folder").mkdir(parents=True)
    (shards := folder / "webdataset").mkdir()
    for number in range(CLIPS):
        coarse = np.random.default_rng(number).integers(0, 256, (9, 4, 4, 3), np.uint8)
        video.write(clips / f"{number:02d}.mp4", coarse.repeat(8, 1).repeat(8, 2), 8)
        (clips / f"{number:02d}.txt").write_text(f"clip number {number}")
    for shard in range(2):
        with tarfile.open(shards / f"{shard}.tar", "w") as archive:
            for path in sorted(clips.iterdir())[shard * CLIPS : (shard + 1) * CLIPS]:
                archive.add(path, path.name)


@dataclass
class Job:
    """A command, with a run folder and a cold cache of its own."""

    folder: Path
    layout: str

    def __post_init__(self) -> None:
        self.run, self.log = Run(self.folder / "run"), self.folder / "log.txt"

    def start(self) -> subprocess.Popen[bytes]:
        shutil.rmtree(temporary := self.folder / "tmp", ignore_errors=True)
        temporary.mkdir(parents=True)
        data = self.folder.parent / "data" / ("webdataset" if "webdataset" in self.layout else "folder")
        places = (f"data.path={data}", f"run.dir={self.run.dir}", f"data.cache_dir={self.folder / 'cache'}")
        # The output goes through a pipe, as under `| tee log.txt`, so that a stop can close it.
        self.tee = subprocess.Popen(["tee", "-a", self.log], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL)
        with self.tee.stdin as log:
            return subprocess.Popen(
                [sys.executable, "-m", "vidtune", *SETTINGS, *self.layout.split(), *places],
                env=os.environ | {"TMPDIR": str(temporary), "OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def finish(self) -> None:
        status = self.start().wait()
        self.tee.wait()
        if status:
            sys.exit(f"The job failed:\n{self.log.read_text()[-3000:]}")

    def phase(self) -> str:
        """What the first rank is doing, from the note that it keeps for its launcher."""
        note = ""
        for path in self.folder.glob("tmp/vidtune-*/activity-0"):
            with contextlib.suppress(FileNotFoundError):
                note = path.read_bytes().replace(b"loading a step", b"training").partition(b" ")[0].decode()
        if note in ("training", "validating") and any(self.run.checkpoint_dir.glob(".*")):
            return "saving"  # In the background.
        return {"running": "caching", "training": "stepping", "": "starting"}.get(note, note)

    def step(self) -> int:
        return max((line["step"] for line in self.run.metrics), default=0)

    def saved_step(self) -> int:
        return max(map(step_of, self.run.checkpoints), default=0)

    def entries(self) -> int:
        return sum(name.endswith(".safetensors") for *_, names in os.walk(self.folder / "cache") for name in names)

    def outcome(self) -> dict[str, object]:
        export = self.run.export_dir
        return {
            "status": self.run.result["status"],
            "checkpoint": (self.run.checkpoints[-1] / "SHA256SUMS").read_text(),
            "export": {path.relative_to(export): _tensor_bytes(path) for path in export.rglob("*.safetensors")},
            "metrics": [[line.get(name) for name in UNTIMED] for line in self.run.metrics],
            "files": sorted(path.name for path in (*self.run.dir.iterdir(), *self.run.checkpoint_dir.glob(".*"))),
        }


def _tensor_bytes(path: Path) -> bytes:
    """Without the header, whose metadata safetensors writes in any order."""
    data = path.read_bytes()
    return data[8 + int.from_bytes(data[:8], "little") :]


def moments(job: Job, uniform: random.Random, count: int) -> list[Callable[[], bool]]:
    """Conditions that a run meets one after another, spread over its phases."""

    def caching(entries: int) -> Callable[[], bool]:
        return lambda: job.phase() == "stepping" or (job.phase() == "caching" and job.entries() >= entries)

    def after(step: int, phase: str) -> Callable[[], bool]:
        return lambda: (now := job.phase()) == "exporting" or (now == phase and job.step() >= step)

    ends = max(1, count // 5)
    early = [caching(entries) for entries in sorted(uniform.sample(range(14, 30), ends))]
    if count > 5:
        early.insert(0, lambda: job.phase() == "rehearsing")
    steps = sorted(uniform.choices(range(1, STEPS - 1), k=max(0, count - len(early) - ends)))
    middle = [after(step, phase) for step, phase in zip(steps, itertools.cycle(("saving", "stepping")))]
    return [*early, *middle, *[after(STEPS, "exporting")] * ends][:count]


def kill(job: Job, reached: Callable[[], bool], uniform: random.Random) -> tuple[str, str] | None:
    """Returns the phase that was hit and the way in which the job was stopped, or None if it finished first."""
    delay, victim = uniform.random(), uniform.random()
    (stop,) = uniform.choices(list(STOPS), list(STOPS.values()))
    launcher = job.start()
    while launcher.poll() is None and not reached():
        time.sleep(0.1 if job.phase() == "starting" else 0.003)
    time.sleep(delay * {"saving": 0.005, "rehearsing": 0.5}.get(job.phase(), 0.06))
    phase, ranks = job.phase(), []
    with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, IndexError):
        ranks = psutil.Process(launcher.pid).children()
        if "closed pipe" in stop:
            job.tee.kill()
        if stop == "SIGKILL to one rank":
            ranks[int(victim * len(ranks))].kill()
        elif stop != "closed pipe":
            number = {"SIGKILL to all": signal.SIGKILL, "SIGHUP": signal.SIGHUP}.get(stop, signal.SIGINT)
            os.killpg(launcher.pid, number)
    status = launcher.wait()
    while any(map(_alive, ranks)):
        time.sleep(0.05)
    job.tee.wait()
    if job.run.result["status"] == "completed":
        return None

    expected = {"SIGKILL to all": -signal.SIGKILL, "SIGKILL to one rank": 1}.get(stop, 75)
    # The error is read from the log, since a job that dies before it has resumed leaves result.json as it was.
    last_error = job.log.read_text().rpartition("Error: ")[2]
    if status != expected or (expected == 1 and not last_error.startswith("The job was killed")):
        sys.exit(f"After {stop}, a job ended with status {status}:\n{job.log.read_text()[-3000:]}")
    if expected == 75 and phase in ("stepping", "saving", "validating") and job.saved_step() != job.step():
        sys.exit(f"After {stop}, {job.run.dir} has taken {job.step()} steps and saved {job.saved_step()}.")
    return phase, stop


def _alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


def soak(scratch: Path, kills: int, seed: int) -> dict[str, object]:
    write_data(scratch / "data")
    uniform, hits, unbroken = random.Random(seed), list[tuple[str, str, str]](), {}
    for number, layout in enumerate(itertools.cycle(LAYOUTS)):
        if len(hits) == kills:
            break
        if layout not in unbroken:
            (reference := Job(scratch / f"unbroken{number}", layout)).finish()
            assert [line["step"] for line in reference.run.metrics if "loss" in line] == list(range(1, STEPS + 1))
            unbroken[layout] = reference.outcome()
        job = Job(scratch / f"killed{number}", layout)
        for reached in moments(job, uniform, min(KILLS_PER_RUN, kills - len(hits))):
            if (hit := kill(job, reached, uniform)) is None:
                break
            hits.append((*hit, layout))
        job.finish()
        if differences := [name for name, value in job.outcome().items() if value != unbroken[layout][name]]:
            sys.exit(f"{job.run.dir} differs from the unbroken run in its {' and '.join(differences)}.")
        print(f"{len(hits)} kills; run {number + 1} equals the unbroken one: {layout}", file=sys.stderr, flush=True)
    phases, stops, layouts = map(Counter, zip(*hits, strict=True))
    return {"kills": len(hits), "runs": number, "phases": phases, "stops": stops, "layouts": layouts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=Path, help="a new folder")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    print(json.dumps(soak(options.scratch.absolute(), options.kills, options.seed), indent=2))
