import json
import os
import signal
import subprocess
import sys
import time

import diffusers
import psutil
import pytest

import vidtune
from harness import command
from vidtune import runs

pytestmark = pytest.mark.slow


def test_a_sweep_survives_a_failed_job(tmp_path):
    arguments = ("-m", "select=regex", "select.patterns=[nothing],[attn1]", "train.steps=2", "hydra.sweep.dir=sweep")
    done = command(*arguments, cwd=tmp_path, check=False)
    assert done.returncode == 1
    assert "'nothing' matches no parameter" in done.stderr and "Traceback" not in done.stderr
    results = [vidtune.Run(tmp_path / "sweep" / job).result for job in "01"]
    assert [result["status"] for result in results] == ["failed", "completed"]
    assert "matches no parameter" in results[0]["error"]


def test_the_python_api_trains_in_a_child(tmp_path):
    run = vidtune.train(vidtune.compose("train.steps=2", "select=lora", f"run.dir={tmp_path / 'run'}"))
    assert [line["step"] for line in run.metrics] == [1, 2]
    # A random base is stored nowhere, so a merged export has to make it again.
    command("export", run.checkpoints[-1], "--format", "merged", "--out", "merged", cwd=tmp_path)
    assert diffusers.DiffusionPipeline.from_pretrained(tmp_path / "merged").transformer.config.num_layers == 2


def test_the_cache_verb_makes_no_run_folder(tmp_path):
    assert (
        json.loads(command("cache", "--json", "data.cache_dir=cache", "strategy.processes=2", cwd=tmp_path).stdout)[
            "encoded"
        ]
        == 17
    )
    assert [path.name for path in tmp_path.iterdir()] == ["cache"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_orphan(tmp_path, number):
    overrides = ("train.steps=2000", "strategy.processes=2", "run.dir=run")
    parent = subprocess.Popen([sys.executable, "-m", "vidtune", *overrides], cwd=tmp_path)
    run = vidtune.Run(tmp_path / "run")
    while not (run.metrics_file.exists() and run.metrics):
        assert parent.poll() is None
        time.sleep(0.2)
    children = psutil.Process(parent.pid).children(recursive=True)
    os.kill(parent.pid, number)
    assert parent.wait(60) != 0
    _, left = psutil.wait_procs(children, timeout=30)
    assert len(children) == 2 and [child for child in left if child.status() != psutil.STATUS_ZOMBIE] == []
    assert number == signal.SIGKILL or run.result["status"] == "interrupted"


def test_a_folder_is_never_shared_or_overwritten(jobs, tmp_path):
    finished = jobs.train("wan_t2v")
    before = {path: path.stat().st_mtime_ns for path in finished.dir.rglob("*")}
    assert vidtune.train(finished.config) == finished
    with pytest.raises(vidtune.UserError, match=r"finished run with other settings \(optim\.lr: 0\.001 → 0\.5\)"):
        vidtune.train(jobs.config("wan_t2v", "optim.lr=0.5", f"run.dir={finished.dir}"))
    assert {path: path.stat().st_mtime_ns for path in finished.dir.rglob("*")} == before

    config = jobs.config("wan_t2v")
    with runs.start(config), pytest.raises(vidtune.UserError, match="in use by another job"):
        vidtune.train(config)

    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(vidtune.UserError, match="not from a run"):
        vidtune.train(jobs.config("wan_t2v", f"run.dir={tmp_path}"))
    assert (tmp_path / "config.yaml").read_text() == "mine"
