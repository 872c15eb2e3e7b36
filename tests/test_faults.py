"""What goes wrong in real runs: the rehearsal catches it, a guard says it, or it costs no weights."""

import json
import resource
import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest
import torch

import vidtune
from harness import (
    FAULTS,
    ROOT,
    clips_seen,
    command,
    largest_difference,
    ready_job,
    steps_of,
    trained_weights,
)
from miniatures import FAMILIES
from vidtune.checkpoint.format import Checkpoint
from vidtune.launch import worker
from vidtune.runs.folder import start_run, step_of
from vidtune.training import rehearsal
from vidtune.training.callbacks import Callback
from vidtune.training.guards import DivergenceGuard

slow = pytest.mark.slow
SAVING = ("train.steps=4", "checkpoint.every_steps=1", "run.export=false")
POISON = "model.adapter=planted.PoisonedClip_wan"


def saved_steps(run):
    return [step_of(folder) for folder in run.checkpoints]


def hidden_files(run):
    return [path.name for path in run.dir.rglob(".*") if path.name != ".lock"]


@slow
@pytest.mark.parametrize(
    ("miniature", "select"),
    [
        ("wan_t2v", "full"),
        *((family, "lora") for family in FAMILIES),
        *(pytest.param(family, "full", marks=pytest.mark.exhaustive) for family in FAMILIES[1:]),
    ],
)
def test_a_rehearsal_changes_nothing_and_exports_one_block(jobs, monkeypatch, miniature, select):
    write, exported = rehearsal.write_export, []

    def noting(*arguments, **keywords):
        exported.extend(write(*arguments, **keywords)[0].trained.initial)

    monkeypatch.setattr(rehearsal, "write_export", noting)
    run = jobs.train(miniature, f"select={select}", "train.steps=1", "run.rehearse=true")
    assert hidden_files(run) == [] and exported
    whole = trained_weights(run)
    # A UNet is not cut down.
    assert set(exported) == {name for name in whole if miniature == "svd_i2v" or "blocks.1." not in name}
    if miniature == "wan_t2v":
        assert (
            largest_difference(whole, trained_weights(jobs.train(miniature, f"select={select}", "train.steps=1"))) == 0
        )


@slow
def test_the_rehearsal_catches_an_export_fault_before_caching_and_training(jobs, tmp_path):
    faulty = ("model.adapter=planted.BrokenLoader_wan", "select=lora", f"data.cache_dir={tmp_path / 'cold'}")
    with pytest.raises(ValueError, match="hotswap") as caught:
        jobs.train("wan_t2v", *faulty, "run.rehearse=true")
    run = vidtune.Run(jobs.folder / "run0")
    assert "while rehearsing the export, before any training" in worker.describe(caught.value)
    assert run.metrics == [] == hidden_files(run) == list(tmp_path.glob("cold/**/*.safetensors"))

    # Without a rehearsal it comes at the end, and costs no weights.
    with pytest.raises(ValueError, match="hotswap") as caught:
        jobs.train("wan_t2v", *faulty, f"run.dir={run.dir}")
    assert "Training is complete and saved" in worker.describe(caught.value)
    assert saved_steps(run) == [2] and run.result["status"] != "completed" and not run.export_dir.exists()
    assert (jobs.export(run, "merged") / "model_index.json").exists()


@slow
def test_the_rehearsal_meets_the_largest_bucket_first(jobs):
    greedy = ("model.adapter=planted.Greedy_wan", "data.buckets=[[32,32],[32,96]]", "train.steps=3")
    with pytest.raises(RuntimeError) as caught:
        jobs.train("wan_t2v", *greedy, "run.rehearse=true")
    said = worker.describe(caught.value)
    assert said.startswith("The host ran out of memory, while rehearsing a step on 1 × bucket 9×32×96")
    assert "vidtune plan" in said and "strategy=auto" in said
    assert vidtune.Run(jobs.folder / "run0").metrics == []


def test_a_gpus_lack_of_memory_is_explained():
    text = "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.10 GiB. Of the allocated"
    said = worker.describe(torch.OutOfMemoryError(text))
    assert "Tried to allocate 2.00 GiB" in said and "train.micro_batch=1" in said and "Traceback" not in said


@slow
def test_an_oom_kill_is_explained_with_its_bucket(jobs):
    overrides = jobs.overrides("wan_t2v", "model.adapter=planted.KilledByTheKernel_wan", "train.steps=3")
    done = command("--config-dir", FAULTS, *overrides, "data.buckets=[[32,32],[32,96]]", cwd=jobs.folder, check=False)
    assert done.returncode == 1 and vidtune.Run(jobs.folder / "run0").result["status"] == "failed"
    assert "the host ran out of memory, while training on 1 × bucket 9×32×96" in done.stderr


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


