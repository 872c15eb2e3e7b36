"""The check of the disk before training counts the components that a pipeline export copies."""

import pytest
from safetensors.torch import load_file

from harness import ready_job
from vidtune.runs.claim import start_run
from vidtune.training.rehearsal import Rehearsal


@pytest.mark.slow
def test_the_space_reserved_for_a_pipeline_is_what_it_takes(jobs):
    config = jobs.config("wan_t2v", "train.steps=1")
    with start_run(config) as run:
        job = ready_job(config)
        trainer = job.build_trainer(job.load_denoiser())
        reserved = Rehearsal(trainer, run, job.selection, job.base, 0)._export_bytes()
    exported = jobs.train("wan_t2v", "train.steps=1").export_dir
    copied = sum(path.stat().st_size for name in ("text_encoder", "vae") for path in exported.glob(f"{name}/*.safe*"))
    denoiser = load_file(exported / "transformer" / "diffusion_pytorch_model.safetensors")
    assert reserved == copied + sum(tensor.nbytes for tensor in denoiser.values())
