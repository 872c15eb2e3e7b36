"""A run that is stopped and resumed, in one process."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import vidtune
from harness import (
    ROOT,
    Jobs,
    assert_identical,
    command,
    largest_difference,
    ready_job,
    steps_of,
    trained_weights,
    write_clip,
)
from layouts import shards_of
from vidtune.checkpoint.format import newest_checkpoint
from vidtune.config.validate import resolve_config
from vidtune.distributed.base import LossScale
from vidtune.jobs import export, train
from vidtune.runs.claim import start_run
from vidtune.runs.folder import step_of
from vidtune.training.callbacks import Callback

# Five clips in batches of three: step 3 ends in the middle of an epoch, and every step accumulates.
LONG = ("train.steps=6", "train.batch_size=3", "optim.schedule=cosine", "optim.warmup_steps=2", "run.export=false")
SHORT = ("train.steps=4", "checkpoint.every_steps=1", "checkpoint.keep_last=9", "select=lora", "select.rank=2")
STORED = ROOT / "tests" / "stored_run"


@pytest.mark.parametrize(
    "settings",
    [
        ("select=full",),
        pytest.param(("select=lora", "select.dropout=0.2", "shards"), marks=pytest.mark.slow),
        pytest.param(("select=lora", "precision=fp16", "checkpoint.background_gib=0"), marks=pytest.mark.slow),
        pytest.param(("select=temporal", "precision=bf16_pure"), marks=pytest.mark.slow),
    ],
    ids=" ".join,
)
def test_a_resumed_run_is_bit_identical(jobs, clips, tmp_path, settings):
    if "shards" in settings:
        settings = (*settings[:-1], *shards_of(clips, tmp_path / "shards"))
    whole, broken = (jobs.config("wan_t2v", *LONG, "ema.decay=0.9", *settings) for _ in range(2))
    assert steps_of(jobs.witnessed(broken, stop=3), "step") == [(1,), (2,), (3,)]
    run = jobs.witnessed(broken)
    assert_identical(run, jobs.witnessed(whole))
    assert {"status": "completed", "step": 6, "resumed_from": 3}.items() <= run.result.items()


@pytest.fixture(scope="module")
def _stopped(tmp_path_factory, folder_of, clips):
    jobs = Jobs(tmp_path_factory.mktemp("stopped"), folder_of, clips)
    return jobs.witnessed(jobs.config("wan_t2v", *SHORT), stop=3), jobs.train("wan_t2v", *SHORT)


@pytest.fixture
def stopped(_stopped, tmp_path):
    """At step 3 of 4, and moved to another folder."""
    return vidtune.Run(shutil.copytree(_stopped[0].dir, tmp_path / "moved"))


@pytest.fixture
def unbroken(_stopped):
    return _stopped[1]


def resume(jobs, run, *overrides):
    return jobs.train("wan_t2v", *SHORT, f"run.dir={run.dir}", *overrides)


def contents(run):
    return {path: path.read_bytes() for path in run.dir.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_a_lora_checkpoint_holds_no_frozen_weight_and_no_pickle(stopped):
    folder = stopped.checkpoints[-1]
    names = ["SHA256SUMS", "config.yaml", "optimizer.safetensors", "state.json", "weights.safetensors"]
    assert sorted(path.name for path in folder.iterdir()) == names
    assert all(".lora_" in name for path in folder.glob("*.safetensors") for name in load_file(path))


@pytest.mark.slow
def test_a_run_folder_runs_no_code(jobs, stopped, tmp_path, capsys):
    for path in stopped.dir.rglob("config.yaml"):
        with path.open("a") as file:
            file.write(f"note: !!python/object/apply:os.mkdir [{tmp_path / 'ran'}]\n")
    with pytest.raises(vidtune.UserError, match=r"config\.yaml cannot be read"):
        _ = stopped.config
    resume(jobs, stopped)
    assert "config.yaml is missing or damaged" in capsys.readouterr().out and not (tmp_path / "ran").exists()


@pytest.mark.slow
def test_a_job_imports_nothing_from_the_folder_that_it_is_started_in(stopped, tmp_path):
    (stopped.dir / "torch.py").write_text("raise SystemExit('imported')")
    command("export", ".", "--out", tmp_path / "out", cwd=stopped.dir)
    assert (tmp_path / "out" / "README.md").is_file()


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def flip(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def delete(path):
    path.unlink()


FILES = ("weights.safetensors", "optimizer.safetensors", "state.json", "SHA256SUMS")


@pytest.mark.parametrize("damage", [truncate, flip, delete])
@pytest.mark.parametrize("name", FILES)
def test_damage_to_any_file_is_noticed(stopped, capsys, damage, name):
    damage(stopped.checkpoints[-1] / name)
    assert newest_checkpoint(stopped, [""]).step == 2
    assert f"step-00000003 is damaged: {name}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize(("damage", "name"), [(truncate, FILES[0]), (flip, FILES[1])])
def test_a_damaged_checkpoint_falls_back_to_the_one_before(jobs, stopped, unbroken, capsys, damage, name):
    damage(stopped.checkpoints[-1] / name)
    with stopped.metrics_file.open("a") as file:
        file.write('{"step": 4, "lo')
    run = resume(jobs, stopped)
    assert "Falling back to step 2" in capsys.readouterr().out and run.result["resumed_from"] == 2
    assert largest_difference(trained_weights(run), trained_weights(unbroken)) == 0
    assert steps_of(run, "step", "loss") == steps_of(unbroken, "step", "loss")
    assert (run.checkpoint_dir / "damaged-step-00000003" / name).exists()


def test_a_run_with_no_whole_checkpoint_is_not_restarted(jobs, stopped):
    for folder in stopped.checkpoints:
        flip(folder / FILES[0])
    before = contents(stopped)
    with pytest.raises(vidtune.UserError, match="No other checkpoint is whole"):
        resume(jobs, stopped)
    assert contents(stopped) == before


@pytest.mark.slow
def test_export_takes_the_newest_whole_checkpoint(stopped, tmp_path):
    flip(stopped.checkpoints[-1] / FILES[0])
    assert export.run(stopped.config, str(stopped.dir), None, str(tmp_path / "out"))["step"] == 2
    with pytest.raises(vidtune.UserError, match="does not match its checksum"):
        export.run(stopped.config, str(stopped.checkpoints[-1]), None, str(tmp_path / "other"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model=cogvideox5b", "another model"),
        ("select.rank=4", "select.rank: 2 → 4 .that trains other weights"),
        ("train.seed=1", "repeated or missed"),
        ("train.batch_size=4", "repeated or missed"),
        ("train.steps=2", "is at step 3"),
    ],
)
def test_a_change_that_cannot_be_applied_is_refused(jobs, stopped, override, message):
    before = contents(stopped)
    with pytest.raises(vidtune.UserError, match=message):
        resume(jobs, stopped, override)
    assert contents(stopped) == before


@pytest.mark.slow
def test_model_and_data_may_move_but_not_change(jobs, stopped, unbroken, folder_of, clips, tmp_path):
    model, data = shutil.copytree(folder_of("wan_t2v"), tmp_path / "model"), shutil.copytree(clips, tmp_path / "data")
    moved, before = (f"model.path={model}", f"data.path={data}"), contents(stopped)

    extra = write_clip(data / "new.mp4", "another clip")
    with pytest.raises(vidtune.UserError, match="lists other clips"):
        resume(jobs, stopped, *moved)
    extra.unlink()

    file = model / "transformer" / "diffusion_pytorch_model.safetensors"
    original = file.read_bytes()
    save_file({name: value + 1e-3 * ("attn1" in name) for name, value in load_file(file).items()}, file)
    with pytest.raises(vidtune.UserError, match="is not the model that"):
        resume(jobs, stopped, *moved)
    assert contents(stopped) == before

    file.write_bytes(original)
    assert largest_difference(trained_weights(resume(jobs, stopped, *moved)), trained_weights(unbroken)) == 0


@pytest.mark.slow
def test_a_finished_run_goes_on_with_more_steps_and_a_new_rate(jobs, unbroken, tmp_path, capsys):
    run = vidtune.Run(shutil.copytree(unbroken.dir, tmp_path / "longer"))
    file, before = "pytorch_lora_weights.safetensors", trained_weights(run)
    resume(jobs, run, "train.steps=5", "optim.lr=1e-6", "ema.decay=0.5")
    said = capsys.readouterr().out
    assert "Applied train.steps: 4 → 5" in said and "Applied optim.lr: 0.001 → 1e-06" in said
    assert steps_of(run, "step", "lr")[3:] == [(4, 1e-3), (5, 1e-6)]
    assert 0 < largest_difference(trained_weights(run), before) < 3e-6
    assert (run.dir / "export-step-00000004" / file).read_bytes() == (unbroken.export_dir / file).read_bytes()
    assert "for 5 steps" in (run.export_dir / "README.md").read_text()
    assert run.config.optim.lr == 1e-6 and run.result["resumes"][0]["changed"]["train.steps"] == [4, 5]


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [("adamw", "8bit"), ("8bit", "adamw"), ("8bit", "8bit")])
def test_moments_carry_over_between_optimizers(jobs, folder_of, first, then):
    # Only a wide miniature has tensors that are large enough to be packed.
    wide = (f"model.path={folder_of('wan_t2v', True)}", "train.steps=3", "optim.eps=1e-4", "run.export=false")
    run = jobs.witnessed(jobs.config("wan_t2v", *wide, f"memory.optimizer={first}"), stop=2)
    start = trained_weights(run)
    jobs.train("wan_t2v", *wide, f"memory.optimizer={then}", f"run.dir={run.dir}")
    assert any(name.endswith("_codes") for name in trained_weights(run, "optimizer")) == (then != "adamw")
    unbroken = jobs.train("wan_t2v", *wide, f"memory.optimizer={first}")
    got, expected = (
        torch.cat([(value - start[name]).flatten() for name, value in trained_weights(one).items()])
        for one in (run, unbroken)
    )
    assert (got - expected).norm() <= (0 if first == then else 0.05) * expected.norm()


@pytest.mark.slow
def test_the_loss_scale_is_restored(jobs):
    config = jobs.config("wan_t2v", "select=lora", "precision=fp16", "run.export=false")
    with start_run(config):
        job = ready_job(config)

        class Nudge(Callback):
            def on_step_end(self, output):
                job.backend.set_loss_scale(LossScale(8.0, 1999))

        job.train(job.load_denoiser(), Nudge())
    config.train.steps = 4
    assert steps_of(jobs.witnessed(config), "loss_scale")[2:] == [(8.0,), (16.0,)]


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_and_validation_is_logged_once(jobs):
    # The rate climbs until it is ruinous, so the held-out loss falls and then rises.
    climbing = ("train.steps=8", "optim.lr=0.3", "optim.warmup_steps=8", "checkpoint.keep_last=1", "run.export=false")
    watched = ("validation.enabled=true", "validation.every_steps=1", "validation.levels=2")
    config = jobs.config("wan_t2v", *climbing, *watched, jobs.held_out())
    jobs.witnessed(config, stop=5)
    run = jobs.witnessed(config)
    losses = [(line["val_loss"], line["step"]) for line in run.metrics if "val_loss" in line]
    assert [step for _, step in losses] == list(range(9))
    lowest, best = min(losses[1:])
    assert best < 8 and [step_of(path) for path in run.checkpoints] == [best, 8]
    assert run.best_checkpoint == run.checkpoints[0]
    assert [run.result[key] for key in ("val_loss", "best_val_loss", "best_step")] == [losses[-1][0], lowest, best]


@pytest.mark.slow
def test_checkpoints_follow_the_clock(jobs):
    run = jobs.train("wan_t2v", *SHORT, "checkpoint.every_steps=0", "checkpoint.every_minutes=1e-9", "run.export=false")
    assert [step_of(path) for path in run.checkpoints] == [1, 2, 3, 4]


@pytest.mark.slow
def test_the_ema_is_the_weighted_mean_and_is_what_is_exported_and_validated(jobs, tmp_path):
    watched = ("validation.enabled=true", "validation.levels=1", jobs.held_out(), "optim.lr=0.1")
    run, plain = (jobs.train("wan_t2v", *SHORT, *watched, *ema) for ema in (["ema.decay=0.5"], []))
    history = [load_file(folder / "weights.safetensors") for folder in run.checkpoints]
    mean = {name: sum(2**n * step[name] for n, step in enumerate(history)) / 15 for name in history[0]}
    assert largest_difference(trained_weights(run, "ema"), mean) < 1e-6 < largest_difference(history[-1], mean)
    assert largest_difference(history[-1], trained_weights(plain)) == 0
    assert run.result["val_loss"] != plain.result["val_loss"]

    export.run(run.config, str(run.dir), None, str(tmp_path / "raw"), weights="raw")
    for folder, stem in ((run.export_dir, "ema"), (tmp_path / "raw", "weights")):
        exported = load_file(folder / "pytorch_lora_weights.safetensors")
        assert all(torch.equal(exported[f"transformer.{n}"], value) for n, value in trained_weights(run, stem).items())
    with pytest.raises(vidtune.UserError, match="has no EMA"):
        export.run(plain.config, str(plain.dir), None, str(tmp_path / "none"), weights="ema")


@pytest.mark.slow
def test_a_run_stored_by_the_first_version_resumes(tmp_path):
    """tests/stored_run was stopped after step 2 of 4. Never write it again: users have folders like it."""
    run = vidtune.Run(shutil.copytree(STORED / "run", tmp_path / "run"))
    config = run.config
    config.run.dir, config.data.path = str(run.dir), str(STORED / "clips")
    with start_run(config := resolve_config(config)):
        train.run(config)
    assert steps_of(run, "step") == [(1,), (2,), (3,), (4,)]
    assert (run.result["resumed_from"], run.result["tracker"]) == (2, vidtune.Run(STORED / "run").result["tracker"])
    # A step moves a weight by up to 1e-2. The margin is for other CPUs, and other builds of the video decoder.
    for stem in ("weights", "ema"):
        assert largest_difference(trained_weights(run, stem), load_file(STORED / f"unbroken-{stem}.safetensors")) < 1e-4
    assert (run.export_dir / "pytorch_lora_weights.safetensors").exists()
