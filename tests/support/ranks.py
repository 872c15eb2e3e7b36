"""Runs many jobs in one launch, since starting ranks costs more than a miniature's steps."""

import contextlib
import gc
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.distributed.tensor import DTensor

from forking import Fork
from harness import FAULTS, Witness, ready_job
from vidtune.config.values import read_yaml, to_yaml
from vidtune.distributed.experts import ExpertsBackend
from vidtune.runs.claim import start_run
from vidtune.runs.folder import Run
from vidtune.utils.signals import Interrupted

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1")
ONE_NODE = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


def train_all(configs, folder, ranks, stops=None, fresh=False):
    """Train each config on the same ranks, and return the runs.

    `stops` gives, for each job, the step in which its last rank gets a signal, or None. The ranks are forks, which
    share a hash seed. With `fresh`, torchrun starts an interpreter for each, so that they differ as real ranks do.
    """
    files = [folder / f"case{number}.yaml" for number in range(len(configs))]
    for file, config in zip(files, configs, strict=True):
        file.write_text(to_yaml(config))
    cases = [f"{file}:{stop or 0}" for file, stop in zip(files, stops or [None] * len(files), strict=True)]
    if fresh:
        launch = [*TORCHRUN, *ONE_NODE, f"--nproc-per-node={ranks}", __file__, *cases]
        done = subprocess.run(launch, capture_output=True, text=True, timeout=1500)
    else:
        with Fork([Path(__file__).with_name("start_ranks.py"), ranks, __file__, *cases], folder) as fork:
            done = fork.finish()
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    (folder / "ranks.log").write_text(done.stdout)
    return [Run(Path(config.run.dir)) for config in configs]


def held(run):
    """What the first rank really held when the job ended."""
    return json.loads((run.dir / "held.json").read_text())


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def _bytes_in_tensors():
    tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors if not tensor.is_meta)


def _first_moments(backend):
    each = backend._backends.values() if isinstance(backend, ExpertsBackend) else [backend]
    return [state["exp_avg"] for one in each for state in one._optimizer.state.values() if "exp_avg" in state]


def _train(config, stop):
    first = os.environ["RANK"] == "0"
    with start_run(config) if first else contextlib.nullcontext():
        job = ready_job(config)
        before = _bytes_in_tensors()
        model = job.load_denoiser()
        try:
            job.train(
                model,
                Witness(config.run.dir, stop if job.dist.rank == job.dist.world_size - 1 else None, job.dist.cp_size),
            )
        except Interrupted:
            return job.release()
        moments = _first_moments(job.backend)
        evidence = {
            "parameters": sum(_local(value).numel() for value in model.parameters()),
            "moments": sum(_local(value).numel() for value in moments),
            "frozen": sorted({str(value.dtype) for value in model.parameters() if not value.requires_grad}),
            "trainable": sorted({str(value.dtype) for value in model.parameters() if value.requires_grad}),
        }
        del model, moments
        job.release()
        evidence["left"] = _bytes_in_tensors() - before
        if first:
            (job.run.dir / "held.json").write_text(json.dumps(evidence))
        job.export()


if __name__ == "__main__":
    sys.path.append(str(FAULTS))
    for name in sys.argv[1:]:
        gc.freeze()
        file, _, stop = name.rpartition(":")
        _train(read_yaml(Path(file)), int(stop))
    torch.distributed.destroy_process_group()