@slow
@pytest.mark.parametrize("background_gib", [0, 1])
def test_a_write_that_fails_leaves_earlier_checkpoints_whole(jobs, background_gib):
    config = jobs.config("wan_t2v", *SAVING, f"checkpoint.background_gib={background_gib}")
    run = jobs.witnessed(config, stop=2)
    # Room for the weights, and not for the optimizer's state.
    room = (run.checkpoints[-1] / "weights.safetensors").stat().st_size
    with files_no_larger_than(room), pytest.raises(vidtune.UserError, match="could not be written"):
        jobs.witnessed(config)
    assert_whole_and_resumable(jobs, config)


@slow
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


@slow
@pytest.mark.parametrize("precision", ["fp32", "bf16_pure"])
def test_a_nan_skips_its_step_and_changes_nothing(jobs, capsys, precision):
    config = jobs.config("wan_t2v", POISON, *SAVING, "train.batch_size=1", "train.steps=6", f"precision={precision}")
    config.checkpoint.keep_last, config.train.condition_dropout = 9, 0
    run = jobs.witnessed(config)
    bad = [step for step, _, name, _ in clips_seen(run) if name == "3.mp4"]
    assert [step for step, skipped in steps_of(run, "step", "skipped") if skipped] == bad != []
    assert (
        f"step {bad[0]} was skipped: its loss is not finite on {jobs.clips / '3.mp4'} (noise level"
        in capsys.readouterr().out
    )
    counts = {float(value) for name, value in trained_weights(run, "optimizer").items() if name.endswith("/step")}
    assert counts == {6 - len(bad)} and run.result["skipped_steps"] == len(bad)
    assert saved_steps(run) == [step for step in range(1, 7) if step not in bad or step == 6]


@slow
def test_several_bad_steps_stop_the_run_and_keep_the_last_good_checkpoint(jobs):
    config = jobs.config("wan_t2v", *SAVING, "train.steps=9")
    config.guards.max_skipped_steps, config.checkpoint.keep_last = 3, 1
    with start_run(config) as run:
        job = ready_job(config)

        class PoisonAfterTwoSteps(Callback):
            def on_step_end(self, output):
                if output.step == 2:
                    model.proj_out.register_forward_hook(lambda _, __, output: output * torch.nan)

        with pytest.raises(vidtune.UserError, match="3 steps in a row, up to step 5"):
            job.train(model := job.load_denoiser(), PoisonAfterTwoSteps())
    assert saved_steps(run) == [2] and len(steps_of(run)) == 5
    Checkpoint.open(run.checkpoints[0]).verify()


@slow
def test_weights_that_are_not_finite_are_never_saved(jobs):
    config = jobs.config("wan_t2v", *SAVING, "train.steps=2")
    with start_run(config) as run:
        job = ready_job(config)
        model = job.load_denoiser()

        class Ruin(Callback):
            def on_step_end(self, output):
                if output.step == 2:
                    model.proj_out.bias.data[0] = torch.inf

        with pytest.raises(vidtune.UserError, match=r"proj_out\.bias is not finite after step 2"):
            job.train(model, Ruin())
    assert saved_steps(run) == [1] and hidden_files(run) == []


@slow
@pytest.mark.parametrize(
    ("rate", "warnings"), [(1e-3, []), (1e-13, ["stopped changing"]), (3.0, ["the loss is diverging"])]
)
def test_a_ruinous_rate_is_warned_of(jobs, capsys, rate, warnings):
    short = ("train.steps=21", "train.batch_size=1", "guards.update_every_steps=5", "run.export=false")
    jobs.train("wan_t2v", *short, f"optim.lr={rate}")
    said = [line for line in capsys.readouterr().out.splitlines() if line.startswith("Warning")]
    assert len(said) == len(warnings) and all(text in line for text, line in zip(warnings, said, strict=True)), said


def test_a_noisy_loss_is_not_divergence_and_a_rising_one_is():
    noise = torch.randn(3000, generator=torch.Generator().manual_seed(0)).mul(0.6).exp().tolist()
    guard = DivergenceGuard(3.0)
    warned = [step for step, loss in enumerate(noise) if guard.check(step, loss * (10 if step >= 2000 else 1))]
    assert len(warned) == 1 and 2000 < warned[0] < 2020


@slow
def test_a_short_soak(tmp_path):
    soak = (sys.executable, ROOT / "benchmarks" / "soak.py", tmp_path / "soak", "--kills=3")
    done = subprocess.run(soak, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["kills"] == 3
