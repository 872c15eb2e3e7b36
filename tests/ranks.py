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

from vidtune import runs
from vidtune.config.values import read_yaml, to_yaml
from vidtune.jobs.train import Training

TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--local-addr=127.0.0.1")
ONE_NODE = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0")


def train_all(configs, folder, ranks):
    files = [folder / f"case{number}.yaml" for number in range(len(configs))]
    for file, config in zip(files, configs, strict=True):
        file.write_text(to_yaml(config))
    done = subprocess.run(
        [*TORCHRUN, *ONE_NODE, f"--nproc-per-node={ranks}", __file__, *files],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=1500,
    )
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
    return [runs.Run(Path(config.run.dir)) for config in configs]


def held(run):
    """What the first rank really held when the job ended."""
    return json.loads((run.dir / "held.json").read_text())


def _local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else getattr(tensor, "ds_tensor", tensor)


def _bytes_in_tensors():
    tensors = [thing for thing in gc.get_objects() if type(thing) in (torch.Tensor, torch.nn.Parameter)]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors if not tensor.is_meta)


def _train(config):
    first = os.environ["RANK"] == "0"
    with runs.start(config) if first else contextlib.nullcontext():
        job = Training(config)
        before = _bytes_in_tensors()
        model = job.build()
        job.fit(model)
        moments = [state["exp_avg"] for state in job.backend._optimizer.state.values() if state]
        evidence = {
            "parameters": sum(_local(value).numel() for value in model.parameters()),
            "moments": sum(_local(value).numel() for value in moments),
            "frozen": sorted({str(value.dtype) for value in model.parameters() if not value.requires_grad}),
            "trainable": sorted({str(value.dtype) for value in model.parameters() if value.requires_grad}),
        }
        del model, moments
        job.release()
        if hasattr(job.adapter, "_rotary"):
            job.adapter._rotary.cache_clear()  # The adapter's own tables, which the export uses too.
        evidence["left"] = _bytes_in_tensors() - before
        if first:
            (job.run.dir / "held.json").write_text(json.dumps(evidence))
        job.finish()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        gc.freeze()
        _train(read_yaml(Path(name)))
    torch.distributed.destroy_process_group()
