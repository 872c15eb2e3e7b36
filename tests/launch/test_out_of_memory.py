"""A job that runs out of memory says where, and what to change."""

import pytest
import torch

import vidtune
from harness import (
    FAULTS,
    forked_command,
)
from vidtune.launch import worker


def test_a_gpus_lack_of_memory_is_explained():
    text = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.10 GiB. Of the allocated"
    said = worker.describe_error(torch.OutOfMemoryError(text))
    assert "Tried to allocate 2.00 GiB" in said and "train.micro_batch=1" in said and "Traceback" not in said


@pytest.mark.slow
def test_an_oom_kill_is_explained_with_its_bucket(jobs):
    overrides = jobs.overrides("wan_t2v", "model.adapter=planted.KilledByTheKernel_wan", "train.steps=3")
    done = forked_command(
        "--config-dir", FAULTS, *overrides, "data.buckets=[[32,32],[32,96]]", cwd=jobs.folder, check=False
    )
    assert done.returncode == 1 and vidtune.Run(jobs.folder / "run0").result["status"] == "failed"
    assert "the host ran out of memory, while training on 1 × bucket 9×32×96" in done.stderr
