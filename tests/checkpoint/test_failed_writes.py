"""A checkpoint that cannot be written costs none of the earlier ones."""

import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

import vidtune
from harness import (
    hidden_files,
    largest_difference,
    saved_steps,
    steps_of,
    trained_weights,
)
from vidtune.checkpoint.format import Checkpoint

SAVING = ("train.steps=4", "checkpoint.every_steps=1", "run.export=false")


@contextmanager
def files_no_larger_than(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_whole_and_resumable(jobs, config):
    run = vidtune.Run(jobs.folder / "run0")
    assert saved_steps(run) == [1, 2] and hidden_files(run) == []
    for folder in run.checkpoints:
        Checkpoint.open(folder).verify()
    assert (
        largest_difference(trained_weights(jobs.witnessed(config)), trained_weights(jobs.train("wan_t2v", *SAVING)))
        == 0
    )
    assert steps_of(run, "step") == [(1,), (2,), (3,), (4,)]


@pytest.mark.slow
@pytest.mark.parametrize("background_gib", [0, 1])
def test_a_write_that_fails_leaves_earlier_checkpoints_whole(jobs, background_gib):
    config = jobs.config("wan_t2v", *SAVING, f"checkpoint.background_gib={background_gib}")
    run = jobs.witnessed(config, stop=2)
    # Room for the weights, and not for the optimizer's state.
    room = (run.checkpoints[-1] / "weights.safetensors").stat().st_size
    with files_no_larger_than(room), pytest.raises(vidtune.UserError, match="could not be written"):
        jobs.witnessed(config)
    assert_whole_and_resumable(jobs, config)


@pytest.mark.exhaustive
def test_a_full_disk_fails_the_job_and_leaves_earlier_checkpoints_whole(jobs, tmp_path):
    private = ("unshare", "--map-root-user", "--mount", "sh", "-c")
    (disk := tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, "mount -t tmpfs none disk"], cwd=tmp_path).returncode:
        pytest.skip("needs a mount namespace, for a small disk of its own")
    config = jobs.config("wan_t2v", *SAVING)
    run = jobs.witnessed(config, stop=2)
    size = sum(path.stat().st_size for path in run.dir.rglob("*")) + 150_000
    script = f'mount -t tmpfs -o size={size} none disk && mv run0 disk && "$@"; status=$?; mv disk/run0 .; exit $status'
    job = (sys.executable, "-m", "vidtune", *jobs.overrides("wan_t2v", *SAVING, f"run.dir={disk / 'run0'}"))
    done = subprocess.run([*private, script, "sh", *job], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 1 and "No space left" in done.stderr and "Traceback" not in done.stderr, done.stderr
    assert_whole_and_resumable(jobs, config)
