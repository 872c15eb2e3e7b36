"""Times a job from the command until its first step is logged, with a warm cache and with Python's bytecode cached.

`demo` times the bare command, in turns with another checkout of vidtune if `--against` names one. `long` times a long
run against a short one. The models are tiny, so that the time is vidtune's own and not that of loading weights.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from vidtune.data import video

ROOT = Path(__file__).parents[1]
SHORT, LONG = 1000, 100_000
TARGET = 1.5
JOB = (
    *("model=wan1_3b", "model.weights=miniature", "data=folder", "data.size=[32,32]", "data.frames=9", "data.fps=8"),
    *("train.batch_size=8", "strategy.processes=1", "validation.enabled=false"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", nargs="?", choices=("demo", "long"), help="the default is both")
    parser.add_argument("--against", type=Path, help="a checkout of another commit, whose demo is timed too")
    parser.add_argument("--clips", type=int, default=300, help="in the long run's dataset")
    parser.add_argument("--rounds", type=int, default=3, help="the fastest of this many starts is taken")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the clips and the cache for next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        kept = (options.keep or Path(name)).absolute()
        if options.part != "long":
            time_demo(options, kept)
        if options.part != "demo":
            time_long_run(options, kept)


def time_demo(options: argparse.Namespace, kept: Path) -> None:
    checkouts = [ROOT, options.against] if options.against else [ROOT]
    best = fastest_starts([(checkout, ()) for checkout in checkouts], kept, options.rounds)
    for checkout, (seconds, cpu_seconds) in zip(checkouts, best, strict=True):
        print(f"The demo of {checkout}: {seconds:.1f} s to step 1, and {cpu_seconds:.1f} s of CPU")
    if options.against:
        ratio, cpu_ratio = best[0] / best[1]
        print(f"This checkout takes {ratio:.2f} times as long to start, and {cpu_ratio:.2f} times the CPU.")


def time_long_run(options: argparse.Namespace, kept: Path) -> None:
    clips = kept / f"{options.clips}-clips"
    if not clips.exists():
        write_clips(clips, options.clips)
    jobs = [(ROOT, (*JOB, f"data.path={clips}", f"train.steps={steps}")) for steps in (SHORT, LONG)]
    best = fastest_starts(jobs, kept, options.rounds)
    for steps, (seconds, cpu_seconds) in zip((SHORT, LONG), best, strict=True):
        print(f"{steps:>7} steps: {seconds:.1f} s to step 1, and {cpu_seconds:.1f} s of CPU")
    ratio, cpu_ratio = best[1] / best[0]
    print(f"The long run takes {ratio:.2f} times as long to start, and {cpu_ratio:.2f} times the CPU.")
    if ratio > TARGET:
        sys.exit(f"That is more than the target of {TARGET}.")


def write_clips(folder: Path, count: int) -> None:
    """Writes clips that all differ, and are long enough for four windows each."""
    folder.mkdir(parents=True)
    for number in range(count):
        pixels = np.random.default_rng(number).integers(256, size=(12, 32, 32, 3), dtype=np.uint8)
        video.write(folder / f"{number}.mp4", pixels, 8)
        (folder / f"{number}.txt").write_text(f"clip {number}")


def fastest_starts(jobs: list[tuple[Path, tuple[str, ...]]], kept: Path, rounds: int) -> np.ndarray:
    """Returns the least seconds and CPU seconds of each job, a checkout with its overrides. The jobs take turns."""
    for job in jobs:
        time_first_step(*job, kept / "cache", warm=False)
    return np.min([[time_first_step(*job, kept / "cache", warm=True) for job in jobs] for _ in range(rounds)], axis=0)


def time_first_step(checkout: Path, overrides: tuple[str, ...], cache: Path, warm: bool) -> tuple[float, float]:
    """Starts a run and kills it once step 1 is logged. Returns the seconds and the CPU seconds until then."""
    environment = os.environ | {"PYTHONPATH": str(checkout.absolute() / "src"), "VIDTUNE_CACHE": str(cache)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "vidtune", *overrides]
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder, log, started = Path(name), Path(name, "log"), time.perf_counter()
        # A killed job neither removes its temporary files nor flushes its output.
        environment |= {"TMPDIR": name, "PYTHONUNBUFFERED": "1"}
        with log.open("w") as output:
            job = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        while not any('"loss"' in path.read_text() for path in folder.glob("outputs/*/*/metrics.jsonl")):
            if job.poll() is not None:
                raise RuntimeError(log.read_text()[-2500:])
            time.sleep(0.02)
        seconds, parent = time.perf_counter() - started, psutil.Process(job.pid)
        processes = [parent, *parent.children(recursive=True)]
        # The four times are those in user and in system mode, of the process and of its children that have ended.
        cpu_seconds = sum(sum(process.cpu_times()[:4]) for process in processes)
        for process in processes:
            process.kill()
        job.wait()
        if warm and "Cache: 0 new entries" not in log.read_text():
            raise RuntimeError(f"The cache was not warm.\n{log.read_text()[-2500:]}")
    return seconds, cpu_seconds


if __name__ == "__main__":
    main()
