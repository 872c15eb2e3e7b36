"""The split, held-out loss and samples, as a run sees them."""

import json
import shutil

import numpy as np
import pytest
import torch

import vidtune
from harness import exhaustive, forked_command, largest_difference, trained_weights, write_clip
from layouts import dataset, write_tar
from ranks import train_all
from vidtune.data import video
from vidtune.data.streams.dataset import StreamOrder
from vidtune.evaluation import sampler
from vidtune.evaluation.held_out import prepare_held_out_loss
from vidtune.jobs import cache, sample
from vidtune.runs import records

slow = pytest.mark.slow
SHARE = "data.holdout=0.3"
BRIEF = ("validation.clips=3", "validation.levels=2", "validation.inference_steps=2", "run.export=false")


@pytest.fixture(scope="session")
def many(tmp_path_factory):
    """Sixteen videos, each longer than a window."""
    folder = tmp_path_factory.mktemp("many")
    for number in range(16):
        write_clip(folder / f"take{number // 2}-part{number % 2}.mp4", f"clip {number}", frames=12, seed=number)
    return folder


def sides(jobs, *overrides):
    """The digests that are held out, and those that a long run draws."""
    data = dataset(jobs, SHARE, *overrides)
    if data.sources.streams:
        steps = (
            draws for draws, _ in StreamOrder(data.sources.streams, data.choices).steps(range(1, 25), range(2), {})
        )
    else:
        steps = data.order.steps(24)
    held = {item.digest: item.entry.captions[0] for item in data.sources.held_out(100)}
    return set(held.values()), {draw.item.entry.captions[0] for draws in steps for draw in draws}


def as_shards(folder, out):
    files = sorted(folder.iterdir())
    for number in range(2):
        write_tar(out / f"{number}.tar", {file.name: file.read_bytes() for file in files[number * 16 :][:16]})
    return "data=webdataset", f"data.path={out}"


def pixels(path):
    info = video.probe(path)
    return video.read(path, [(n + 0.5) / info.fps for n in range(info.frames)], (info.height, info.width)).astype(int)


def losses(run):
    return {one.step: {clip.id: clip.losses for clip in one.clips} for one in records.held_out_records(run.dir)}


@slow
def test_a_video_keeps_its_side_as_the_dataset_grows_is_copied_or_is_packed(jobs, many, tmp_path):
    held, trained = sides(jobs, f"data.path={many}")
    assert held and not held & trained and len(held | trained) == 16
    assert sides(jobs, f"data.path={many}", "train.seed=5") == (held, trained)
    assert sides(jobs, *as_shards(many, tmp_path / "shards")) == (held, trained)
    for file in many.iterdir():
        for name in (f"a-{file.name}", f"copy-{file.name}"):
            shutil.copy(file, tmp_path / "shards" / name)
    for number in range(16, 22):
        write_clip(tmp_path / "shards" / f"{number}.mp4", f"clip {number}", seed=number)
    grown, rest = sides(jobs, f"data.path={tmp_path / 'shards'}")
    assert held <= grown and trained <= rest and not grown & rest


@slow
def test_clips_cut_from_one_video_stay_together(jobs, many):
    def takes(*overrides):
        return [
            {int(caption.split()[1]) // 2 for caption in side} for side in sides(jobs, f"data.path={many}", *overrides)
        ]

    held, trained = takes(r"data.holdout_group='(take\d+)-part'")
    assert held and trained and not held & trained
    assert set.intersection(*takes())


@slow
def test_a_separate_dataset_can_be_held_out_and_a_small_one_spares_nothing(jobs, many):
    held, trained = sides(jobs, f"data.path={many}", f"data.holdout_path={jobs.clips}", "data.holdout=0")
    assert len(held) == 5 and len(trained) == 16 and not held & trained
    assert sides(jobs, "data.holdout=0.19") == (set(), held)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["data.holdout=1"], "data.holdout=1.0 must be"),
        (["data.holdout_group='('"], "not a regular expression"),
        (["data=folder", "data.path=.", "data.holdout_path=val"], "is part of .*, which trains"),
        (["validation.prompts=[a,b]", "validation.samples=1"], "would leave out"),
        (["validation.prompts=[a,b]", "validation.images=[val,val,val]"], "has 2 entries"),
        (["validation.images=[absent.png]"], "absent.png does not exist"),
        (["validation.prompts_file=absent.txt"], "cannot be read"),
        (["logger.project=kites"], "only with logger=wandb"),
    ],
)
def test_a_setting_that_cannot_work_is_refused(overrides, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "val").mkdir()
    with pytest.raises(vidtune.UserError, match=message):
        vidtune.compose(*overrides)


