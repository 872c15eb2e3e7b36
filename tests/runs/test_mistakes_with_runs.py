"""Ordinary mistakes with a run folder lose nothing: a wrong folder, lost files, a forgotten override, a moved base."""

import dataclasses
import gc
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import vidtune
from harness import ROOT, Jobs, forked_command, largest_difference, saved_steps, steps_of, trained_weights
from vidtune.checkpoint.format import delete_checkpoint, open_checkpoint
from vidtune.cli import run_verbs
from vidtune.config.changes import changes
from vidtune.config.stored import override_stored
from vidtune.launch import exporting
from vidtune.launch.stored_run import choose_checkpoint, config_to_resume
from vidtune.runs import records
from vidtune.runs.folder import held_out_losses

JOB = ("train.steps=6", "checkpoint.every_steps=1", "checkpoint.keep_last=9", "select=lora", "select.rank=2")
DAMAGE = {
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_text(""),
    "braces": lambda path: path.write_text("{}"),
    "cut": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2].rpartition(b"\n")[0]),
    "binary": lambda path: path.write_bytes(b"\xff\x00" * 99),
}


@pytest.fixture(scope="module")
def _runs(tmp_path_factory, folder_of, clips):
    jobs = Jobs(tmp_path_factory.mktemp("runs"), folder_of, clips)
    # At this rate the held-out loss is lowest early on, so the best checkpoint is not among the newest.
    settings = (*JOB, "optim.lr=0.3", jobs.held_out(), "validation.every_steps=1", "validation.levels=1")
    return jobs.witnessed(jobs.config("wan_t2v", *settings), stop=5), jobs.train("wan_t2v", *settings)


@pytest.fixture
def stopped(_runs, tmp_path):
    """At step 5 of 6, with all its checkpoints, and moved to another folder."""
    return vidtune.Run(shutil.copytree(_runs[0].dir, tmp_path / "moved"))


@pytest.fixture
def finished(_runs, tmp_path):
    return vidtune.Run(shutil.copytree(_runs[1].dir, tmp_path / "finished"))


def resume(jobs, run, *overrides):
    return jobs.witnessed(config_to_resume(run.dir, overrides, []))


def chosen(verb, *arguments):
    options = run_verbs.parse(verb, list(map(str, arguments)))
    folder, keys = Path(options.run), exporting._KEYS
    return choose_checkpoint(verb, folder, options.best, options.overrides, options.config_dir, keys)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


# Files that are not vidtune's.


