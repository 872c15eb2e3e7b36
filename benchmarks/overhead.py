"""The share of a run's time that passes outside its forward passes, backward passes and updates."""

import tempfile
import time

import vidtune
from vidtune.distributed.context import DistContext
from vidtune.jobs.train import TrainingJob
from vidtune.runs.folder import start_run
from vidtune.training.trainer import Trainer


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        config = vidtune.compose(
            "train.steps=60", "validation.enabled=false", "run.rehearse=false", f"run.dir={folder}"
        )
        with start_run(config) as run:
            job, inside = TrainingJob(config, DistContext.initialize()), []
            job.preflight()
            job.precompute()

            def timed(method):
                def call(*arguments, **keywords):
                    started, result = time.perf_counter(), method(*arguments, **keywords)
                    inside.append(time.perf_counter() - started)
                    return result

                return call

            backend, Trainer.compute_loss = job.backend, timed(Trainer.compute_loss)
            backend.backward, backend.optimizer_step = timed(backend.backward), timed(backend.optimizer_step)
            job.train(job.load_denoiser())
        # The toy takes its batch in one call, so each step has three timings.
        lines = run.metrics[-50:]
        whole, waited = (sum(line[key] for line in lines) for key in ("seconds", "data_wait"))
        outside = 1 - sum(inside[-3 * len(lines) :]) / whole
    print(
        f"{1000 * whole / len(lines):.0f} ms a step: {outside:.2%} overhead, of which {waited / whole:.2%} is data wait"
    )


if __name__ == "__main__":
    main()