def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path):
    folder = records.sample_folder(tmp_path, 3)
    records.SampleIndex(folder, 3, [records.SampleVideo("../../secret", "a kite", None, 0, 8)]).write()
    with pytest.raises(vidtune.UserError, match="outside its folder"):
        records.sample_records(tmp_path)


@slow
@pytest.mark.parametrize(
    ("miniature", "streamed"),
    [
        ("wan_t2v", False),
        ("cogvideox_i2v_1_5", True),
        *(pytest.param(name, False, marks=pytest.mark.exhaustive) for name in ("svd_i2v", "easyanimate_inpaint")),
    ],
)
def test_validation_changes_no_weight(jobs, many, tmp_path, miniature, streamed):
    data = as_shards(many, tmp_path / "shards") if streamed else [f"data.path={many}"]
    settings = (*data, SHARE, *BRIEF, "train.steps=3", "select=lora", "select.dropout=0.3", "ema.decay=0.9")
    every = ("validation.every_steps=1", "validation.sample_every_steps=2", "run.rehearse=true")
    on, off = (jobs.train(miniature, *settings, *more) for more in (every, ["validation.enabled=false"]))
    assert largest_difference(trained_weights(on), trained_weights(off)) == 0
    assert [line["step"] for line in on.metrics if "val_loss" in line] == list(losses(on)) == [0, 1, 2, 3]
    assert [(one.step, len(one.videos)) for one in records.sample_records(on.dir)] == [(0, 2), (2, 2), (3, 2)]
    assert losses(on)[0] != losses(on)[3]
    assert not any("val_loss" in line for line in off.metrics) and not (off.dir / "samples").exists()


@slow
def test_held_out_loss_is_the_models_error_at_each_level(jobs, many):
    """A flow model that answers 0 is wrong by ε − x0, whose mean square is 1 more than that of x0."""
    config = jobs.config("wan_t2v", f"data.path={many}", SHARE)
    silent = shutil.copytree(config.model.path, jobs.folder / "silent")
    model = jobs.adapter("wan_t2v").parts.part_class("transformer").from_pretrained(silent / "transformer")
    torch.nn.init.zeros_(model.proj_out.weight), torch.nn.init.zeros_(model.proj_out.bias)
    shutil.rmtree(silent / "transformer")
    model.save_pretrained(silent / "transformer")
    settings = (f"data.path={many}", SHARE, "data.size=[96,96]", f"model.path={silent}", "objective.weighting=bell")
    run = jobs.train("wan_t2v", *settings, "train.steps=1", "run.export=false")
    first, line = records.held_out_records(run.dir)[0], run.metrics[0]
    data = dataset(jobs, *settings)
    loss = prepare_held_out_loss(data.config, data.encoder.adapter, data.dist, data.sources, data.store, data.memo)
    encoded = {item.digest[:16]: one for item, one in loss.clips.values()}
    assert first.levels == [0.1, 0.3, 0.5, 0.7, 0.9] and first.by_clip().keys() == encoded.keys()
    for name, loss in first.by_clip().items():
        assert loss == pytest.approx(1 + float(encoded[name]["mean"].square().mean()), rel=0.05)
    assert line["val_loss"] == pytest.approx(np.mean([clip.losses for clip in first.clips]))
    assert line["val_loss/0.3"] == pytest.approx(np.mean([clip.losses[1] for clip in first.clips]))


@slow
def test_runs_that_differ_are_given_the_same_test(jobs, many, tmp_path):
    def start(*overrides):
        settings = (f"data.path={many}", SHARE, *BRIEF, "validation.samples=0", "validation.clips=32", "train.steps=1")
        return losses(jobs.train("cogvideox_i2v_1_5", *settings, *overrides))[0]

    usual = start()
    training = ("train.seed=3", "train.batch_size=3", "train.micro_batch=2", "select=lora", "data.variants=2")
    noise = (
        "train.condition_dropout=0.5",
        "train.condition_noise=0.4",
        "objective.shift=2",
        "objective.weighting=bell",
    )
    assert start(*training, *noise) == usual
    out = tmp_path / "encoded"
    cache.run(jobs.config("cogvideox_i2v_1_5", f"data.path={many}", f"data.shards_out={out}", "data.variants=1"))
    assert start("data=webdataset", f"data.path={out}", "data.variants=1") == usual