@pytest.mark.parametrize(
    "name",
    ["samples/step-00000500/a.png", "validation/step-00000500.json", "report.html", "checkpoints/step-5/model.pt"],
)
def test_a_folder_with_files_that_a_job_would_touch_is_refused_and_left_alone(jobs, tmp_path, name):
    (path := tmp_path / "theirs" / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_text("mine")
    with pytest.raises(vidtune.UserError, match="not from a run"):
        vidtune.train(jobs.config("wan_t2v", f"run.dir={tmp_path / 'theirs'}"))
    assert files_in(tmp_path / "theirs") == {path: b"mine"}


@pytest.mark.slow
def test_only_vidtunes_own_records_of_unsaved_steps_are_deleted(stopped):
    folder = records.sample_folder(stopped.dir, 9)
    records.SampleIndex(folder, 9, [records.SampleVideo("00.mp4", "a kite", None, 0, 8)]).write()
    theirs = [folder / "favorite.mp4", stopped.validation_dir / "step-00000009.json"]
    for path in (folder / "00.mp4", *theirs):
        path.write_text("a video")
    records.delete_after_step(stopped.dir, 1)
    kept = [stopped.validation_dir / f"step-0000000{step}.json" for step in (0, 1)]
    assert {*folder.iterdir(), *stopped.validation_dir.iterdir()} == {*theirs, *kept}


def test_a_sweep_keeps_another_programs_job_file(tmp_path):
    (tmp_path / "job.json").write_text('{"mine": 1}')
    for launch in ("first", "second"):
        records.SweepJob([], launch).write(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["earlier-job.json", "job.json"]
    assert (tmp_path / "earlier-job.json").read_text() == '{"mine": 1}'


def test_pruning_keeps_what_a_user_put_into_a_checkpoint(stopped):
    (stopped.checkpoints[0] / "notes.txt").write_text("mine")
    (stopped.checkpoints[1] / "SHA256SUMS").unlink()
    for folder in stopped.checkpoints[:3]:
        delete_checkpoint(folder)
    assert saved_steps(stopped) == [4, 5] and (stopped.checkpoint_dir / "damaged-step-00000002").is_dir()
    assert [path.name for path in (stopped.checkpoint_dir / "files-from-step-00000001").iterdir()] == ["notes.txt"]


def test_no_file_of_a_checkpoint_is_open_while_it_is_deleted(stopped, monkeypatch):
    open_files, rmtree = [], shutil.rmtree

    def as_on_nfs(folder):
        open_files.append([file.path for file in psutil.Process().open_files() if file.path.startswith(str(folder))])
        rmtree(folder)

    monkeypatch.setattr(shutil, "rmtree", as_on_nfs)
    delete_checkpoint(stopped.checkpoints[0])
    assert open_files == [[]] and saved_steps(stopped) == [2, 3, 4, 5]


def test_a_checkpoint_is_not_pruned_while_it_is_being_read(stopped):
    reading = open_checkpoint(stopped.dir)
    delete_checkpoint(stopped.checkpoints[-1])
    assert reading.step == 5 and reading.selection().lora
    del reading
    gc.collect()
    delete_checkpoint(stopped.checkpoints[-1])
    assert saved_steps(stopped) == [1, 2, 3, 4]


# The small files beside the checkpoints.


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["config.yaml", "result.json", "metrics.jsonl"])
@pytest.mark.slow
def test_damage_to_a_small_file_changes_neither_the_settings_nor_the_best_checkpoint(stopped, name, damage):
    config, best = stopped.config, stopped.best_checkpoint
    DAMAGE[damage](stopped.dir / name)
    assert changes(config_to_resume(stopped.dir, [], []), config) == []
    assert chosen("export", stopped.dir, "--best") == (stopped, str(best), config)
    assert open_checkpoint(stopped.dir).step == 5


@pytest.mark.slow
def test_a_run_resumes_exactly_and_keeps_its_best_checkpoint_without_any_small_file(jobs, stopped, finished, capsys):
    best = finished.result["best_step"]
    assert best < 5
    stopped.config_file.unlink()
    stopped.metrics_file.unlink()
    stopped.result_file.write_text("{not JSON")
    resume(jobs, stopped, "checkpoint.keep_last=1")
    assert largest_difference(trained_weights(stopped), trained_weights(finished)) == 0
    assert saved_steps(stopped) == [best, 6] and stopped.result["best_step"] == best
    assert stopped.config.optim.lr == 0.3 and (stopped.dir / "damaged-result.json").read_text() == "{not JSON"
    said = capsys.readouterr().out
    assert all(f"{name} is missing or damaged" in said for name in ("config.yaml", "result.json", "metrics.jsonl"))
    going = ", ".join(f"step-0000000{step}" for step in range(1, 6) if step != best)
    assert f"checkpoint.keep_last=1 deletes these at the next save: {going}." in said


@pytest.mark.slow
def test_the_loss_of_a_finished_runs_last_step_is_restored_if_it_will_not_be_measured_again(jobs, finished):
    losses = held_out_losses(finished.metrics)
    finished.metrics_file.unlink()
    resume(jobs, finished, "train.steps=7", "validation.every_steps=100", "run.export=false")
    assert losses.items() < held_out_losses(finished.metrics).items() and 6 in losses


@pytest.mark.slow
def test_with_no_copy_of_the_config_the_training_command_is_the_way_out(jobs, stopped, finished, folder_of):
    config = config_to_resume(stopped.dir, [], [])
    for path in stopped.dir.rglob("config.yaml"):
        path.unlink()
    with pytest.raises(vidtune.UserError, match=r"Repeat the training command with run\.dir="):
        config_to_resume(stopped.dir, [], [])
    with pytest.raises(vidtune.UserError, match="model=PRESET"):
        chosen("export", stopped.dir)
    named = chosen("export", stopped.dir, "model=wan1_3b", f"model.path={folder_of('wan_t2v')}")
    assert named.config.model == config.model

    # A wrong guess is refused by the checkpoint, and must not become the run's config.
    wrong = dataclasses.replace(config, select=vidtune.compose("select=full").select)
    with pytest.raises(vidtune.UserError, match="trained other weights"):
        jobs.witnessed(wrong)
    jobs.witnessed(config)
    assert largest_difference(trained_weights(stopped), trained_weights(finished)) == 0


def test_a_released_checkpoint_has_no_config_and_is_pruned_all_the_same(tmp_path):
    run = vidtune.Run(
        shutil.copytree(next((ROOT / "tests" / "stored_run").rglob("result.json")).parent, tmp_path / "r")
    )
    for folder in run.checkpoints:
        delete_checkpoint(folder)
    assert list(run.checkpoint_dir.iterdir()) == []


@pytest.mark.slow
def test_a_checkpoint_that_was_copied_out_of_its_run_exports(stopped, tmp_path):
    backup = shutil.copytree(stopped.checkpoints[1], tmp_path / "backup")
    shutil.rmtree(stopped.dir)
    with pytest.raises(vidtune.UserError, match="--out"):
        run_verbs.run("export", [str(backup)])
    assert "Exported step 2" in forked_command("export", backup, "--out=lora", cwd=tmp_path).stdout


# `vidtune resume`, and overrides of a stored config.


@pytest.mark.slow
def test_resume_changes_only_what_it_is_told_to(stopped, finished, tmp_path):
    forked_command("resume", "moved", cwd=tmp_path)
    assert largest_difference(trained_weights(stopped), trained_weights(finished)) == 0
    assert saved_steps(stopped) == [1, 2, 3, 4, 5, 6] and stopped.result["resumes"] == [{"step": 5, "changed": {}}]
    assert "is left as it is" in forked_command("resume", "moved", cwd=tmp_path).stdout

    forked_command("resume", "moved", "train.steps=7", cwd=tmp_path)
    assert stopped.result["resumes"][-1]["changed"] == {"train.steps": [6, 7]}
    assert steps_of(stopped, "step", "lr")[-1] == (7, 0.3)


@pytest.mark.slow
def test_choosing_a_strategy_undoes_the_last_one_and_keeps_the_rest():
    prompt = r"validation.prompts=['costs \${5}']"
    config = vidtune.compose("strategy=zero3_offload", "strategy.context_parallel=2", "optim.lr=0.5", prompt)
    changed = changes(config, override_stored(config, ["strategy=fsdp", "precision=fp32", "data.size.0=96"]))
    new = {change.key: change.new for change in changed}
    assert new["strategy.backend"] == "fsdp" and new["strategy.offload"] is False and new["data.size"][0] == 96
    assert {key for key in new if not key.startswith("precision.")} == {
        *("strategy.backend", "strategy.stage", "strategy.offload", "data.size")
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("optim.lrr=1", "optim.lr"),
        ("optim.lr=fast", "optim.lr"),
        ("optim.lr=1,2", "several values"),
        ("optim.lr=-1", "optim.lr"),
        ("data.size.7=3", "data.size"),
        ("run.dir=elsewhere", "given by its folder"),
        ("select=full", "a run that has begun"),
        ("strategy=zero4", "zero"),
    ],
)
def test_a_wrong_override_of_a_run_is_explained(stopped, override, message):
    with pytest.raises(vidtune.UserError, match=message):
        config_to_resume(stopped.dir, [override], [])


