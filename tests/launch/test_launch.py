"""Jobs in child processes: the Python API, signals, and the lock on a run's folder."""

import json
import os
import signal
import time

import diffusers
import psutil
import pytest

import vidtune
from forking import Fork
from harness import forked_command, steps_of
from vidtune.runs.claim import start_run

pytestmark = pytest.mark.slow

SMALL = ("model=wan1_3b", "model.weights=miniature", "data.size=[32,32]", "data.frames=5", "train.batch_size=2")
UNWATCHED = "validation.enabled=false"


def test_the_python_api_trains_in_a_child(tmp_path):
    run = vidtune.train(vidtune.compose(*SMALL, "train.steps=2", "select=lora", f"run.dir={tmp_path / 'run'}"))
    assert steps_of(run, "step") == [(1,), (2,)]
    # A random base is stored nowhere, so a merged export has to make it again.
    forked_command("export", run.checkpoints[-1], "--format", "merged", "--out", "merged", cwd=tmp_path)
    assert diffusers.DiffusionPipeline.from_pretrained(tmp_path / "merged").transformer.config.num_layers == 2


def test_the_cache_verb_makes_no_run_folder(tmp_path):
    done = forked_command(
        "cache",
        "--json",
        *SMALL,
        UNWATCHED,
        "train.steps=4",
        "data.cache_dir=cache",
        "strategy.processes=2",
        cwd=tmp_path,
    )
    assert json.loads(done.stdout)["encoded"] == len(list(tmp_path.glob("cache/**/*.safetensors"))) > 8
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.parametrize(
    ("number", "processes"),
    [
        (signal.SIGTERM, 2),
        (signal.SIGKILL, 2),
        (signal.SIGINT, 1),
        pytest.param(signal.SIGUSR1, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_a_signal_saves_the_step_and_leaves_no_orphan(jobs, number, processes):
    overrides = jobs.overrides("wan_t2v", "train.steps=5000", UNWATCHED, f"strategy.processes={processes}")
    run = vidtune.Run(jobs.folder / "run0")
    with Fork(["-m", "vidtune", *overrides], jobs.folder) as parent:
        while not (run.metrics_file.exists() and steps_of(run)):
            assert parent.poll() is None
            time.sleep(0.2)
        children = psutil.Process(parent.pid).children(recursive=True)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if number == signal.SIGINT else os.kill)(parent.pid, number)
        said = parent.finish(timeout=120).stderr
    _, left = psutil.wait_procs(children, timeout=30)
    assert len(children) == processes and [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    if number != signal.SIGKILL:
        last = steps_of(run)[-1]["step"]
        assert (parent.returncode, run.result["status"], run.result["step"]) == (75, "interrupted", last)
        assert f"Stopped by {number.name}. Step {last} is saved." in said and "Traceback" not in said


def test_a_folder_is_never_shared_or_overwritten(jobs, tmp_path):
    finished = jobs.train("wan_t2v")
    before = {path: path.stat().st_mtime_ns for path in finished.dir.rglob("*")}
    assert vidtune.train(finished.config) == finished
    with pytest.raises(vidtune.UserError, match=r"finished run with other settings \(optim\.lr: 0\.001 → 0\.5\)"):
        vidtune.train(jobs.config("wan_t2v", "optim.lr=0.5", f"run.dir={finished.dir}"))
    assert {path: path.stat().st_mtime_ns for path in finished.dir.rglob("*")} == before

    config = jobs.config("wan_t2v")
    with start_run(config), pytest.raises(vidtune.UserError, match="in use by another job"):
        vidtune.train(config)

    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(vidtune.UserError, match="not from a run"):
        vidtune.train(jobs.config("wan_t2v", f"run.dir={tmp_path}"))
    assert (tmp_path / "config.yaml").read_text() == "mine"
