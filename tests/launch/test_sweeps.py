"""Sweeps with Hydra's launchers and sweepers: their folders, their failures and their GPUs."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import psutil
import pytest
import yaml

import vidtune
from harness import command, forked_command
from vidtune.launch.sweep import job_folder, sweep_folder

SHORT = ("train.steps=4", "train.batch_size=2", "run.export=false", "run.rehearse=false", "memory.plan=false")
SHORT += ("validation.clips=3", "validation.levels=2", "validation.samples=0")

# Dies without a word in the third step of whichever job finds the fuse.
CRASHING = """
import os, pathlib, signal, torch
from vidtune.models.wan import Wan

class Crashing(Wan):
    def predict(self, *arguments):
        fuse, saved = pathlib.Path("fuse"), list(pathlib.Path().glob("multirun/*/*/checkpoints/step-*"))
        if torch.is_grad_enabled() and saved and fuse.exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGSEGV)
        return super().predict(*arguments)
"""


def sweep(*arguments, cwd, check=True):
    done = forked_command("-m", "--json", *arguments, cwd=cwd, check=check)
    return done, json.loads(done.stdout)


def test_a_sweep_keeps_its_folder_when_it_is_reordered_or_widened():
    def folder(*overrides):
        return sweep_folder(overrides, ["optim.lr"])

    first = folder("select=lora", "optim.lr=1e-4,1e-3", "train.steps=5")
    assert first == folder("train.steps=5", "optim.lr=1e-4,1e-3,1e-2", "select=lora", "hydra/launcher=parallel")
    assert first != folder("select=lora", "optim.lr=1e-4,1e-3", "train.steps=6")


def test_a_job_is_found_by_its_settings_and_named_safely(tmp_path):
    (first := job_folder(tmp_path, ["select=lora", "optim.lr=1e-4"], ["optim.lr"])).mkdir()
    assert first == job_folder(tmp_path, ["optim.lr=0.0001", "select=lora"], ["optim.lr", "select"])
    assert first != job_folder(tmp_path, ["select=full", "optim.lr=1e-4"], ["optim.lr"])
    odd = [job_folder(tmp_path, [f"data.trigger='../{'é/' * 300}{end}'"], ["data.trigger"]) for end in "!?"]
    assert odd[0] != odd[1] and all(re.fullmatch(r"\w[\w.-]{,99}", one.name) and one.parent == tmp_path for one in odd)


@pytest.mark.slow
def test_a_signed_url_stays_out_of_a_sweeps_names_notes_and_page(tmp_path):
    # Both jobs are refused, so nothing is fetched.
    urls = ",".join(f"'https://me:hunter2@localhost/{name}.tar?sig=hunter2'" for name in "ab")
    _, answer = sweep("data=webdataset", f"data.path={urls}", "select=regex", cwd=tmp_path, check=False)
    command("report", answer["dir"], cwd=tmp_path)
    kept = [f"{path} {path.read_text()}" for name in ("job.json", "report.html") for path in tmp_path.rglob(name)]
    assert len(kept) == 3 and all(".tar" in text and "hunter2" not in text for text in kept)


@pytest.mark.slow
def test_a_sweep_survives_failures_and_the_same_command_finishes_it(tmp_path):
    (tmp_path / "crashing.py").write_text(CRASHING)
    (tmp_path / "fuse").touch()
    arguments = ("--config-dir", ".", "model.adapter=crashing.Crashing", *SHORT, "train.steps=12")
    arguments += ("checkpoint.every_steps=1", "validation.samples=1", "validation.inference_steps=2")

    done, answer = sweep(*arguments, "select=full,regex,lora", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "2 of the sweep's 3 jobs failed" in done.stderr and "Traceback" not in done.stderr
    crashed, refused, finished = answer["jobs"]
    assert crashed["error"] and "needs patterns" in refused["error"] and finished["status"] == "completed"
    assert "Cache: 0 new entries" in done.stderr.partition("needs patterns")[2]
    untouched = (lora := vidtune.Run(tmp_path / finished["dir"])).metrics_file.stat().st_mtime_ns

    done, again = sweep(*arguments, "select=lora,full", cwd=tmp_path)
    skipped, resumed = again["jobs"]
    assert again["dir"] == answer["dir"] and lora.metrics_file.stat().st_mtime_ns == untouched
    assert skipped["resumed_from"] is None and resumed["resumed_from"] > 0 and resumed["step"] == 12
    order = sorted(again["jobs"], key=lambda job: job["val_loss"])
    assert re.findall(r"^ +\d +(select=\w+) ", done.stderr, re.MULTILINE) == [job["overrides"][-1] for job in order]

    command("report", answer["dir"], cwd=tmp_path)
    page = (tmp_path / answer["dir"] / "report.html").read_text()
    assert f"<b>{order[0]['overrides'][-1]}</b> has the lowest" in page
    assert page.count("<video") == 4 + 1  # The samples, and the real clip beside them.


@pytest.mark.slow
@pytest.mark.exhaustive
def test_an_optuna_study_minimizes_held_out_loss_past_a_failed_trial(tmp_path):
    study = ("hydra/sweeper=optuna", "hydra/sweeper/sampler=grid", "hydra.sweeper.n_jobs=1", "hydra.sweep.dir=study")
    done, answer = sweep(*study, *SHORT, "optim.lr=-1,1e-5,1e-3", cwd=tmp_path, check=False)
    losses = [job["val_loss"] for job in answer["jobs"] if not job["error"]]
    assert done.returncode == 1 and len(answer["jobs"]) == 3 and len(set(losses)) == 2
    assert yaml.safe_load((tmp_path / "study" / "optimization_results.yaml").read_text())["best_value"] == min(losses)


@pytest.mark.slow
def test_a_study_with_nothing_to_minimize_stops_before_it_trains(tmp_path):
    done, _ = sweep("hydra/sweeper=optuna", "validation.enabled=false", "optim.lr=1e-4,1e-3", cwd=tmp_path, check=False)
    assert done.returncode == 1 and "no held-out loss for the sweeper" in done.stderr and "Traceback" not in done.stderr
    assert list(tmp_path.rglob("result.json")) == []


@pytest.mark.exhaustive
def test_submitit_runs_each_job_in_its_own_allocation(tmp_path):
    arguments = ("-m", "--json", "hydra/launcher=submitit_local", *SHORT, "select=lora,regex")
    done = command(*arguments, cwd=tmp_path, check=False)
    answer = json.loads(done.stdout)
    table = vidtune.load_runs(answer["dir"])
    assert done.returncode == 1 and table.status.to_dict() == {"select=lora": "completed", "select=regex": "failed"}
    logs = [log.read_text() for log in (tmp_path / answer["dir"]).glob(".submitit/*/*.out")]
    assert sorted("Training 4/4" in log for log in logs) == [False, True]


@pytest.mark.exhaustive
def test_jobs_run_side_by_side_on_their_own_gpus_and_stop_together(tmp_path):
    arguments = (
        "-m",
        "hydra/launcher=parallel",
        "hydra.sweep.dir=sweep",
        *SHORT,
        "train.steps=5000",
        "train.seed=0,1,2",
    )
    # No machine has these, so the jobs fall back to the CPU.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "70,71"}
    parent = subprocess.Popen([sys.executable, "-m", "vidtune", *arguments], cwd=tmp_path, env=environment)
    try:
        while sum('"loss"' in path.read_text() for path in tmp_path.glob("sweep/*/metrics.jsonl")) < 2:
            assert parent.poll() is None
            time.sleep(0.2)
        family = psutil.Process(parent.pid).children(recursive=True)
        gpus = [one.environ()["CUDA_VISIBLE_DEVICES"] for one in family if "vidtune.launch.worker" in one.cmdline()]
    finally:
        parent.send_signal(signal.SIGTERM)
    assert parent.wait(120) == 75 and sorted(gpus) == ["70", "71"]
    assert [one for one in psutil.wait_procs(family, timeout=30)[1] if one.status() != psutil.STATUS_ZOMBIE] == []
    runs = [vidtune.Run(path.parent) for path in tmp_path.glob("sweep/*/job.json")]
    assert [(run.result["status"], bool(run.checkpoints)) for run in runs] == [("interrupted", True)] * 2


@pytest.mark.slow
def test_side_by_side_jobs_wait_for_enough_gpus_and_report_back(tmp_path):
    # Every job is refused, so none costs a start.
    jobs = ("select=regex", "strategy.processes=2,3,1")
    done, answer = sweep("hydra/launcher=parallel", "hydra.launcher.gpus=[4,5,6]", *jobs, cwd=tmp_path, check=False)
    places = re.findall(r"^\[\d\] Starting on GPU ([\d,]+)", done.stderr, re.MULTILINE)
    assert places == ["4,5", "4,5,6", "4"] and done.stderr.index("[0] Error") < done.stderr.index("[1] Starting")
    assert done.returncode == 1 and ["needs patterns" in job["error"] for job in answer["jobs"]] == [True] * 3