@pytest.mark.parametrize(
    ("override", "message"), [("optim.lr=1", "no effect on `vidtune export`"), ("model.options.a=1", "another model")]
)
def test_export_refuses_an_override_that_it_would_not_honor(stopped, override, message):
    with pytest.raises(vidtune.UserError, match=message):
        chosen("export", stopped.dir, override)


def test_resume_imports_no_adapter_that_the_user_has_not_vouched_for(stopped):
    stopped.config_file.write_text(stopped.config_file.read_text().replace("vidtune.models.wan", "theirs"))
    with pytest.raises(vidtune.UserError, match="If you trust that code"):
        config_to_resume(stopped.dir, [], [])


@pytest.mark.slow
def test_a_base_model_that_has_moved_can_be_named(jobs, folder_of, tmp_path):
    shutil.copytree(folder_of("wan_t2v"), tmp_path / "model")
    shutil.copytree(jobs.clips, tmp_path / "clips")
    run = jobs.train("wan_t2v", "select=lora", f"model.path={tmp_path / 'model'}", f"data.path={tmp_path / 'clips'}")
    (tmp_path / "model").rename(tmp_path / "model2")
    (tmp_path / "clips").rename(tmp_path / "unmounted")
    assert "model.path" in forked_command("export", run.dir, "--format=merged", cwd=tmp_path, check=False).stderr
    forked_command("export", run.dir, "model.path=model2", "--format=merged", cwd=tmp_path)
    forked_command(
        "sample", run.dir, "--inference-steps=1", "--no-base", "--prompt=a", "model.path=model2", cwd=tmp_path
    )
    assert (run.dir / "export-merged" / "model_index.json").is_file() and list(run.dir.glob("sampled/*/*.mp4"))

    # Resuming the finished run takes no step, and stores the new place.
    (tmp_path / "unmounted").rename(tmp_path / "clips")
    resume(jobs, run, f"model.path={tmp_path / 'model2'}")
    assert (run.config.model.path, run.result["status"]) == (str(tmp_path / "model2"), "completed")