@slow
@pytest.mark.parametrize(
    "cases",
    [
        ("strategy=zero3", "strategy.context_parallel=2"),
        *exhaustive(("strategy=ddp", "strategy=zero2", "strategy=fsdp")),
    ],
    ids=" ".join,
)
def test_two_ranks_validate_as_one_does_under_every_strategy(jobs, many, tmp_path, cases):
    # Three clips and three videos, so that one rank has to keep the other company.
    settings = (f"data.path={many}", SHARE, *BRIEF, "validation.samples=3", "validation.every_steps=1")
    alone = jobs.train("wan_t2v", *settings)
    configs = [jobs.config("wan_t2v", *settings, case, "run.rehearse=true") for case in cases]
    for case, run in zip(cases, train_all(configs, tmp_path, ranks=2), strict=True):
        assert run.result["processes"] == 2 and losses(run).keys() == {0, 1, 2}, case
        for step, wanted in losses(alone).items():
            assert list(losses(run)[step]) == list(wanted) and len(wanted) == 3, case
            np.testing.assert_allclose(list(losses(run)[step].values()), list(wanted.values()), rtol=1e-5, err_msg=case)
        for one, other in zip(records.sample_records(run.dir), records.sample_records(alone.dir), strict=True):
            assert one.videos == other.videos and len(one.videos) == 3, case
            for made in one.videos:
                assert np.abs(pixels(one.folder / made.file) - pixels(other.folder / made.file)).mean() < 1, case


@slow
def test_a_small_dataset_says_so_and_a_failed_sample_stops_nothing(jobs, capsys, monkeypatch):
    calls, convert = [], sampler._pixels

    def sometimes(frames):
        calls.append(None)
        if len(calls) == 3:
            raise RuntimeError("cuDNN error")
        return convert(frames)

    monkeypatch.setattr(sampler, "_pixels", sometimes)
    prompts = jobs.folder / "prompts.txt"
    prompts.write_text("a kite, ${rising}\n\n[bold]<b>\n", encoding="utf-8")
    run = jobs.train("wan_t2v", *BRIEF, f"validation.prompts_file={prompts}", "validation.sample_every_steps=1")
    said = capsys.readouterr().out
    assert "too small to spare clips" in said and "at step 1: Decoding 00.mp4 failed: RuntimeError: cuDNN error" in said
    assert run.result["status"] == "completed" and [len(one.videos) for one in records.sample_records(run.dir)] == [
        2,
        1,
        2,
    ]
    last = records.sample_records(run.dir)[-1]
    assert [(one.prompt, one.seed) for one in last.videos] == [("a kite, ${rising}", 0), ("[bold]<b>", 1)]
    info = video.probe(last.folder / "00.mp4")
    assert (info.frames, info.height, info.width, round(info.fps)) == (9, 32, 32, 8)


@slow
@pytest.mark.parametrize(
    ("miniature", "setting", "message"),
    [
        ("svd_i2v", "validation.prompts=[a]", "reads no text"),
        ("wan_t2v", "validation.images=[{clips}/0.mp4]", "takes no first frame"),
        ("wan_i2v", "validation.prompts=[a]", "needs validation.images"),
        ("wan_i2v", "validation.images=[{clips}/0.txt]", "0.txt cannot be used"),
    ],
)
def test_samples_that_the_model_cannot_make_are_refused_before_training(jobs, miniature, setting, message):
    with pytest.raises(vidtune.UserError, match=message):
        jobs.train(miniature, setting.format(clips=jobs.clips))


@slow
def test_sampling_afterwards_gives_the_runs_own_first_and_last_samples(jobs):
    settings = ("select=lora", "optim.lr=3e-2", "ema.decay=0.5", "validation.samples=1", *BRIEF)
    run = jobs.train("wan_t2v", *settings)
    before, after = (pixels(one.folder / "00.mp4") for one in records.sample_records(run.dir))
    answer = json.loads(forked_command("sample", run.dir, "--json", cwd=jobs.folder).stdout)
    trained, base, pair = (pixels(jobs.folder / path) for path in answer["videos"])
    assert (trained == after).all() and (base == before).all() and np.abs(after - before).mean() > 1
    assert pair.shape == (9, 32, 64, 3)
    assert np.abs(pair[:, :, :32] - base).mean() < np.abs(pair[:, :, :32] - trained).mean()

    asked = {"prompts": ["a kite"], "samples": 2, "size": [32, 48], "frames": 5}
    again = sample.run(run.config, str(run.checkpoints[-1]), base=False, settings=asked)
    assert again["out"] == f"{answer['out']}-2"
    assert [pixels(jobs.folder / path).shape for path in again["videos"]] == [(5, 32, 48, 3)] * 2
    with pytest.raises(vidtune.UserError, match="--image has no effect"):
        sample.run(run.config, str(run.checkpoints[-1]), settings={"images": [str(jobs.clips / "0.mp4")]})
    with pytest.raises(vidtune.UserError, match="already exists, and is kept"):
        sample.run(run.config, str(run.checkpoints[-1]), out=answer["out"])
