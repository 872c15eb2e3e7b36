"""The share of a run's time that passes outside its forward passes, backward passes and updates."""

import contextlib
import tempfile
import time

import vidtune
from vidtune.distributed.context import DistContext
from vidtune.jobs.train import TrainingJob
from vidtune.runs.claim import start_run

STEPS = 60
# The steps before these are warm-up.
MEASURED_STEPS = 50


def time_passes_and_updates(backend) -> list[float]:
    """Return a list to which the backend will add the seconds of each forward and backward pass, and of each update."""
    seconds = []
    accumulate, optimizer_step = backend.accumulate, backend.optimizer_step

    @contextlib.contextmanager
    def timed_accumulate(sync):
        started = time.perf_counter()
        with accumulate(sync) as model:
            yield model
        seconds.append(time.perf_counter() - started)

    def timed_optimizer_step():
        started = time.perf_counter()
        metrics = optimizer_step()
        seconds.append(time.perf_counter() - started)
        return metrics

    backend.accumulate, backend.optimizer_step = timed_accumulate, timed_optimizer_step
    return seconds


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = vidtune.compose(
            f"train.steps={STEPS}", "validation.enabled=false", "run.rehearse=false", f"run.dir={folder}"
        )
        with start_run(config) as run:
            job = TrainingJob(config, DistContext.initialize())
            job.preflight()
            job.precompute()
            inside = time_passes_and_updates(job.backend)
            job.train(job.load_denoiser())
        lines = run.metrics[-MEASURED_STEPS:]
    whole = sum(line["seconds"] for line in lines)
    waited = sum(line["data_wait"] for line in lines)
    # The toy takes its whole batch in one pass, so each step has two timings.
    outside = 1 - sum(inside[-2 * len(lines) :]) / whole
    print(
        f"{1000 * whole / len(lines):.0f} ms a step: {outside:.2%} overhead, of which {waited / whole:.2%} is data wait"
    )


if __name__ == "__main__":
    main()