@pytest.mark.slow
def test_a_run_on_an_export_that_was_replaced_is_told_where_the_old_one_is(jobs):
    first = jobs.train("wan_t2v")
    second = jobs.train("wan_t2v", "select=lora", f"model.path={first.export_dir}", "run.export=false")
    resume(jobs, first, "train.steps=3")
    with pytest.raises(vidtune.UserError, match=f"kept earlier exports as {first.dir}/export-step-00000002"):
        jobs.export(second, None)


# Full disks.


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_full_disk_gives_one_line_and_a_full_tmpdir_fails_no_run(jobs, tmp_path):
    private = ("unshare", "--map-root-user", "--mount", "sh", "-c")
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.run([*private, "mount -t tmpfs none disk"], cwd=tmp_path).returncode:
        pytest.skip("needs a mount namespace, for a small disk of its own")
    fill = "cat /dev/zero > disk/filler 2> /dev/null"

    def on_small_disk(script, *overrides):
        job = (sys.executable, "-m", "vidtune", *jobs.overrides("wan_t2v", *overrides))
        script = f"mount -t tmpfs -o size=1m none disk; {script}"
        return subprocess.run([*private, script, "sh", *job], cwd=tmp_path, capture_output=True, text=True)

    done = on_small_disk(f'{fill}; "$@"', "run.dir=disk/run")
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space left" in done.stderr, done.stderr

    once_started = "until [ -e disk/vidtune-*/activity-0 ] || ! kill -0 $!; do sleep 0.05; done"
    done = on_small_disk(f'TMPDIR=$PWD/disk "$@" & {once_started}; {fill}; wait $!', "run.dir=run")
    assert done.returncode == 0 and vidtune.Run(tmp_path / "run").result["status"] == "completed", done.stderr
