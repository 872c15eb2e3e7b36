"""Times a checkpoint that training waits for, from one rank and from two, with each writer's bandwidth capped.

    python benchmarks/saving.py SCRATCH --megabytes-per-second 50

The cap stands for a network file system, which limits what each client can write. The model has Wan 1.3B's blocks,
and the checkpoint holds their weights and AdamW's moments. It needs 5 GiB of scratch space.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from sharded_memory import sharded_config, torchrun, write_model

from vidtune.checkpoint import parallel_write
from vidtune.checkpoint.format import Checkpoint
from vidtune.distributed.context import DistContext, leave_process_group
from vidtune.jobs.train import TrainingJob
from vidtune.runs.claim import start_run
from vidtune.types import Tensors

BLOCKS = 7
TARGET = 1.6


def cap_bandwidth(bytes_per_second: float) -> None:
    """Make each file that this process writes take as long as it would at that speed."""
    write_file = parallel_write.write_file

    def capped(path: Path, tensors: Tensors) -> str:
        done_at = time.perf_counter() + sum(tensor.nbytes for tensor in tensors.values()) / bytes_per_second
        digest = write_file(path, tensors)
        time.sleep(max(0, done_at - time.perf_counter()))
        return digest

    parallel_write.write_file = capped


def measure(options: argparse.Namespace) -> None:
    """Run on each rank: build a job's Trainer, and time its saves."""
    config = sharded_config(options.scratch, options.strategy)
    config.checkpoint.background_gib = 0
    config.checkpoint.keep_last = 1
    config.run.rehearse = False
    cap_bandwidth(options.megabytes_per_second * 1e6)
    with start_run(config) if os.environ["RANK"] == "0" else contextlib.nullcontext():
        job = TrainingJob(config, DistContext.initialize())
        job.preflight()
        job.precompute()
        trainer = job.build_trainer(job.load_denoiser())
        seconds = []
        for _ in range(options.rounds):
            job.dist.barrier()
            started = time.perf_counter()
            trainer.save_checkpoint()
            seconds.append(time.perf_counter() - started)
            if job.dist.rank == 0:
                folder = job.run.checkpoints[-1]
                Checkpoint.open(folder).verify()
                size = sum(path.stat().st_size for path in folder.iterdir())
                shutil.rmtree(folder)
                (options.scratch / "timing.json").write_text(json.dumps({"seconds": seconds, "gib": size / 2**30}))
    leave_process_group()


def main(options: argparse.Namespace) -> None:
    write_model(options.scratch / "model", BLOCKS)
    medians = []
    for ranks in (1, 2):
        subprocess.run([*torchrun(ranks), *sys.argv], stdout=subprocess.DEVNULL, check=True)
        timing = json.loads((options.scratch / "timing.json").read_text())
        medians.append(median(timing["seconds"]))
        rounds = ", ".join(f"{seconds:.1f}" for seconds in timing["seconds"])
        print(f"{options.strategy} on {ranks} rank(s): {timing['gib']:.2f} GiB in {rounds} s", flush=True)
        shutil.rmtree(options.scratch / "run")
    shutil.rmtree(options.scratch / "model")
    speed_up = medians[0] / medians[1]
    print(f"Two ranks save {speed_up:.2f} times as fast as one.")
    if speed_up < TARGET:
        sys.exit(f"That is below the target of {TARGET}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("scratch", type=lambda text: Path(text).absolute(), help="a new folder")
    parser.add_argument("--strategy", default="fsdp")
    parser.add_argument("--megabytes-per-second", type=float, default=50)
    parser.add_argument("--rounds", type=int, default=2)
    (measure if "RANK" in os.environ else main)(parser.parse_args())
