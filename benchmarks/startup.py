"""Times the start of a long run against that of a short one, from the command to the end of its first step.

The cache is warm, and the model is a miniature, so that the time is vidtune's own and not that of loading weights.
"""

import argparse
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from workloads import python

from vidtune.data import video

SHORT, LONG = 1000, 100_000
TARGET = 1.5
JOB = (
    *("model=wan1_3b", "model.weights=miniature", "data=folder", "data.size=[32,32]", "data.frames=9", "data.fps=8"),
    *("train.batch_size=8", "strategy.processes=1", "validation.enabled=false"),
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=3, help="the fastest of this many starts is taken")
    parser.add_argument("--keep", type=Path, help="a folder in which to keep the clips and the cache for next time")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        kept = options.keep or folder
        clips = kept / f"{options.clips}-clips"
        if not clips.exists():
            write_clips(clips, options.clips)
        job = (*JOB, f"data.path={clips}", f"data.cache_dir={kept / 'cache'}")
        python("-m", "vidtune", "cache", *job, f"train.steps={LONG}")
        timings: dict[int, list[tuple[float, float]]] = {SHORT: [], LONG: []}
        for number in range(options.rounds):
            for steps, found in timings.items():
                found.append(time_first_step((*job, f"train.steps={steps}"), folder / f"run-{steps}-{number}"))
    best = {steps: np.min(found, axis=0) for steps, found in timings.items()}
    for steps, (seconds, cpu_seconds) in best.items():
        print(f"{steps:>7} steps: {seconds:.1f} s to step 1; {cpu_seconds:.1f} s of CPU until the job had stopped")
    ratio, cpu_ratio = best[LONG] / best[SHORT]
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


def time_first_step(overrides: tuple[str, ...], run: Path) -> tuple[float, float]:
    """Starts a run and stops it once step 1 is logged. Returns the seconds until then, and the job's CPU seconds."""
    metrics, log = run / "metrics.jsonl", run.with_suffix(".log")
    cpu_before, started = children_cpu_seconds(), time.perf_counter()
    command = [sys.executable, "-m", "vidtune", *overrides, f"run.dir={run}"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as job:
        while not (metrics.exists() and '"loss"' in metrics.read_text()):
            if job.poll() is not None:
                raise RuntimeError(log.read_text()[-2500:])
            time.sleep(0.02)
        seconds = time.perf_counter() - started
        job.send_signal(signal.SIGTERM)
    if "Cache: 0 new entries" not in log.read_text():
        raise RuntimeError(f"The cache was not warm.\n{log.read_text()[-2500:]}")
    return seconds, children_cpu_seconds() - cpu_before


def children_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


if __name__ == "__main__":
    main()
